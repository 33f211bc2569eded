"""flash-attn 2's `flash_attn_with_kvcache`, and what version 3's shares with it."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .. import _native, ops
from .._torch import FRAMEWORK, ensure_tensor, is_direct
from ._conventions import options_of, with_unit_stride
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
    options.update(new_k=k, new_v=v, pages=block_table, rows=cache_batch_idx, starts=cache_leftpad)
    if not rotary_cos is rotary_sin is None:
        options.update(cos=rotary_cos, sin=rotary_sin, interleaved=bool(rotary_interleaved))
    out, lse = attend_cache(q, k_cache, v_cache, cache_seqlens, options, num_splits, return_softmax_lse)
    if not return_softmax_lse:
        return with_unit_stride(out)
    used: Any = keys if cache_seqlens is None else cache_seqlens
    if is_shifted(options):
        used = used + (0 if k is None else k.shape[1]) - (0 if cache_leftpad is None else cache_leftpad)
    return with_unit_stride(out), as_theirs(lse, options, used)


def attend_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Any, options: Any, num_splits: int, wants_lse: bool
) -> tuple[Tensor, Any]:
    """The output and the LSE of `flash_attn_with_kvcache`. It completes `options`: `CacheOptions`, and `mask_mod`."""
    lengths = checked_lengths(q, k_cache, lengths, options)
    # A fixed number of splits is how flash-attn's users ask for bits that do not depend on the batch.
    if num_splits > 0:
        options["batch_invariant"] = True
    if "mask_mod" in options:
        ensure_tensor("q", q)
        tensors, rest = (q, k_cache, v_cache, lengths), {name: x for name, x in options.items() if name != "mask_mod"}
        out, lse = ops.attention_cached_with_functions(tensors, rest, (None, options["mask_mod"]), wants_lse, None)
        return out, lse
    if is_direct(q, k_cache, v_cache, options["new_k"], options["new_v"], options.get("cos"), options.get("sin")):
        return _native.attention_cached(FRAMEWORK, q, k_cache, v_cache, lengths, options, bool(wants_lse), None)
    ensure_tensor("q", q)
    return ops.attention_cached(q, k_cache, v_cache, lengths, options, bool(wants_lse), None)


def checked_lengths(q: Tensor, k_cache: Tensor, lengths: Any, options: Any) -> Tensor:
    """`cache_seqlens` as a tensor. With RoPE, it tells `options` where the queries sit."""
    if "cos" in options:
        if options["new_k"] is None:
            raise ValueError("expected k with rotary_cos and rotary_sin, which apply only to an append, got None")
        options["query_positions"] = "rising" if options["causal"] or "window" in options else "fixed"
    if options["new_k"] is not None and lengths is None:
        raise ValueError("expected cache_seqlens, which says where to append k, got None")
    if isinstance(lengths, Tensor):
        return lengths
    length = capacity(k_cache, options["pages"]) if lengths is None else lengths
    return _for_each_sequence(length, q, options.get("cu_seqlens_q"))


def _for_each_sequence(length: Any, q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    if not isinstance(length, _INTEGERS):
        raise TypeError(f"expected cache_seqlens to be an int or an int32 tensor, got {type(length).__name__}")
    if not 0 <= length < 2**31:
        raise ValueError(f"expected cache_seqlens to be a number of the cache's slots, got {length}")
    ensure_tensor("q", q)
    if cu_seqlens_q is not None:
        ensure_tensor("cu_seqlens_q", cu_seqlens_q)
    sequences = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    return torch.full((sequences,), length, dtype=torch.int32, device=q.device)


def capacity(k_cache: Tensor, pages: Tensor | None) -> int:
    if not isinstance(k_cache, Tensor) or k_cache.dim() != 4:
        raise ValueError(f"expected k_cache of shape (batch or pages, slots, heads, dim), got {_shape_of(k_cache)}")
    if pages is None:
        return k_cache.shape[1]
    if not isinstance(pages, Tensor) or pages.dim() != 2:
        raise ValueError(f"expected a page table of shape (batch, pages of a sequence), got {_shape_of(pages)}")
    return k_cache.shape[1] * pages.shape[1]


def _shape_of(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
