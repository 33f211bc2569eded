"""Copies of a workload's inputs, with the strides and the shared memory of the originals."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from ._tensors import is_float, is_torch, leaves, map_tensors, poison, same_bits, share_memory, tensors

if TYPE_CHECKING:
    from ._guards import GuardedStorage


def _memory(tensor: Any) -> Any:
    from ._guards import memory

    return memory(tensor)


def _layout(tensor: Any) -> tuple[object, ...]:
    if not is_torch(tensor):
        return tensor.shape, tensor.dtype
    return tensor.shape, tensor.dtype, tensor.stride(), tensor.storage_offset(), _memory(tensor).shape, tensor.device


def _copied(tree: Any) -> tuple[Any, dict[int, GuardedStorage]]:
    """Returns the copy, and its guarded storages by address."""
    zones: dict[int, GuardedStorage] = {}

    def copy(tensor: Any) -> Any:
        if not is_torch(tensor):
            return tensor.copy("K")
        from ._guards import INPUT_BYTE, GuardedStorage

        if not len(_memory(tensor)):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if (address := tensor.untyped_storage().data_ptr()) not in zones:
            zones[address] = GuardedStorage(tensor, INPUT_BYTE)
            zones[address].inside.copy_(_memory(tensor))
        return zones[address].laid_out_as(tensor).requires_grad_(tensor.requires_grad)

    return map_tensors(copy, tree), {zone.inside.data_ptr(): zone for zone in zones.values()}


def _overwrite(tensor: Any, values: Any) -> None:
    if not is_torch(tensor):
        tensor.shape, tensor[...] = values.shape, values
        return
    torch = sys.modules["torch"]
    if _layout(tensor) != _layout(values):
        with torch.no_grad():
            tensor.as_strided_(values.shape, values.stride(), values.storage_offset())
    _memory(tensor)[: len(_memory(values))].copy_(_memory(values))
    torch.autograd.graph.increment_version(tensor)


def _first_change(tensor: Any, right: Any) -> str:
    if _layout(tensor) != _layout(right):
        return ", in its shape or strides"
    # Not every type can be compared, and a change of bits may be none of value.
    with contextlib.suppress(RuntimeError, IndexError):
        changed = (tensor != right) & ((tensor == tensor) | (right == right))
        library = sys.modules["torch" if is_torch(tensor) else "numpy"]
        return f", first at {library.argwhere(changed)[0].tolist()}"
    return ""


def _shifted(tensor: Any, places: int) -> None:
    """Gives a float tensor other values of the same kind."""
    if is_torch(tensor) and tensor.element_size() > 1 and len(_memory(tensor)) % tensor.element_size() == 0:
        elements = _memory(tensor).view(tensor.dtype)
        elements.copy_(elements.roll(places) / 2)
    elif not is_torch(tensor):
        tensor[...] = sys.modules["numpy"].roll(tensor, places) / 2


def _objects(tree: Any) -> dict[str, Any]:
    """The leaves that are not tensors."""
    own = tensors(tree)
    return {path: leaf for path, leaf in leaves(tree, "") if path not in own}


def _are_same(one: Any, other: Any) -> bool:
    is_plain = isinstance(one, (int, float, str, bytes)) or type(one).__name__ == "device"
    return one is other or (is_plain and type(one) is type(other) and one == other)


def parameters(tree: Any) -> Iterator[Any]:
    """The parameters of the modules in the tree."""
    module = getattr(getattr(sys.modules.get("torch"), "nn", None), "Module", ())
    return (weight for leaf in _objects(tree).values() if isinstance(leaf, module) for weight in leaf.parameters())


def gradient_leaves(tree: Any) -> list[Any]:
    """The tensors whose `grad` a backward pass adds to."""
    candidates = [*filter(is_torch, tensors(tree).values()), *parameters(tree)]
    return [tensor for tensor in candidates if tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad)]


def holds_graph(tree: Any) -> bool:
    """Whether autograd leads from one of its tensors to another. Copies would lose that."""
    given = [*filter(is_torch, tensors(tree).values()), *parameters(tree)]
    ends = [tensor.grad_fn for tensor in given if tensor.grad_fn]
    waiting, seen = [node for end in ends for node, _ in end.next_functions], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        if node in ends or any(getattr(node, "variable", None) is tensor for tensor in given):
            return True
        seen.add(node)
        waiting.extend(earlier for earlier, _ in node.next_functions)
    return False


class Inputs:
    """The values from `gen`, which no callable sees, and the input sets that calls cycle through."""

    #: Why a CUDA graph cannot hold calls on them, if so.
    uncapturable: str | None = None

    def __init__(self, values: Any) -> None:
        #: `_base` is the latest result of `gen`.
        self._base = self.values = values
        self._refreshes = 0
        self.sets: list[Any] = []
        #: For each set.
        self.gradient_leaves: list[list[Any]] = []
        #: The paths of the tensors that calls may change.
        self.written: Collection[str] = ()
        #: Counts replacements of the sets' other objects, such as modules. Each makes earlier graphs stale.
        self.generation = 0
        self._zones: dict[int, GuardedStorage] = {}

    def copy(self) -> Any:
        return _copied(self.values)[0]

    def _use(self, sets: list[Any]) -> None:
        self.sets, self.gradient_leaves = sets, [gradient_leaves(inputs) for inputs in sets]

    def make_sets(self, count: int) -> None:
        first, self._zones = _copied(self.values)
        self._use([first, *(self.copy() for _ in range(count - 1 + bool(self.written)))])

    def order(self, calls: int) -> list[int]:
        """The set of each call. If calls write their inputs, the last one, which is checked, has a set to itself."""
        if self.written and len(self.sets) > 1:
            return [1 + call % (len(self.sets) - 1) for call in range(calls - 1)] + [0] * (calls > 0)
        return [call % len(self.sets) for call in range(calls)]

    def bytes(self) -> int:
        return sum(len(_memory(x)) if is_torch(x) else x.nbytes for x in tensors(self.values).values())

    def _overwrite_sets(self) -> None:
        values = tensors(self.values).values()
        for inputs in self.sets:
            for tensor, right in zip(tensors(inputs).values(), values, strict=True):
                _overwrite(tensor, right)

    def _changes(self) -> Iterator[str]:
        own, values = tensors(self.sets[0], "inputs"), tensors(self.values, "inputs")
        for path, tensor in own.items():
            zone = self._zones.get(tensor.untyped_storage().data_ptr()) if is_torch(tensor) else None
            if overrun := zone and zone.overrun():
                yield f"it wrote into a guard zone, {overrun} of {path}"
            if path in self.written:
                continue
            # The gaps between a tensor's elements must stay too, unless a result lies there.
            is_alone = is_torch(tensor) and not any(share_memory(tensor, own[other]) for other in self.written)
            pair = [_memory(x) if is_alone else x for x in (tensor, values[path])]
            if _layout(tensor) != _layout(values[path]) or not same_bits(*pair):
                yield f"it changed {path}{_first_change(tensor, values[path])}"

    def restore(self) -> str | None:
        """Describes any change to the first set, and restores all sets."""
        changes = "; ".join(self._changes())
        if changes:
            self._overwrite_sets()
        return changes or None

    def _is_alike(self, other: Any) -> bool:
        """Whether the tensors of `other` would fit in the sets."""
        own, others = tensors(self.values), tensors(other)
        alike = own.keys() == others.keys() and all(_layout(own[path]) == _layout(others[path]) for path in own)
        return alike and _objects(self.values).keys() == _objects(other).keys()

    def refresh(self, drawn: Any) -> None:
        """Copies `drawn` into every set. If it is unchanged or has other shapes, rolls and halves the old values."""
        self._refreshes += 1
        if self._is_alike(drawn) and not same_bits(*(list(tensors(tree).values()) for tree in (drawn, self._base))):
            self._base = drawn
        else:
            drawn, weights = _copied(self._base)[0], list(parameters(self._base))
            for tensor, original in zip(tensors(drawn).values(), tensors(self._base).values(), strict=True):
                # A module is not copied, and a weight that comes beside it must stay its own.
                if is_float(tensor) and not any(share_memory(original, weight) for weight in weights):
                    _shifted(tensor, self._refreshes)
        if not all(map(_are_same, _objects(self.values).values(), _objects(drawn).values())):
            self.generation += 1
            places = (iter(tensors(inputs).values()) for inputs in self.sets)
            self._use([map_tensors(lambda _, own=own: next(own), drawn) for own in places])  # type: ignore[misc]
        self.values = drawn
        self._overwrite_sets()

    @contextlib.contextmanager
    def changed(self, change: Callable[[Any], object]) -> Iterator[bool]:
        """Within the block, all sets hold what `change` makes of them in place. Yields whether it could."""
        before, values = self.values, self.copy()
        try:
            change(values)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            # A helper's `cmp` may serve another operation than its own.
            yield False
            return
        self.values = values
        self._overwrite_sets()
        try:
            yield True
        finally:
            self.values = before
            self._overwrite_sets()

    def poison(self, results: Any) -> None:
        """Poisons `results`, except views of inputs, and resets the written inputs."""
        given = [*tensors(self.sets).values(), *parameters(self.values)]
        for result in tensors(results).values():
            if not any(share_memory(result, tensor) for tensor in given):
                poison(result)
        own, values = tensors(self.sets[0], "inputs"), tensors(self.values, "inputs")
        for path in self.written:
            _overwrite(own[path], values[path])


class GraphInputs(Inputs):
    """Inputs that hold an autograd graph. Callables get the originals, and the values are a copy to check them by."""

    uncapturable = "its autograd graph was made on another stream"

    def __init__(self, given: Any, again: Callable[[], Any]) -> None:
        super().__init__(_copied(given)[0])
        self._given, self._again = given, again

    def copy(self) -> Any:
        """A graph of its own if `gen` repeats itself, since the reference may free the one that it gets."""
        other = self._again()
        is_same = same_bits(*(list(tensors(tree).values()) for tree in (other, self._given)))
        return other if is_same else self._given

    def make_sets(self, count: int) -> None:
        self._use([self._given])

    def _overwrite_sets(self) -> None:
        # Autograd refuses a saved tensor whose version has moved, so only the bytes are put back.
        for tensor, right in zip(tensors(self._given).values(), tensors(self.values).values(), strict=True):
            if is_torch(tensor):
                _memory(tensor).copy_(_memory(right))
            else:
                tensor[...] = right

    def refresh(self, drawn: Any) -> None:
        if drawn is not None:
            self._given, self.values = drawn, _copied(drawn)[0]
            self._use([drawn])

    @contextlib.contextmanager
    def changed(self, change: Callable[[Any], object]) -> Iterator[bool]:
        yield False
