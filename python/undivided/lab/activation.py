"""`gen`, `ref` and `cmp` for SwiGLU: the SiLU of each row's first half, times its second half."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import LARGE_SCORES, Source, enlarge, grid, moved, reference, sizes, unfused_rows
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]


def workloads(dtype: str = "float32", device: str | None = None) -> Iterator[dict[str, Any]]:
    name = "{device}_T{num_tokens}_D{hidden_dim}"
    return grid(name, dtype, device, num_tokens=(128, 256, 512), hidden_dim=(768, 1024, 2048))


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """x, of (num_tokens, 2 · hidden_dim)."""
    tokens, width = sizes(wl, "num_tokens", "hidden_dim")
    return (Source(wl).normal(tokens, 2 * width),)


def _large_gates(inputs: Sequence[Tensor]) -> None:
    enlarge(inputs[0].chunk(2, -1)[0], LARGE_SCORES)


def _swiglu(x: Tensor) -> Tensor:
    import torch

    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@reference(moved(0.5), _large_gates)
def ref_impl(inputs: Sequence[Tensor]) -> Tensor:
    (x,) = inputs
    return unfused_rows(_swiglu, x, width=x.shape[-1] // 2)


cmp_allclose = Comparison("swiglu_f64", 1e-3, 1e-3, large=_large_gates)
