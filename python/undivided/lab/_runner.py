"""What the runners of users' callables share: guard zones on the first call, graph capture and GPU measurements."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._guards import GuardedAllocations

#: Fresh inputs get seeds this far apart, which a script's other workloads are unlikely to have.
SEED_STEP = 7919


class FatalError(BaseException):
    """Carries an error that is no callable's fault through the Rust lab, and ends the run."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def fatal_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FatalError(error) from None


def to_json(value: object) -> str:
    def plain(other: Any) -> object:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, default=plain, skipkeys=True)


def stream_of(device: str) -> int:
    return 0 if device == "cpu" else int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


class Runner:
    """The base of the Python side of the trait `Callable`. A subclass makes the calls and checks them."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._graph: Any = None
        self._guards: GuardedAllocations | None = None
        self._has_run = False

    def call(self, calls: int) -> None:
        raise NotImplementedError

    def forget_results(self) -> None:
        """Frees the results' memory."""

    def run(self, calls: int) -> None:
        is_first, self._has_run = not self._has_run, True
        if not is_first or sys.modules.get("torch") is None:
            return self.call(calls)
        from ._guards import GuardedAllocations

        self._guards = GuardedAllocations()
        with self._guards:
            return self.call(calls)

    def overrun(self) -> str | None:
        return self._guards.overrun() if self._guards else None

    def synchronize(self) -> None:
        """Waits for all streams, since a callable may use its own."""
        if self.device != "cpu":
            sys.modules["torch"].cuda.synchronize(self.device)

    def capture(self, calls: int) -> None:
        import torch

        from .._peers.graphs import captured, ensure_unseeded

        ensure_unseeded(lambda: self.call(1), self.device)
        self.synchronize()
        self.forget_results()
        with torch.cuda.stream(torch.cuda.Stream(self.device)):  # type: ignore[no-untyped-call]
            self._graph = captured(lambda: self.call(calls))

    def peak_bytes(self) -> int:
        import torch

        from .._peers.graphs import peak_bytes

        self.forget_results()
        return peak_bytes(lambda: self.call(1), torch.device(self.device))

    def kernel(self) -> str | None:
        if self.device == "cpu":
            return None
        from .._peers.graphs import kernel_names

        return kernel_names(lambda: self.call(1))
