"""flash-attn 2's `flash_attn_with_kvcache`, and what version 3's shares with it."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._cached import cached
from .._torch import ensure_tensor
from ._conventions import Options, options_of, with_unit_stride
from ._errors import runtime_errors
from ._lse import as_theirs, is_shifted

_INTEGERS: Any = (int, torch.SymInt, Integral)


@runtime_errors
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after writing `k` and `v` into it at `cache_seqlens`. It has no backward pass."""
    keys = capacity(k_cache, block_table)
    options = options_of(keys, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False)
    rotary, tables = (rotary_cos, rotary_sin, rotary_interleaved), (block_table, cache_batch_idx, cache_leftpad)
    out, lse = attend_cache(
        q, (k_cache, v_cache), (k, v), rotary, cache_seqlens, tables, None, options, num_splits, return_softmax_lse
    )
    if not return_softmax_lse:
        return with_unit_stride(out)
    used: Any = keys if cache_seqlens is None else cache_seqlens
    if is_shifted(options):
        used = used + (0 if k is None else k.shape[1]) - (0 if cache_leftpad is None else cache_leftpad)
    return with_unit_stride(out), as_theirs(lse, options, used)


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
