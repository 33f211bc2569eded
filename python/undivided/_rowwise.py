"""Softmax and add."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any, Literal

from . import _native
from ._libraries import Library, check_before_folding, library_of, torch_ops, unfolded
from ._shapes import MAX_RANK, add_shape, padded
from ._types import Array


def softmax(
    x: Array, dim: int = -1, *, algorithm: Literal["row", "online"] | None = None, out: Array | None = None
) -> Array:
    """`exp(x)`, scaled to sum to one along `dim`. The result has the type and the stride order of `x`, and gradients.

    As in torch, a row that holds NaN or +∞, or nothing but −∞, comes out as NaN.

    Args:
        x: float16, bfloat16 or float32, with any strides.
        dim: The axis. A negative one counts from the end.
        algorithm: "row" gives each row to one CPU thread or GPU block. "online" takes a row in chunks, which can be
            spread over the device. Both take any length, and None picks by the shape.
        out: Takes the result, and is returned. It has the result's shape, type and device and any strides, and
            overlaps no input. A call with it takes no part in autograd or autocast.
    """
    if not (algorithm is None or algorithm in ("row", "online")):
        raise ValueError(f'expected algorithm to be "row", "online" or None, got {algorithm!r}')
    result: Array = _softmax(x, dim, False, algorithm, out)
    return result


def log_softmax(x: Array, dim: int = -1, *, out: Array | None = None) -> Array:
    """The logarithm of `softmax`, which stays accurate where that is tiny. The arguments are those of `softmax`."""
    result: Array = _softmax(x, dim, True, None, out)
    return result


def add(x: Array, y: Array, *, out: Array | None = None) -> Array:
    """`x + y`. It has gradients.

    Args:
        x, y: Both float16, bfloat16 or float32, with shapes that broadcast and any strides.
        out: As for `softmax`.
    """
    result: Array = _add(x, y, out)
    return result


def _softmax(x: Any, dim: int, log: bool, algorithm: str | None, out: Any) -> Any:
    library = library_of("x", x)
    rank = x.ndim or 1
    try:
        dim = operator.index(dim)
    except TypeError:
        raise TypeError(f"expected dim to be an integer, got {dim!r}") from None
    if not -rank <= dim < rank:
        raise ValueError(f"expected dim from {-rank} to {rank - 1} for shape {list(x.shape)}, got {dim}")
    if rank > MAX_RANK:
        check_before_folding(library, out, x=x)
        shape, dim = x.shape, dim % rank
        folded = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
        return unfolded(library, partial(_softmax, x.reshape(folded), 1, log, algorithm), folded, shape, out)
    if library.is_direct(x, out):
        return _native.softmax(library.FRAMEWORK, x, dim, log, algorithm, out)
    return torch_ops().softmax(x, dim, log, algorithm, out)


def _add(x: Any, y: Any, out: Any) -> Any:
    library = library_of("x", x)
    if type(y) is not type(x):
        library.ensure_tensor("y", y)
    if x.ndim > MAX_RANK or y.ndim > MAX_RANK:
        check_before_folding(library, out, x=x, y=y)
        shape = add_shape(x.shape, y.shape)
        x, y = _with_one_axis_fewer(library, shape, x, y)
        return unfolded(library, partial(_add, x, y), add_shape(x.shape, y.shape), shape, out)
    if library.is_direct(x, y, out):
        return _native.add(library.FRAMEWORK, x, y, out)
    return torch_ops().add(x, y, out)


def _with_one_axis_fewer(library: Library, shape: list[int], *operands: Any) -> list[Any]:
    """Merges two neighbouring axes, if possible such that no operand is broadcast along just one of them."""
    shapes = [padded(operand.shape, len(shape)) for operand in operands]
    pairs = [slice(axis, axis + 2) for axis in range(len(shape) - 1)]
    even = [pair for pair in pairs if all(own[pair] in ([1, 1], shape[pair]) for own in shapes)]
    pair, merged = (even or pairs)[0], []
    for operand, own in zip(operands, shapes, strict=True):
        if own[pair] not in ([1, 1], shape[pair]):
            own[pair] = shape[pair]
            operand = library.broadcast_to(operand, own)
        merged.append(operand.reshape([*own[: pair.start], math.prod(own[pair]), *own[pair.stop :]]))
    return merged
