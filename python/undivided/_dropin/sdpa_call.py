"""The arguments of torch's SDPA, and whether our kernels can take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._shapes import broadcast, padded
from .._torch import FLOATS
from ..ops._operation import is_autocast
from .fallback import obstacle

Result = TypeVar("Result")
# No union, which torch 2.8 cannot compile.
_NUMBERS: Any = float, int, torch.SymFloat, torch.SymInt, Real
_MAX_SCALE = torch.finfo(torch.float32).max


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Any
    dropout_p: float
    is_causal: bool
    scale: Any
    enable_gqa: bool

    def run(self, function: Callable[..., Result]) -> Result:
        """Calls a function that has SDPA's signature."""
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa = self
        return function(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def is_causal_bias(mask: object) -> bool:
    """A `torch.nn.attention.bias.CausalBias` has no values. Importing that class would import the compiler."""
    return type(mask).__name__ == "CausalBias"


def why_not_ours(call: Call) -> str | None:
    """What keeps a call from our kernels, in words for a warning. torch may refuse the call too."""
    query, key, value, mask, dropout_p, is_causal, scale, _ = call
    if mask is not None and is_causal:
        return "a mask together with is_causal"
    mask = None if is_causal_bias(mask) else mask
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return "a query, key or value that is not a tensor"
    if not (mask is None or isinstance(mask, Tensor)):
        return "a mask that is not a tensor"
    if reason := obstacle(query, key, value, mask):
        return reason
    if not query.device == key.device == value.device or not (mask is None or mask.device == query.device):
        return "tensors on several devices"
    types = FLOATS if is_autocast(query) else (query.dtype,)
    if key.dtype not in types or value.dtype not in types:
        return "mixed types"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, *types):
        return f"a mask of {mask.dtype}"
    if not (isinstance(dropout_p, _NUMBERS) and 0 <= dropout_p <= 1):
        return "a dropout_p that is not a probability"
    # torch takes a tensor without axes for a number, unless it requires a gradient.
    if isinstance(scale, Tensor) and scale.dim() == 0 and not scale.requires_grad:
        scale = scale.item()
    if not (scale is None or (isinstance(scale, _NUMBERS) and -_MAX_SCALE <= scale <= _MAX_SCALE)):
        return "a scale that is not a finite float32"
    return _shape_obstacle(query.shape, key.shape, value.shape, call.attn_mask, call.enable_gqa)


def _shape_obstacle(q: Sequence[int], k: Sequence[int], v: Sequence[int], mask: Any, gqa: bool) -> str | None:
    if len(q) < 2 or len(k) < 2 or len(v) < 2:
        return "a query, key or value of fewer than 2 axes"
    if k[-2] != v[-2]:
        # torch's CPU kernel would read past the values, where its other backends raise this type.
        raise RuntimeError(f"expected value to have key's length {k[-2]}, got {v[-2]}")
    if q[-1] != k[-1]:
        return "a query and a key of different head dims"
    if (leading := leading_shape(q, k, v, gqa)) is None:
        return "batches or heads that do not broadcast"
    if mask is None:
        return None
    if is_causal_bias(mask):
        return None if (mask.seq_len_q, mask.seq_len_kv) == (q[-2], k[-2]) else "a causal bias of other lengths"
    if not 2 <= mask.dim() <= max(len(q), len(k), len(v)):
        return "a mask of fewer than 2 axes, or of more than the scores"
    # Of one length, since torch 2.8's compiler takes `strict=False` for true.
    pairs = zip(mask.shape, (*leading, q[-2], k[-2])[-mask.dim() :], strict=True)
    return None if all(own == full or own == 1 for own, full in pairs) else "a mask that does not broadcast"


def leading_shape(q: Sequence[int], k: Sequence[int], v: Sequence[int], gqa: bool) -> Sequence[int] | None:
    """The batch axes and the heads of the scores, or None if the tensors' do not fit together."""
    q, k, v = tuple(q)[:-2], tuple(k)[:-2], tuple(v)[:-2]
    if q == k == v:
        return q
    (*q_batch, heads), (*k_batch, key_heads), (*v_batch, value_heads) = padded(q, 1), padded(k, 1), padded(v, 1)
    if gqa and not all(x == heads or (x != 0 and heads % x == 0) for x in (key_heads, value_heads)):
        return None
    if key_heads != value_heads and 0 in (key_heads, value_heads):
        return None
    # Under GQA the KV heads divide the query's, and take no part in broadcasting.
    with_keys = broadcast([*q_batch, heads], [*k_batch, 1] if gqa else k)
    return None if with_keys is None else broadcast(with_keys, [*v_batch, 1] if gqa else v)
