"""A user's workload and callables, as the lab's traits `Host` and `Guest`. The lab, in Rust, times and judges."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ._inputs import Inputs
from ._tensors import filled_like, is_torch, mapped, paired, tensors

if TYPE_CHECKING:
    from .._native import Numbers

#: Fresh inputs get seeds this far apart, which a script's other workloads are unlikely to have.
SEED_STEP = 7919


class Operation(NamedTuple):
    gen: Callable[[dict[str, Any]], Any]
    ref: Callable[[Any], Any]
    cmp: Callable[[Any, Any], Any]


class Stop(BaseException):
    """Carries through the lab an error that is no callable's fault."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def _stopping() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Stop(error) from None


def to_json(value: object) -> str:
    def plain(other: Any) -> object:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, default=plain, skipkeys=True)


def _verdict(said: Any) -> dict[str, Any]:
    if isinstance(said, Mapping):
        return {**said, "ok": bool(said["ok"])} if "ok" in said else {}
    return {"ok": bool(said)} if isinstance(said, bool) or str(getattr(said, "dtype", "")).endswith("bool") else {}


def _device(inputs: Any) -> str:
    devices = {str(tensor.device) for tensor in filter(is_torch, tensors(inputs).values())} - {"cpu"}
    if len(devices) > 1 or not all(device.startswith("cuda") for device in devices):
        raise ValueError(f"gen gave tensors on {', '.join(sorted(devices))}; the CPU and one NVIDIA GPU would fit")
    return devices.pop() if devices else "cpu"


class Host:
    def __init__(
        self, workload: dict[str, Any], operation: Operation, callables: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._workload, self.operation, self._callables = workload, operation, callables
        self.values = operation.gen(workload)
        if not isinstance(self.values, (tuple, list)):
            raise TypeError(f"gen gave a {type(self.values).__name__}; a tuple of each callable's arguments would fit")
        self.inputs = Inputs(self.values)
        self._reference = [operation.ref(self.inputs.copy())]
        self.device = _device([self.values, self._reference])
        self._refreshes = 0

    def stream(self) -> int:
        return 0 if self.device == "cpu" else int(sys.modules["torch"].cuda.current_stream(self.device).cuda_stream)

    def reference(self) -> Any:
        """Of fresh inputs it is computed after the callable has run, so no memory holds the answer before then."""
        if not self._reference:
            with _stopping():
                self._reference.append(self.operation.ref(self.inputs.copy()))
        return self._reference[0]

    def copy_inputs(self, sets: int) -> None:
        with _stopping():
            self.inputs.make_sets(sets)

    def guest(self, name: str) -> Guest:
        return Guest(self, self._callables[name])

    def restore(self) -> str | None:
        return self.inputs.restore()

    def refresh(self) -> None:
        self._refreshes += 1
        self._reference.clear()
        drawn = None
        # `gen` need not know of seeds.
        with contextlib.suppress(Exception):
            seed = int(self._workload.get("seed", 0)) + SEED_STEP * self._refreshes
            drawn = self.operation.gen({**self._workload, "seed": seed})
        self.inputs.refresh(drawn)


class Guest:
    def __init__(self, host: Host, call: Callable[..., Any]) -> None:
        self._host, self._call = host, call
        self._graph: Any = None
        #: Of each set, so that calls write to other memory in turn.
        self._results: dict[int, Any] = {}
        self._captured: dict[int, Any] = {}
        self._last = self._last_captured = 0

    def run(self, calls: int) -> None:
        sets = self._host.inputs.sets
        for call in range(calls):
            at = self._last = call % len(sets)
            self._results[at] = self._call(*sets[at])

    def capture(self, calls: int) -> None:
        import torch

        from .._peers.graphs import captured

        self._results = {}
        with torch.cuda.stream(torch.cuda.Stream(self._host.device)):  # type: ignore[no-untyped-call]
            self._graph = captured(lambda: self.run(calls))
        self._captured, self._last_captured = dict(self._results), self._last

    def replay(self) -> None:
        self._graph.replay()
        self._results, self._last = dict(self._captured), self._last_captured

    def poison(self) -> None:
        self._host.inputs.poison(self._results.get(self._last))

    def peak_bytes(self) -> int:
        import torch

        from .._peers.graphs import peak_bytes

        self._results.clear()
        return peak_bytes(lambda: self.run(1), torch.device(self._host.device))

    def compare(self) -> str:
        return to_json(_verdict(self._host.operation.cmp(self._results[self._last], self._host.reference())))

    def passes(self, value: float) -> bool:
        # A comparison may raise at what it rejects, or print why.
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            stand_in = mapped(lambda tensor: filled_like(tensor, value), self._results[self._last])
            return bool(_verdict(self._host.operation.cmp(stand_in, self._host.reference())).get("ok"))
        return False

    def pairs(self) -> list[tuple[str, Numbers, Numbers]]:
        return paired(self._results[self._last], self._host.reference())
