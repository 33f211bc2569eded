"""GEMMs as operations. Their gradients are GEMMs too."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._shapes import broadcast, matmul_shape
from .._torch import FRAMEWORK, dtype_name, needs_gradient
from ._operation import Operation, autocast, dense_like
from ._rowwise import summed_to
from ._sharding import AXES, Arguments, Rule, elementwise


def matmul(a: Tensor, b: Tensor, out: Tensor | None) -> Any:
    return _MATMUL(*autocast(a, b)) if out is None else _MATMUL.into(out, a, b)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor | None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Any:
    """`residual + scale * activation(x @ weight.T + bias)`. Autocast leaves `residual` and `scale` as they are."""
    if out is None:
        x, weight, bias = autocast(x, weight, bias)
    # The gradient needs the pre-activations. Keeping them is cheaper than computing them again.
    keep = out is None and (needs_gradient(scale) or (activation is not None and needs_gradient(x, weight, bias)))
    if residual is None and scale is None and not keep:
        return _LINEAR(x, weight, bias, activation) if out is None else _LINEAR.into(out, x, weight, bias, activation)
    arguments = (x, weight, bias, activation, residual, scale, keep)
    return FUSED_LINEAR(*arguments)[0] if out is None else FUSED_LINEAR.into(out, *arguments)


def converted(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Any:
    """`x * scale` in `dtype`, rounded once."""
    return x if scale is None and x.dtype == dtype else _SCALE(x, scale, dtype)


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    """Of a linear layer, from the gradient of its pre-activations."""
    matrix, rows = weight[None] if weight.dim() == 1 else weight, math.prod(x.shape[:-1])
    return _gradient(grad.reshape(rows, matrix.shape[0]).mT, x.reshape(rows, x.shape[-1]), matrix).reshape(weight.shape)


def broadcast_gradient(grad: Tensor, operand: Tensor) -> Any:
    """Of an operand that was added to the result, as a bias is."""
    return converted(summed_to(grad, list(operand.shape)), operand.dtype)


def is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def fake_linear(x: Tensor, weight: Tensor, name: str = "weight") -> Tensor:
    return _fake(x, weight.t(), "x", f"{name}.T")


def ensure_capturable(name: str, tensor: Tensor | None, result: Tensor) -> None:
    """For fakes, `Problem::capturing`."""
    if tensor is None:
        return
    if tensor.dtype not in (result.dtype, torch.float32):
        raise TypeError(f"expected {name} to be {result.dtype} like x, or float32, got {tensor.dtype}")
    if broadcast(tensor.shape, result.shape) != list(result.shape):
        raise ValueError(
            f"expected {name} of a shape that broadcasts to {list(result.shape)}, got {list(tensor.shape)}"
        )


def _fake(a: Tensor, b: Tensor, a_name: str, b_name: str) -> Tensor:
    if a.dtype != b.dtype:
        raise TypeError(f"expected {b_name} to be {a.dtype} like {a_name}, got {b.dtype}")
    return a.new_empty(matmul_shape(a.shape, b.shape, a_name, b_name))


def _gradient(left: Tensor, right: Tensor, operand: Tensor) -> Any:
    """`left @ right`, summed over the axes along which `operand` broadcasts, and transposed in memory if that is."""
    if is_transposed(operand):
        return _gradient(right.mT, left.mT, operand.mT).mT
    rank = max(left.dim(), right.dim())
    left, right, padded = (x if x.dim() == rank else x[(None,) * (rank - x.dim())] for x in (left, right, operand))
    summed = [axis for axis in range(rank - 2) if padded.shape[axis] == 1 and left.shape[axis] != 1]
    if summed:
        # Those axes join K, so that they too are accumulated in float32.
        kept = [axis for axis in range(rank - 2) if axis not in summed]
        left = left.permute(*kept, -2, *summed, -1).flatten(len(kept) + 1)
        right = right.permute(*kept, *summed, -2, -1).flatten(len(kept), -2)
    return _MATMUL(left, right).reshape(operand.shape)


def _save_matmul(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_matmul(ctx: Any, grad: Tensor) -> tuple[Any, Any]:
    (a, b), (wants_a, wants_b) = ctx.saved_tensors, ctx.needs_input_grad
    right, grad = (b[:, None], grad[..., None]) if b.dim() == 1 else (b, grad)
    left, grad = (a[None], grad[..., None, :]) if a.dim() == 1 else (a, grad)
    return (
        _gradient(grad, right.mT, left).reshape(a.shape) if wants_a else None,
        _gradient(left.mT, grad, right).reshape(b.shape) if wants_b else None,
    )


def _fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    scale: Tensor | None,
    keep: bool,
    out: Tensor | None = None,
) -> Any:
    return _native.fused_linear(
        FRAMEWORK, x, weight, activation, bias=bias, scale=scale, residual=residual, second=keep, out=out
    )


def _fake_fused_linear(call: Arguments) -> Any:
    sums, residual = fake_linear(call["x"], call["weight"]), call["residual"]
    for name in ("bias", "scale", "residual"):
        ensure_capturable(name, call[name], sums)
    out = torch.empty_like(sums, dtype=None if residual is None else residual.dtype)
    return out, sums if call["keep"] else None


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, bias, ctx.activation, residual, scale, _ = (*inputs, None, None, None)[:7]
    sums = output[1] if isinstance(output, tuple) else None
    if sums is not None:
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, bias, scale, sums)
    # Its values may change before the backward pass.
    ctx.residual_shape, ctx.arguments = None if residual is None else list(residual.shape), len(inputs)


def _differentiate_linear(ctx: Any, grad: Tensor | None, *_unused: None) -> tuple[Any, ...]:
    (x, weight, bias, scale, sums), activation = ctx.saved_tensors, ctx.activation
    wants_x, wants_weight, wants_bias, _, wants_residual, wants_scale = (*ctx.needs_input_grad, *[False] * 4)[:6]
    gradients: list[Any] = [None] * ctx.arguments
    if grad is None:
        return tuple(gradients)
    # Only in a graph that was exported without gradients.
    if sums is None and (wants_scale or (activation is not None and (wants_x or wants_weight or wants_bias))):
        sums = _LINEAR(x, weight, bias, None)
    if wants_residual:
        gradients[4] = summed_to(grad, ctx.residual_shape)
    if wants_scale:
        activated = sums if activation is None else _ACTIVATE(sums, activation)
        gradients[5] = broadcast_gradient(converted(activated, x.dtype, grad), scale)
    if wants_x or wants_weight or wants_bias:
        grad = converted(grad, x.dtype, scale)
        grad = grad if activation is None else ACTIVATE_BACKWARD(grad, sums, activation)
        matrix = weight[None] if weight.dim() == 1 else weight
        rows = grad.reshape(math.prod(x.shape[:-1]), matrix.shape[0])
        gradients[0] = _MATMUL(rows, matrix).reshape(x.shape) if wants_x else None
        gradients[1] = weight_gradient(rows, x, weight) if wants_weight else None
        gradients[2] = broadcast_gradient(rows, bias) if wants_bias else None
    return tuple(gradients)


def _scale(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Any:
    return _native.elementwise(FRAMEWORK, x, dtype_name(dtype), None, scale=scale)[0]


def _save_scale(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype, ctx.is_scaled = inputs[0].dtype, inputs[1] is not None


def _differentiate_scale(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    if ctx.is_scaled:
        raise RuntimeError("undivided's scaled layers and losses have no second derivative")
    return converted(grad, ctx.dtype), None, None


def _save_activation(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    x, ctx.activation = inputs
    ctx.save_for_backward(x)


def _matmul_sharding(call: Arguments) -> Rule:
    a, b = call["a"].ndim, call["b"].ndim
    batch, rows, columns = AXES[: max(a, b, 2) - 2], "m" * (a > 1), "n" * (b > 1)
    return Rule({"a": f"{batch}{rows}k", "b": f"{batch}k{columns}"}, [batch + rows + columns], f"{batch}mnk")


def _linear_sharding(call: Arguments) -> Rule:
    rows, columns = AXES[: call["x"].ndim - 1], "n" * (call["weight"].ndim > 1)
    inputs = {"x": f"{rows}k", "weight": "nk", "bias": "n"}
    # An activation cannot be applied to partial sums.
    return Rule(inputs, [rows + columns], f"{rows}n" + "k" * (call["activation"] is None), partial={"bias": "k"})


def _fused_linear_sharding(call: Arguments) -> Rule:
    rule = _linear_sharding(call)
    (out,) = rule.outputs
    inputs = rule.inputs | {"residual": out or "", "scale": out or ""}
    return Rule(inputs, [out, out if call["keep"] else None], rule.letters.replace("k", ""))


_MATMUL = Operation(
    "matmul(Tensor a, Tensor b) -> Tensor",
    kernel=partial(_native.matmul, FRAMEWORK),
    fake=lambda call: _fake(call["a"], call["b"], "a", "b"),
    flops=lambda call, out: 2 * out.numel() * call["a"].shape[-1],
    sharding=_matmul_sharding,
    save=_save_matmul,
    backward=_differentiate_matmul,
)
_LINEAR = Operation(
    "linear(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor",
    kernel=partial(_native.linear, FRAMEWORK),
    fake=lambda call: fake_linear(call["x"], call["weight"]),
    flops=lambda call, out: 2 * out.numel() * call["x"].shape[-1],
    sharding=_linear_sharding,
    save=_save_linear,
    backward=_differentiate_linear,
)
FUSED_LINEAR = Operation(
    "fused_linear(Tensor x, Tensor weight, Tensor? bias, str? activation, Tensor? residual, Tensor? scale, bool keep)"
    " -> (Tensor, Tensor)",
    kernel=_fused_linear,
    fake=_fake_fused_linear,
    flops=lambda call, results: 2 * results[0].numel() * call["x"].shape[-1],
    sharding=_fused_linear_sharding,
    save=_save_linear,
    backward=_differentiate_linear,
)
_SCALE: Operation = Operation(
    "scale(Tensor x, Tensor? scale, ScalarType dtype) -> Tensor",
    kernel=_scale,
    fake=lambda call: call["x"].new_empty(call["x"].shape, dtype=call["dtype"]),
    flops=None,
    sharding=elementwise,
    save=_save_scale,
    backward=_differentiate_scale,
)
_ACTIVATE = Operation(
    "activation(Tensor sums, str name) -> Tensor",
    kernel=partial(_native.activate, FRAMEWORK),
    fake=lambda call: dense_like(call["sums"]),
    flops=None,
    sharding=elementwise,
    save=_save_activation,
    backward=lambda ctx, grad: (ACTIVATE_BACKWARD(grad, *ctx.saved_tensors, ctx.activation), None),
)
ACTIVATE_BACKWARD: Operation = Operation(
    "activation_backward(Tensor grad, Tensor sums, str name) -> Tensor",
    kernel=partial(_native.activate_backward, FRAMEWORK),
    fake=lambda call: dense_like(call["sums"]),
    flops=None,
    sharding=elementwise,
)
