"""The Python side of the traits `UserWorkload` and `Callable`. The Rust lab schedules and times the calls."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._helpers import WORKLOAD
from ._inputs import GraphInputs, Inputs, gradient_leaves, holds_graph
from ._rule import Comparison, Expected
from ._runner import SEED_STEP, FatalError, Runner, fatal_errors, to_json
from ._tensors import cloned, is_float, is_tensor, is_torch, map_tensors, same_bits, share_memory, tensors, version
from ._verdicts import Checker, not_finite, repeats

#: The `cmp` for a written argument, if the user's expects a result of several tensors.
_ARGUMENT_CMP = Comparison("ref", 1e-3, 1e-3)


class Operation(NamedTuple):
    gen: Callable[[dict[str, Any]], Any]
    ref: Callable[[Any], Any]
    cmp: Callable[[Any, Any], Any]
    #: The positions of arguments that are results.
    writes: Sequence[int] = ()


class Reference(NamedTuple):
    result: Any
    #: The arguments that `ref` wrote, as it left them, by their paths.
    written: dict[str, Any]


def _device(inputs: Any) -> str:
    devices = {str(tensor.device) for tensor in filter(is_torch, tensors(inputs).values())} - {"cpu"}
    if len(devices) > 1 or not all(device.startswith("cuda") for device in devices):
        raise ValueError(f"expected gen's tensors on the CPU or one NVIDIA GPU, got {', '.join(sorted(devices))}")
    return devices.pop() if devices else "cpu"


def _call_for_gradients(function: Callable[..., Any], arguments: Sequence[Any], leaves: Sequence[Any]) -> Any:
    """Calls `function` with its leaves' gradients cleared. If it returns None, the new gradients are its result."""
    for leaf in leaves:
        leaf.grad = None
    result = function(*arguments)
    if result is None and (grads := tuple(leaf.grad for leaf in leaves if leaf.grad is not None)):
        return grads[0] if len(grads) == 1 else grads
    return result


def _is_all_of(part: Any, whole: Any) -> bool:
    return (
        share_memory(part, whole) and math.prod(part.shape) == math.prod(whole.shape) and _start(part) == _start(whole)
    )


def _start(tensor: Any) -> int:
    return int(tensor.data_ptr() if is_torch(tensor) else tensor.ctypes.data)


