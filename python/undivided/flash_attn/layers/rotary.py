"""Rotary embeddings in plain torch, with float32 arithmetic. `flash_attn_with_kvcache` has a fused one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (−b, a). Pairs are neighbours if `interleaved`, and else half the last axis apart."""
    axis = -1 if interleaved else -2
    first, second = x.view(*x.shape[:-1], *((x.shape[-1] // 2, 2) if interleaved else (2, x.shape[-1] // 2))).unbind(
        axis
    )
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates the first columns of (..., sequence, heads, dim) by angles of (..., sequence, pairs)."""
    width = 2 * cos.shape[-1]
    if cos.shape != sin.shape or width > x.shape[-1]:
        shapes = f"{list(cos.shape)} and {list(sin.shape)}"
        raise ValueError(f"cos and sin have shapes {shapes}; one shape with at most {x.shape[-1] // 2} pairs would fit")
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2).unsqueeze(-2).to(wide) for t in (cos, sin))
    part = x[..., :width].to(wide)
    rotated = (part * cos + rotate_half(part, interleaved) * sin).to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates (batch, sequence, heads, dim), or (tokens, heads, dim) with `cu_seqlens`, by (positions, pairs).

    A token's position is its place in its sequence plus `seqlen_offsets`, which may differ by sequence.
    """
    offsets, rank = seqlen_offsets, 4 if cu_seqlens is None else 3
    if x.dim() != rank:
        raise ValueError(f"x has shape {list(x.shape)}; {rank} axes would fit")
    if cu_seqlens is not None:
        token = torch.arange(x.shape[0], device=x.device, dtype=cu_seqlens.dtype)
        sequence = (torch.searchsorted(cu_seqlens, token, right=True) - 1).clamp(0, cu_seqlens.shape[0] - 2)
        positions = token - cu_seqlens[sequence] + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
        is_used = (token >= cu_seqlens[0]) & (token < cu_seqlens[-1])
        cos, sin = (torch.where(is_used[:, None], t[positions * is_used], still) for t, still in ((cos, 1), (sin, 0)))
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        cos, sin = cos[positions], sin[positions]
    elif 0 <= offsets <= cos.shape[0] - x.shape[1]:
        cos, sin = cos[offsets : offsets + x.shape[1]], sin[offsets : offsets + x.shape[1]]
    else:
        raise ValueError(f"cos has {cos.shape[0]} positions, but {x.shape[1]} tokens start at {offsets}")
    rotated = apply_rotary_emb_torch(x, cos.detach(), sin.detach(), interleaved)
    return x.copy_(rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in (batch, sequence, 3, heads, dim) or in (batch, sequence, all heads, dim)."""
    parts: list[Any] = [0, 1]
    if qkv.dim() == 4:
        if num_heads_q is None:
            raise ValueError("num_heads_q is None, but qkv has 4 axes; the number of q's heads would fit")
        parts = [slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)]
    apply_rotary_emb(qkv[:, :, parts[0]], cos, sin, interleaved, True, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(qkv[:, :, parts[1]], cos, sin, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in (batch, sequence, 2, heads, dim)."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` rotated columns. Other code reads and extends them, by flash-attn's private names."""

    inv_freq: Tensor
    _cos_cached: Tensor
    _sin_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise ValueError(f"scale_base is {scale_base}, but undivided does not have xPos; None would fit")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale = self.scale_base = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return 1 / torch.pow(self.base, torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached if self._seq_len_cached else None
        fits = kept is not None and (kept.device, kept.dtype) == (device, dtype) and seqlen <= self._seq_len_cached
        if fits and not (self.training and self._cos_cached.is_inference()):
            return
        # A model cast to 16 bits has rounded the buffer.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq()
        angles = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None] * frequencies.to(device)
        self._seq_len_cached, self._cos_cached, self._sin_cached = (
            seqlen,
            angles.cos().to(dtype),
            angles.sin().to(dtype),
        )

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates `qkv` in place, or q and `kv`. With offsets in a tensor, `max_seqlen` bounds the positions."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is None and not self._seq_len_cached:
            raise ValueError("max_seqlen is None, but seqlen_offset is a tensor; a bound on the positions would fit")
        self._update_cos_sin_cache(max_seqlen or self._seq_len_cached, qkv.device, qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, None, None, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)
