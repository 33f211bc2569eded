"""Gated linear layers and whole MLPs as operations.

In an MLP's backward pass, the gradient of the activation or the gate is the epilogue of the down projection's dx.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._torch import FRAMEWORK, dtype_name, needs_gradient
from ._matmul import (
    FUSED_LINEAR,
    broadcast_gradient,
    converted,
    ensure_capturable,
    fake_linear,
    matmul,
    weight_gradient,
)
from ._operation import Operation, autocast
from ._rowwise import summed_to
from ._sharding import AXES, Arguments, Rule


def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str, out: Tensor | None) -> Any:
    if out is not None:
        return _GATED_LINEAR.into(out, x, gate_weight, up_weight, activation, False)
    tensors = autocast(x, gate_weight, up_weight)
    return _GATED_LINEAR(*tensors, activation, needs_gradient(*tensors))[0]


def mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str,
    *,
    gate_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Any:
    """`residual + down(activation(up(x)))`, or with a gate `residual + down(activation(gate(x)) * up(x))`."""
    if gate_weight is not None and up_bias is not None:
        raise ValueError("expected no up_bias beside a gate_weight, got both")
    tensors = autocast(x, up_weight, down_weight, gate_weight, up_bias, down_bias)
    return _MLP(*tensors, residual, activation, needs_gradient(*tensors))[0]


def _fake_gated(x: Tensor, gate_weight: Tensor, up_weight: Tensor, keep: bool) -> Any:
    if gate_weight.dim() != 2:
        raise ValueError(f"expected gate_weight of shape (out, in), got {list(gate_weight.shape)}")
    if gate_weight.shape != up_weight.shape:
        shapes = f"{list(gate_weight.shape)} like gate_weight, got {list(up_weight.shape)}"
        raise ValueError(f"expected up_weight of shape {shapes}")
    gate, up = fake_linear(x, gate_weight, "gate_weight"), fake_linear(x, up_weight, "up_weight")
    return torch.empty_like(up), up if keep else None, gate if keep else None


def _save(ctx: Any, activation: str, inputs: Sequence[Tensor | None], kept: Sequence[Tensor | None]) -> None:
    ctx.activation = activation
    ctx.mark_non_differentiable(*(x for x in kept if x is not None))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *kept)


def _input_gradient(d_up: Tensor, up_weight: Tensor, d_gate: Tensor | None, gate_weight: Tensor | None) -> Any:
    through_gate = None if d_gate is None or gate_weight is None else matmul(d_gate, gate_weight, None)
    return FUSED_LINEAR(d_up, up_weight.mT, None, None, through_gate, None, False)[0]


def _differentiate_gated(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    (x, gate_weight, up_weight, up, gate), (wants_x, wants_gate, wants_up, *_) = ctx.saved_tensors, ctx.needs_input_grad
    if grad is None:
        return (None,) * 5
    # Only in a graph that was exported without gradients.
    if up is None:
        up, gate = _GATED_LINEAR(x, gate_weight, up_weight, ctx.activation, True)[1:]
    d_up, d_gate = HIDDEN_BACKWARD(grad, None, up, gate, ctx.activation)
    return (
        _input_gradient(d_up, up_weight, d_gate, gate_weight) if wants_x else None,
        weight_gradient(d_gate, x, gate_weight) if wants_gate else None,
        weight_gradient(d_up, x, up_weight) if wants_up else None,
        None,
        None,
    )


def _hidden_backward(grad: Tensor, weight: Tensor | None, up: Tensor, gate: Tensor | None, activation: str) -> Any:
    saved: dict[str, Any] = {"gate": gate, "up": up, "second": gate is not None}
    if weight is None:
        return _native.elementwise(FRAMEWORK, grad, dtype_name(up.dtype), activation, **saved)
    return _native.fused_linear(FRAMEWORK, grad, weight.mT, activation, **saved)


def _fake_hidden_backward(call: Arguments) -> Any:
    return tuple(None if x is None else x.new_empty(x.shape) for x in (call["up"], call["gate"]))


def _mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_weight: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    keep: bool,
) -> Any:
    if gate_weight is None:
        hidden, up, gate = *_native.fused_linear(FRAMEWORK, x, up_weight, activation, bias=up_bias, second=keep), None
    else:
        hidden, up, gate = _native.gated_linear(FRAMEWORK, x, gate_weight, up_weight, activation, keep)
    out, _ = _native.fused_linear(FRAMEWORK, hidden, down_weight, None, bias=down_bias, residual=residual)
    return out, hidden if keep else None, up, gate


def _fake_mlp(call: Arguments) -> Any:
    x, gate_weight, residual, keep = call["x"], call["gate_weight"], call["residual"], call["keep"]
    hidden, up, gate = _fake_gated(
        x, call["up_weight"] if gate_weight is None else gate_weight, call["up_weight"], keep
    )
    out = fake_linear(hidden, call["down_weight"], "down_weight")
    ensure_capturable("residual", residual, out)
    out = torch.empty_like(out, dtype=None if residual is None else residual.dtype)
    return out, hidden if keep else None, up, None if gate_weight is None else gate


def _save_mlp(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    *tensors, residual, activation, _ = inputs
    ctx.residual_shape = None if residual is None else list(residual.shape)
    _save(ctx, activation, tensors, output[1:])


def _differentiate_mlp(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    *tensors, hidden, up, gate = ctx.saved_tensors
    x, up_weight, down_weight, gate_weight, up_bias, down_bias = tensors
    wants = _MLP.named(ctx.needs_input_grad)
    gradients: dict[str, Any] = dict.fromkeys(_MLP.names)
    if grad is not None and wants["residual"]:
        gradients["residual"] = summed_to(grad, ctx.residual_shape)
    if grad is None or not any(wants[name] for name in _MLP.names[: len(tensors)]):
        return tuple(gradients.values())
    # Only in a graph that was exported without gradients.
    if hidden is None:
        hidden, up, gate = _MLP(*tensors, None, ctx.activation, True)[1:]
    grad = converted(grad, x.dtype)
    gradients["down_weight"] = weight_gradient(grad, hidden, down_weight) if wants["down_weight"] else None
    gradients["down_bias"] = broadcast_gradient(grad, down_bias) if wants["down_bias"] else None
    if wants["x"] or wants["up_weight"] or wants["gate_weight"] or wants["up_bias"]:
        d_up, d_gate = HIDDEN_BACKWARD(grad, down_weight, up, gate, ctx.activation)
        gradients["x"] = _input_gradient(d_up, up_weight, d_gate, gate_weight) if wants["x"] else None
        gradients["up_weight"] = weight_gradient(d_up, x, up_weight) if wants["up_weight"] else None
        gradients["gate_weight"] = weight_gradient(d_gate, x, gate_weight) if wants["gate_weight"] else None
        gradients["up_bias"] = broadcast_gradient(d_up, up_bias) if wants["up_bias"] else None
    return tuple(gradients.values())


def _mlp_flops(call: Arguments, results: Any) -> int:
    weights = [call[name] for name in ("up_weight", "down_weight", "gate_weight") if call[name] is not None]
    return int(2 * call["x"].shape[:-1].numel() * sum(weight.numel() for weight in weights))


def _gated_sharding(call: Arguments) -> Rule:
    rows = AXES[: call["x"].ndim - 1]
    kept = f"{rows}n" if call["keep"] else None
    return Rule({"x": f"{rows}k", "gate_weight": "nk", "up_weight": "nk"}, [f"{rows}n", kept, kept], f"{rows}n")


def _hidden_backward_sharding(call: Arguments) -> Rule:
    hidden = AXES[: call["up"].ndim - 1] + "n"
    grad = hidden if call["weight"] is None else hidden[:-1] + "k"
    inputs = {"grad": grad, "weight": "kn", "up": hidden, "gate": hidden}
    return Rule(inputs, [hidden, None if call["gate"] is None else hidden], hidden)


def _mlp_sharding(call: Arguments) -> Rule:
    rows = AXES[: call["x"].ndim - 1]
    inputs = {"x": f"{rows}k", "up_weight": "hk", "gate_weight": "hk", "up_bias": "h"}
    inputs |= {"down_weight": "nh", "down_bias": "n", "residual": f"{rows}n"}
    kept = f"{rows}h" if call["keep"] else None
    outputs = [f"{rows}n", kept, kept, None if call["gate_weight"] is None else kept]
    return Rule(inputs, outputs, f"{rows}h", partial={"down_bias": "h", "residual": "h"})


_GATED_LINEAR: Operation = Operation(
    "gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, str activation, bool keep)"
    " -> (Tensor, Tensor, Tensor)",
    kernel=partial(_native.gated_linear, FRAMEWORK),
    fake=lambda call: _fake_gated(call["x"], call["gate_weight"], call["up_weight"], call["keep"]),
    flops=lambda call, results: 4 * results[0].numel() * call["x"].shape[-1],
    sharding=_gated_sharding,
    save=lambda ctx, inputs, output: _save(ctx, inputs[3], inputs[:3], output[1:]),
    backward=_differentiate_gated,
)
HIDDEN_BACKWARD = Operation(
    "hidden_backward(Tensor grad, Tensor? weight, Tensor up, Tensor? gate, str activation) -> (Tensor, Tensor)",
    kernel=_hidden_backward,
    fake=_fake_hidden_backward,
    flops=lambda call, _: 0 if call["weight"] is None else 2 * call["up"].numel() * call["grad"].shape[-1],
    sharding=_hidden_backward_sharding,
)
_MLP: Operation = Operation(
    "mlp(Tensor x, Tensor up_weight, Tensor down_weight, Tensor? gate_weight, Tensor? up_bias, Tensor? down_bias,"
    " Tensor? residual, str activation, bool keep) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_mlp,
    fake=_fake_mlp,
    flops=_mlp_flops,
    sharding=_mlp_sharding,
    save=_save_mlp,
    backward=_differentiate_mlp,
)
