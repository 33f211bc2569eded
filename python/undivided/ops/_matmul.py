"""GEMMs as operations. Their gradients are GEMMs too."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from torch import Tensor

from .. import _native
from .._shapes import matmul_shape
from .._torch import FRAMEWORK, needs_gradient
from ._operation import Operation, autocast, dense_like
from ._rowwise import summed_to
from ._sharding import AXES, Arguments, Rule, elementwise


def matmul(a: Tensor, b: Tensor, out: Tensor | None) -> Any:
    return _MATMUL(*autocast(a, b)) if out is None else _MATMUL.into(out, a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, out: Tensor | None) -> Any:
    if out is not None:
        return _LINEAR.into(out, x, weight, bias, activation)
    tensors = autocast(x, weight, bias)
    # The gradient needs the pre-activations. Keeping them is cheaper than computing them again.
    if activation is not None and needs_gradient(*tensors):
        return _ACTIVATE(_LINEAR(*tensors, None), activation)
    return _LINEAR(*tensors, activation)


def _fake(a: Tensor, b: Tensor, a_name: str, b_name: str) -> Tensor:
    if a.dtype != b.dtype:
        raise TypeError(f"expected {b_name} to be {a.dtype} like {a_name}, got {b.dtype}")
    return a.new_empty(matmul_shape(a.shape, b.shape, a_name, b_name))


def _gradient(left: Tensor, right: Tensor, operand: Tensor) -> Any:
    """`left @ right`, summed over the axes along which `operand` broadcasts, and transposed in memory if that is."""
    if operand.stride(-2) == 1 and operand.stride(-1) != 1:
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


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.activation = inputs[3]


def _differentiate_linear(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, weight, bias), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, (*ctx.needs_input_grad, False)[:3]
    # Only in a graph that was exported without gradients.
    if ctx.activation is not None:
        grad = _ACTIVATE_BACKWARD(grad, _LINEAR(x, weight, bias, None), ctx.activation)
    matrix, rows = weight[None] if weight.dim() == 1 else weight, math.prod(x.shape[:-1])
    grad = grad.reshape(rows, matrix.shape[0])
    return (
        _MATMUL(grad, matrix).reshape(x.shape) if wants_x else None,
        _gradient(grad.mT, x.reshape(rows, x.shape[-1]), matrix).reshape(weight.shape) if wants_weight else None,
        summed_to(grad, list(bias.shape)).to(bias.dtype) if wants_bias else None,
        None,
    )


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
    fake=lambda call: _fake(call["x"], call["weight"].t(), "x", "weight.T"),
    flops=lambda call, out: 2 * out.numel() * call["x"].shape[-1],
    sharding=_linear_sharding,
    save=_save_linear,
    backward=_differentiate_linear,
)
_ACTIVATE = Operation(
    "activation(Tensor sums, str name) -> Tensor",
    kernel=partial(_native.activate, FRAMEWORK),
    fake=lambda call: dense_like(call["sums"]),
    flops=None,
    sharding=elementwise,
    save=_save_activation,
    backward=lambda ctx, grad: (_ACTIVATE_BACKWARD(grad, *ctx.saved_tensors, ctx.activation), None),
)
_ACTIVATE_BACKWARD: Operation = Operation(
    "activation_backward(Tensor grad, Tensor sums, str name) -> Tensor",
    kernel=partial(_native.activate_backward, FRAMEWORK),
    fake=lambda call: dense_like(call["sums"]),
    flops=None,
    sharding=elementwise,
)
