"""Softmax, add and their gradients as operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._rowwise import broadcast_shape
from .._torch import FRAMEWORK
from ._operation import Operation, autocast, dense_like


def softmax(x: Tensor, dim: int, log: bool, algorithm: str | None) -> Any:
    # torch's autocast raises a softmax to float32 on GPUs, and leaves it alone on the CPU.
    if x.is_cuda:
        (x,) = autocast(x, to=torch.float32)
    return _SOFTMAX(x, dim, log, algorithm)


def add(x: Tensor, y: Tensor) -> Any:
    # Under autocast a float32 residual meets 16-bit products, which torch's own add would promote.
    if x.dtype != y.dtype:
        x, y = autocast(x, y, to=torch.float32)
    return _ADD(x, y)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = inputs[1:]


def _differentiate_softmax(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return _SOFTMAX_BACKWARD(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def _fake_add(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != y.dtype:
        raise TypeError(f"y is {y.dtype} but x is {x.dtype}; they must agree")
    shape = broadcast_shape(x, y)
    models = [operand for operand in (x, y) if list(operand.shape) == shape]
    return dense_like(models[0]) if models else x.new_empty(shape)


def _save_shapes(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.shapes = [list(operand.shape) for operand in inputs]


def _differentiate_add(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    return tuple(summed_to(grad, shape) if needed else None for shape, needed in wanted)


def summed_to(grad: Tensor, shape: Sequence[int]) -> Any:
    if list(grad.shape) == [1] * (grad.dim() - len(shape)) + list(shape):
        return grad.reshape(shape)
    return _ADD_BACKWARD(grad, shape)


_SOFTMAX = Operation(
    "softmax(Tensor x, int dim, bool log, str? algorithm) -> Tensor",
    partial(_native.softmax, FRAMEWORK),
    lambda x, *options: dense_like(x),
    _save_softmax,
    _differentiate_softmax,
)
_SOFTMAX_BACKWARD = Operation(
    "softmax_backward(Tensor grad, Tensor out, int dim, bool log, str? algorithm) -> Tensor",
    partial(_native.softmax_backward, FRAMEWORK),
    lambda grad, out, *options: dense_like(out),
)
_ADD = Operation(
    "add(Tensor x, Tensor y) -> Tensor", partial(_native.add, FRAMEWORK), _fake_add, _save_shapes, _differentiate_add
)
_ADD_BACKWARD = Operation(
    "add_backward(Tensor grad, SymInt[] shape) -> Tensor",
    partial(_native.add_backward, FRAMEWORK),
    lambda grad, shape: grad.new_empty(shape),
)
