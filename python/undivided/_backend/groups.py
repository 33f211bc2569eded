"""torch's grouped GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import ops
from .nodes import bind, value
from .rewriter import SELECTIVE, Rewriter, inserted, laid_out

_NAMES = {"_grouped_mm": ("input", "mat2"), "grouped_mm": ("mat_a", "mat_b")}


@inserted
def grouped(*, a: Tensor, b: Tensor, offsets: Tensor, order: Sequence[int]) -> Any:
    return laid_out(ops.grouped_matmul(a, b, offsets, None, casts=False), order)


def rewrite(rewriter: Rewriter) -> None:
    for name, operands in _NAMES.items():
        for node in rewriter.nodes(name):
            if not (given := bind(node, name, *operands, offs=None, bias=None, out_dtype=None)):
                continue
            a, b, offsets, bias, _ = given
            reason = rewriter.policy.on_product(value(node), value(b).mT, is_fused=True)
            if offsets is None or bias is not None or value(a).dim() != 2 or value(node).dtype != value(a).dtype:
                reason = "it has a bias, another result type, or groups that are not of rows"
            elif rewriter.saves_by_operator:
                reason = SELECTIVE
            rewriter.replace("grouped_mm", node, grouped, {"a": a, "b": b, "offsets": offsets}, reason=reason)
