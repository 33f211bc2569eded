"""`bench` and `--kernel`: users' kernels on the command's suites and files of workloads."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .. import _native
from .._peers import OPERATIONS, Availability, available, kernel_of, versions
from ._loading import load
from ._running import Result

if TYPE_CHECKING:
    from .._peers.implementation import Implementation

_OPERATIONS = (*OPERATIONS, "log_softmax")


@dataclass(frozen=True)
class Kernel:
    """A user's kernel, which is called like our function for `op`.

    Without `backward`, the backward pass is autograd's. With it, that is `backward(grad, q, k, v, out, lse, **options)`
    for attention, on our output and LSE, or `backward(grad, a, b)` for matmul. It returns the inputs' gradients.
    """

    forward: Callable[..., Any] | None
    backward: Callable[..., Any] | None = None
    #: As in a file of workloads, or log_softmax.
    op: str = "attention"

    def __post_init__(self) -> None:
        if self.op not in _OPERATIONS:
            raise ValueError(f"expected an op among {', '.join(_OPERATIONS)}, got {self.op!r}")
        passes = [function for function in (self.forward, self.backward) if function is not None]
        if not passes or not all(map(callable, passes)):
            raise TypeError(f"expected a callable for a pass, got {self.forward!r:.60} and {self.backward!r:.60}")


@functools.cache
def _module_of_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    # As for a script, its neighbours can be imported.
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _loaded(source: str) -> tuple[str, object]:
    """Loads `[NAME=]PLACE:FUNCTION`, where the place is a Python file, a module or a shared library."""
    place, _, attribute = source.rpartition(":")
    name, _, place = ("", "", place) if Path(place).is_file() or "=" not in place else place.partition("=")
    if not place or not attribute:
        raise ValueError(f"expected --kernel [NAME=]FILE.py:FUNCTION, got {source!r}")
    if place.endswith((".so", ".dylib", ".dll")):
        try:
            return name or attribute, load(place, attribute)
        except OSError as error:
            raise ValueError(f"--kernel is {source!r}, but {error}") from None
    is_file = place.endswith(".py") or os.sep in place
    if is_file and not (place.endswith(".py") and Path(place).is_file()):
        raise ValueError(f"--kernel is {source!r}, but there is no Python file {place}")
    try:
        module = _module_of_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit):
        raise ValueError(f"--kernel is {source!r}, but {place} cannot be imported:\n{traceback.format_exc()}") from None
    try:
        return name or attribute, functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if _is_kernel(value) and not key.startswith("_")]
        raise ValueError(f"expected one of {', '.join(known):.300} in {place}, got {attribute!r}") from None


def _is_kernel(value: object) -> bool:
    return isinstance(value, Kernel) or callable(value)


class Implementations:
    """The Python side of the trait `Peers`: peers and users' kernels. It imports torch only when it needs one."""

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        self._last_job = ""
        self._given = list((given or {}).items())
        self._kernels: dict[str, Kernel] = {}
        self.records: list[dict[str, Any]] | None = None if given is None else []

    def available(self, device: str) -> list[Availability]:
        return available(device)

    def versions(self) -> list[tuple[str, str]]:
        return list(versions().items())

    def thread_pool(self, threads: int) -> _native.ThreadPool:
        import torch

        from .._torch_threads import THREAD_POOL

        torch.set_num_threads(threads)
        return THREAD_POOL

    def user_kernels(self, sources: list[str], operations: list[str]) -> list[str]:
        loaded = [_loaded(source) for source in dict.fromkeys(sources)]
        names = [name for name, _ in loaded]
        # Functions with the same name are told apart by their whole `--kernel` argument.
        apart = zip(dict.fromkeys(sources), loaded, strict=True)
        named = self._given + [(name if names.count(name) == 1 else source, value) for source, (name, value) in apart]
        usual = "attention" if "attention" in operations else operations[0]
        for name, value in named:
            if not isinstance(name, str) or not _is_kernel(value):
                raise ValueError(f"expected a name with a callable or a lab.Kernel, got {name!r} with {value!r:.60}")
            self._kernels[name] = value if isinstance(value, Kernel) else Kernel(value, op=usual)  # type: ignore[arg-type]
        if named:
            # It needs torch, and its import must not count as a first call.
            importlib.import_module("._user_kernel", __package__)
        return list(self._kernels)

    def is_user_kernel(self, name: str) -> bool:
        return name in self._kernels

    def prepare(self, name: str, description: str) -> Implementation | None:
        import torch

        from .._peers.implementation import Implementation, Job

        if description != self._last_job:
            # The last workload's graphs are gone, but only this frees their memory.
            torch.cuda.empty_cache()
            self._last_job = description
        job = Job(**json.loads(description))
        with job.on_stream():
            if own := self._kernels.get(name):
                from ._user_kernel import UserKernel

                return UserKernel(job, own.op, own.forward, own.backward)
            kernel = kernel_of(name, job)
            return kernel and Implementation(job, kernel)

    def on_record(self, record: str) -> None:
        if self.records is not None:
            self.records.append(json.loads(record))


class _BenchResult(Result):
    @property
    def counted(self) -> list[dict[str, Any]]:
        """As for the exit status, peers and the workloads that a user's kernel skipped don't count."""

        def counts(record: dict[str, Any]) -> bool:
            family, error = record["tags"]["family"], record["err"] or {}
            return family != "peer" and (family, error.get("type")) != ("user", "Unsupported")

        return list(filter(counts, self.records))


def _listed(names: str | Iterable[str]) -> str:
    return names if isinstance(names, str) else ",".join(names)


def bench(
    *suites_or_files: str | os.PathLike[str],
    kernels: Mapping[str, Kernel | Callable[..., Any]],
    backward: bool = False,
    dtype: object = None,
    filter: str | Iterable[str] | None = None,
    device: object = None,
    peers: str | Iterable[str] | None = None,
    rounds: int = 7,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """`undivided bench`, with `kernels` beside ours and the peers. It prints the table, and appends records to `out`.

    A plain callable is a kernel for attention, or if no workload is of that, for the first workload's operation. The
    result has all records, and is true unless one of ours or of `kernels` failed.
    """
    if not isinstance(kernels, Mapping):
        raise TypeError(f"expected kernels to map names to callables, got a {type(kernels).__name__}")
    options = {
        "dtype": dtype,
        "filter": None if filter is None else _listed(filter),
        "device": device,
        "peers": None if peers is None else _listed(peers) or "none",
        "rounds": rounds,
        "out": None if out is None else os.fspath(out),
    }
    flags = [f"--{key}={value}" for key, value in options.items() if value is not None]
    flags += ["--backward"] * bool(backward) + ["--"] + [os.fspath(source) for source in suites_or_files]
    import torch
    from torch._functorch import config

    implementations, threads, donates = Implementations(kernels), torch.get_num_threads(), config.donated_buffer
    sys.stdout.flush()
    try:
        _native.lab_bench(["undivided", "bench", *flags], implementations)
    finally:
        # The lab has set torch to our kernels' thread count, and to backward passes that can be repeated.
        torch.set_num_threads(threads)
        config.donated_buffer = donates
    return _BenchResult(implementations.records or [])
