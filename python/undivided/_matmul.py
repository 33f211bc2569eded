"""GEMMs, and the layers that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

from . import _native
from ._libraries import Library, check_before_folding, library_of, torch_ops, unfolded
from ._quantized import Quantized, is_fp8, scaled
from ._shapes import MAX_RANK, broadcast, matmul_shape
from ._types import Array

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
_ACTIVATIONS = get_args(Activation)


def ensure_activation(activation: object) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"expected activation to be one of {', '.join(_ACTIVATIONS)}, got {activation!r}")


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
    x: Array | Quantized,
    weight: Array | Quantized,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    residual: Array | None = None,
    precision: Literal["fp8"] | None = None,
    out: Array | None = None,
) -> Array:
    """`activation(x @ weight.T + bias) + residual` in one kernel, accumulated in float32. It has gradients.

    Args:
        x: (…, in), of float16, bfloat16 or float32.
        weight: (out, in), in the type of `x`. Either may be a `Quantized`, and there are then no gradients. The result
            has the other's type, or bfloat16 if both are.
        bias: (out), in the type of `x` or float32.
        activation: "gelu" is the exact one, and "gelu_tanh" GPT-2's.
        residual: Broadcasts to the result, and is in the type of `x` or float32. The result takes its type.
        precision: "fp8" quantizes `x` and `weight` unless they are, and computes both their gradients in FP8 too.
        out: As for `matmul`.
    """
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"expected activation to be None or one of {', '.join(_ACTIVATIONS)}, got {activation!r}")
    if precision is None and type(weight) is not Quantized and type(x) is not Quantized:
        result: Array = _linear(x, weight, bias, activation, residual, out)
    else:
        result = _in_fp8(scaled("x", x), scaled("weight", weight), None, bias, activation, residual, precision, out)
    return result


def gated_linear(
    x: Array | Quantized,
    gate_weight: Array | Quantized,
    up_weight: Array | Quantized,
    *,
    activation: Activation = "silu",
    precision: Literal["fp8"] | None = None,
    out: Array | None = None,
) -> Array:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`, with the gate in a GEMM's epilogue. It has gradients.

    Args:
        x: (…, in), of float16, bfloat16 or float32.
        gate_weight, up_weight: (out, in), in the type of `x`. They may be the halves of one tensor.
        activation: As for `linear`. "silu" gives SwiGLU, and "gelu" or "gelu_tanh" GeGLU.
        precision: As for `linear`, and so is a `Quantized`.
        out: As for `matmul`.
    """
    ensure_activation(activation)
    if precision is None and Quantized not in (type(x), type(gate_weight), type(up_weight)):
        result: Array = _gated_linear(x, gate_weight, up_weight, activation, out)
    else:
        operands = scaled("x", x), scaled("up_weight", up_weight), scaled("gate_weight", gate_weight)
        result = _in_fp8(*operands, None, activation, None, precision, out)
    return result


def linear_cross_entropy(
    x: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    out: Array | None = None,
) -> Array:
    """`F.cross_entropy` of the logits `x @ weight.T + bias`, in float32. It holds only a chunk of them at a time.

    It has gradients. For a mean or a sum, a call that records them also computes them, so use `torch.no_grad()` to
    evaluate.

    Args:
        x: (…, in), of float16, bfloat16 or float32.
        weight: (classes, in), in the type of `x`.
        target: (…), of int64. One that is neither a class nor `ignore_index` is an error on a CPU, and NaN on a GPU.
        bias: (classes), in the type of `x` or float32.
        ignore_index: Rows with this target have no loss and no gradient.
        reduction: A mean is over the rows that are not ignored. "none" gives the shape of `target`.
        label_smoothing: The share of the target distribution that is spread evenly over all classes.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        out: As for `matmul`.
    """
    library = library_of("x", x)
    for name, tensor in (("weight", weight), ("target", target), ("bias", x if bias is None else bias)):
        library.ensure_tensor(name, tensor)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"expected reduction to be one of mean, sum, none, got {reduction!r}")
    if isinstance(ignore_index, int) and not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"expected ignore_index to fit int64, got {ignore_index}")
    options = (ignore_index, reduction, label_smoothing, softcap)
    result: Array = _linear_cross_entropy(library, x, weight, target, bias, options, out)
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


