"""`gen`, `ref` and `cmp` for a causal depthwise convolution along the last axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import Source, grid, moved, reference, sizes, unfused
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]


def workloads(dtype: str = "float32", device: str | None = None) -> Iterator[dict[str, Any]]:
    name = "{device}_B{batch}_D{dim}_S{seqlen}_W{width}"
    return grid(name, dtype, device, batch=(2, 4), dim=(64, 2048), seqlen=(128, 512, 2048), width=(2, 4))


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """x, of (batch, dim, seqlen); and in f32 a weight of (dim, width) and a bias."""
    import torch

    source, (batch, dim, length) = Source(wl), sizes(wl, "batch", "dim", "seqlen")
    x, weight = source.normal(batch, dim, length), source.normal(dim, wl.get("width", 4), dtype=torch.float32)
    return x, weight, source.normal(dim, dtype=torch.float32)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The last tap takes a position's own value. It is written out, since cuDNN's convolution may use TF32."""
    import torch

    length, width = x.shape[-1], weight.shape[-1]
    padded = torch.nn.functional.pad(x, (width - 1, 0))
    return sum((weight[:, tap, None] * padded[..., tap : tap + length] for tap in range(width)), bias[:, None])


@reference(moved(1))
def ref_impl(inputs: Sequence[Tensor]) -> Tensor:
    return unfused(_convolved, inputs, inputs[0].shape)


cmp_allclose = Comparison("causal_conv1d_f64", 1e-3, 1e-3)
