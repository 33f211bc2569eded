"""FlashAttention-3's arguments as ours. Its outputs are contiguous."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._dropin.varlen import attend_used, used_offsets
from .._torch import ensure_tensor
from ._cache import attend_cache
from ._chunks import add_chunks, with_chunk_mask
from ._conventions import Options, options_of, refuse
from ._fp8 import Descales, is_fp8, with_descales
from ._qv import attend_cache_with_qv, with_qv

# Of queries and of keys.
Pair = tuple[Any, Any]


def hopper_options(scale: Any, causal: bool, window: Any, chunk: int, softcap: float, deterministic: bool) -> Options:
    options = options_of(None, 0.0, scale, causal, window, softcap, None, deterministic)
    if chunk:
        add_chunks(options, chunk)
    return options


def for_dense(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, options: Options) -> tuple[Tensor, Tensor, Options]:
    """q, k and the keywords, as `attention` takes them."""
    if "chunk" in options:
        ensure_tensor("q", q)
        ensure_tensor("k", k)
        # `attention` names any other rank.
        options = with_chunk_mask(options, k.shape[1] - q.shape[1] if q.dim() == k.dim() == 4 else 0)
    return *with_qv(q, k, v, qv), options


def as_packed(offsets: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    """With no offsets, tensors are a padded batch. It gives the offsets, and the tensors as (tokens, heads, dim)."""
    if offsets is not None:
        return offsets, *tensors
    for tensor in tensors:
        ensure_tensor("each of q, k and v", tensor)
        if tensor.dim() != 4:
            raise ValueError(f"expected (batch, sequence, heads, dim) where cu_seqlens is None, got {tensor.shape}")
    batch, length = tensors[0].shape[:2]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=tensors[0].device) * length
    return offsets, *(x.flatten(0, 1) for x in tensors)


def attend_tokens(q: Tensor, k: Tensor, v: Tensor, offsets: Pair, used: Pair, options: Options, wants_lse: bool) -> Any:
    """The output, and the LSE or None. Queries and keys may each be packed or padded."""
    (offsets_q, tokens), (offsets_k, k, v) = as_packed(offsets[0], q), as_packed(offsets[1], k, v)
    if "chunk" in options:
        (offsets_q, offsets_k, options), used = used_offsets(offsets_q, offsets_k, *used, options), (None, None)
        # A captured tensor may not be empty.
        diagonals = torch.nn.functional.pad((offsets_k - offsets_q).diff(), (0, 1))
        options = with_chunk_mask(options, diagonals)
    results = attend_used(tokens, k, v, offsets_q, offsets_k, *used, {**options, "return_lse": wants_lse})
    out, lse = (results[0], results[1].detach()) if wants_lse else (results, None)
    return _as_given(q, offsets[0], out, lse)


def _as_given(q: Tensor, offsets: Tensor | None, out: Any, lse: Any) -> tuple[Tensor, Any]:
    """Packed results, as a padded batch if q is one."""
    if offsets is None:
        out = out.unflatten(0, q.shape[:2])
        lse = None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out.contiguous(), lse


def attend_fp8(
    tensors: tuple[Tensor, Tensor, Tensor],
    qv: Tensor | None,
    descales: Descales,
    options: Options,
    wants_lse: bool,
    offsets: Pair = (None, None),
    used: Pair = (None, None),
) -> tuple[Tensor, Any]:
    """`attend_tokens` on FP8 keys and values."""
    q, k, v = tensors
    options = {name: value for name, value in options.items() if name != "deterministic"}
    options |= dict.fromkeys(("new_k", "new_v", "pages"))
    extras: Any = {"qv": qv, "cu_seqlens_k_new": None, "rotary_seqlens": None}
    if offsets[1] is None and used[0] is None:
        options["cu_seqlens_q"] = offsets[0]
        return attend_hopper_cache(q, k, v, used[1], options, 0, wants_lse, descales=descales, **extras)
    (offsets_q, tokens), (offsets_k, k, v) = as_packed(offsets[0], q), as_packed(offsets[1], k, v)
    ensure_tensor("cu_seqlens_k", offsets_k)
    ensure_tensor("v", v)
    if not used[0] is used[1] is None:
        offsets_q, offsets_k, options = used_offsets(offsets_q, offsets_k, *used, options)
        tripled: Any = (x.repeat_interleave(3, 0) if isinstance(x, Tensor) and x.dim() == 2 else x for x in descales)
        descales = tuple(tripled)
    # All sequences lie in the one row of a cache, each from its own start.
    options.update(cu_seqlens_q=offsets_q, starts=offsets_k[:-1], rows=torch.zeros_like(offsets_k[1:]))
    results = attend_hopper_cache(
        tokens, k[None], v[None], offsets_k[1:], options, 0, wants_lse, descales=descales, **extras
    )
    return _as_given(q, offsets[0], *results)


def attend_hopper_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    options: Options,
    num_splits: int,
    wants_lse: bool,
    *,
    descales: Descales,
    qv: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    rotary_seqlens: Tensor | None,
) -> tuple[Tensor, Any]:
    """`attend_cache`, with the options that only FlashAttention-3 has."""
    if "cos" in options:
        refuse(rotary_seqlens=(rotary_seqlens, None))
    if options["new_k"] is not None and cu_seqlens_k_new is not options["cu_seqlens_q"]:
        raise ValueError("expected cu_seqlens_k_new to be cu_seqlens_q itself: each ragged query appends one key")
    if "chunk" in options:
        # Over a cache, a mask function's query index is already that of the query's own key.
        options = with_chunk_mask(options, 0)
    if is_fp8(k_cache):
        q, options = with_descales(q, qv, descales, options)
    if qv is None:
        out, lse = attend_cache(q, k_cache, v_cache, lengths, options, num_splits, wants_lse)
    else:
        out, lse = attend_cache_with_qv(q, qv, (k_cache, v_cache), lengths, options, num_splits, wants_lse)
    return out.contiguous(), lse


def with_scratch(out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """The last two are FlashAttention-3's partial results, which are empty where it does not split."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)
