"""Ulysses: the ranks trade a part of the sequence for a part of the heads, attend, and trade back."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._attention import attention
from .._mask import PreparedMask
from .._types import Layout
from ..ops._operation import autocast
from ._group import Group

# The axis of each option that runs over the heads.
_HEAD_AXES = {"alibi": -1, "sinks": -1, "mask": -3, "bias": -3}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "bshd",
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Any,
) -> Any:
    """`attention` on the whole sequence, for this rank's queries. Rank r holds the r-th of equal runs of tokens.

    q's heads are a multiple of the group's size. The options are `attention`'s, for all heads and the whole sequence.
    `out` takes a copy of the result, with the rules of `attention`'s.
    """
    ranks = Group(group)
    ranks.check(q, k, v)
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f'expected layout to be "bshd" or "bhsd", got {layout!r}')
    inputs = autocast(q, k, v) if out is None else (q, k, v)
    q, k, v = (x.transpose(1, 2) if layout == "bhsd" else x for x in inputs)
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads % ranks.size:
        raise ValueError(f"expected q's heads to be a multiple of {ranks.size} ranks, got {heads}; use ring_attention")
    if not kv_heads or heads % kv_heads or v.shape[2] != kv_heads:
        raise ValueError(f"expected equal KV heads that divide q's {heads} heads, got {kv_heads} and {v.shape[2]}")
    if (copies := math.lcm(kv_heads, ranks.size) // kv_heads) > 1:
        k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)
    for name, axis in _HEAD_AXES.items():
        if options.get(name) is not None:
            options[name] = _own_heads(name, options[name], axis, heads, ranks)
    first = ranks.rank * heads // ranks.size
    if callable(score_mod := options.get("score_mod")):
        options["score_mod"] = lambda score, batch, head, *at: score_mod(score, batch, head + first, *at)
    if callable(mask_mod := options.get("mask_mod")):
        options["mask_mod"] = lambda batch, head, *at: mask_mod(batch, head + first, *at)
    if options.get("dropout"):
        # Ranks that were seeded alike would give different heads the same dropout mask.
        options["seed"] = (_torch.draw_seed(q) if options.get("seed") is None else options["seed"]) ^ ranks.rank

    q, k, v = (_all_to_all(x, 2, 1, ranks) for x in (q, k, v))
    results: Any = attention(q, k, v, return_lse=return_lse, **options)
    result = _all_to_all(results[0] if return_lse else results, 1, 2, ranks)
    result = result.transpose(1, 2) if layout == "bhsd" else result
    out = result if out is None else _torch.copy_into(out, result)
    return (out, _all_to_all(results[1], 2, 1, ranks)) if return_lse else out


def _own_heads(name: str, option: Any, axis: int, heads: int, group: Group) -> Any:
    tensor = option._outline if isinstance(option, PreparedMask) else option
    if tensor.dim() < -axis or (axis == -3 and tensor.shape[axis] == 1):
        return option
    if tensor.shape[axis] != heads:
        raise ValueError(f"expected {name} for all {heads} heads, got shape {list(tensor.shape)}")
    own = axis, group.rank * heads // group.size, heads // group.size
    if not isinstance(option, PreparedMask):
        return tensor.narrow(*own)
    part = copy.copy(option)
    part._outline, part._bits = option._outline.narrow(*own), option._bits.narrow(*own)
    return part


def _all_to_all(tensor: Tensor, scattered: int, gathered: int, group: Group) -> Tensor:
    """Splits one axis among the ranks, and joins their parts of another."""
    shape, ones = tensor.shape, [1] * group.size
    parts = tensor.view(*shape[:scattered], group.size, shape[scattered] // group.size, *shape[scattered + 1 :])
    return group.exchange(parts.movedim(scattered, 0), ones, ones).movedim(0, gathered).flatten(gathered, gathered + 1)
