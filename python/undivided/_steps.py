"""Decoding steps that come to a drop-in as ordinary attention: a few queries on many keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._cached import attention_cached

# Up to here a call mostly reads, so it gains from splitting the keys and from sharing them between heads.
MOST_QUERIES = 8


def has_many_keys(batch: int, keys: int) -> bool:
    """With fewer, making the lengths takes the host longer than an H100 saves."""
    return keys >= 4096 or (keys >= 512 and batch * keys >= 16384)


def attend_step(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention` on (batch, sequence, heads, dim) by the kernels for caches. It has no gradient."""
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k has batch size {k.shape[0]} but q has {q.shape[0]}; they must agree")
    lengths = torch.full((q.shape[0],), k.shape[1], dtype=torch.int32, device=q.device)
    return attention_cached(q, k, v, lengths, **options)
