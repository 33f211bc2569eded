"""`gen`, `ref` and `cmp` for RoPE on q and k, with each head split into halves (not interleaved)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import Source, grid, moved, reference, sizes, unfused
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]


def workloads(dtype: str = "float32", device: str | None = None) -> Iterator[dict[str, Any]]:
    name = "{device}_B{batch}_S{seqlen}_H{num_heads}_D{head_dim}"
    for wl in grid(name, dtype, device, batch=(1, 2), seqlen=(128, 512, 2048), num_heads=(8, 32), head_dim=(64, 128)):
        yield wl | {"name": f"{wl['name']}_R{wl['head_dim'] // 2}", "rotary_dim": wl["head_dim"] // 2}


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """q and k, of (batch, seqlen, num_heads, head_dim); cos and sin, of (seqlen, 1, rotary_dim)."""
    source, shape = Source(wl), sizes(wl, "batch", "seqlen", "num_heads", "head_dim")
    table = shape[1], 1, wl.get("rotary_dim", shape[3] // 2)
    return source.normal(*shape), source.normal(*shape), source.normal(*table), source.normal(*table)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    import torch

    pairs = cos.shape[-1]
    first, second, rest = x.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], -1)


@reference(moved(2))
def ref_impl(inputs: Sequence[Tensor], conj: bool = False) -> tuple[Tensor, ...]:
    """`conj` applies the inverse rotation."""
    q, k, cos, sin = inputs
    return tuple(unfused(_rope, (x, cos, -sin if conj else sin), x.shape) for x in (q, k))


cmp_allclose = Comparison("rotary_f64", 1e-5, 1e-5)
