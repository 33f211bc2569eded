"""GEMMs."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

from . import _native
from ._libraries import Library, check_before_folding, library_of, torch_ops, unfolded
from ._shapes import MAX_RANK, matmul_shape
from ._types import Array

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


def matmul(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a @ b` with the shapes of `torch.matmul`, accumulated in float32. It has gradients.

    Args:
        a, b: Both float16, bfloat16 or float32, with any strides.
        out: Takes the result, and is returned. It has the result's shape, type and device and any strides, and
            overlaps no input. A call with it takes no part in autograd or autocast.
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
    """`activation(x @ weight.T + bias)` in one kernel, accumulated in float32. It has gradients.

    Args:
        x: (…, in), of float16, bfloat16 or float32.
        weight: (out, in), in the type of `x`.
        bias: (out), in the type of `x` or float32.
        activation: "gelu" is the exact one, and "gelu_tanh" GPT-2's.
        out: As for `matmul`.
    """
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"expected activation to be None or one of {', '.join(_ACTIVATIONS)}, got {activation!r}")
    result: Array = _linear(x, weight, bias, activation, out)
    return result


def _matmul(a: Any, b: Any, out: Any) -> Any:
    library = library_of("a", a)
    if type(b) is not type(a):
        library.ensure_tensor("b", b)
    if a.ndim > MAX_RANK or b.ndim > MAX_RANK:
        check_before_folding(library, out, a=a, b=b)
        shape, (left, right) = matmul_shape(a.shape, b.shape), _with_one_batch_axis(library, a, b)
        return unfolded(library, partial(_matmul, left, right), matmul_shape(left.shape, right.shape), shape, out)
    if library.is_direct(a, b, out):
        return _native.matmul(library.FRAMEWORK, a, b, out)
    return torch_ops().matmul(a, b, out)


def _linear(x: Any, weight: Any, bias: Any, activation: str | None, out: Any) -> Any:
    library = library_of("x", x)
    if x.ndim <= MAX_RANK and library.is_direct(x, weight, bias, out):
        return _native.linear(library.FRAMEWORK, x, weight, bias, activation, out)
    library.ensure_tensor("weight", weight)
    if bias is not None:
        library.ensure_tensor("bias", bias)
    if x.ndim > MAX_RANK:
        check_before_folding(library, out, x=x, weight=weight, bias=bias)
        rows, columns = math.prod(x.shape[:-1]), weight.shape[-2:-1]
        run = partial(_linear, x.reshape(rows, x.shape[-1]), weight, bias, activation)
        return unfolded(library, run, [rows, *columns], [*x.shape[:-1], *columns], out)
    return torch_ops().linear(x, weight, bias, activation, out)


def _with_one_batch_axis(library: Library, a: Any, b: Any) -> list[Any]:
    """An operand that broadcasts along only some axes is copied."""
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = matmul_shape(left.shape, right.shape)[:-2]
    return [
        x.reshape(x.shape[-2:])
        if math.prod(x.shape[:-2]) == 1
        else library.broadcast_to(x, [*batch, *x.shape[-2:]]).reshape(math.prod(batch), *x.shape[-2:])
        for x in (left, right)
    ]
