"""Softmax, add and their gradients as operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._shapes import add_shape, padded
from .._torch import FRAMEWORK
from ._operation import Operation, autocast, dense_like
from ._sharding import AXES, Arguments, Rule, elementwise, own_axes


def softmax(x: Tensor, dim: int, log: bool, algorithm: str | None, out: Tensor | None) -> Any:
    if out is not None:
        return _SOFTMAX.into(out, x, dim, log, algorithm)
    # torch's autocast raises a softmax to float32 on GPUs, and leaves it alone on the CPU.
    if x.is_cuda:
        (x,) = autocast(x, to=torch.float32)
    return _SOFTMAX(x, dim, log, algorithm)


def add(x: Tensor, y: Tensor, out: Tensor | None) -> Any:
    if out is not None:
        return _ADD.into(out, x, y)
    # Under autocast a float32 residual meets 16-bit results of GEMMs, which torch's own add would promote.
    if x.dtype != y.dtype:
        x, y = autocast(x, y, to=torch.float32)
    return _ADD(x, y)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = inputs[1:]


def _differentiate_softmax(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return _SOFTMAX_BACKWARD(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def _fake_add(call: Arguments) -> Any:
    x, y = call["x"], call["y"]
    if x.dtype != y.dtype:
        raise TypeError(f"expected y to be {x.dtype} like x, got {y.dtype}")
    shape = add_shape(x.shape, y.shape)
    models = [operand for operand in (x, y) if list(operand.shape) == shape]
    return dense_like(models[0]) if models else x.new_empty(shape)


def _save_shapes(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.shapes = [list(operand.shape) for operand in inputs]


def _differentiate_add(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    return tuple(summed_to(grad, shape) if needed else None for shape, needed in wanted)


def summed_to(grad: Tensor, shape: Sequence[int]) -> Any:
    if list(grad.shape) == padded(shape, grad.dim()):
        return grad.reshape(shape)
    return _ADD_BACKWARD(grad, shape)


def _add_backward_sharding(call: Arguments) -> Rule:
    """`shape` is the whole result's, so only the axes that are summed can be split."""
    axes = AXES[: call["grad"].ndim]
    kept = own_axes(axes, call["shape"])
    return Rule({"grad": axes}, ["." * len(kept)], "".join(x for x in axes if x not in kept))


_SOFTMAX = Operation(
    "softmax(Tensor x, int dim, bool log, str? algorithm) -> Tensor",
    kernel=partial(_native.softmax, FRAMEWORK),
    fake=lambda call: dense_like(call["x"]),
    flops=None,
    sharding=elementwise,
    save=_save_softmax,
    backward=_differentiate_softmax,
)
_SOFTMAX_BACKWARD = Operation(
    "softmax_backward(Tensor grad, Tensor out, int dim, bool log, str? algorithm) -> Tensor",
    kernel=partial(_native.softmax_backward, FRAMEWORK),
    fake=lambda call: dense_like(call["out"]),
    flops=None,
    sharding=elementwise,
)
_ADD = Operation(
    "add(Tensor x, Tensor y) -> Tensor",
    kernel=partial(_native.add, FRAMEWORK),
    fake=_fake_add,
    flops=None,
    sharding=elementwise,
    save=_save_shapes,
    backward=_differentiate_add,
)
_ADD_BACKWARD = Operation(
    "add_backward(Tensor grad, SymInt[] shape) -> Tensor",
    kernel=partial(_native.add_backward, FRAMEWORK),
    fake=lambda call: call["grad"].new_empty(call["shape"]),
    flops=None,
    sharding=_add_backward_sharding,
)
