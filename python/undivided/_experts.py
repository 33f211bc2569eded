"""The grouped GEMM, and mixtures of experts."""

from __future__ import annotations

from typing import Any

from . import _native
from ._libraries import library_of, torch_ops
from ._matmul import Activation, ensure_activation
from ._types import Array, ExpertsCall

_REQUIRED = ExpertsCall._fields[:5]


def grouped_matmul(a: Array, b: Array, offsets: Array, *, out: Array | None = None) -> Array:
    """A GEMM for each group of rows, accumulated in float32. It has gradients, and never waits for the device.

    Args:
        a: (rows, k), of float16, bfloat16 or float32, with any strides.
        b: (groups, k, n), in the type of `a`. The result is (rows, n), and 0 in the rows beyond the last offset.
            If `b` is (rows, n), then `a` is (m, rows) and the result is (groups, m, n), as for a weight's gradient.
        offsets: (groups), of int32 on the same device: where each group ends. A group may have any size, 0 too.
        out: As for `matmul`.
    """
    library = library_of("a", a)
    if library.is_direct(a, b, offsets, out):
        result: Array = _native.grouped_matmul(library.FRAMEWORK, a, b, offsets, out)
        return result
    library.ensure_tensor("b", b)
    library.ensure_tensor("offsets", offsets)
    result = torch_ops().grouped_matmul(a, b, offsets, out)
    return result


def experts(
    x: Array,
    gate_up_weight: Array,
    down_weight: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: Activation = "silu",
    out: Array | None = None,
) -> Array:
    """For each token, the weighted sum of its chosen experts' gated MLPs. It has gradients.

    The routing stays on the device, so one CUDA graph serves every routing. Each run gives the same bits.

    Args:
        x: (tokens, hidden), of float16, bfloat16 or float32.
        gate_up_weight: (experts, 2 · intermediate, hidden), with the gate's rows first, in the type of `x`.
        down_weight: (experts, hidden, intermediate), likewise.
        expert_ids: (tokens, top_k), of int32 or int64. An id that names no expert adds nothing.
        expert_weights: (tokens, top_k), of any of the three float types.
        activation: Of the gate, as for `linear`.
        out: As for `matmul`.
    """
    ensure_activation(activation)
    call = ExpertsCall(x, gate_up_weight, down_weight, expert_ids, expert_weights, None, None, activation, "halves")
    result: Array = run_experts(call, out)
    return result


def run_experts(call: ExpertsCall, out: Any = None) -> Any:
    library, (*tensors, _, _) = library_of("x", call.x), call
    if library.is_direct(*tensors, out):
        return _native.experts(library.FRAMEWORK, call, False, out)[0]
    for name, tensor in zip(_REQUIRED, tensors[: len(_REQUIRED)], strict=True):
        library.ensure_tensor(name, tensor)
    return torch_ops().experts(call, out)
