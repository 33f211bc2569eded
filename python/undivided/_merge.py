"""Merging attention's results over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Iterable

from . import _native
from ._libraries import library_of, torch_ops
from ._types import Array, Layout


def merge(outs: Iterable[Array], lses: Iterable[Array], *, layout: Layout = "bshd") -> tuple[Array, Array]:
    """`(out, lse)` over the union of disjoint sets of keys, from the results over each set. It has gradients.

    Sums are taken in float32. Where a log-sum-exp is −∞, that part's output is ignored. Give sinks to just one part.

    Args:
        outs: Outputs of one type and shape: four axes in `layout`, or packed (tokens, heads, dim).
        lses: Their log-sum-exps, float32 (batch, heads, queries) or (heads, tokens).
        layout: As for `attention`.
    """
    outs, lses = list(outs), list(lses)
    if not outs:
        raise ValueError("expected at least one part in outs, got none")
    library = library_of("outs[0]", outs[0])
    if library.is_direct(*outs, *lses):
        return _native.merge(library.FRAMEWORK, outs, lses, layout)
    out, lse = torch_ops().merge(outs, lses, layout)
    return out, lse
