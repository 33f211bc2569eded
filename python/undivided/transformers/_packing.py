"""The caller's `cu_seq_lens_q`, together with the padding and the packing that the model's mask has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention_varlen
from ._geometry import Geometry


def attend_packed(q: Tensor, k: Tensor, v: Tensor, offsets_q: Tensor, offsets_k: Tensor, **options: Any) -> Tensor:
    """On (batch, sequence, heads, dim), with the batch's rows end to end."""
    tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out: Tensor = attention_varlen(*tokens, offsets_q.int(), offsets_k.int(), **options)
    return out.contiguous().view(*q.shape[:3], v.shape[3])


def attend_documents(q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, offsets: Tensor, **options: Any) -> Tensor:
    """Self-attention within the sequences of `offsets`. The host reads no length, and no mask is made."""
    batch, length = q.shape[:2]
    bounds = torch.arange(batch + 1, device=q.device) * length if geometry.offsets is None else geometry.offsets
    if geometry.used is None:
        offsets = torch.cat([offsets, bounds]).sort().values
        return attend_packed(q, k, v, offsets, offsets, **options)
    used = geometry.used.expand(batch, -1).flatten()
    before = _used_before(used)
    offsets = torch.cat([_without_padding(offsets, before), before[bounds]]).sort().values
    # The padding moves behind the last sequence, where it gets 0.
    order = (~used).to(torch.uint8).argsort(stable=True)
    q, k, v = (x.flatten(0, 1).index_select(0, order)[None] for x in (q, k, v))
    out = attend_packed(q, k, v, offsets, offsets, **options)[0]
    return torch.empty_like(out).index_copy(0, order, out).view(batch, length, *out.shape[1:])


def within_documents(geometry: Geometry, offsets: Tensor) -> Tensor:
    """The dense boolean mask of `attend_documents`."""
    batch, _, _, length = geometry.shape
    tokens = torch.arange(batch * length, device=geometry.device)
    if geometry.used is not None:
        before = _used_before(geometry.used.expand(batch, -1).flatten())
        tokens, offsets = before[:-1], _without_padding(offsets, before)
    documents = torch.searchsorted(offsets, tokens, right=True).view(batch, 1, 1, length)
    return geometry.seen() & (documents == documents.mT)


def _used_before(used: Tensor) -> Tensor:
    return torch.nn.functional.pad(used.cumsum(0), (1, 0))


def _without_padding(offsets: Tensor, used_before: Tensor) -> Tensor:
    """Offsets that end at the number of used tokens count only those, as flash-attn's do. Others count padding too."""
    return torch.where(offsets[-1] == used_before[-1], offsets, used_before[offsets])
