"""`S_dmask`: the probabilities, negative where they were dropped. No kernel keeps them, so they are recomputed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention, attention_varlen

# flash-attn rounds the sides of `S_dmask` up to this, which is a head dim that every path runs well.
_SIDE = 128


def dense_probs(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    places = torch.arange(k.shape[1], device=k.device).expand(k.shape[:2])
    probs = _signed_probs(attention, q, k, places, k.shape[1], (), options).transpose(1, 2)
    return torch.nn.functional.pad(probs, (0, 0, 0, -q.shape[1] % _SIDE))


def packed_probs(
    q: Tensor, k: Tensor, offsets: tuple[Tensor, Tensor], longest: tuple[Any, Any], options: dict[str, Any]
) -> Tensor:
    (sequences, rows), (_, places) = token_places(offsets[0], q.shape[0]), token_places(offsets[1], k.shape[0])
    found = _signed_probs(attention_varlen, q, k, places, int(longest[1]), offsets, options)
    queries = int(longest[0])
    probs = found.new_zeros(offsets[0].shape[0] - 1, q.shape[1], queries + -queries % _SIDE, found.shape[-1])
    is_used = (sequences >= 0) & (sequences < probs.shape[0])
    probs[sequences[is_used], :, rows[is_used]] = found[is_used]
    return probs


def token_places(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its place in that."""
    token = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    sequences = torch.searchsorted(offsets, token, right=True) - 1
    return sequences, token - offsets[sequences]


def _signed_probs(
    attend: Any, q: Tensor, k: Tensor, places: Tensor, keys: int, offsets: tuple[Tensor, ...], options: dict[str, Any]
) -> Tensor:
    """Attention's output is its probabilities when the values are the identity's rows."""
    q, k, columns = q.detach(), k.detach(), torch.arange(_SIDE, device=k.device)
    parts = [q.new_empty(*q.shape[:-1], 0)]
    for first in range(0, keys, _SIDE):
        identity = (places[..., None, None] == first + columns).to(k.dtype).expand(*k.shape[:-1], _SIDE)
        probs = attend(q, k, identity, *offsets, **{**options, "dropout": 0.0})
        parts.append(torch.where(attend(q, k, identity, *offsets, **options) == 0, -probs, probs))
    return torch.cat(parts, -1)
