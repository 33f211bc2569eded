"""`run_class`: the `Benchmark` classes of Hugging Face `kernels`."""

from __future__ import annotations

import os
import random
import sys
from typing import Any

from ._closeness import allclose
from ._helpers import default_device
from ._runner import SEED_STEP, Runner, fatal_errors, to_json
from ._running import Result, Run
from ._tensors import is_float, is_torch, poison, tensors
from ._verdicts import Checker, repeats

#: The tolerances of `kernels benchmark`.
_RTOL, _ATOL = 1e-5, 1e-2


class _Workload:
    """One `benchmark_X`, as the lab's trait `UserWorkload`. Its tensors are the instance's own, and are not copied."""

    def __init__(self, cls: type[Any], name: str, kernel: object, device: str) -> None:
        self._cls, self.name, self._kernel, self._device = cls, name, kernel, device
        self._instances = 0
        self.instance = self._set_up()
        floats = [tensor for tensor in tensors(vars(self.instance)).values() if is_torch(tensor)]
        self.device = next((str(tensor.device) for tensor in floats if tensor.is_cuda), device)
        self.dtype = next((str(tensor.dtype).removeprefix("torch.") for tensor in floats if is_float(tensor)), None)

    def _set_up(self) -> Any:
        import torch

        instance = self._cls()
        instance.kernel, instance.device = self._kernel, self._device
        if (seed := getattr(instance, "seed", None)) is not None:
            torch.manual_seed(seed + SEED_STEP * self._instances)
            random.seed(seed + SEED_STEP * self._instances)
        self._instances += 1
        getattr(instance, f"setup_{self.name}", getattr(instance, "setup", lambda: None))()
        return instance

    def copy_inputs(self, sets: int) -> None:
        pass

    def callable(self, name: str) -> _Method:
        return _Method(self)

    def restore(self) -> None:
        """Does nothing: an instance's inputs cannot be told from its results."""

    def refresh(self) -> None:
        with fatal_errors():
            self.instance = self._set_up()


class _Method(Runner):
    def __init__(self, workload: _Workload) -> None:
        super().__init__(workload.device)
        self._workload, self._check = workload, Checker(lambda out, ref: allclose(out, ref, _RTOL, _ATOL))
        #: The instance that the graph holds, and its result there.
        self._captured: tuple[Any, Any] = (None, None)

    def call(self, calls: int) -> None:
        method = getattr(self._workload.instance, f"benchmark_{self._workload.name}")
        for _ in range(calls):
            method()

    def capture(self, calls: int) -> None:
        super().capture(calls)
        self._captured = self._workload.instance, getattr(self._workload.instance, "out", None)

    def replay(self) -> None:
        instance, out = self._captured
        if instance is not self._workload.instance:
            return self.call(1)
        self._graph.replay()
        instance.out = out

    def poison(self) -> None:
        """Poisons only a graph's result, since a new instance's `out` may be an input too."""
        instance, out = self._captured
        for tensor in tensors(out if instance is self._workload.instance else None).values():
            poison(tensor)

    def _verdict(self) -> dict[str, Any]:
        instance, name = self._workload.instance, self._workload.name
        if (verify := getattr(instance, f"verify_{name}", None)) is None:
            return {"ok": None, "failures": []}
        if (out := getattr(instance, "out", None)) is None:
            return {"ok": False, "failures": [f"benchmark_{name} left no result in self.out"]}
        return self._check.verdict(out, verify())

    def verdict(self) -> str:
        return to_json(self._verdict())

    def stress(self) -> list[str]:
        """A call may change its instance, so each has a new one."""
        for call in repeats() if hasattr(self._workload.instance, f"verify_{self._workload.name}") else ():
            self._workload.refresh()
            self.synchronize()
            self.call(1)
            self.synchronize()
            if failures := self._verdict()["failures"]:
                return [f"in repeated call {call}, {failure}" for failure in failures]
        return []


def run_class(
    cls: type[Any],
    kernel: object,
    *,
    jsonl: str | os.PathLike[str] = "bench.jsonl",
    reps: int = 10,
    warmup: int = 3,
    device: str | None = None,
) -> Result:
    """Checks and times each `benchmark_X` of a subclass of `kernels.benchmark.Benchmark`, and appends its record.

    `kernel` becomes the instance's `kernel`: the loaded module. Without a `verify_X`, a record's `ok` is None.
    """
    if not isinstance(cls, type):
        raise TypeError(f"expected a class, got a {type(cls).__name__}")
    methods = [name for name in dir(cls) if name.startswith("benchmark_") and callable(getattr(cls, name))]
    if not methods:
        raise ValueError(f"expected a class with a method named benchmark_…, got {cls.__name__}, which has none")
    from . import _guards  # noqa: F401  # Its import must not count as a first call.

    run, impl = Run(jsonl, len(methods), reps, warmup), str(getattr(kernel, "__name__", type(kernel).__name__))
    for name in (method.removeprefix("benchmark_") for method in methods):
        state = _Workload(cls, name, kernel, device or default_device())
        labels = {"name": f"{cls.__name__}.{name}", "suite": cls.__name__, "dtype": state.dtype, "device": state.device}
        (record,) = run.benchmark(state, state.device, labels, {impl: {}}, {"input_bytes": 0, "element_bytes": 1})
        if record["ok"] is None:
            print(f"{impl} on {labels['name']}: there is no verify_{name}, so nothing checks it", file=sys.stderr)
    return run.result()
