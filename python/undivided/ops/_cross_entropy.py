"""A linear layer with its cross-entropy loss as an operation.

For a mean or a sum, the forward pass also makes the gradients while it has each chunk of logits, and the backward pass
only scales them. Where each row has a gradient of its own, the backward pass computes the logits again.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._torch import FRAMEWORK, is_traced, needs_gradient
from ._matmul import converted, ensure_capturable, fake_linear
from ._operation import Operation, _surely, autocast
from ._sharding import Arguments, Rule

#: Beyond so many rows `cross_entropy::Problem` sums a bf16 weight's gradient in float32. A fake must know that type.
_NARROW_ROWS = 16384
_DIFFERENTIABLE = ("x", "weight", "bias")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    out: Tensor | None = None,
) -> Any:
    """`x` is (…, in) and `target` is (…). With `out`, they are a matrix and a vector."""
    options = (ignore_index, reduction, label_smoothing, softcap)
    if out is not None:
        return _LOSS.into(out, x, weight, target, bias, *options, None, False, False, False, False)
    x, weight, bias = autocast(x, weight, bias)
    shape, rows = target.shape, math.prod(target.shape)
    x, target = x.reshape(rows, x.shape[-1]), target.reshape(rows)
    wanted = [reduction != "none" and needs_gradient(tensor) for tensor in (x, weight, bias)]
    is_narrow = x.dtype == torch.bfloat16 and (_surely(rows <= _NARROW_ROWS) if is_traced() else rows <= _NARROW_ROWS)
    loss = _LOSS(x, weight, target, bias, *options, None, *wanted, not is_narrow)[0]
    return loss.reshape(shape) if reduction == "none" else loss


def _kernel(*arguments: Any) -> Any:
    *given, grad, wants_x, wants_weight, wants_bias, sums_in_f32 = arguments[: len(_LOSS.names)]
    wanted, out = (wants_x, wants_weight, wants_bias), (*arguments, None)[len(_LOSS.names)]
    loss, sums = _native.linear_cross_entropy(
        FRAMEWORK, *given, wanted=wanted, sums_in_f32=sums_in_f32, grad=grad, out=out
    )
    return loss, *sums


def _fake(call: Arguments) -> Any:
    x, weight, target = call["x"], call["weight"], call["target"]
    if weight.dim() != 2:
        raise ValueError(f"expected weight of shape (classes, in) with a class, got {list(weight.shape)}")
    ensure_capturable("bias", call["bias"], fake_linear(x[:0], weight))
    if target.dtype != torch.int64:
        raise TypeError(f"expected target to be int64, got {target.dtype}")
    loss = x.new_empty(target.shape if call["reduction"] == "none" else (), dtype=torch.float32)
    sums = [
        x.new_empty(x.shape, dtype=torch.float32),
        x.new_empty(weight.shape, dtype=torch.float32 if call["sums_in_f32"] else torch.bfloat16),
        x.new_empty(weight.shape[0], dtype=torch.float32),
    ]
    return loss, *(one if call[f"wants_{name}"] else None for name, one in zip(_DIFFERENTIABLE, sums, strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.options, ctx.sums_in_f32, sums = inputs[4:8], inputs[-1], output[1:]
    ctx.mark_non_differentiable(*(x for x in sums if x is not None))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *sums)


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    x, weight, target, bias, *sums = ctx.saved_tensors
    gradients: dict[str, Any] = dict.fromkeys(_LOSS.names)
    if grad is None:
        return tuple(gradients.values())
    if torch.is_grad_enabled():
        raise RuntimeError("undivided's linear_cross_entropy has no second derivative")
    wanted = [_LOSS.named(ctx.needs_input_grad)[name] for name in _DIFFERENTIABLE]
    of_rows, factor = (grad, None) if ctx.options[1] == "none" else (None, grad)
    # A mean or a sum lacks them only in a graph that was exported without gradients.
    if any(wants and one is None for wants, one in zip(wanted, sums, strict=True)):
        sums = _LOSS(x, weight, target, bias, *ctx.options, of_rows, *wanted, ctx.sums_in_f32)[1:]
    for name, tensor, wants, one in zip(_DIFFERENTIABLE, (x, weight, bias), wanted, sums, strict=True):
        gradients[name] = converted(one, tensor.dtype, factor) if wants else None
    return tuple(gradients.values())


def _flops(call: Arguments, results: Any) -> int:
    return int(2 * call["x"].numel() * call["weight"].shape[0] * (1 + call["wants_x"] + call["wants_weight"]))


def _sharding(call: Arguments) -> Rule:
    """A mean needs the count of all rows, and every loss all classes."""
    inputs = {"x": "mk", "weight": "nk", "target": "m", "bias": "n", "grad": "m"}
    sums = [inputs[name] if call[f"wants_{name}"] else None for name in _DIFFERENTIABLE]
    return Rule(inputs, ["m" * (call["reduction"] == "none"), *sums], "m" * (call["reduction"] != "mean"))


_LOSS: Operation = Operation(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias, int ignore_index, str reduction,"
    " float label_smoothing, float? softcap, Tensor? grad, bool wants_x, bool wants_weight, bool wants_bias,"
    " bool sums_in_f32) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_kernel,
    fake=_fake,
    flops=_flops,
    sharding=_sharding,
    save=_save,
    backward=_differentiate,
)
