"""What both versions of `flash_attn_with_kvcache` share."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._cached import cached
from .._torch import ensure_tensor
from ._conventions import Options

_INTEGERS: Any = (int, torch.SymInt, Integral)


def attend_cache(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    rotary: tuple[Tensor | None, Tensor | None, bool],
    lengths: int | Tensor | None,
    tables: tuple[Tensor | None, Tensor | None, Tensor | None],
    cu_seqlens_q: Tensor | None,
    options: Options,
    num_splits: int,
    wants_lse: bool,
) -> tuple[Tensor, Any]:
    """The output and the LSE of `flash_attn_with_kvcache`. `tables` are `attention_cached`'s pages, rows and starts."""
    cos, sin, interleaved = rotary
    if new[0] is None and (cos is not None or sin is not None):
        raise ValueError("rotary_cos and rotary_sin came without k; they apply only when keys are appended")
    if new[0] is not None and lengths is None:
        raise ValueError("k came without cache_seqlens, which says where to append it")
    if not isinstance(lengths, Tensor):
        lengths = _for_each_sequence(capacity(caches[0], tables[0]) if lengths is None else lengths, q, cu_seqlens_q)
    causal, window = options["causal"], options.get("window")
    positions = "rising" if causal or window not in (None, (-1, -1)) else "fixed"
    inputs = (q, *caches, lengths, *tables, *new, cos, sin, cu_seqlens_q, options.get("alibi"), options.get("sinks"))
    # A fixed number of splits is how flash-attn's users ask for bits that do not depend on the batch.
    settings = (options["scale"], causal, window, options.get("softcap"), bool(interleaved), positions, num_splits > 0)
    return cached(inputs, settings, wants_lse)


def _for_each_sequence(length: Any, q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    if not isinstance(length, _INTEGERS):
        raise TypeError(f"cache_seqlens is of type {type(length).__name__}; an int or an int32 tensor would fit")
    if not 0 <= length < 2**31:
        raise ValueError(f"cache_seqlens is {length}; a number of the cache's slots would fit")
    ensure_tensor("q", q)
    if cu_seqlens_q is not None:
        ensure_tensor("cu_seqlens_q", cu_seqlens_q)
    sequences = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    return torch.full((sequences,), length, dtype=torch.int32, device=q.device)


def capacity(k_cache: Tensor, pages: Tensor | None) -> int:
    if not isinstance(k_cache, Tensor) or k_cache.dim() != 4:
        raise ValueError("k_cache is no tensor of 4 axes; (batch or pages, slots, heads, dim) would fit")
    if pages is None:
        return k_cache.shape[1]
    if not isinstance(pages, Tensor) or pages.dim() != 2:
        raise ValueError("the table of pages is no tensor of 2 axes; (batch, pages of a sequence) would fit")
    return k_cache.shape[1] * pages.shape[1]
