"""Writing into a KV cache as an operation."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .. import _native
from .._torch import FRAMEWORK, ensure_tensor
from ._operation import Operation, autocast
from ._sharding import Arguments, Rule


def token_type(k_cache: Any) -> torch.dtype | None:
    """A cache cannot be cast, so under autocast new tokens take its type. Beside FP8 they take autocast's own."""
    dtype = getattr(k_cache, "dtype", None)
    return None if dtype is torch.float8_e4m3fn else dtype


def write_cache(k_cache: Any, v_cache: Any, new_k: Any, new_v: Any, slots: Any, k_scale: Any, v_scale: Any) -> None:
    for name, tensor in ("v_cache", v_cache), ("new_k", new_k), ("slots", slots):
        ensure_tensor(name, tensor)
    for name, tensor in ("new_v", new_v), ("k_scale", k_scale), ("v_scale", v_scale):
        if tensor is not None:
            ensure_tensor(name, tensor)
    with torch.no_grad():
        _WRITE(k_cache, v_cache, *autocast(new_k, new_v, to=token_type(k_cache)), slots, k_scale, v_scale)


def _sharding(call: Arguments) -> Rule:
    inputs = dict.fromkeys(("k_cache", "v_cache", "new_k", "new_v"), "h.") | {"slots": "."}
    inputs |= dict.fromkeys(("k_scale", "v_scale"), "h")
    pinned = dict.fromkeys(("k_cache", "v_cache"), "sharded only by KV head, since it changes in place")
    return Rule(inputs, [], "h", pinned=pinned)


_WRITE = Operation(
    "write_cache(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor new_k, Tensor? new_v, Tensor slots, "
    "Tensor? k_scale, Tensor? v_scale) -> ()",
    kernel=partial(_native.write_cache, FRAMEWORK),
    fake=lambda call: None,
    flops=None,
    sharding=_sharding,
)
