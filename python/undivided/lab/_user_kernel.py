"""A user's kernel on one of the command's workloads: a peer, with guard zones, repeated calls and large values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._peers import kernel_of
from .._peers.graphs import ensure_unseeded, kernel_names
from .._peers.implementation import Implementation, Job
from ._closeness import check_elements, typical_bound
from ._guards import GuardedAllocations
from ._helpers import LARGE_SCORES, large_first, large_scores
from ._rule import Precision
from ._signatures import as_peer
from ._tensors import cloned, poison, same_bits
from ._verdicts import not_finite, repeats

_LARGE = {"attention": large_scores, "decode": large_scores, "softmax": large_first(LARGE_SCORES)}
_AXES = {"bshd": "batch tokens heads dims", "bhsd": "batch heads tokens dims", "thd": "tokens heads dims"}
#: The relative difference that counts as a gross error, in 16 bits and in f32. The accuracy rule is far tighter.
_GROSS = {True: 0.25, False: 0.01}


class UserKernel(Implementation):
    def __init__(
        self, job: Job, op: str, forward: Callable[..., Any] | None, backward: Callable[..., Any] | None
    ) -> None:
        kernel = as_peer(job, op, forward, backward)
        self._guards, self._has_run = GuardedAllocations(), False
        self._names = [f"d{name}" for name in kernel.inputs] if job.backward else ["out"]
        if job.backward and (config := sys.modules.get("torch._functorch.config")):
            # The backward pass runs many times on one graph, so it may not overwrite what the forward pass saved.
            config.donated_buffer = False  # type: ignore[attr-defined]
        super().__init__(job, kernel)

    def run(self, calls: int) -> None:
        is_first, self._has_run = not self._has_run, True
        if not is_first:
            return super().run(calls)
        with self._guards:
            return super().run(calls)

    def overrun(self) -> str | None:
        with self._job.on_stream():
            return self._guards.overrun()

    def _synchronize(self) -> None:
        if self._job.device.type == "cuda":
            torch.cuda.synchronize(self._job.device)

    def poison(self) -> None:
        inputs = {tensor.untyped_storage().data_ptr() for inputs in self._sets for tensor in inputs}
        with self._job.on_stream():
            for result in self._results.get(self._last, ()):
                if result.untyped_storage().data_ptr() not in inputs:
                    poison(result)

    def kernel(self) -> str | None:
        return kernel_names(lambda: self.run(1)) if self._job.device.type == "cuda" else None

    def _poisoned_call(self, work: Callable[[], object]) -> tuple[Tensor, ...]:
        """Poisons the results, runs `work`, waits for all streams, and returns the new results."""
        self.poison()
        self._synchronize()
        work()
        self._synchronize()
        return self._results[self._last]

    def _differences(self, results: Sequence[Tensor], others: Sequence[Tensor], roundings: int = 0) -> list[str]:
        """Describes where they differ by this many roundings, or by default grossly."""
        failures, axes = [], _AXES.get(getattr(self._job.workload, "layout", ""), "").split()
        for name, result, other in zip(self._names, results, others, strict=True):
            precision = Precision.of(other.dtype)
            fraction = roundings * max(precision.epsilon, 1e-5) or _GROSS[precision.is_half]
            bound = typical_bound(other.detach(), fraction, 2 * precision.underflow)
            failures.append(check_elements(name, result.detach(), other.detach(), bound, axes=axes).failure)
        return [failure for failure in failures if failure]

    def capture(self, calls: int) -> None:
        """Work on another stream runs at once and is left out of the graph, which only a wrong result shows."""
        with self._job.on_stream():
            ensure_unseeded(lambda: self.run(1), self._job.device)
            plain = cloned(self._poisoned_call(lambda: self.run(1)))
            super().capture(calls)
            self._synchronize()
            if self._differences(self._poisoned_call(self.replay), plain):
                raise NotImplementedError("its graph does not give the result of a plain call")

    def _ours(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        kernel = kernel_of("undivided-python", self._job)
        assert kernel is not None
        return kernel.bound(inputs, self._grads[0])()

    def locate_errors(self) -> str | None:
        with self._job.on_stream():
            places = self._differences(self._results[self._last], self._ours(self._sets[0]), roundings=4)
        return "beside our kernel as the reference, " + "; ".join(places) if places else None

    def _repeated(self) -> list[str]:
        """Leaves the result that differs most as the last one, for the accuracy rule to check."""
        checked = cloned(self._results[self._last])
        furthest, distance = checked, 0.0
        for call in repeats():
            results = self._poisoned_call(lambda: self.run(1))
            if same_bits(results, checked):
                continue
            if failures := self._differences(results, checked):
                return [f"in repeated call {call}, beside an earlier one as the reference, {text}" for text in failures]
            apart = max(float((one.detach() - other).abs().max()) for one, other in zip(results, checked, strict=True))
            if apart > distance:
                furthest, distance = cloned(results), apart
        self._results[self._last] = furthest
        return []

    def _on_large_values(self) -> list[str]:
        if (large := _LARGE.get(self._job.workload.op)) is None:
            return []
        inputs = [self._sets[0][0].clone(), *self._sets[0][1:]]
        large(inputs)
        self._synchronize()
        with self._running():
            results = self._kernel.bound(inputs, self._grads[0])()
        self._synchronize()
        pairs = zip(self._names, results, self._ours(inputs), strict=True)
        return [f"on large values, {text}" for name, result, ours in pairs for text in not_finite(result, ours, name)]

    def stress(self) -> list[str]:
        with self._job.on_stream():
            # The rule looks at a sample of a large result's rows. This sees a gross error in any.
            gross = self._differences(self._results[self._last], self._ours(self._sets[0]))
            gross = [f"beside our kernel as the reference, {text}" for text in gross]
            return gross or self._repeated() or self._on_large_values()
