"""`gen`, `ref` and `cmp` for ReLU, which has to be exact."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import Source, grid, moved, reference, sizes
from ._rule import Comparison, Expected

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]


def workloads(dtype: str = "float32", device: str | None = None) -> Iterator[dict[str, Any]]:
    name = "{device}_T{num_tokens}_D{hidden_dim}"
    return grid(name, dtype, device, num_tokens=(128, 512, 1024, 2048), hidden_dim=(768, 1024, 2048, 4096))


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """x, of (num_tokens, hidden_dim)."""
    return (Source(wl).normal(*sizes(wl, "num_tokens", "hidden_dim")),)


@reference(moved(1))
def ref_impl(inputs: Sequence[Tensor]) -> Tensor:
    (x,) = inputs
    expected = Expected(x.shape, x)
    expected.add(..., x.relu(), expected.precision.underflow)
    return expected.reference()


cmp_allclose = Comparison("relu", 1e-3, 1e-3, cancels=False)
