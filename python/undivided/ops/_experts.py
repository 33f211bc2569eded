"""The grouped GEMM and mixtures of experts as operations."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._torch import FRAMEWORK, needs_gradient
from .._types import ExpertsCall
from ._matmul import is_transposed
from ._operation import Operation, autocast, dense_like
from ._sharding import Arguments, Rule

_DIFFERENTIABLE = ("x", "gate_up_weight", "down_weight", "expert_weights", "gate_up_bias", "down_bias")
ARGUMENTS = (
    "Tensor x, Tensor gate_up_weight, Tensor down_weight, Tensor expert_ids, Tensor expert_weights,"
    " Tensor? gate_up_bias, Tensor? down_bias, str gate, str arrangement"
)
_COUNT = len(ExpertsCall._fields)


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor, out: Tensor | None, casts: bool = True) -> Any:
    """torch's own has no rule for autocast, so in its place nothing `casts`."""
    if out is not None:
        return _GROUPED.into(out, a, b, offsets)
    return _GROUPED(*(autocast(a, b) if casts else (a, b)), offsets)


def experts(call: ExpertsCall, out: Tensor | None) -> Any:
    if out is not None:
        return _EXPERTS.into(out, *call, False)
    call = autocast_experts(call)
    return _EXPERTS(*call, needs_gradient(*call))[0]


def autocast_experts(call: ExpertsCall) -> ExpertsCall:
    """The routing weights stay as they are."""
    x, first, second, first_bias, second_bias = autocast(*call[:3], call.gate_up_bias, call.down_bias)
    routing = call.expert_ids, call.expert_weights
    return ExpertsCall(x, first, second, *routing, first_bias, second_bias, call.gate, call.arrangement)


def _fake_grouped(call: Arguments) -> Any:
    a, b, offsets = call["a"], call["b"], call["offsets"]
    if a.dtype != b.dtype or offsets.dtype != torch.int32:
        raise TypeError(f"expected b to be {a.dtype} like a, and int32 offsets, got {b.dtype} and {offsets.dtype}")
    has_axes = a.dim() == 2 and b.dim() in (2, 3) and offsets.dim() == 1
    if not has_axes or a.shape[1] != b.shape[-2] or (b.dim() == 3 and b.shape[0] != offsets.shape[0]):
        shapes = f"{list(a.shape)}, {list(b.shape)} and {list(offsets.shape)}"
        raise ValueError(f"expected a of (rows, k), b of (groups, k, n) and offsets of (groups), got {shapes}")
    return a.new_empty((*offsets.shape * (b.dim() == 2), a.shape[0], b.shape[-1]))


def _product_like(operand: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> Any:
    """A gradient for each group, transposed in memory if `operand` is."""
    return _GROUPED(right.mT, left.mT, offsets).mT if is_transposed(operand) else _GROUPED(left, right, offsets)


def _differentiate_grouped(ctx: Any, grad: Tensor) -> tuple[Any, Any, None]:
    (a, b, offsets), (wants_a, wants_b, _) = ctx.saved_tensors, ctx.needs_input_grad
    if b.dim() == 3:
        da = _GROUPED(grad, b.mT, offsets) if wants_a else None
        return da, _product_like(b, a.mT, grad, offsets) if wants_b else None, None
    da = _GROUPED(b, grad.mT, offsets).mT if wants_a else None
    return da, _GROUPED(a.mT, grad, offsets) if wants_b else None, None


def _grouped_sharding(call: Arguments) -> Rule:
    """The offsets count all rows."""
    if call["b"].ndim == 3:
        return Rule({"a": ".k", "b": ".kn", "offsets": "."}, [".n"], "kn")
    return Rule({"a": "m.", "b": ".n", "offsets": "."}, [".mn"], "mn")


def _fake_experts(call: Arguments) -> Any:
    x, first, second, ids = (call[name] for name in ExpertsCall._fields[:4])
    for name in ("gate_up_weight", "down_weight", "gate_up_bias", "down_bias"):
        if call[name] is not None and call[name].dtype != x.dtype:
            raise TypeError(f"expected {name} to be {x.dtype} like x, got {call[name].dtype}")
    if [x.dim(), first.dim(), second.dim(), ids.dim()] != [2, 3, 3, 2]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, first, second, ids))
        raise ValueError(f"expected x and expert_ids of two axes, and weights of three, got {shapes}")
    return x.new_empty(x.shape), x.new_empty(ids.numel(), first.shape[1]) if call["keep"] else None


