"""A torch function as one of the lab's contenders."""

from __future__ import annotations

import contextlib
import ctypes
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kernel(NamedTuple):
    #: From q, k and v to the output, all in the workload's layout.
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    #: Entered once for each run of calls.
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


class Job:
    """A workload whose inputs lie in the lab's memory. `workload` has the keys of a record's `wl`."""

    def __init__(self, workload: dict[str, Any], stream: int | None, threads: int, inputs: dict[str, Any]) -> None:
        self.workload = SimpleNamespace(**workload)
        self.backward = workload["pass"] == "backward"
        self.device = torch.device(workload["device"])
        self._inputs = inputs
        self._stream = None
        if stream is None:
            torch.set_num_threads(threads)
        else:
            self._stream = torch.cuda.ExternalStream(stream, self.device)  # type: ignore[no-untyped-call]

    def on_stream(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def copies(self, name: str) -> list[Tensor]:
        """An input in each set, without a copy of its own."""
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


class Contender:
    """The Python side of the lab's trait of that name."""

    def __init__(self, job: Job, kernel: Kernel) -> None:
        self._job, self._kernel = job, kernel
        self._graph: torch.cuda.CUDAGraph | None = None
        self._results: dict[int, tuple[Tensor, ...]] = {}
        self._handed_over: list[Tensor] = []
        self._last = 0
        with self._running():
            sets = zip(*map(job.copies, "qkv"), strict=True)
            self._sets = [[tensor.detach().requires_grad_(job.backward) for tensor in inputs] for inputs in sets]
            self._grads = job.copies("grad") if job.backward else []
            self._outs = [kernel.attend(*inputs) for inputs in self._sets] if job.backward else []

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
                if self._job.backward:
                    out, inputs, grad = self._outs[at], self._sets[at], self._grads[at]
                    self._results[at] = torch.autograd.grad(out, inputs, grad, retain_graph=True)
                else:
                    self._results[at] = (self._kernel.attend(*self._sets[at]),)

    def capture(self, calls: int) -> None:
        graph = torch.cuda.CUDAGraph()
        # Unlike torch.cuda.graph, this does not collect garbage and empty the allocator for each contender.
        with self._job.on_stream():
            graph.capture_begin()
            try:
                self.run(calls)
            finally:
                graph.capture_end()
        self._graph = graph

    def replay(self) -> None:
        assert self._graph is not None
        with self._job.on_stream():
            self._graph.replay()

    def poison(self) -> None:
        with self._job.on_stream():
            for result in self._results.get(self._last, ()):
                result.fill_(math.nan)

    def results(self) -> list[int]:
        q, k, v = self._sets[0]
        shapes = [q.shape, k.shape, v.shape] if self._job.backward else [(*q.shape[:-1], v.shape[-1])]
        found = [(tuple(result.shape), result.dtype, result.device) for result in self._results[self._last]]
        wanted = [(tuple(shape), q.dtype, q.device) for shape in shapes]
        if found != wanted:
            raise ValueError(f"the results are {found}; they must be {wanted}")
        with self._job.on_stream():
            self._handed_over = [result.contiguous() for result in self._results[self._last]]
        return [result.data_ptr() for result in self._handed_over]
