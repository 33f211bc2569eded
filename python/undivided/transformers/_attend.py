"""The attention function that each layer calls. It means what the model's eager function means."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._dropin.fallback import obstacle, warn_once
from ._geometry import Geometry, additive
from ._models import eager_function, offsets_rule, warn_of_offsets
from ._packing import attend_documents, attend_packed, within_documents
from ._pages import attend_pages

Mask = Geometry | Tensor | None
Offsets = tuple[Tensor, Tensor]
_OPTIONS = {"scale": "scaling", "softcap": "softcap", "sinks": "s_aux"}


def attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, sequence, dim), and gives (batch, sequence, heads, dim) and no weights."""
    _refuse_selections(module, attention_mask, keywords)
    batch = max(query.shape[0], key.shape[0])
    q, k, v = (_tokens_first(x, batch) for x in (query, key, value))
    options: dict[str, Any] = {ours: keywords.get(theirs) for ours, theirs in _OPTIONS.items()}
    if keywords.get("read_index") is not None:
        return _attend_requests(module, q, k, v, keywords, options), None

    lengths = q.shape[1], k.shape[1]
    mask = _mask_of(module, attention_mask, q, lengths, keywords)
    offsets = _offsets_of(module, attention_mask, lengths, keywords)
    if reason := _obstacle(query, key, value, keywords):
        return _attend_eagerly(module, (query, key, value), mask, offsets, keywords, reason)

    bias, dropout = keywords.get("position_bias"), keywords.get("dropout") or 0.0
    options.update(dropout=dropout, deterministic=bool(keywords.get("deterministic")))
    if isinstance(mask, Geometry):
        options.update(causal=mask.causal, window=mask.window)
        return _attend_geometry(q, k, v, mask, bias, offsets, options), None
    if mask is not None and mask.dtype != torch.bool:
        terms = mask if mask.is_floating_point() else mask.to(q.dtype)
        mask, bias = None, terms if bias is None else terms + bias
    return attention(q, k, v, mask=mask, bias=bias, **options).contiguous(), None


def _attend_geometry(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, bias: Any, offsets: Offsets | None, options: dict[str, Any]
) -> Tensor:
    mask: Any = geometry.mask
    if offsets is not None and q.shape[1] != k.shape[1]:
        return attend_packed(q, k, v, *offsets, **options)
    if bias is None and not geometry.is_dense:
        if offsets is not None:
            return attend_documents(q, k, v, geometry, offsets[0], **options)
        if geometry.offsets is not None:
            return attend_packed(q, k, v, geometry.offsets, geometry.offsets, **options)
    elif offsets is not None:
        mask = within_documents(geometry, offsets[0])
    elif geometry.offsets is not None:
        mask = geometry.seen()
    options.update(diagonal=geometry.diagonal, key_range=geometry.key_range)
    out: Tensor = attention(q, k, v, mask=mask, bias=bias, **options)
    return out.contiguous()


def _attend_requests(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """Continuous batching makes no mask. Each request's queries are the last tokens of its keys."""
    for name in ("position_bias", "sinks", "indices"):
        if keywords.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} gives attention {name}, which undivided lacks in generate_batch; use generate"
            )
    window = keywords.get("sliding_window") or getattr(module, "sliding_window", None)
    offsets = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    options.update(causal=True, window=(window - 1, 0) if window else None)
    if keywords.get("block_table") is None:
        return attend_packed(q, k, v, *offsets, **options)
    if "k_cache" not in keywords:
        raise ValueError(f"expected k_cache beside block_table from {type(module).__name__}, got none; use generate")
    out: Tensor = attend_pages(q, k, v, keywords, options)
    return out


