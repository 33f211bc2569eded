"""NumPy's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._shapes import check_out

if TYPE_CHECKING:
    from ._native import Description


def ensure_tensor(name: str, value: object) -> None:
    if not isinstance(value, np.ndarray) or hasattr(value, "mask"):
        raise TypeError(f"expected {name} to be a plain NumPy array, or all torch tensors, got {type(value).__name__}")


def _describe(name: str, array: Any) -> Description:
    ensure_tensor(name, array)
    if not (array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    strides = [stride // max(array.itemsize, 1) for stride in array.strides]
    return array, array.ctypes.data, array.dtype.name, array.shape, strides, None


def _empty(beside: object, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> object:
    outermost_first = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stored = np.empty([shape[axis] for axis in outermost_first], dtype)
    return stored.transpose([outermost_first.index(axis) for axis in range(len(shape))])


def _first_read_only(arrays: tuple[Any, ...]) -> int | None:
    return next((index for index, array in enumerate(arrays) if not array.flags.writeable), None)


FRAMEWORK = _native.Framework(_describe, _empty, _first_read_only)


def is_direct(*arrays: object) -> bool:
    return True


def is_concrete(*arrays: object) -> bool:
    return True


def draw_seed(beside: object) -> None:
    return None


def is_contiguous(array: Any) -> bool:
    return bool(array.flags.c_contiguous)


def broadcast_to(array: Any, shape: Sequence[int]) -> Any:
    return np.broadcast_to(array, shape)


def copy_into(out: Any, result: Any) -> Any:
    check_out(out, result)
    if not out.flags.writeable:
        raise ValueError("expected out to be writable, got a read-only array")
    out[...] = result
    return out


def outline(mask: Any) -> Any:
    shape = [1 if stride == 0 and size != 0 else size for size, stride in zip(mask.shape, mask.strides, strict=True)]
    return np.broadcast_to(np.False_, shape)
