"""Packed sequences as flash-attn and torch also describe them: partly used, or with their keys in pages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention_varlen
from .._cached import attention_cached
from .._torch import ensure_tensor


def attend_used(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Any,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    options: dict[str, Any],
) -> Any:
    """`attention_varlen` on the first `seqused` tokens of each sequence."""
    if seqused_q is not None or seqused_k is not None:
        cu_seqlens_q, cu_seqlens_k, options = used_offsets(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, options)
    return attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)


def used_offsets(
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Each sequence as three: its used tokens, its unused queries with no key, and its unused keys with no query."""
    used_q, used_k = _used_ends("q", cu_seqlens_q, seqused_q), _used_ends("k", cu_seqlens_k, seqused_k)
    query_ends = torch.stack([used_q, cu_seqlens_q[1:], cu_seqlens_q[1:]], 1).flatten()
    key_ends = torch.stack([used_k, used_k, cu_seqlens_k[1:]], 1).flatten()
    if (slopes := options.get("alibi")) is not None and slopes.dim() == 2 and slopes.shape[0] > 1:
        options = {**options, "alibi": slopes.repeat_interleave(3, 0)}
    return torch.cat([cu_seqlens_q[:1], query_ends]), torch.cat([cu_seqlens_k[:1], key_ends]), options


def _used_ends(side: str, offsets: Tensor, used: Tensor | None) -> Tensor:
    name = f"seqused_{side}"
    ensure_tensor(f"cu_seqlens_{side}", offsets)
    if used is None:
        return offsets[1:]
    ensure_tensor(name, used)
    if used.dtype != torch.int32 or used.shape != offsets[1:].shape:
        raise ValueError(f"expected {name} to be int32 [{offsets.shape[0] - 1}], got {used.dtype} {list(used.shape)}")
    return offsets[:-1] + used


def attend_pages(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Any,
    seqused_k: Tensor | None,
    block_table: Tensor,
    options: dict[str, Any],
) -> Any:
    """`attention_cached` with the options of `attention_varlen`."""
    if options.get("dropout"):
        raise ValueError(f"expected dropout_p=0 with a block_table, got {options['dropout']}")
    # With no backward pass, every result is deterministic.
    options = {name: value for name, value in options.items() if name not in ("dropout", "seed", "deterministic")}
    if seqused_k is None:
        ensure_tensor("cu_seqlens_k", cu_seqlens_k)
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    return attention_cached(q, k_pages, v_pages, lengths, pages=block_table, cu_seqlens_q=cu_seqlens_q, **options)


def as_pages(k: Tensor, v: Tensor, cu_seqlens_k: Any, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Packed keys and values as pages of one slot, without a copy, and their table."""
    ensure_tensor("cu_seqlens_k", cu_seqlens_k)
    slots = torch.arange(longest, dtype=torch.int32, device=k.device)
    return k.unsqueeze(1), v.unsqueeze(1), cu_seqlens_k[:-1, None] + slots