def _save_experts(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    *tensors, ctx.gate, ctx.arrangement, _ = inputs
    ctx.mark_non_differentiable(*(x for x in output[1:] if x is not None))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[1])


def _differentiate_experts(ctx: Any, grad: Tensor | None, _: None) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    call, gradients = (*tensors, ctx.gate, ctx.arrangement), dict.fromkeys(_EXPERTS.names)
    if grad is not None:
        # It is missing only in a graph that was exported without gradients.
        saved = _EXPERTS(*call, True)[1] if saved is None else saved
        wanted = [_EXPERTS.named(ctx.needs_input_grad)[name] for name in _DIFFERENTIABLE]
        gradients.update(zip(_DIFFERENTIABLE, _BACKWARD(*call, grad, saved, wanted), strict=True))
    return tuple(gradients.values())


def _fake_backward(call: Arguments) -> Any:
    inputs = zip(_DIFFERENTIABLE, call["wanted"], strict=True)
    return tuple(dense_like(call[name]) if wants else None for name, wants in inputs)


def count_flops(call: Arguments, first: int, second: int) -> int:
    """Of so many GEMMs with each weight, if every id names an expert."""
    sizes = first * call["gate_up_weight"].shape[1:].numel() + second * call["down_weight"].shape[1:].numel()
    return int(2 * call["expert_ids"].numel() * sizes)


def _experts_sharding(call: Arguments) -> Rule:
    """The saved rows are sorted within a shard, so only a call that keeps none is split."""
    inputs = {"x": "t.", "expert_ids": "t.", "expert_weights": "t."}
    inputs |= {"gate_up_weight": "...", "down_weight": "...", "gate_up_bias": "..", "down_bias": ".."}
    if "wanted" not in call:
        return Rule(inputs, ["t.", ".." if call["keep"] else None], "" if call["keep"] else "t")
    outputs = [inputs[name] if wants else None for name, wants in zip(_DIFFERENTIABLE, call["wanted"], strict=True)]
    return Rule(inputs | {"grad": "t.", "saved": ".."}, outputs, "")


_GROUPED: Operation = Operation(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    kernel=partial(_native.grouped_matmul, FRAMEWORK),
    fake=_fake_grouped,
    flops=lambda call, _: 2 * call["a"].numel() * call["b"].shape[-1],
    sharding=_grouped_sharding,
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward=_differentiate_grouped,
)
_EXPERTS: Operation = Operation(
    f"experts({ARGUMENTS}, bool keep) -> (Tensor, Tensor)",
    kernel=lambda *given: _native.experts(FRAMEWORK, ExpertsCall(*given[:_COUNT]), *given[_COUNT:]),
    fake=_fake_experts,
    flops=lambda call, _: count_flops(call, 1, 1),
    sharding=_experts_sharding,
    save=_save_experts,
    backward=_differentiate_experts,
)
_BACKWARD = Operation(
    f"experts_backward({ARGUMENTS}, Tensor grad, Tensor saved, bool[] wanted) -> ({', '.join(['Tensor'] * 6)})",
    kernel=lambda *given: tuple(_native.experts_backward(FRAMEWORK, ExpertsCall(*given[:_COUNT]), *given[_COUNT:])),
    fake=_fake_backward,
    flops=lambda call, _: count_flops(call, sum(call["wanted"][:2]), 1 + call["wanted"][2]),
    sharding=_experts_sharding,
)
