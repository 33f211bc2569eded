"""Softmax and add."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal, TypeVar

from . import _native
from ._libraries import check_before_reshaping, library_of

Array = TypeVar("Array")
# `MAX_RANK`.
MOST_AXES = 4


def softmax(x: Array, dim: int = -1, *, algorithm: Literal["row", "online"] | None = None) -> Array:
    """`exp(x)`, scaled to sum to one along `dim`. The result has the type and the stride order of `x`.

    As in torch, a row that holds NaN or +∞, or nothing but −∞, comes out as NaN.

    Args:
        algorithm: "row" gives each row to one CPU thread or GPU block. "online" takes a row in pieces, which can be
            spread over the device. Both take any length, and None picks by the shape.
    """
    if not (algorithm is None or algorithm in ("row", "online")):
        raise ValueError(f'algorithm is {algorithm!r}; "row", "online" or None would fit')
    out: Array = _softmax(x, dim, False, algorithm)
    return out


def log_softmax(x: Array, dim: int = -1) -> Array:
    """The logarithm of `softmax`, which stays accurate where that is tiny."""
    out: Array = _softmax(x, dim, True, None)
    return out


def add(x: Array, y: Array) -> Array:
    """`x + y`, for two tensors of one float type whose shapes broadcast."""
    out: Array = _add(x, y)
    return out


def _softmax(x: Any, dim: int, log: bool, algorithm: str | None) -> Any:
    library = library_of("x", x)
    rank = x.ndim or 1
    try:
        dim = operator.index(dim)
    except TypeError:
        raise TypeError(f"dim is {dim!r}; an integer would fit") from None
    if not -rank <= dim < rank:
        raise ValueError(f"dim is {dim}; shape {list(x.shape)} takes {-rank} to {rank - 1}")
    if rank > MOST_AXES:
        check_before_reshaping(library, x=x)
        shape, dim = x.shape, dim % rank
        folded = x.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
        return _softmax(folded, 1, log, algorithm).reshape(shape)
    if library.is_direct(x):
        return _native.softmax(library.FRAMEWORK, x, dim, log, algorithm)
    from . import ops

    return ops.softmax(x, dim, log, algorithm)


def _add(x: Any, y: Any) -> Any:
    library = library_of("x", x)
    if type(y) is not type(x) and library_of("y", y) is not library:
        raise TypeError(f"y is of type {type(y).__name__} but x of {type(x).__name__}; they must be of one library")
    if x.ndim > MOST_AXES or y.ndim > MOST_AXES:
        check_before_reshaping(library, x=x, y=y)
        return _add_with_fewer_axes(x, y)
    if library.is_direct(x, y):
        return _native.add(library.FRAMEWORK, x, y)
    from . import ops

    return ops.add(x, y)


def broadcast_shape(x: Any, y: Any) -> list[int]:
    shapes = _padded_shapes(x, y)
    if any(one != 1 and other != 1 and one != other for one, other in zip(*shapes, strict=True)):
        raise ValueError(
            f"x has shape {list(x.shape)} and y has {list(y.shape)}; "
            "counted from the end, each two extents must be equal or one of them 1"
        )
    return [other if one == 1 else one for one, other in zip(*shapes, strict=True)]


def _padded_shapes(x: Any, y: Any) -> list[list[int]]:
    return [[1] * (max(x.ndim, y.ndim) - operand.ndim) + list(operand.shape) for operand in (x, y)]


def _add_with_fewer_axes(x: Any, y: Any) -> Any:
    """Merges two neighbouring axes, if possible such that no operand is broadcast along just one of them."""
    shape, shapes = broadcast_shape(x, y), _padded_shapes(x, y)
    pairs = [slice(axis, axis + 2) for axis in range(len(shape) - 1)]
    even = [pair for pair in pairs if all(own[pair] in ([1, 1], shape[pair]) for own in shapes)]
    pair, merged = (even or pairs)[0], []
    for operand, own in zip((x, y), shapes, strict=True):
        if own[pair] not in ([1, 1], shape[pair]):
            own[pair] = shape[pair]
            operand = broadcast_to(operand, own)
        merged.append(operand.reshape([*own[: pair.start], math.prod(own[pair]), *own[pair.stop :]]))
    return _add(*merged).reshape(shape)


def broadcast_to(operand: Any, shape: list[int]) -> Any:
    if hasattr(operand, "broadcast_to"):
        return operand.broadcast_to(shape)
    import numpy as np

    return np.broadcast_to(operand, shape)
