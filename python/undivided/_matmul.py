"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from . import _native
from ._libraries import Library, check_before_reshaping, library_of
from ._rowwise import MOST_AXES, broadcast_to

Array = TypeVar("Array")
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


def matmul(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a @ b` with the shapes of `torch.matmul`, for two tensors of one float type. Sums are float32.

    Args:
        out: Takes the result, and is returned. It has the result's shape and type and any strides, and overlaps no
            input. It does not go with autograd.
    """
    result: Array = _matmul(a, b, out)
    return result


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    out: Array | None = None,
) -> Array:
    """`activation(x @ weight.T + bias)` in one kernel, for `x` (…, in) and `weight` (out, in).

    Args:
        bias: (out), in the type of `x` or float32.
        activation: "gelu" is the exact one, and "gelu_tanh" GPT-2's.
        out: As for `matmul`.
    """
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; None or one of {', '.join(_ACTIVATIONS)} would fit")
    result: Array = _linear(x, weight, bias, activation, out)
    return result


def _matmul(a: Any, b: Any, out: Any) -> Any:
    library = library_of("a", a)
    if type(b) is not type(a):
        _check_library(library, "a", "b", b)
    if out is not None:
        _check_out(library, "a", out)
    if a.ndim > MOST_AXES or b.ndim > MOST_AXES:
        check_before_reshaping(library, out, a=a, b=b)
        shape, (left, right) = product_shape(a.shape, b.shape), _with_one_batch_axis(a, b)
        if _is_contiguous(out) and list(out.shape) == shape:
            _matmul(left, right, out.reshape(product_shape(left.shape, right.shape)))
            return out
        return _filled(out, _matmul(left, right, None).reshape(shape))
    if library.is_direct(a, b) and (out is None or hasattr(out, "flags")):
        return _native.matmul(library.FRAMEWORK, a, b, out)
    from . import ops

    return ops.matmul(a, b, out)


def _linear(x: Any, weight: Any, bias: Any, activation: str | None, out: Any) -> Any:
    library = library_of("x", x)
    if out is not None:
        _check_out(library, "x", out)
    if x.ndim > MOST_AXES:
        check_before_reshaping(library, out, x=x, weight=weight, bias=bias)
        matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        if _is_contiguous(out) and out.shape[:-1] == x.shape[:-1]:
            _linear(matrix, weight, bias, activation, out.reshape(matrix.shape[0], out.shape[-1]))
            return out
        rows = _linear(matrix, weight, bias, activation, None)
        return _filled(out, rows.reshape(*x.shape[:-1], *rows.shape[1:]))
    if library.is_direct(x, weight, bias) and (out is None or hasattr(out, "flags")):
        return _native.linear(library.FRAMEWORK, x, weight, bias, activation, out)
    _check_library(library, "x", "weight", weight)
    if bias is not None:
        _check_library(library, "x", "bias", bias)
    from . import ops

    return ops.linear(x, weight, bias, activation, out)


def _check_library(library: Library, first: str, name: str, tensor: object) -> None:
    if library_of(name, tensor) is not library:
        raise TypeError(f"{name} is of type {type(tensor).__name__}; it must be of the same library as {first}")


def _check_out(library: Library, first: str, out: Any) -> None:
    _check_library(library, first, "out", out)
    if hasattr(out, "flags") and not out.flags.writeable:
        raise ValueError("out is read-only; a writable array would fit")


def _is_contiguous(out: Any) -> bool:
    """Whether `reshape` is sure to give a view."""
    return out is not None and bool(out.flags.c_contiguous if hasattr(out, "flags") else out.is_contiguous())


def product_shape(a: Sequence[int], b: Sequence[int], names: Sequence[str] = ("a", "b")) -> list[int]:
    """The shape of the product of two shapes, where `_native` cannot be asked."""
    shapes = f"{names[0]} has shape {list(a)} and {names[1]} has {list(b)}"
    if not (a and b):
        raise ValueError(f"{shapes}; each must have at least one axis")
    if a[-1] != b[-min(len(b), 2)]:
        raise ValueError(f"the inner sizes differ: {shapes}")
    axes = max(len(a), len(b)) - 2
    pairs = list(zip(*([1] * (axes - len(shape[:-2])) + list(shape[:-2]) for shape in (a, b)), strict=True))
    if any(one != 1 and other != 1 and one != other for one, other in pairs):
        raise ValueError(f"the batches do not broadcast: {shapes}")
    return [*(other if one == 1 else one for one, other in pairs), *a[-2:-1], *b[1:][-1:]]


def _with_one_batch_axis(a: Any, b: Any) -> list[Any]:
    """An operand that broadcasts along only some axes is copied."""
    matrices = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = product_shape(matrices[0].shape, matrices[1].shape)[:-2]
    return [
        operand.reshape(operand.shape[-2:])
        if math.prod(operand.shape[:-2]) == 1
        else broadcast_to(operand, [*batch, *operand.shape[-2:]]).reshape(math.prod(batch), *operand.shape[-2:])
        for operand in matrices
    ]


def _filled(out: Any, result: Any) -> Any:
    if out is None:
        return result
    if hasattr(result, "requires_grad"):
        from . import ops

        return ops.copy_product(result, out)
    check_like(out, result)
    out[...] = result
    return out


def check_like(out: Any, result: Any) -> None:
    if out.dtype != result.dtype:
        raise TypeError(f"out is {out.dtype}; it must be {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(result.shape)}")