def _linear(x: Any, weight: Any, bias: Any, activation: str | None, residual: Any, out: Any) -> Any:
    library = library_of("x", x)
    if x.ndim <= MAX_RANK and library.is_direct(x, weight, bias, residual, out):
        if residual is None:
            return _native.linear(library.FRAMEWORK, x, weight, bias, activation, out)
        return _native.fused_linear(library.FRAMEWORK, x, weight, activation, bias=bias, residual=residual, out=out)[0]
    library.ensure_tensor("weight", weight)
    if bias is not None:
        library.ensure_tensor("bias", bias)
    if residual is not None:
        library.ensure_tensor("residual", residual)
    if x.ndim > MAX_RANK:
        check_before_folding(library, out, x=x, weight=weight, bias=bias, residual=residual)
        return _as_one_matrix(
            library, x, weight, residual, out, lambda x, *rest: _linear(x, weight, bias, activation, *rest)
        )
    return torch_ops().linear(x, weight, bias, activation, out, residual)


def _as_one_matrix(library: Library, x: Any, weight: Any, residual: Any, out: Any, run: Callable[..., Any]) -> Any:
    """The result of `run(x, residual, out)`, which gets all rows on one axis."""
    rows, columns = math.prod(x.shape[:-1]), weight.shape[-2:-1]
    shape = [*x.shape[:-1], *columns]
    if residual is not None:
        if broadcast(residual.shape, shape) != shape:
            raise ValueError(f"expected residual of a shape that broadcasts to {shape}, got {list(residual.shape)}")
        residual = library.broadcast_to(residual, shape).reshape(rows, *columns)
    return unfolded(library, partial(run, x.reshape(rows, x.shape[-1]), residual), [rows, *columns], shape, out)


def _in_fp8(x: Any, weight: Any, gate: Any, bias: Any, activation: Any, residual: Any, precision: Any, out: Any) -> Any:
    library, quantizes = library_of("x", x.data), is_fp8(precision)
    for name, tensor in (("bias", bias), ("residual", residual)):
        library.ensure_tensor(name, x.data if tensor is None else tensor)

    def run(data: Any, residual: Any, out: Any) -> Any:
        return torch_ops().fp8_linear(x._replace(data=data), weight, gate, bias, activation, residual, out, quantizes)

    # Quantized copies hide an overlap from `_native`.
    if out is not None:
        check_before_folding(library, out, x=x.data, weight=weight.data, gate_weight=gate and gate.data)
    if x.data.ndim <= MAX_RANK or x.scale is not None:
        return run(x.data, residual, out)
    return _as_one_matrix(library, x.data, weight.data, residual, out, run)


def _gated_linear(x: Any, gate_weight: Any, up_weight: Any, activation: str, out: Any) -> Any:
    library = library_of("x", x)
    if x.ndim <= MAX_RANK and library.is_direct(x, gate_weight, up_weight, out):
        return _native.gated_linear(library.FRAMEWORK, x, gate_weight, up_weight, activation, False, out)[0]
    library.ensure_tensor("gate_weight", gate_weight)
    library.ensure_tensor("up_weight", up_weight)
    if x.ndim > MAX_RANK:
        check_before_folding(library, out, x=x, gate_weight=gate_weight, up_weight=up_weight)
        return _as_one_matrix(
            library,
            x,
            up_weight,
            None,
            out,
            lambda x, _, out: _gated_linear(x, gate_weight, up_weight, activation, out),
        )
    return torch_ops().gated_linear(x, gate_weight, up_weight, activation, out)


def _linear_cross_entropy(
    library: Library, x: Any, weight: Any, target: Any, bias: Any, options: tuple[int, str, float, Any], out: Any
) -> Any:
    if x.ndim == 0 or target.shape != x.shape[:-1]:
        raise ValueError(f"expected x of (…, in) and target of (…), got {list(x.shape)} and {list(target.shape)}")
    if x.ndim != 2:
        check_before_folding(library, out, x=x, weight=weight, target=target, bias=bias)
        rows, is_reduced = math.prod(target.shape), options[1] != "none"
        run = partial(
            _linear_cross_entropy, library, x.reshape(rows, x.shape[-1]), weight, target.reshape(rows), bias, options
        )
        return run(out) if is_reduced else unfolded(library, run, [rows], target.shape, out)
    if library.is_direct(x, weight, target, bias, out):
        return _native.linear_cross_entropy(library.FRAMEWORK, x, weight, target, bias, *options, out=out)[0]
    return torch_ops().linear_cross_entropy(x, weight, target, bias, *options, out)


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