class UserWorkload:
    def __init__(
        self, workload: dict[str, Any], operation: Operation, callables: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._workload, self.operation, self._callables = workload, operation, callables
        self._drawn_from, self._refreshes = workload, 0
        values = operation.gen(workload)
        if not isinstance(values, (tuple, list)):
            raise TypeError(f"expected gen to return a tuple of arguments, got a {type(values).__name__}")
        if any(map(is_torch, tensors(values).values())):
            importlib.import_module("._guards", __package__)
        is_graph = holds_graph(values)
        self.inputs = GraphInputs(values, lambda: operation.gen(self._drawn_from)) if is_graph else Inputs(values)
        self.declared = [path for position in operation.writes for path in self._paths(values, position)]
        self._reference: Reference | None = self._call_reference(None)
        self._written = list(self._reference.written)
        self.inputs.written = {*self.declared, *self._written}
        self.device = _device([values, self._reference.result])
        with self._in_workload():
            self.work: dict[str, int] = getattr(operation.ref, "work", lambda inputs: {})(values)

    @staticmethod
    def _paths(values: Sequence[Any], position: Any) -> list[str]:
        is_valid = isinstance(position, int) and -len(values) <= position < len(values)
        if not is_valid or not tensors(values[position]):
            raise ValueError(
                f"expected writes to hold positions of tensors among {len(values)} arguments, got {position!r}"
            )
        return list(tensors(values[position], f"inputs[{position % len(values)}]"))

    @contextlib.contextmanager
    def _in_workload(self) -> Iterator[None]:
        token = WORKLOAD.set(self._workload)
        try:
            yield
        finally:
            WORKLOAD.reset(token)

    def _call_reference(self, written: Sequence[str] | None) -> Reference:
        """Calls `ref`. If `written` is None, it also finds which arguments `ref` writes."""
        ref, values = self.operation.ref, tensors(self.inputs.values, "inputs")
        is_pure = getattr(ref, "pure", None) is ref
        arguments = self.inputs.values if is_pure else self.inputs.copy()
        own = tensors(arguments, "inputs")
        versions = {path: version(tensor) for path, tensor in own.items()}
        with self._in_workload():
            result = _call_for_gradients(ref, [arguments], gradient_leaves(arguments))
        if written is None:
            moved = {path for path in own if version(own[path]) != versions[path]}
            written = [
                path for path in own if not is_pure and (path in moved or not same_bits(own[path], values[path]))
            ]
        given = next((tensor for tensor in values.values() if is_torch(tensor) and is_float(tensor)), None)
        for tensor in filter(is_torch, tensors(result).values()):
            if given is not None and is_float(tensor) and tensor.itemsize > given.itemsize:
                tensor.__dict__["_workload_type"] = given.dtype
        return Reference(result, {path: own[path] for path in written})

    def reference(self) -> Reference:
        """For fresh inputs it is computed after the callable has run, so that no stale memory holds the answer."""
        if self._reference is None:
            with fatal_errors():
                self._reference = self._call_reference(self._written)
        return self._reference

    @contextlib.contextmanager
    def large_values(self) -> Iterator[bool]:
        """Makes the inputs large within the block, if a helper knows how. Yields whether it did."""
        large = getattr(self.operation.ref, "large", None) or getattr(self.operation.cmp, "large", None)
        if large is None:
            yield False
            return
        self._reference = None
        try:
            with self.inputs.changed(large) as is_changed:
                yield is_changed
        finally:
            self._reference = None

    def copy_inputs(self, sets: int) -> None:
        with fatal_errors():
            self.inputs.make_sets(sets)

    def callable(self, name: str) -> Call:
        return Call(self, self._callables[name])

    def restore(self) -> str | None:
        return self.inputs.restore()

    def refresh(self) -> None:
        self._refreshes += 1
        self._reference = drawn = None
        # `gen` may not accept another seed.
        with contextlib.suppress(Exception):
            seeded = {**self._workload, "seed": int(self._workload.get("seed", 0)) + SEED_STEP * self._refreshes}
            drawn, self._drawn_from = self.operation.gen(seeded), seeded
        self.inputs.refresh(drawn)


class Call(Runner):
    def __init__(self, state: UserWorkload, function: Callable[..., Any]) -> None:
        super().__init__(state.device)
        self._host, self._inputs, self._function = state, state.inputs, function
        self._check, self._argument_check = Checker(state.operation.cmp), Checker(_ARGUMENT_CMP)
        #: The last result for each input set, kept so that successive calls write to different memory.
        self._results: dict[int, Any] = {}
        self._last = 0
        #: The results and the last set of the graph, and the generation of the inputs that it holds.
        self._captured: tuple[dict[int, Any], int, int] = ({}, 0, 0)

    def call(self, calls: int) -> None:
        sets, leaves = self._inputs.sets, self._inputs.gradient_leaves
        for at in self._inputs.order(calls):
            self._results[at], self._last = _call_for_gradients(self._function, sets[at], leaves[at]), at

    def forget_results(self) -> None:
        self._results = {}

    def capture(self, calls: int) -> None:
        if self._inputs.uncapturable:
            raise NotImplementedError(self._inputs.uncapturable)
        super().capture(calls)
        self._captured = dict(self._results), self._last, self._inputs.generation

    def replay(self) -> None:
        results, last, generation = self._captured
        if generation != self._inputs.generation:
            return self.call(1)
        self._graph.replay()
        self._results, self._last = dict(results), last

    def poison(self) -> None:
        self._inputs.poison(self._results.get(self._last))

    def _comparisons(self) -> Iterator[tuple[str, Any, Any, Checker]]:
        """Yields the name, the value, the reference and the checker of each result of the last call."""
        out, (right, written) = self._results[self._last], self._host.reference()
        own, values = (tensors(tree, "inputs") for tree in (self._inputs.sets[self._last], self._inputs.values))
        parts = list(tensors(right).values())
        # The arguments that `ref` returns, and those that `writes` names in place of what it returns.
        returned = {id(part): path for part in parts for path in written if _is_all_of(part, written[path])}
        named = [path for path in self._host.declared if path not in written]
        if [own[path].shape for path in named] != [part.shape for part in parts]:
            named = []
        places = dict(zip(map(id, parts), named, strict=False)) | returned
        in_arguments = None
        if parts and len(places) == len(parts):
            in_arguments = map_tensors(lambda part: own[places[id(part)]].reshape(part.shape), right)
        if out is None and in_arguments is not None:
            out = in_arguments
        if right is not None or not written:
            yield "out", out, right, self._check

        def is_checked(path: str) -> bool:
            return any(_is_all_of(part, own[path]) for part in tensors(out).values())

        if named and not all(map(is_checked, named)):
            yield named[0] if len(named) == 1 else "writes", in_arguments, right, self._check
        for path, wanted in written.items():
            # A callable that returns the result need not write it where `ref` does too.
            is_optional = path not in self._host.declared and same_bits(own[path], values[path])
            if path not in returned.values() or not (is_optional or is_checked(path)):
                checker = self._check if right is None or is_tensor(right) else self._argument_check
                yield path, own[path], wanted, checker

    def _verdict(self) -> dict[str, Any]:
        verdicts = [check.verdict(out, right, name) for name, out, right, check in self._comparisons()]
        failures = [failure for verdict in verdicts for failure in verdict["failures"]]
        return next((verdict for verdict in verdicts if not verdict["ok"]), verdicts[0]) | {"failures": failures}

    def verdict(self) -> str:
        return to_json(self._verdict())

    def _poisoned_call(self) -> Any:
        """Returns the result and the written arguments."""
        self.poison()
        self.forget_results()
        self.synchronize()
        self.call(1)
        self.synchronize()
        own = tensors(self._inputs.sets[self._last], "inputs")
        return self._results[self._last], [own[path] for path in sorted(self._inputs.written)]

    def _repeated(self) -> list[str]:
        checked = None
        for call in repeats():
            outcome = self._poisoned_call()
            if checked is None or not same_bits(outcome, checked):
                if failures := self._verdict()["failures"]:
                    return [f"in repeated call {call}, {failure}" for failure in failures]
                checked = cloned(outcome) if checked is None else checked
        return []

    def _on_large_values(self) -> list[str]:
        """Tolerances assume ordinary values, so without the accuracy rule this checks only that results are finite."""
        with self._host.large_values() as is_large:
            if not is_large:
                return []
            self._poisoned_call()
            try:
                parts = tensors(self._host.reference().result).values()
            except FatalError:
                # The user's reference cannot take such values.
                return []
            if isinstance(self._host.operation.cmp, Comparison) and parts and all(map(Expected.of, parts)):
                failures: list[str] = self._verdict()["failures"]
            else:
                failures = [
                    fault for name, out, right, _ in self._comparisons() for fault in not_finite(out, right, name)
                ]
            return [f"on large values, {failure}" for failure in failures]

    def stress(self) -> list[str]:
        return self._repeated() or self._on_large_values()
