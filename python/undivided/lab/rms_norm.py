"""`gen`, `ref` and `cmp` for RMSNorm over the last axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import Source, default_device, grid, large_first, moved, reference, sizes, unfused_rows
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]

#: The squares of such values overflow f16, but their mean does not.
_large = large_first(96)


def workloads(dtype: str = "bfloat16", device: str | None = None) -> Iterator[dict[str, Any]]:
    if (device or default_device()) == "cpu":
        lengths, widths = [128, 256, 512], [768, 1024]
    else:
        lengths, widths = [512, 1024, 2048], [2048, 4096, 8192]
    return grid("{device}_S{seq_len}_D{hidden_dim}", dtype, device, batch=[1], seq_len=lengths, hidden_dim=widths)


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """x, of (batch, seq_len, hidden_dim), and a weight that is drawn, so that a kernel cannot leave it out."""
    source, shape = Source(wl), sizes(wl, "batch", "seq_len", "hidden_dim")
    return source.normal(*shape).mul_(0.5), source.uniform(shape[-1]) + 0.5


@reference(moved(1), _large)
def ref_impl(inputs: Sequence[Tensor], eps: float = 1e-6) -> Tensor:
    def normalized(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float() if x.itemsize < 4 else x
        return x * (wide.square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype) * weight

    x, weight = inputs
    return unfused_rows(normalized, x, weight)


cmp_allclose = Comparison("rms_norm_f64", 1e-3, 1e-3, large=_large)
