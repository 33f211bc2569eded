"""FlashAttention-3's functions, which `install()` offers as `flash_attn_interface`. An empty row's LSE is −∞ here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._cached import merge
from .._packed import attend_used
from .._torch import ensure_tensor
from ._cache import attend_cache
from ._conventions import dense, fill, options_of, refuse, unpacked


def _refuse_extras(
    qv: object, q: object, k: object, v: object, chunk: int, pack_gqa: object, sm_margin: int, num_splits: int = 1
) -> None:
    has_tensors = not (qv is None and q is None and k is None and v is None)
    if has_tensors or chunk or sm_margin or pack_gqa is not None or num_splits > 1:
        refuse(qv=(qv, None), q_descale=(q, None), k_descale=(k, None), v_descale=(v, None))
        refuse(attention_chunk=(chunk, 0), pack_gqa=(pack_gqa, None), sm_margin=(sm_margin, 0))
        refuse(num_splits=(num_splits, 1))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on (batch, sequence, heads, dim): the output, or `(out, lse)` with `return_attn_probs`."""
    _refuse_extras(qv, q_descale, k_descale, v_descale, attention_chunk, pack_gqa, sm_margin, num_splits)
    options = options_of(None, 0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    if not return_attn_probs:
        return dense(q, k, v, options, False)
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, lse.detach()


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on (batch, sequence, 3, heads, dim), or on (batch, sequence, all heads, dim) with q's first."""
    ensure_tensor("qkv", qkv)
    if qkv.dim() == 4 and num_heads_q is not None:
        key_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or key_heads < 1:
            raise ValueError(f"qkv has {qkv.shape[2]} heads; num_heads_q = {num_heads_q} and two equal parts would fit")
        q, k, v = qkv.split_with_sizes([num_heads_q, key_heads, key_heads], 2)
    else:
        q, k, v = unpacked("qkv", qkv, 5, 3)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *options, 1, None, deterministic, sm_margin, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on packed sequences, of which only the first `seqused` tokens count."""
    _refuse_extras(qv, q_descale, k_descale, v_descale, attention_chunk, pack_gqa, sm_margin, num_splits)
    options = options_of(None, 0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    options["return_lse"] = return_attn_probs
    results = attend_used(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, options)
    return (results[0], results[1].detach()) if return_attn_probs else results


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, sequence, heads, dim) by LSEs of (splits, batch, sequence, heads)."""
    ensure_tensor("out_partial", out_partial)
    ensure_tensor("lse_partial", lse_partial)
    if lse_partial.dim() != 4:
        raise ValueError(f"lse_partial has shape {list(lse_partial.shape)}; (splits, batch, sequence, heads) would fit")
    merged, lse = merge(out_partial.unbind(), lse_partial.transpose(2, 3).unbind())
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse.transpose(1, 2)
    return fill("out", out, merged), lse.transpose(1, 2)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after writing `k` and `v` into it at `cache_seqlens`. It has no backward pass."""
    _refuse_extras(qv, q_descale, k_descale, v_descale, attention_chunk, pack_gqa, sm_margin)
    refuse(rotary_seqlens=(rotary_seqlens, None), scheduler_metadata=(scheduler_metadata, None))
    if k is not None and cu_seqlens_k_new is not cu_seqlens_q:
        raise ValueError(
            "cu_seqlens_k_new is not cu_seqlens_q, but ragged queries append one key each; give one tensor"
        )
    options = options_of(None, 0.0, softmax_scale, causal, window_size, softcap, None, False)
    rotary, tables = (rotary_cos, rotary_sin, rotary_interleaved), (page_table, cache_batch_idx, cache_leftpad)
    out, lse = attend_cache(
        q,
        (k_cache, v_cache),
        (k, v),
        rotary,
        cache_seqlens,
        tables,
        cu_seqlens_q,
        options,
        num_splits,
        return_softmax_lse,
    )
    # The last two are FlashAttention-3's scratch.
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out
