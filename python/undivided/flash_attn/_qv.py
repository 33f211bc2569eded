"""FlashAttention-3's `qv`, which adds qv·vᵀ to q·kᵀ. That is MLA, whose keys are the values followed by k."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._dropin.fallback import warn_once
from .._norm import apply_rotary
from .._rotary import Rotary
from .._torch import ensure_tensor
from ._cache import attend_cache, checked_lengths
from ._conventions import Options

_ROTARY_OPTIONS = "cos", "sin", "interleaved", "query_positions"


def with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor]:
    """The q and k whose product is q·kᵀ + qv·vᵀ."""
    if qv is None:
        return q, k
    _check(q, k, v, qv)
    return torch.cat([qv, q], -1), torch.cat([v, k], -1)


def attend_cache_with_qv(
    q: Tensor, qv: Tensor, caches: tuple[Tensor, Tensor], lengths: Any, options: Options, splits: int, wants_lse: bool
) -> tuple[Tensor, Any]:
    """`attend_cache`. The caches are read in place if they are the two parts of one MLA cache."""
    k_cache, v_cache = caches
    _check(q, k_cache, v_cache, qv)
    lengths = checked_lengths(q, k_cache, lengths, options)
    if (options["new_k"] is None) != (options["new_v"] is None):
        raise ValueError("expected k and v together, got only one of them")
    if "cos" in options:
        q, options = _rotated(q, lengths, options)
    whole = _whole_cache(k_cache, v_cache)
    if whole is None:
        warn_once("qv with caches that are not the first and last columns of one tensor", "a joined copy of them")
        if options["new_k"] is not None:
            # This call is for its append, so it reads one key for each query.
            attend_cache(q, k_cache, v_cache, lengths, {**options, "window": (0, 0)}, 0, False)
        whole = torch.cat([v_cache, k_cache], -1)
    if options["new_k"] is not None:
        options = {**options, "new_k": torch.cat([options["new_v"], options["new_k"]], -1), "new_v": None}
    values = whole[..., : v_cache.shape[-1]]
    return attend_cache(torch.cat([qv, q], -1), whole, values, lengths, options, splits, wants_lse)


def _check(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> None:
    for name, tensor in ("q", q), ("k", k), ("v", v), ("qv", qv):
        ensure_tensor(name, tensor)
        if tensor.dtype != q.dtype and not torch._C._is_any_autocast_enabled():
            raise TypeError(f"expected {name} to be {q.dtype} like q, got {tensor.dtype}")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"expected v of k's shape {list(k.shape)} in all but the last axis, got {list(v.shape)}")
    if list(qv.shape) != (shape := [*q.shape[:-1], *v.shape[-1:]]):
        raise ValueError(f"expected qv of q's shape with v's head dim, {shape}, got {list(qv.shape)}")


def _whole_cache(k_cache: Tensor, v_cache: Tensor) -> Tensor | None:
    width = v_cache.shape[-1]
    follows = k_cache.data_ptr() == v_cache.data_ptr() + width * v_cache.element_size()
    is_shared = k_cache.untyped_storage().data_ptr() == v_cache.untyped_storage().data_ptr()
    if not (follows and is_shared and k_cache.stride() == v_cache.stride() and v_cache.stride(-1) == 1):
        return None
    return v_cache.as_strided((*v_cache.shape[:-1], width + k_cache.shape[-1]), v_cache.stride())


def _rotated(q: Tensor, lengths: Tensor, options: Options) -> tuple[Tensor, Options]:
    """q and the options after RoPE. The append would rotate a row's first columns, which here are the values."""
    offsets: Tensor | None = options["cu_seqlens_q"]
    new_k = options["new_k"]
    rotary = Rotary(options["cos"], options["sin"], options["interleaved"])

    def positions(x: Tensor, rise: bool) -> Tensor:
        tokens = torch.arange(x.shape[-3], dtype=torch.int32, device=x.device)
        if offsets is None:
            # A negative length is padding.
            return lengths[:, None].clamp_min(0) + tokens * rise
        sequences = torch.searchsorted(offsets[1:-1].contiguous(), tokens, right=True)
        is_used = (offsets[0] <= tokens) & (tokens < offsets[-1])
        return (lengths[sequences].clamp_min(0) + (tokens - offsets[sequences]) * rise) * is_used

    q = apply_rotary(q, rotary, positions=positions(q, options["query_positions"] == "rising"))
    rest = {name: value for name, value in options.items() if name not in _ROTARY_OPTIONS}
    return q, {**rest, "new_k": apply_rotary(new_k, rotary, positions=positions(new_k, True))}
