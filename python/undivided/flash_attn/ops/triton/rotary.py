"""RoPE in plain torch, with float32 arithmetic. `flash_attn_with_kvcache` has a fused one."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._errors import ShapeError
from ..._probabilities import token_places


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (−b, a). Pairs are neighbours if `interleaved`, and else half the last axis apart."""
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = torch.unflatten(x, -1, pairs).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates the first columns of (..., sequence, heads, dim) by angles of (..., sequence, pairs)."""
    width = 2 * cos.shape[-1]
    if cos.shape != sin.shape or width > x.shape[-1]:
        shapes = f"{list(cos.shape)} and {list(sin.shape)}"
        raise ShapeError(f"expected cos and sin of one shape, with at most {x.shape[-1] // 2} pairs, got {shapes}")
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2).unsqueeze(-2).to(wide) for t in (cos, sin))
    part = x[..., :width].to(wide)
    rotated = (part * cos + rotate_half(part, interleaved) * sin).to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates (batch, sequence, heads, dim), or (tokens, heads, dim) with `cu_seqlens`, by (positions, pairs).

    A token's position is its place in its sequence plus `seqlen_offsets`, which may differ by sequence. `conjugate`
    rotates back. Autograd does not see `inplace`, which is for callers that have their own backward pass.
    """
    cos, sin = _angles(x, cos.detach(), sin.detach(), seqlen_offsets, cu_seqlens)
    rotated = apply_rotary_emb_torch(x, cos, -sin if conjugate else sin, interleaved)
    if inplace:
        x.data.copy_(rotated.detach())
        return x
    return rotated.contiguous() if x.is_contiguous() else torch.empty_like(x).copy_(rotated)


def _angles(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> list[Tensor]:
    """Each token's cos and sin. One in no sequence or beyond the tables does not turn."""
    rank, rows = 4 if cu_seqlens is None else 3, cos.shape[0]
    if x.dim() != rank:
        raise ShapeError(f"expected x with {rank} axes, got shape {list(x.shape)}")
    if cu_seqlens is not None:
        sequence, positions = token_places(cu_seqlens, x.shape[0])
        nearest = sequence.clamp(0, cu_seqlens.shape[0] - 2)
        positions = positions + (offsets[nearest] if isinstance(offsets, Tensor) else offsets)
        turns = (sequence == nearest) & (positions < rows)
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        turns = positions < rows
    elif 0 <= offsets <= rows - x.shape[1]:
        return [table[offsets : offsets + x.shape[1]] for table in (cos, sin)]
    else:
        raise ShapeError(f"expected cos to cover {x.shape[1]} tokens from position {offsets} on, got {rows} positions")
    return [torch.where(turns[..., None], table[positions * turns], still) for table, still in ((cos, 1), (sin, 0))]
