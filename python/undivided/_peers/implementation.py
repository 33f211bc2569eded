"""Wraps a torch function as an implementation for the Rust lab."""

from __future__ import annotations

import contextlib
import ctypes
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .graphs import captured, peak_bytes

Call = Callable[[], tuple[Tensor, ...]]


class Kernel(NamedTuple):
    #: From the inputs to the output, or to a tuple of several.
    call: Callable[..., Any]
    #: Entered once for each run of calls.
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    #: The names of the inputs that `call` takes. A backward pass finds their gradients from the input "grad".
    inputs: Sequence[str] = ("q", "k", "v")
    #: Returns the name of the GPU kernel that the given call launches.
    name: Callable[[Callable[[], object]], str | None] | None = None
    #: Replaces autograd: given the output's gradient and the inputs, returns the call that computes their gradients.
    backward: Callable[..., Call] | None = None

    def bound(self, inputs: Sequence[Tensor], grad: Tensor | None) -> Call:
        """Returns the call to time. With `grad` that is the backward pass, and its forward pass runs here."""
        if grad is None:
            return lambda: results if isinstance(results := self.call(*inputs), tuple) else (results,)
        if self.backward:
            return self.backward(grad, *inputs)
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            out = self.call(*leaves)
        if not out.requires_grad:
            raise NotImplementedError("it has no backward pass: its output does not require a gradient")
        return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)


class Job:
    """A workload whose inputs lie in the lab's memory. `workload` has the keys of a record's `wl`."""

    def __init__(
        self, workload: dict[str, Any], stream: int | None, threads: int, inputs: dict[str, Any], results: list[Any]
    ) -> None:
        self.workload = SimpleNamespace(**workload)
        if workload["op"] == "decode":
            # Long lists of equal lengths are left out.
            self.workload.lengths = workload["lengths"] or [workload["seq_len"]] * workload["batch"]
            self.workload.kv_lengths = workload["kv_lengths"] or [workload["kv_len"]] * workload["batch"]
        self.backward = workload["pass"] == "backward"
        self.device = torch.device(workload["device"])
        self.results = [(tuple(result["shape"]), getattr(torch, result["dtype"])) for result in results]
        self._inputs = inputs
        self._stream = None
        if stream is None:
            torch.set_num_threads(threads)
        else:
            self._stream = torch.cuda.ExternalStream(stream, self.device)  # type: ignore[no-untyped-call]

    def on_stream(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def copies(self, name: str) -> list[Tensor]:
        """A view of this input in each input set."""
        place = self._inputs[name]
        address, size, dtype = place["address"], place["count"] * place["step"], getattr(torch, place["dtype"])
        if self._stream is None:
            memory = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
        else:
            interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
        rows = memory.view(dtype).view(place["count"], -1)
        return [row[: math.prod(place["shape"])].view(place["shape"]) for row in rows]

    def shared(self, name: str) -> Tensor | None:
        """An input that all sets share, if the workload has it."""
        return self.copies(name)[0] if name in self._inputs else None


class Implementation:
    """The Python side of the trait `Implementation`."""

    def __init__(self, job: Job, kernel: Kernel) -> None:
        self._job, self._kernel = job, kernel
        self._graph: torch.cuda.CUDAGraph | None = None
        self._results: dict[int, tuple[Tensor, ...]] = {}
        self._contiguous: list[Tensor] = []
        self._last = 0
        with self._running():
            copies = [job.copies(name) for name in kernel.inputs]
            self._sets = [[each[at % len(each)] for each in copies] for at in range(max(map(len, copies)))]
            self._grads = job.copies("grad") if job.backward else [None] * len(self._sets)
            self._calls = [kernel.bound(inputs, grad) for inputs, grad in zip(self._sets, self._grads, strict=True)]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        # torch warns of each backend that it was told not to use.
        with self._job.on_stream(), self._kernel.context(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield

    def run(self, calls: int) -> None:
        with self._running():
            for call in range(calls):
                at = self._last = call % len(self._sets)
                self._results[at] = self._calls[at]()

    def capture(self, calls: int) -> None:
        with self._job.on_stream():
            self._graph = captured(lambda: self.run(calls))

    def replay(self) -> None:
        assert self._graph is not None
        with self._job.on_stream():
            self._graph.replay()

    def poison(self) -> None:
        with self._job.on_stream():
            for result in self._results.get(self._last, ()):
                result.detach().fill_(math.nan)

    def peak_bytes(self) -> int:
        self._results.clear()
        return peak_bytes(lambda: self.run(1), self._job.device)

    def kernel(self) -> str | None:
        return self._kernel.name(lambda: self.run(1)) if self._kernel.name else None

    def overrun(self) -> str | None:
        return None

    def stress(self) -> list[str]:
        return []

    def locate_errors(self) -> str | None:
        return None

    def results(self) -> list[int]:
        found = [(tuple(result.shape), result.dtype, result.device) for result in self._results[self._last]]
        wanted = [(shape, dtype, self._job.device) for shape, dtype in self._job.results]
        if found != wanted:
            raise ValueError(f"expected the results {wanted}, got {found}")
        with self._job.on_stream():
            self._contiguous = [result.contiguous() for result in self._results[self._last]]
        return [result.data_ptr() for result in self._contiguous]
