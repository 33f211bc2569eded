"""`gen`, `ref` and `cmp` for LayerNorm over the last axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import Source, grid, large_first, moved, reference, sizes, unfused_rows
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]

#: The squares of such values overflow f16, but their mean does not.
_large = large_first(96)


def workloads(dtype: str = "bfloat16", device: str | None = None) -> Iterator[dict[str, Any]]:
    name = "LN_B{batch}_S{seq_len}_D{hidden_dim}"
    return grid(name, dtype, device, batch=[16], seq_len=(2048, 4096), hidden_dim=(4096, 8192))


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """x, of (batch, seq_len, hidden_dim), and a weight and a bias that are drawn, so that neither can be left out."""
    source, shape = Source(wl), sizes(wl, "batch", "seq_len", "hidden_dim")
    return source.normal(*shape).mul_(0.5), source.uniform(shape[-1]) + 0.5, source.normal(shape[-1]) / 2


@reference(moved(1), _large)
def ref_impl(inputs: Sequence[Tensor], eps: float = 1e-5) -> Tensor:
    def normalized(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        centered = x - x.mean(-1, keepdim=True)
        wide = centered.float() if x.itemsize < 4 else centered
        return centered * (wide.square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype) * weight + bias

    x, weight, bias = inputs
    return unfused_rows(normalized, x, weight, bias)


cmp_allclose = Comparison("layer_norm_f64", 1e-3, 1e-2, large=_large)