def _attend_eagerly(
    module: torch.nn.Module,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: Mask,
    offsets: Offsets | None,
    keywords: dict[str, Any],
    reason: str,
) -> tuple[Tensor, Tensor | None]:
    name, eager = type(module).__name__, eager_function(type(module))
    if eager is None or (offsets is not None and inputs[0].shape[2] != inputs[1].shape[2]):
        raise ValueError(f'undivided cannot take {reason} in {name}; use attn_implementation="eager"')
    warn_once(f"{reason} in {name}", "its eager attention")
    if isinstance(mask, Geometry):
        seen = mask.seen() if offsets is None else within_documents(mask, offsets[0])
        mask = None if mask.hides_nothing() and offsets is None else additive(seen, mask.dtype)
    elif mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, inputs[0].dtype)
    out, weights = eager(module, *inputs, mask, **keywords)
    return out, weights


def _tokens_first(tensor: Tensor, batch: int) -> Tensor:
    """Learned queries come once for the whole batch."""
    return (tensor if tensor.shape[0] == batch else tensor.expand(batch, -1, -1, -1)).transpose(1, 2)


def _mask_of(
    module: torch.nn.Module, mask: Mask, q: Tensor, lengths: tuple[int, int], keywords: dict[str, Any]
) -> Mask:
    if isinstance(mask, Geometry) and mask.shape[2:] != lengths:
        # Eager attention gets None for such a mask, so models do not mind its shape.
        if mask.hides_nothing():
            return None
        raise ValueError(
            f"{type(module).__name__} picks {lengths[1]} keys for {lengths[0]} queries, but gives undivided a mask of "
            f'{mask.shape}; use attn_implementation="eager"'
        )
    if mask is None and lengths[0] > 1 and _declares_causal(module, keywords):
        window = keywords.get("sliding_window")
        shape = q.shape[0], 1, *lengths
        return Geometry(shape, q.dtype, q.device, True, (window - 1, 0) if window else None, diagonal=0)
    return mask


def _declares_causal(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """For a layer that gets no mask. With an eager function it sees every key, as that does, whatever its flags say."""
    is_causal = keywords.get("is_causal")
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return bool(is_causal) and eager_function(type(module)) is None


def _offsets_of(
    module: torch.nn.Module, mask: Mask, lengths: tuple[int, int], keywords: dict[str, Any]
) -> Offsets | None:
    """The caller's offsets, if they count this layer's tokens. Models pass them to every layer, in towers too."""
    offsets_q, offsets_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if offsets_q is None or mask is None or (rule := offsets_rule(module)) == "ignore":
        return None
    if offsets_k is None:
        raise ValueError("expected cu_seq_lens_k together with cu_seq_lens_q, got None")
    if rule == "apply" and isinstance(mask, Geometry):
        if lengths[0] == lengths[1] and mask.shape[2:] == lengths:
            return offsets_q, offsets_k
        if not mask.causal and not mask.is_dense:
            # Cross-attention.
            return None
        # With a cache. A static one has unused slots, which only in a single row lie behind the last offset.
        is_gapless = mask.used is None and mask.mask is None and (mask.key_range is None or mask.shape[0] == 1)
        if is_gapless and keywords.get("position_bias") is None:
            return offsets_q, offsets_k
    warn_of_offsets(module)
    return None


def _obstacle(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> str | None:
    for name in ("sinks", "head_mask"):
        if keywords.get(name) is not None:
            return name
    if keywords.get("output_attentions"):
        return "output_attentions"
    if not query.dtype == key.dtype == value.dtype and not torch._C._is_any_autocast_enabled():
        return "mixed types"
    return obstacle(query, key, value, None)


def _refuse_selections(module: torch.nn.Module, mask: Mask, keywords: dict[str, Any]) -> None:
    """Such a model turns its choice of keys into a mask only for the implementations that it knows."""
    has_indices = keywords.get("indices") is not None and not isinstance(mask, Tensor)
    if has_indices or keywords.get("block_indices") is not None:
        name = type(module).__name__
        raise ValueError(f'{name} picks keys by index, which undivided cannot; use attn_implementation="eager"')
