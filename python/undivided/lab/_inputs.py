"""Copies of a workload's inputs, with the strides and the shared memory of the originals."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

from ._tensors import is_float, is_torch, leaves, mapped, tensors


def _memory(tensor: Any) -> Any:
    """All the bytes behind a torch tensor."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _layout(tensor: Any) -> tuple[object, ...]:
    if not is_torch(tensor):
        return tensor.shape, tensor.dtype
    return tensor.shape, tensor.dtype, tensor.stride(), tensor.storage_offset(), _memory(tensor).shape, tensor.device


def _same_bits(one: Any, other: Any) -> bool:
    return bool(_memory(one).equal(_memory(other)) if is_torch(one) else one.tobytes() == other.tobytes())


def _copied(tree: Any) -> Any:
    storages: dict[int, Any] = {}

    def copy(tensor: Any) -> Any:
        if not is_torch(tensor):
            return tensor.copy("K")
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        place = (storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.detach().new_empty(0).set_(*place).requires_grad_(tensor.requires_grad)

    return mapped(copy, tree)


def _overwrite(tensor: Any, values: Any) -> None:
    if not is_torch(tensor):
        tensor.shape, tensor[...] = values.shape, values
        return
    torch = sys.modules["torch"]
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


class Inputs:
    """The values that `gen` gave, which no callable sees, and the sets that callables take in turn."""

    def __init__(self, values: Any) -> None:
        self._first = self._values = values
        self._turn = 0
        self.sets: list[Any] = []
        self._addresses: set[int] = set()

    def copy(self) -> Any:
        return _copied(self._values)

    def make_sets(self, count: int) -> None:
        self.sets = [self.copy() for _ in range(count)]
        self._addresses = {
            tensor.untyped_storage().data_ptr() for tensor in filter(is_torch, tensors(self.sets).values())
        }

    def bytes(self) -> int:
        return sum(
            len(_memory(tensor)) if is_torch(tensor) else tensor.nbytes for tensor in tensors(self._values).values()
        )

    def _overwrite_sets(self) -> None:
        values = tensors(self._values).values()
        for inputs in self.sets:
            for tensor, right in zip(tensors(inputs).values(), values, strict=True):
                _overwrite(tensor, right)

    def restore(self) -> str | None:
        """Says where the first set has been changed, and puts all right."""
        pairs = zip(tensors(self.sets[0], "inputs").items(), tensors(self._values).values(), strict=True)
        changes = [
            f"it changed {name}{_first_change(tensor, right)}"
            for (name, tensor), right in pairs
            if _layout(tensor) != _layout(right) or not _same_bits(tensor, right)
        ]
        if changes:
            self._overwrite_sets()
        return "; ".join(changes) or None

    def _could_become(self, other: Any) -> bool:
        """Whether `other` differs, and only in the values of its tensors."""
        own, others = tensors(self._values), tensors(other)
        plain = [[repr(leaf) for path, leaf in leaves(tree, "") if path not in own] for tree in (self._values, other)]
        alike = own.keys() == others.keys() and all(_layout(own[path]) == _layout(others[path]) for path in own)
        return alike and plain[0] == plain[1] and not all(_same_bits(own[path], others[path]) for path in own)

    def refresh(self, drawn: Any) -> None:
        """Puts the values of `drawn` in every set, or if they will not do, the first ones shifted and halved."""
        self._turn += 1
        if not self._could_become(drawn):
            drawn = _copied(self._first)
            for tensor in filter(is_float, tensors(drawn).values()):
                _shifted(tensor, self._turn)
        self._values = drawn
        self._overwrite_sets()

    def poison(self, results: Any) -> None:
        """Spoils the tensors among `results`, but for those that are views of inputs."""
        for result in tensors(results).values():
            # One that is read-only, or that its maker has taken back, cannot be spoilt.
            with contextlib.suppress(RuntimeError, ValueError):
                spoilt = math.nan if is_float(result) else 113
                if not is_torch(result):
                    arrays = (array for array in tensors(self.sets).values() if not is_torch(array))
                    if not any(sys.modules["numpy"].may_share_memory(result, array) for array in arrays):
                        result.fill(spoilt)
                elif result.untyped_storage().data_ptr() not in self._addresses:
                    result.data.fill_(spoilt)
