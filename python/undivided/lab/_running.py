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
from ._hosting import Host, Operation, Stop, to_json
from ._tensors import is_float, tensors

Function = TypeVar("Function", bound=Callable[..., Any])

#: What `add` has registered, by name.
IMPLS: dict[str, Callable[..., Any]] = {}
_TAGS: dict[str, dict[str, Any]] = {}
_PROFILED_CALLS = 3


def add(name: str, fn: Function, tags: Mapping[str, Any] | None = None) -> Function:
    """Registers `fn` for later runs, in place of any other of that name, and returns it."""
    if not isinstance(name, str) or not callable(fn):
        raise TypeError(f"add got a {type(name).__name__} and a {type(fn).__name__}; a name and a callable would fit")
    IMPLS[name], _TAGS[name] = fn, dict(tags or {})
    return fn


@dataclass(frozen=True, repr=False)
class Result:
    """The records of one run. It is true if all of them passed."""

    records: list[dict[str, Any]]

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The records that were wrong, raised, or have a time that cannot be true."""
        return [record for record in self.records if not record["ok"] or record["warnings"]]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<{len(self.records) - len(self.failures)} passed, {len(self.failures)} failed>"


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
    raise ValueError(f"{name} is {value!r}; a whole number from {least} would fit")


def _work(workload: dict[str, Any], host: Host) -> dict[str, int]:
    """The workload may state it, or the reference's attribute `work`."""
    stated = getattr(host.operation.ref, "work", lambda inputs: {})(host.values) | workload
    amounts = {key: stated[key] for key in ("flops", "bytes") if isinstance(stated.get(key), (int, float))}
    if wrong := {key: amount for key, amount in amounts.items() if not 0 <= amount < 2**64}:
        raise ValueError(f"a workload has {wrong}; a number from 0 would fit")
    return {key: int(amount) for key, amount in amounts.items()}


def _description(workload: dict[str, Any], host: Host, names: Iterable[str]) -> str:
    threads = {"threads": torch.get_num_threads()} if (torch := sys.modules.get("torch")) else {}
    sizes = [tensor.itemsize for tensor in tensors(host.values).values() if is_float(tensor)]
    return to_json(
        {
            "workload": workload,
            "contenders": [(name, _TAGS.get(name, {})) for name in names],
            "versions": versions() | threads,
            "input_bytes": host.inputs.bytes(),
            "element_bytes": min(sizes, default=1),
            **_work(workload, host),
        }
    )


def _print_profile(title: str, host: Host, name: str) -> None:
    from torch.profiler import ProfilerActivity, profile

    on_gpu, guest = host.device != "cpu", host.guest(name)
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as trace:
        guest.run(_PROFILED_CALLS)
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
) -> Result:
    """Checks and times each added callable on each workload, and appends a record of that to `jsonl`.

    `gen(workload)` gives a tuple of arguments, `ref(arguments)` the right result, and `cmp(result, right)` a dict with
    "ok", or a bool. A callable that fails or raises gets its record and the run goes on; an error in `gen` or `ref`
    ends it. `reps` counts samples, and `warmup` the untimed calls before them. `include` and `exclude` list names.
    """
    chosen, listed = _chosen(include, exclude), list(workloads)
    if not listed or not all(isinstance(workload, Mapping) for workload in listed):
        raise ValueError(f"workloads is {listed!r}; one dict or more would fit")
    lab = _native.LabRun(os.fspath(jsonl), len(listed), _count("reps", reps, 1), _count("warmup", warmup, 0))
    records: list[dict[str, Any]] = []
    for workload in listed:
        host = Host(workload, Operation(gen, ref, cmp), chosen)
        try:
            lines = lab.race(host.device, host.stream(), _description(dict(workload), host, chosen), host)
        except Stop as stop:
            raise stop.error from stop.error.__cause__
        for record in map(json.loads, lines):
            records.append(record)
            title, raised = f"{record['impl']} on {workload.get('name', workload)}", record["err"]
            faults = (
                [f"{raised['type']}: {raised['msg']}"] if raised else record["corr"]["failures"] + record["warnings"]
            )
            if faults:
                print(f"{title}: {'; '.join(faults)}", file=sys.stderr)
            if profile_trace and record["lat_ms"]:
                _print_profile(title, host, record["impl"])
    return Result(records)
