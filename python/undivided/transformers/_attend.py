"""The attention function that each layer calls."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from .._attention import attention, attention_varlen
from .._cached import attention_cached
from ._geometry import Geometry


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Geometry | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, sequence, dim), and gives (batch, sequence, heads, dim) and no weights."""
    _check(module, attention_mask, others)
    batch = max(query.shape[0], key.shape[0])
    q, k, v = (_tokens_first(x, batch) for x in (query, key, value))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    mask: Any = None
    bias = position_bias

    if isinstance(attention_mask, Geometry):
        geometry = attention_mask
        if geometry.shape[2:] != (q.shape[1], k.shape[1]):
            raise ValueError(
                f"the mask has shape {geometry.shape}, but there are {q.shape[1]} queries and {k.shape[1]} keys"
            )
        options.update(causal=geometry.causal, window=geometry.window)
        if geometry.key_range is not None or geometry.mask is not None:
            cu_seq_lens_q = None
        elif cu_seq_lens_q is None:
            cu_seq_lens_q = cu_seq_lens_k = geometry.offsets
        is_step = geometry.lengths is not None and cu_seq_lens_q is None and bias is None and not dropout
        if is_step and not torch.is_grad_enabled():
            starts = None if geometry.key_range is None else geometry.key_range[0]
            return attention_cached(q, k, v, geometry.lengths, starts=starts, **options).contiguous(), None
        if cu_seq_lens_q is None:
            options.update(diagonal=geometry.diagonal, key_range=geometry.key_range)
            mask = geometry.mask
        elif bias is not None and geometry.offsets is not None:
            mask, cu_seq_lens_q = geometry.seen(), None
    elif attention_mask is None:
        # As transformers' own SDPA function reads the absence of a mask.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if causal and q.shape[1] > 1:
            options["causal"] = "top_left" if cu_seq_lens_q is None else True
        if sliding_window is not None:
            options["window"] = sliding_window - 1, sliding_window - 1
    else:
        cu_seq_lens_q = None
        if attention_mask.dtype == torch.bool:
            mask = attention_mask
        else:
            bias = attention_mask if bias is None else attention_mask + bias

    options.update(dropout=dropout, deterministic=bool(deterministic))
    if cu_seq_lens_q is None:
        return attention(q, k, v, mask=mask, bias=bias, **options).contiguous(), None
    if bias is not None or cu_seq_lens_k is None:
        raise ValueError("cu_seq_lens_q came with a position_bias or without cu_seq_lens_k; position_ids would fit")
    tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = attention_varlen(*tokens, cu_seq_lens_q.int(), cu_seq_lens_k.int(), **options)
    return out.contiguous().view(*q.shape[:3], v.shape[3]), None


def _tokens_first(tensor: Tensor, batch: int) -> Tensor:
    """Learned queries come once for the whole batch."""
    return (tensor if tensor.shape[0] == batch else tensor.expand(batch, -1, -1, -1)).transpose(1, 2)


def _check(module: torch.nn.Module, attention_mask: object, others: dict[str, Any]) -> None:
    """Models pass on much that is not meant for attention, but these would change its result."""
    for name in ("sinks", "block_indices", "head_mask", "block_table"):
        if others.get(name) is not None:
            raise ValueError(
                f'{type(module).__name__} gives attention {name}, which undivided lacks; "eager" would fit'
            )
    if others.get("indices") is not None and not isinstance(attention_mask, Tensor):
        raise ValueError(f'{type(module).__name__} picks keys by index, which undivided cannot; "eager" would fit')
    if others.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn('undivided keeps no attention weights; output_attentions needs "eager"', stacklevel=2)
