"""NumPy's arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native

if TYPE_CHECKING:
    from ._native import Description


def _describe(name: str, array: object) -> Description:
    if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
        raise TypeError(f"{name} is of type {type(array).__name__}; plain NumPy arrays would fit, or all torch tensors")
    if not (array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    strides = [stride // max(array.itemsize, 1) for stride in array.strides]
    return array, array.ctypes.data, array.dtype.name, array.shape, strides, None


def _empty(beside: object, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> object:
    outermost_first = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stored = np.empty([shape[axis] for axis in outermost_first], dtype)
    return stored.transpose([outermost_first.index(axis) for axis in range(len(shape))])


FRAMEWORK = _native.Framework(_describe, _empty)


def is_direct(*arrays: object) -> bool:
    return True


def is_concrete(*arrays: object) -> bool:
    return True


def draw_seed(beside: object) -> None:
    return None


def announce_write(name: str, array: object) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only, but is to be written in place")


def outline(mask: Any) -> Any:
    shape = [1 if stride == 0 and size != 0 else size for size, stride in zip(mask.shape, mask.strides, strict=True)]
    return np.broadcast_to(np.False_, shape)
