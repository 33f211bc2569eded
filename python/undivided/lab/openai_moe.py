"""`gen`, `ref` and `cmp` for the experts of gpt-oss."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import Source, grid, large_first, reference, sizes, unfused
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]

#: gpt-oss clamps the projections to this, and multiplies a gate by that in its sigmoid.
_LIMIT, _SLOPE = 7.0, 1.702
#: Only such values reach the clamp.
_large = large_first(1.5)


def workloads(dtype: str = "float32", device: str | None = None) -> Iterator[dict[str, Any]]:
    name, fixed = "{device}_B{batch}_S{seq_len}_E{num_experts}", {"hidden_dim": [2880], "expert_dim": [5760]}
    return grid(name, dtype, device, batch=(1, 4), seq_len=(512, 1024), num_experts=(2, 4), top_k=[2], **fixed)


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """x, each token's experts, its weights of all experts, and the weight and bias of both projections.

    The first projection has `expert_dim` columns, gate and up in turn. A token may name an expert twice.
    """
    import torch

    batch, length, width, experts, chosen = sizes(wl, "batch", "seq_len", "hidden_dim", "num_experts", "top_k")
    source, inner = Source(wl), wl.get("expert_dim", 4 * width)
    return (
        source.normal(batch, length, width) / 10,
        source.integers(0, experts, batch * length, chosen, dtype=torch.int64),
        source.uniform(batch, length, experts).softmax(-1),
        source.normal(experts, width, inner) / 10,
        source.normal(experts, inner) / 100,
        source.normal(experts, inner // 2, width) / 10,
        source.normal(experts, width) / 100,
    )


def _projected(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In a wider type, so that torch's settings for TF32 and 16-bit sums don't count."""
    wide = x.float() if x.itemsize < 4 else x.double()
    return (wide @ weight.to(wide.dtype)).to(x.dtype) + bias


def _experts(x: Tensor, ids: Tensor, weights: Tensor, *experts: Tensor) -> Tensor:
    tokens, weights = x.flatten(0, -2), weights.flatten(0, -2)
    out = tokens.new_zeros(tokens.shape)
    for expert, (gate_up, gate_up_bias, down, down_bias) in enumerate(zip(*experts, strict=True)):
        times = (ids == expert).sum(-1)
        rows = times.nonzero()[:, 0]
        both = _projected(tokens[rows], gate_up, gate_up_bias)
        gate, up = both[:, ::2].clamp(max=_LIMIT), both[:, 1::2].clamp(-_LIMIT, _LIMIT)
        hidden = gate * (_SLOPE * gate).sigmoid() * (up + 1)
        out = out.index_add(0, rows, _projected(hidden, down, down_bias) * (weights[:, expert] * times)[rows, None])
    return out.view(x.shape)


@reference(lambda inputs: {"flops": 2 * inputs[1].numel() * (inputs[3][0].numel() + inputs[5][0].numel())}, _large)
def ref_impl(inputs: Sequence[Tensor]) -> Tensor:
    return unfused(_experts, inputs, inputs[0].shape, depth=inputs[0].shape[-1] + inputs[5].shape[1])


cmp_allclose = Comparison("openai_moe_f64", 1e-2, 1e-2, large=_large)
