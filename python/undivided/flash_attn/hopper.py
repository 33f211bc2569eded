"""FlashAttention-3's functions, which `install()` offers as `flash_attn_interface`. An empty row's LSE is −∞ here.

`num_splits` without a cache, `pack_gqa`, `sm_margin` and `scheduler_metadata` are hints about speed, and are ignored.
A descale is read only if its tensor is FP8. FP8 queries give a bfloat16 output, and FP8 inputs have no backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._merge import merge
from .._torch import ensure_tensor
from ._conventions import dense, fill, unpacked
from ._errors import runtime_errors
from ._fp8 import is_fp8
from ._hopper_calls import attend_fp8, attend_hopper_cache, attend_tokens, for_dense, hopper_options, with_scratch
from ._hopper_passes import _flash_attn_backward as _flash_attn_backward
from ._hopper_passes import _flash_attn_forward as _flash_attn_forward
from ._qv import with_qv


@runtime_errors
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
    options = hopper_options(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic)
    if is_fp8(k):
        out, lse = attend_fp8((q, k, v), qv, (q_descale, k_descale, v_descale), options, return_attn_probs)
        return (out, lse) if return_attn_probs else out
    q, k, options = for_dense(q, k, v, qv, options)
    if not return_attn_probs:
        return dense(q, k, v, options, False).contiguous()
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out.contiguous(), lse.detach()


@runtime_errors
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
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise ValueError(f"expected qkv of {num_heads_q} query heads and equal KV heads, got {qkv.shape[2]}")
        q, k, v = qkv.split_with_sizes([num_heads_q, kv_heads, kv_heads], 2)
    else:
        q, k, v = unpacked("qkv", qkv, 5, 3)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *options, 1, None, deterministic, sm_margin, return_attn_probs)


@runtime_errors
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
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
    """`flash_attn_func` on packed sequences, or padded ones where `cu_seqlens` is None. Only `seqused` tokens count."""
    options = hopper_options(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic)
    offsets, used = (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k)
    if is_fp8(k):
        descales = q_descale, k_descale, v_descale
        out, lse = attend_fp8((q, k, v), qv, descales, options, return_attn_probs, offsets, used)
    else:
        out, lse = attend_tokens(*with_qv(q, k, v, qv), v, offsets, used, options, return_attn_probs)
    return (out, lse) if return_attn_probs else out


@runtime_errors
def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, sequence, heads, dim) by LSEs of (splits, batch, sequence, heads)."""
    ensure_tensor("out_partial", out_partial)
    ensure_tensor("lse_partial", lse_partial)
    if lse_partial.dim() != 4:
        raise ValueError(f"expected lse_partial as (splits, batch, sequence, heads), got {list(lse_partial.shape)}")
    merged, lse = merge(out_partial.unbind(), lse_partial.transpose(2, 3).unbind())
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse.transpose(1, 2)
    return fill("out", out, merged), lse.transpose(1, 2)


@runtime_errors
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
    options = hopper_options(softmax_scale, causal, window_size, attention_chunk, softcap, False)
    options.update(new_k=k, new_v=v, pages=page_table, rows=cache_batch_idx, starts=cache_leftpad)
    options["cu_seqlens_q"] = cu_seqlens_q
    if not rotary_cos is rotary_sin is None:
        options.update(cos=rotary_cos, sin=rotary_sin, interleaved=bool(rotary_interleaved))
    extras = {"qv": qv, "cu_seqlens_k_new": cu_seqlens_k_new, "rotary_seqlens": rotary_seqlens}
    descales = q_descale, k_descale, v_descale
    out, lse = attend_hopper_cache(
        q, k_cache, v_cache, cache_seqlens, options, num_splits, return_softmax_lse, descales=descales, **extras
    )
    return with_scratch(out, lse) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: object,
    **named_hints: object,
) -> Tensor:
    """Our kernels compute their own schedules, so this is one zero, for callers that keep it in a buffer."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
