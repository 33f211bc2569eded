"""flash-attn's RoPE functions, which have gradients, and its module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta

from .._einops import einops_function
from .._errors import ShapeError
from ..ops.triton.rotary import apply_rotary
from ..ops.triton.rotary import apply_rotary_emb_torch as apply_rotary_emb_torch
from ..ops.triton.rotary import rotate_half as rotate_half

__getattr__ = einops_function
_TOKENS = slice(None), slice(None)


class _Overwrite(torch.autograd.Function):
    """Gives `target` new values behind autograd's back, as flash-attn's kernel does. The result has their gradient."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, values: Tensor) -> Tensor:
        target.data.copy_(values)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _in_place(x: Tensor, *changes: tuple[Any, Callable[[Tensor], Tensor]]) -> Tensor:
    """Replaces each indexed part of `x` with a function of it."""
    target = x if _autograd_allows_writing(x) else x.clone()
    for index, change in changes:
        target[index] = change(target[index])
    return x if target is x else _Overwrite.apply(x, target)  # type: ignore[no-untyped-call,unused-ignore]


def _autograd_allows_writing(x: Tensor) -> bool:
    """It does not for leaves, nor for the views that `unbind` and `split` give."""
    if not x.requires_grad or torch.compiler.is_compiling():
        return True
    if x._base is None:
        return not x.is_leaf
    return not x._base.is_leaf and _get_creation_meta(x) == CreationMeta.DEFAULT


def _rotation(cos: Tensor, sin: Tensor, interleaved: bool, *places: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: apply_rotary(x, cos, sin, *places, interleaved=interleaved)  # type: ignore[misc]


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
    """`apply_rotary`, with a gradient also where it works in place."""
    rotate = _rotation(cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    return _in_place(x, (..., rotate)) if inplace else rotate(x)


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
            raise ShapeError("expected num_heads_q, the number of q's heads, with a qkv of 4 axes, got None")
        parts = [slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)]
    of_q = _rotation(cos, sin, interleaved, seqlen_offsets)
    of_k = _rotation(cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, interleaved, seqlen_offsets)
    return _in_place(qkv, ((*_TOKENS, parts[0]), of_q), ((*_TOKENS, parts[1]), of_k))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in (batch, sequence, 2, heads, dim)."""
    return _in_place(kv, ((*_TOKENS, 0), _rotation(cos, sin, interleaved, seqlen_offsets)))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` rotated columns. Other code reads and extends them, by flash-attn's private names."""

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Any = None
    _sin_cached: Any = None
    # For keys under xPos.
    _cos_k_cached: Any = None
    _sin_k_cached: Any = None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        # xPos: Sun et al., "A Length-Extrapolatable Transformer".
        decay = (torch.arange(0, dim, 2, device=device, dtype=torch.float32) / dim + 0.4) / 1.4
        self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return 1 / torch.pow(self.base, torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        fits = kept is not None and (kept.device, kept.dtype) == (device, dtype) and seqlen <= self._seq_len_cached
        if fits and not (self.training and self._cos_cached.is_inference()):
            return
        # A model cast to 16 bits has rounded the buffer.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq()
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(device)
        cos, sin, self._seq_len_cached = angles.cos(), angles.sin(), seqlen
        if self.scale is not None and self.scale_base is not None:
            scale = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / scale).to(dtype), (sin / scale).to(dtype)
            cos, sin = cos * scale, sin * scale
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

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
            raise ValueError("expected max_seqlen, a bound on the positions, with a tensor as seqlen_offset, got None")
        self._update_cos_sin_cache(max_seqlen or self._seq_len_cached, qkv.device, qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = (cos, sin) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
