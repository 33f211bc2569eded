"""The grouped GEMM, and mixtures of experts."""

from __future__ import annotations

from typing import Any, Literal

from . import _native
from ._libraries import library_of, torch_ops
from ._matmul import Activation, ensure_activation
from ._quantized import Quantized, is_fp8, scaled
from ._types import Array, ExpertsCall

_REQUIRED = ExpertsCall._fields[:5]


def grouped_matmul(a: Array | Quantized, b: Array | Quantized, offsets: Array, *, out: Array | None = None) -> Array:
    """A GEMM for each group of rows, accumulated in float32. It has gradients, and never waits for the device.

    Args:
        a: (rows, k), of float16, bfloat16 or float32, with any strides.
        b: (groups, k, n), in the type of `a`. The result is (rows, n), and 0 in the rows beyond the last offset.
            If `b` is (rows, n), then `a` is (m, rows) and the result is (groups, m, n), as for a weight's gradient.
            Otherwise either may be a `Quantized`, as for `linear`, with blocks of 128 or all along k.
        offsets: (groups), of int32 on the same device: where each group ends. A group may have any size, 0 too.
        out: As for `matmul`.
    """
    if type(a) is Quantized or type(b) is Quantized:
        result: Array = torch_ops().scaled_grouped_matmul(scaled("a", a), scaled("b", b), offsets, out)
        return result
    library = library_of("a", a)
    if library.is_direct(a, b, offsets, out):
        result = _native.grouped_matmul(library.FRAMEWORK, a, b, offsets, out)
        return result
    library.ensure_tensor("b", b)
    library.ensure_tensor("offsets", offsets)
    result = torch_ops().grouped_matmul(a, b, offsets, out)
    return result


def experts(
    x: Array,
    gate_up_weight: Array | Quantized,
    down_weight: Array | Quantized,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: Activation = "silu",
    precision: Literal["fp8"] | None = None,
    out: Array | None = None,
) -> Array:
    """For each token, the weighted sum of its chosen experts' gated MLPs. It has gradients.

    The routing stays on the device, so one CUDA graph serves every routing. Each run gives the same bits.

    Args:
        x: (tokens, hidden), of float16, bfloat16 or float32.
        gate_up_weight: (experts, 2 · intermediate, hidden), with the gate's rows first, in the type of `x`.
        down_weight: (experts, hidden, intermediate), likewise. Either may be a `Quantized`, and there are then no
            gradients.
        expert_ids: (tokens, top_k), of int32 or int64. An id that names no expert adds nothing.
        expert_weights: (tokens, top_k), of any of the three float types.
        activation: Of the gate, as for `linear`.
        precision: "fp8" quantizes the activations too, which is faster for many tokens. Both weights must be quantized.
        out: As for `matmul`.
    """
    ensure_activation(activation)
    call = ExpertsCall(x, gate_up_weight, down_weight, expert_ids, expert_weights, None, None, activation, "halves")
    result: Array = run_experts(call, out, is_fp8(precision))
    return result


def run_experts(call: ExpertsCall, out: Any = None, quantizes: bool = False) -> Any:
    if quantizes or type(call.gate_up_weight) is Quantized or type(call.down_weight) is Quantized:
        x, first, second = (scaled(name, operand) for name, operand in zip(_REQUIRED[:3], call[:3], strict=True))
        if x.scale is not None:
            raise TypeError("expected x to be a tensor of floats, got a Quantized")
        call = ExpertsCall(x.data, first.data, second.data, *call[3:])
        return torch_ops().scaled_experts(call, (first.scale, second.scale), quantizes, out)
    library, (*tensors, _, _) = library_of("x", call.x), call
    if library.is_direct(*tensors, out):
        return _native.experts(library.FRAMEWORK, call, False, out)[0]
    for name, tensor in zip(_REQUIRED, tensors[: len(_REQUIRED)], strict=True):
        library.ensure_tensor(name, tensor)
    return torch_ops().experts(call, out)
