"""Matrix products as operations. Their gradients are matrix products too."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _native
from .._matmul import check_like, product_shape
from .._torch import FRAMEWORK
from ._operation import Operation, autocast, dense_like, is_dispatched
from ._rowwise import summed_to


def matmul(a: Tensor, b: Tensor, out: Tensor | None) -> Any:
    return _MATMUL(*autocast(a, b)) if out is None else _into(out, _MATMUL, _native.matmul, a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, out: Tensor | None) -> Any:
    if out is not None:
        return _into(out, _LINEAR, _native.linear, x, weight, bias, activation)
    tensors = autocast(x, weight, bias)
    # The gradient needs the sums from before the activation. Keeping them is cheaper than finding them again.
    if activation is not None and _is_recorded(*tensors):
        return _ACTIVATE(_LINEAR(*tensors, None), activation)
    return _LINEAR(*tensors, activation)


def copy_product(result: Tensor, out: Tensor) -> Tensor:
    _refuse_gradients(result, out)
    check_like(out, result)
    if out.device != result.device:
        raise ValueError(f"out is on {out.device} but the inputs are on {result.device}; they must agree")
    return out.copy_(result)


def _into(out: Tensor, operation: Operation, native: Callable[..., Any], *arguments: Any) -> Tensor:
    """As in torch, a call with `out` takes part in neither autograd nor autocast."""
    _refuse_gradients(out, *arguments)
    if is_dispatched((out, *arguments)):
        return copy_product(operation(*arguments), out)
    native(FRAMEWORK, *arguments, out)
    increment_version(out)
    return out


def _is_recorded(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in arguments)


def _refuse_gradients(*arguments: object) -> None:
    if _is_recorded(*arguments):
        raise ValueError("out is given, but a tensor requires a gradient; call without it, or under torch.no_grad()")


def _fake(a: Tensor, b: Tensor, names: tuple[str, str] = ("a", "b")) -> Tensor:
    if a.dtype != b.dtype:
        raise TypeError(f"{names[1]} is {b.dtype} but {names[0]} is {a.dtype}; they must agree")
    return a.new_empty(product_shape(a.shape, b.shape, names))


def _gradient(left: Tensor, right: Tensor, operand: Tensor) -> Any:
    """`left @ right`, summed over the axes along which `operand` broadcasts, and transposed in memory if that is."""
    if operand.stride(-2) == 1 and operand.stride(-1) != 1:
        return _gradient(right.mT, left.mT, operand.mT).mT
    rank = max(left.dim(), right.dim())
    left, right, padded = (x if x.dim() == rank else x[(None,) * (rank - x.dim())] for x in (left, right, operand))
    summed = [axis for axis in range(rank - 2) if padded.shape[axis] == 1 and left.shape[axis] != 1]
    if summed:
        # Those axes join the depth, so that their sum too is taken in float32.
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


def _save_sums(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.activation = inputs[1]


_MATMUL = Operation(
    "matmul(Tensor a, Tensor b) -> Tensor",
    lambda a, b: _native.matmul(FRAMEWORK, a, b, None),
    _fake,
    _save_matmul,
    _differentiate_matmul,
)
_LINEAR = Operation(
    "linear(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor",
    lambda x, weight, bias, activation: _native.linear(FRAMEWORK, x, weight, bias, activation, None),
    lambda x, weight, *finish: _fake(x, weight.t(), ("x", "weight.T")),
    _save_linear,
    _differentiate_linear,
)
_ACTIVATE = Operation(
    "activation(Tensor sums, str name) -> Tensor",
    partial(_native.activate, FRAMEWORK),
    lambda sums, name: dense_like(sums),
    _save_sums,
    lambda ctx, grad: (_ACTIVATE_BACKWARD(grad, *ctx.saved_tensors, ctx.activation), None),
)
_ACTIVATE_BACKWARD: Operation = Operation(
    "activation_backward(Tensor grad, Tensor sums, str name) -> Tensor",
    partial(_native.activate_backward, FRAMEWORK),
    lambda grad, sums, name: dense_like(sums),
)
