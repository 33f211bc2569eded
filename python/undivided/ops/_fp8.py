"""Quantizing, and the layers on FP8 operands, as operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._shapes import matmul_shape
from .._torch import FLOATS, FRAMEWORK, dtype_name, needs_gradient
from .._types import ExpertsCall
from ._experts import ARGUMENTS, autocast_experts, count_flops
from ._matmul import ACTIVATE_BACKWARD, broadcast_gradient, converted, ensure_capturable
from ._mlp import HIDDEN_BACKWARD
from ._operation import Operation, autocast, dense_like
from ._rowwise import summed_to
from ._sharding import replicated

# A block's rows and columns, where 0 is a whole axis.
BY_ROW, BY_RUN, BY_COLUMN_RUN, BY_SQUARE = [1, 0], [1, 128], [128, 1], [128, 128]


class Scaled(NamedTuple):
    """An operand of a GEMM. It is FP8 if it has a scale."""

    data: Any
    scale: Any = None

    @property
    def transposed(self) -> Scaled:
        return Scaled(self.data.mT, self.scale.mT)

    def unflattened(self, leading: Sequence[int]) -> Scaled:
        """Its rows, each with scales of its own, on these axes."""
        return Scaled(*(x.reshape(*leading, x.shape[-1]) for x in self))


_ABSENT = Scaled(None)


def quantize(x: Tensor, by_rows: list[int] | None, by_columns: list[int] | None = None) -> tuple[Scaled, Scaled]:
    """A row-major and a column-major copy with these blocks, from one pass."""
    first, first_scale, second, second_scale = _QUANTIZE(x, by_rows, by_columns)
    return Scaled(first, first_scale), Scaled(second, second_scale)


def quantize_rows(x: Tensor, block: list[int], by_columns: list[int] | None = None) -> tuple[Scaled, Scaled]:
    """The same of the matrix of all its rows. The row-major copy has the axes of `x`."""
    first, second = quantize(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), block, by_columns)
    return first.unflattened(x.shape[:-1]), second


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Any:
    return _DEQUANTIZE(data, scale, dtype)


def scaled_linear(
    x: Scaled,
    weight: Scaled,
    *,
    gate: Scaled | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """`linear`, or with a `gate` `gated_linear`, of the operands as they are. Two in FP8 give a result of `dtype`."""
    arguments = (*x, *weight, *(_ABSENT if gate is None else gate), bias, activation, residual, scale, dtype, False)
    return SCALED_LINEAR(*arguments)[0] if out is None else SCALED_LINEAR.into(out, *arguments)


def fp8_linear(
    x: Scaled,
    weight: Scaled,
    gate: Scaled | None,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor | None,
    quantizes: bool,
) -> Any:
    """The same for users. If it `quantizes` the operands that are floats, and all are, it has gradients in FP8."""
    # Two FP8 operands give bfloat16, whatever autocast's type is.
    if out is None and (x.scale is None or weight.scale is None):
        x_data, weight_data, gate_data, bias = autocast(x.data, weight.data, gate.data if gate else None, bias)
        x, weight = Scaled(x_data, x.scale), Scaled(weight_data, weight.scale)
        gate = Scaled(gate_data, gate.scale) if gate else None
    epilogue: dict[str, Any] = {"bias": bias, "activation": activation, "residual": residual, "out": out}
    operands = [x, weight, gate] if gate else [x, weight]
    floats = [operand.data for operand in operands if operand.scale is None]
    if not (quantizes and floats):
        return scaled_linear(x, weight, gate=gate, **epilogue)
    if any(tensor.dtype != floats[0].dtype or tensor.dtype not in FLOATS for tensor in floats):
        raise TypeError(f"expected x and the weights in one float type, got {[x.dtype for x in floats]}")
    if x.data.dim() == 0 or any(operand.data.dim() != 2 for operand in operands[1:]):
        shapes = [list(operand.data.shape) for operand in operands]
        raise ValueError(f"expected x of (…, in) and weights of (out, in), got {shapes}")
    if x.data.dim() == 1:
        row, into = Scaled(x.data[None]), None if out is None else out[None]
        result = fp8_linear(row, weight, gate, bias, activation, residual, into, quantizes)
        return result[0] if out is None else out
    if needs_gradient(*floats, bias, residual) and len(floats) == len(operands) and out is None:
        trains = needs_gradient(*floats[1:])
        by_rows, by_columns = quantize_rows(x.data.detach(), BY_RUN, BY_SQUARE if trains else None)
        return _TRAINED(
            x.data, *by_rows, *by_columns, weight.data, gate.data if gate else None, bias, activation, residual
        )[0]
    if needs_gradient(*floats):
        raise ValueError(
            "expected torch.no_grad() for FP8 precision with out or a Quantized, got a tensor that requires a gradient"
        )
    x = quantize_rows(x.data, BY_RUN)[0] if x.scale is None else x
    weight, *gates = [quantize(own.data, BY_SQUARE)[0] if own.scale is None else own for own in operands[1:]]
    return scaled_linear(x, weight, gate=gates[0] if gates else None, dtype=floats[0].dtype, **epilogue)


def scaled_grouped_matmul(a: Scaled, b: Scaled, offsets: Tensor, out: Tensor | None) -> Any:
    if out is not None:
        return _GROUPED.into(out, *a, *b, offsets)
    a_data, b_data = autocast(a.data, b.data)
    return _GROUPED(a_data, a.scale, b_data, b.scale, offsets)


def scaled_experts(call: ExpertsCall, scales: Sequence[Any], is_fp8: bool, out: Tensor | None) -> Any:
    if out is not None:
        return _EXPERTS.into(out, *call, *scales, is_fp8)
    return _EXPERTS(*autocast_experts(call), *scales, is_fp8)


def _quantize(x: Tensor, by_rows: list[int] | None, by_columns: list[int] | None) -> Any:
    first, second = _native.quantize(FRAMEWORK, x, by_rows, by_columns)
    return (*(first or _ABSENT), *(second or _ABSENT))


def fake_quantized(x: Tensor, block: Sequence[int] | None, is_column_major: bool = False) -> Scaled:
    if block is None:
        return _ABSENT
    if x.dtype not in FLOATS:
        raise TypeError(f"expected x to be float16, bfloat16 or float32, got {x.dtype}")
    data = x.new_empty(x.mT.shape if is_column_major else x.shape, dtype=torch.float8_e4m3fn)
    counts = [(extent + side - 1) // side if side else 1 for extent, side in zip(x.shape[-2:], block, strict=True)]
    return Scaled(data.mT if is_column_major else data, x.new_empty(*x.shape[:-2], *counts, dtype=torch.float32))


def run_scaled_linear(*arguments: Any) -> Any:
    """It takes those of `SCALED_LINEAR`, and perhaps `out`."""
    x, x_scale, weight, weight_scale, gate, gate_scale, bias, activation, residual, scale, dtype, keep = arguments[:12]
    given: dict[str, Any] = {"out": arguments[12] if arguments[12:] else None, "dtype": dtype and dtype_name(dtype)}
    if gate is not None:
        scales = x_scale, gate_scale, weight_scale
        return _native.gated_linear(FRAMEWORK, x, gate, weight, activation, keep, scales=scales, **given)
    given |= {"bias": bias, "residual": residual, "scale": scale, "second": keep, "scales": (x_scale, weight_scale)}
    return *_native.fused_linear(FRAMEWORK, x, weight, activation, **given), None


def _result_type(*operands: Tensor) -> torch.dtype:
    return next((x.dtype for x in operands if x.dtype in FLOATS), torch.bfloat16)


def _fake_layer(call: dict[str, Any], dtype: torch.dtype | None, keep: bool) -> Any:
    x, weight, residual = call["x"], call["weight"], call["residual"]
    sums = x.new_empty(matmul_shape(x.shape, weight.t().shape, "x", "weight.T"), dtype=dtype or _result_type(x, weight))
    for name in ("bias", "scale", "residual"):
        ensure_capturable(name, call.get(name), sums)
    out = torch.empty_like(sums, dtype=None if residual is None else residual.dtype)
    return out, sums if keep else None, torch.empty_like(sums) if keep and call["gate"] is not None else None


def _layer_flops(call: dict[str, Any], results: Any) -> int:
    return int(2 * results[0].numel() * call["x"].shape[-1] * (1 + (call["gate"] is not None)))


def _train(x: Tensor, data: Tensor, scale: Tensor, _data: Any, _scale: Any, *layer: Any) -> Any:
    weight, gate, bias, activation, residual = layer
    weight, gate = (_ABSENT if own is None else _quantize(own, BY_SQUARE, None)[:2] for own in (weight, gate))
    return run_scaled_linear(data, scale, *weight, *gate, bias, activation, residual, None, x.dtype, bool(activation))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    """It keeps the weights themselves, which FSDP may shard in the meantime."""
    x, _, _, *kept, ctx.activation, residual = inputs
    ctx.dtype, ctx.residual_shape = x.dtype, None if residual is None else list(residual.shape)
    ctx.mark_non_differentiable(*(own for own in output[1:] if own is not None))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*kept, *output[1:])


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    """Gradients get a scale for each 128 elements along the axis that is summed, however small they are."""
    *x, weight, gate_weight, bias, up, gate = ctx.saved_tensors
    wants, gradients = _TRAINED.named(ctx.needs_input_grad), dict.fromkeys(_TRAINED.names)
    if grad is None:
        return tuple(gradients.values())
    if torch.is_grad_enabled():
        raise RuntimeError("undivided's FP8 layers have no second derivative, and take no create_graph=True")
    gradients["residual"] = summed_to(grad, ctx.residual_shape) if wants["residual"] else None
    grad, d_gate = converted(grad, ctx.dtype), None
    if gate is not None:
        grad, d_gate = HIDDEN_BACKWARD(grad, None, up, gate, ctx.activation)
    elif ctx.activation:
        grad = ACTIVATE_BACKWARD(grad, up, ctx.activation)
    gradients["bias"] = broadcast_gradient(grad, bias) if wants["bias"] else None
    for name, matrix, own in (("gate", gate_weight, d_gate), ("weight", weight, grad)):
        if own is None or not (wants["x"] or wants[name]):
            continue
        by_rows, by_columns = quantize_rows(own, BY_RUN, BY_COLUMN_RUN if wants[name] else None)
        if wants["x"]:
            turned = quantize(matrix, None, BY_SQUARE)[1].transposed
            gradients["x"] = scaled_linear(by_rows, turned, residual=gradients["x"], dtype=ctx.dtype)
        if wants[name]:
            gradients[name] = scaled_linear(by_columns.transposed, Scaled(*x).transposed, dtype=ctx.dtype)
    return tuple(gradients.values())


def _experts(*arguments: Any) -> Any:
    call, (first, second, is_fp8, *out) = ExpertsCall(*arguments[:9]), arguments[9:]
    return _native.experts(FRAMEWORK, call, False, *out, scales=(first, second), is_fp8=is_fp8)[0]


def _fake_grouped(call: dict[str, Any]) -> Any:
    a, b = call["a"], call["b"]
    if (a.dim(), b.dim()) != (2, 3) or a.shape[1] != b.shape[1]:
        raise ValueError(f"expected a of (rows, k) and b of (groups, k, n), got {list(a.shape)} and {list(b.shape)}")
    return a.new_empty(a.shape[0], b.shape[2], dtype=_result_type(a, b))


_QUANTIZE = Operation(
    "quantize(Tensor x, int[]? by_rows, int[]? by_columns) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_quantize,
    fake=lambda call: (
        *fake_quantized(call["x"], call["by_rows"]),
        *fake_quantized(call["x"], call["by_columns"], True),
    ),
    flops=None,
    sharding=lambda call: replicated(*[call["by_rows"]] * 2, *[call["by_columns"]] * 2),
)
_DEQUANTIZE = Operation(
    "dequantize(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    kernel=lambda data, scale, dtype: _native.dequantize(FRAMEWORK, data, scale, dtype_name(dtype)),
    fake=lambda call: dense_like(call["data"]).to(call["dtype"]),
    flops=None,
    sharding=lambda _: replicated(True),
)
LAYER_SCHEMA = (
    "Tensor x, Tensor? x_scale, Tensor weight, Tensor? weight_scale, Tensor? gate, Tensor? gate_scale, Tensor? bias,"
    " str? activation, Tensor? residual, Tensor? scale, ScalarType? dtype"
)
SCALED_LINEAR = Operation(
    f"scaled_linear({LAYER_SCHEMA}, bool keep) -> (Tensor, Tensor, Tensor)",
    kernel=run_scaled_linear,
    fake=lambda call: _fake_layer(call, call["dtype"], call["keep"]),
    flops=_layer_flops,
    sharding=lambda call: replicated(True, call["keep"], call["keep"] and call["gate"] is not None),
)
# `x` itself is here only for its gradient, so layers with one input can share its quantized copies.
_TRAINED: Operation = Operation(
    "fp8_linear(Tensor x, Tensor data, Tensor data_scale, Tensor? saved, Tensor? saved_scale, Tensor weight,"
    " Tensor? gate, Tensor? bias, str? activation, Tensor? residual) -> (Tensor, Tensor, Tensor)",
    kernel=_train,
    fake=lambda call: _fake_layer(call, None, bool(call["activation"])),
    flops=_layer_flops,
    sharding=lambda call: replicated(True, call["activation"], call["gate"] is not None),
    save=_save,
    backward=_differentiate,
)
_GROUPED = Operation(
    "scaled_grouped_matmul(Tensor a, Tensor? a_scale, Tensor b, Tensor? b_scale, Tensor offsets) -> Tensor",
    kernel=lambda a, a_scale, b, b_scale, *rest: _native.grouped_matmul(
        FRAMEWORK, a, b, *rest, scales=(a_scale, b_scale)
    ),
    fake=_fake_grouped,
    flops=lambda call, _: 2 * call["a"].numel() * call["b"].shape[-1],
    sharding=lambda _: replicated(True),
)
_EXPERTS = Operation(
    f"scaled_experts({ARGUMENTS}, Tensor? gate_up_scale, Tensor? down_scale, bool is_fp8) -> Tensor",
    kernel=_experts,
    fake=lambda call: call["x"].new_empty(call["x"].shape),
    flops=lambda call, _: count_flops(call, 1, 1),
    sharding=lambda _: replicated(True),
)
