"""Utilities for nested tuples, lists and dicts of torch tensors and NumPy arrays."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: Any) -> bool:
    """Whether it is a plain, strided, numeric tensor or array."""
    if is_torch(value):
        torch = sys.modules["torch"]
        return (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.layout == torch.strided
            and not value.is_quantized
        )
    is_array = isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return is_array and value.dtype.kind in "biufc"


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex() if is_torch(tensor) else tensor.dtype.kind in "fc")


def leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields each leaf of the tree with its path."""
    if isinstance(tree, (tuple, list, dict)):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(branch, f"{name}[{key!r}]")
    else:
        yield name, tree


def tensors(tree: Any, name: str = "") -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves(tree, name) if is_tensor(leaf)}


def map_tensors(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree with each tensor changed."""
    if isinstance(tree, dict):
        changed = tree.copy()
        changed.update({key: map_tensors(change, branch) for key, branch in tree.items()})
        return changed
    if isinstance(tree, (tuple, list)):
        branches = [map_tensors(change, branch) for branch in tree]
        rebuilt = type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
        getattr(rebuilt, "__dict__", {}).update(getattr(tree, "__dict__", {}))
        return rebuilt
    return change(tree) if is_tensor(tree) else tree


def filled_like(tensor: Any, value: float) -> Any:
    """An integer tensor has no NaN, and keeps its own values in place of that."""
    if math.isnan(value) and not is_float(tensor):
        return tensor
    return sys.modules["torch" if is_torch(tensor) else "numpy"].full_like(tensor, value)


def with_numbers(tree: Any, name: str = "out") -> dict[str, Any]:
    """The tensors, and the plain numbers too."""
    kinds = (int, float, getattr(sys.modules.get("numpy"), "number", float))
    return {path: leaf for path, leaf in leaves(tree, name) if is_tensor(leaf) or isinstance(leaf, kinds)}


def cloned(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone() if is_torch(tensor) else tensor.copy(), tree)


def version(tensor: Any) -> int | None:
    """torch's version counter, which arrays and inference tensors don't have."""
    return tensor._version if is_torch(tensor) and not tensor.is_inference() else None


def _element_bytes(tensor: Any) -> Any:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8)


def same_bits(one: Any, other: Any) -> bool:
    """Whether two trees hold the same elements and numbers. Any other object is only the same as itself."""

    def same(one: Any, other: Any) -> bool:
        if not is_tensor(one) or type(one) is not type(other):
            return one is other or (isinstance(one, (int, float)) and type(one) is type(other) and one == other)
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not is_torch(one):
            return bool(one.tobytes() == other.tobytes())
        return bool(one.device == other.device and _element_bytes(one).equal(_element_bytes(other)))

    own, others = dict(leaves(one, "")), dict(leaves(other, ""))
    return own.keys() == others.keys() and all(same(own[path], others[path]) for path in own)


def share_memory(one: Any, other: Any) -> bool:
    if is_torch(one) != is_torch(other):
        return False
    if is_torch(one):
        return bool(one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr() != 0)
    return bool(sys.modules["numpy"].may_share_memory(one, other))


def poison(tensor: Any) -> None:
    """Overwrites a result with wrong values, unless it is read-only or has been freed."""
    with contextlib.suppress(RuntimeError, ValueError):
        (tensor.data.fill_ if is_torch(tensor) else tensor.fill)(math.nan if is_float(tensor) else 113)
