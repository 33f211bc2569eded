"""RMSNorm, LayerNorm and RoPE."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, overload

from . import _native
from ._libraries import Library, check_before_folding, library_of, torch_ops, unfolded
from ._rotary import Rotary, rotary_options
from ._shapes import MAX_RANK, check_norm_shapes, padded
from ._types import Array, Layout

if TYPE_CHECKING:
    from ._native import NormOptions


@overload
def rms_norm(
    x: Array, weight: Array | None = None, *, eps: float = ..., residual: None = None, out: Array | None = None
) -> Array: ...
@overload
def rms_norm(x: Array, weight: Array | None = None, *, eps: float = ..., residual: Array) -> tuple[Array, Array]: ...
def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6, residual: Any = None, out: Any = None) -> Any:
    """`x / sqrt(mean(x²) + eps) · weight` over the last axis, in float32 and rounded once. It has gradients.

    Args:
        x: float16, bfloat16 or float32, with any strides. The result has its type and its stride order.
        weight: (columns), of any of those types. More axes broadcast to those of `x`, as in adaptive LayerNorm.
        eps: At least 0.
        residual: Like `x`. With it the result is `(norm(x + residual), x + residual)`, from one pass.
        out: As for `softmax`. It cannot go with a residual.
    """
    return _normalize(x, {"kind": "rms_norm", "eps": eps, "residual": residual, "weight": weight, "bias": None}, out)


@overload
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = ...,
    residual: None = None,
    out: Array | None = None,
) -> Array: ...
@overload
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = ..., residual: Array
) -> tuple[Array, Array]: ...
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, residual: Any = None, out: Any = None
) -> Any:
    """`rms_norm` of `x − mean(x)`, plus `bias`, which takes the same shapes and types as the weight."""
    return _normalize(x, {"kind": "layer_norm", "eps": eps, "residual": residual, "weight": weight, "bias": bias}, out)


def apply_rotary(
    x: Array,
    rotary: Rotary[Array],
    *,
    positions: Array | None = None,
    layout: Layout = "bshd",
    out: Array | None = None,
) -> Array:
    """Rotates queries or keys (RoPE), in float32 and rounded once. `x` has a gradient, and the tables have none.

    Args:
        x: (batch, tokens, heads, dim) or packed (tokens, heads, dim), with any strides. The result is like it.
        rotary: The tables.
        positions: int32 or int64, (tokens) or (batch, tokens). By default they count from 0. One that the tables lack
            is an error; on a GPU it makes that token NaN, and a later call raises the error.
        layout: "bhsd" has the heads before the tokens.
        out: As for `softmax`.
    """
    library = library_of("x", x)
    cos, sin, interleaved = rotary_options(rotary)
    options: NormOptions = {
        "cos": cos,
        "sin": sin,
        "interleaved": interleaved,
        "positions": positions,
        "layout": layout,
    }
    if library.is_direct(x, cos, sin, positions, out):
        rotated: Array = _native.norm(library.FRAMEWORK, x, options, out)[0]
    else:
        rotated = torch_ops().norm(x, options, out)[0]
    return rotated


def _normalize(x: Any, options: NormOptions, out: Any) -> Any:
    library, residual = library_of("x", x), options["residual"]
    if residual is not None and out is not None:
        raise ValueError("expected out=None with a residual, which gives two results, got an out")
    if x.ndim > MAX_RANK:
        return _normalize_folded(library, x, options, out)
    if library.is_direct(x, residual, options["weight"], options["bias"], out):
        results = _native.norm(library.FRAMEWORK, x, options, out)
    else:
        results = torch_ops().norm(x, options, out, autocasts=True)
    return results[0] if residual is None else tuple(results)


def _normalize_folded(library: Library, x: Any, options: NormOptions, out: Any) -> Any:
    """Merges the first axes into one."""
    others = {"residual": options["residual"], "weight": options["weight"], "bias": options["bias"]}
    for name, tensor in others.items():
        if tensor is not None:
            library.ensure_tensor(name, tensor)
    check_before_folding(library, out, x=x, **others)
    check_norm_shapes(x, **others)
    merged = x.ndim - MAX_RANK + 1
    folded = [math.prod(x.shape[:merged]), *x.shape[merged:]]

    def fold(tensor: Any) -> Any:
        if tensor is None:
            return None
        own = padded(tensor.shape, x.ndim)
        if own[:merged] == [1] * merged:
            return tensor.reshape(own[merged:])
        return library.broadcast_to(tensor, [*x.shape[:merged], *own[merged:]]).reshape([folded[0], *own[merged:]])

    options = {**options, "weight": fold(options["weight"]), "bias": fold(options["bias"])}
    if options["residual"] is None:
        return unfolded(library, lambda out: _normalize(x.reshape(folded), options, out), folded, x.shape, out)
    options["residual"] = options["residual"].reshape(folded)
    return tuple(result.reshape(x.shape) for result in _normalize(x.reshape(folded), options, None))
