"""`add` and `run`."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import _native
from .._peers import versions
from ._runner import FatalError, stream_of, to_json
from ._tensors import is_float, tensors
from ._workload import Operation, UserWorkload

Function = TypeVar("Function", bound=Callable[..., Any])

#: What `add` has registered, by name.
IMPLS: dict[str, Callable[..., Any]] = {}
_TAGS: dict[str, dict[str, Any]] = {}
_PROFILED_CALLS = 3


def add(name: str, fn: Function, tags: Mapping[str, Any] | None = None) -> Function:
    """Registers `fn` for later runs, in place of any other of that name, and returns it."""
    if not isinstance(name, str) or not callable(fn):
        raise TypeError(f"expected a name and a callable, got a {type(name).__name__} and a {type(fn).__name__}")
    IMPLS[name], _TAGS[name] = fn, dict(tags or {})
    return fn


@dataclass(frozen=True, repr=False)
class Result:
    """The records of one run. It is true if none of them failed."""

    records: list[dict[str, Any]]

    @property
    def counted(self) -> list[dict[str, Any]]:
        """The records that can fail the run."""
        return self.records

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The records that were wrong, raised, or have a time that cannot be true."""
        return [record for record in self.counted if record["ok"] is False or record["warnings"]]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        unchecked = sum(record["ok"] is None and not record["warnings"] for record in self.counted)
        passed = len(self.counted) - len(self.failures) - unchecked
        return f"<{passed} passed, {len(self.failures)} failed{f', {unchecked} unchecked' if unchecked else ''}>"


def _chosen(include: Iterable[str] | None, exclude: Iterable[str] | None) -> dict[str, Callable[..., Any]]:
    wanted, unwanted = ([names] if isinstance(names, str) else list(names or ()) for names in (include, exclude))
    if unknown := [name for name in wanted if name not in IMPLS]:
        warnings.warn(f"include has {unknown}, but only {list(IMPLS)} have been added", stacklevel=3)
    chosen = {name: fn for name, fn in IMPLS.items() if (name in wanted or not wanted) and name not in unwanted}
    if not chosen:
        raise ValueError(f"there is nothing to run: {list(IMPLS)} have been added, and none is chosen")
    return chosen


def _count(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if least <= operator.index(value) < 2**31:
            return operator.index(value)
    raise ValueError(f"expected {name} to be an integer from {least}, got {value!r}")


def _work(workload: dict[str, Any], state: UserWorkload) -> dict[str, int]:
    """The workload may state it, or the reference's attribute `work`."""
    stated = state.work | workload
    amounts = {key: stated[key] for key in ("flops", "bytes") if isinstance(stated.get(key), (int, float))}
    if wrong := {key: amount for key, amount in amounts.items() if not 0 <= amount < 2**64}:
        raise ValueError(f"expected a workload's flops and bytes to be from 0 to 2**64, got {wrong}")
    return {key: int(amount) for key, amount in amounts.items()}


def _sizes(workload: dict[str, Any], state: UserWorkload) -> dict[str, int]:
    widths = [tensor.itemsize for tensor in tensors(state.inputs.values).values() if is_float(tensor)]
    return {"input_bytes": state.inputs.bytes(), "element_bytes": min(widths, default=1), **_work(workload, state)}


class Run:
    """Benchmarks workloads one by one, and reports each failure on the standard error."""

    def __init__(self, jsonl: str | os.PathLike[str], workloads: int, reps: int, warmup: int) -> None:
        self._lab = _native.LabRun(os.fspath(jsonl), workloads, _count("reps", reps, 1), _count("warmup", warmup, 0))
        self._records: list[dict[str, Any]] = []

    def benchmark(
        self, state: object, device: str, workload: dict[str, Any], tags: Mapping[str, Any], sizes: dict[str, int]
    ) -> list[dict[str, Any]]:
        """`tags` maps each callable's name to its tags."""
        threads = {"threads": torch.get_num_threads()} if (torch := sys.modules.get("torch")) else {}
        callables = [{"name": name, "tags": own} for name, own in tags.items()]
        description = {"workload": workload, "callables": callables, "versions": versions() | threads} | sizes
        try:
            records = [
                json.loads(line) for line in self._lab.benchmark(device, stream_of(device), to_json(description), state)
            ]
        except FatalError as stop:
            raise stop.error from stop.error.__cause__
        for record in records:
            raised = record["err"]
            faults = (
                [f"{raised['type']}: {raised['msg']}"] if raised else record["corr"]["failures"] + record["warnings"]
            )
            if faults:
                print(f"{_title(record)}: {'; '.join(faults)}\n{record['traceback'] or ''}", end="", file=sys.stderr)
        self._records += records
        return records

    def result(self) -> Result:
        return Result(self._records)


def _title(record: dict[str, Any]) -> str:
    return f"{record['impl']} on {record['wl'].get('name', record['wl'])}"


def _print_profile(title: str, state: UserWorkload, name: str) -> None:
    from torch.profiler import ProfilerActivity, profile

    on_gpu, runner = state.device != "cpu", state.callable(name)
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as trace:
        runner.call(_PROFILED_CALLS)
    table = trace.key_averages().table(sort_by="cuda_time_total" if on_gpu else "cpu_time_total", row_limit=20)
    print(f"\nProfile of {_PROFILED_CALLS} calls: {title}\n{table}")


def run(
    workloads: Iterable[dict[str, Any]],
    *,
    jsonl: str | os.PathLike[str] = "bench.jsonl",
    reps: int = 10,
    warmup: int = 3,
    gen: Callable[[dict[str, Any]], Any],
    ref: Callable[[Any], Any],
    cmp: Callable[[Any, Any], Any],
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    profile_trace: bool = False,
    writes: int | Iterable[int] = (),
) -> Result:
    """Checks and times each added callable on each workload, and appends a record of that to `jsonl`.

    `gen(workload)` gives a tuple of arguments, `ref(arguments)` the right result, and `cmp(result, right)` a dict with
    "ok" or a bool, unless it asserts. A callable that fails or raises gets its record and the run goes on; an error in
    `gen` or `ref` ends it. `reps` counts samples, and `warmup` the untimed calls before them. `include` and `exclude`
    list names. The arguments that `ref` changes are results, and so are those whose positions `writes` has.
    """
    chosen, listed = _chosen(include, exclude), list(workloads)
    if not listed or not all(isinstance(workload, Mapping) for workload in listed):
        raise ValueError(f"expected workloads to be one dict or more, got {listed!r}")
    operation = Operation(gen, ref, cmp, [writes] if isinstance(writes, int) else list(writes))
    lab, tags = Run(jsonl, len(listed), reps, warmup), {name: _TAGS.get(name, {}) for name in chosen}
    for workload in listed:
        state = UserWorkload(workload, operation, chosen)
        for record in lab.benchmark(state, state.device, dict(workload), tags, _sizes(dict(workload), state)):
            if profile_trace and record["lat_ms"]:
                _print_profile(_title(record), state, record["impl"])
        # Its tensors make room for the next workload's.
        del state
    return lab.result()
