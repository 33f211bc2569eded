"""Writing into a KV cache as an operation."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .. import _native
from .._torch import FRAMEWORK, ensure_tensor
from ._operation import Operation, autocast
from ._sharding import Arguments, Rule


def write_cache(k_cache: Any, v_cache: Any, new_k: Any, new_v: Any, slots: Any) -> None:
    for name, tensor in ("v_cache", v_cache), ("new_k", new_k), ("slots", slots):
        ensure_tensor(name, tensor)
    if new_v is not None:
        ensure_tensor("new_v", new_v)
    with torch.no_grad():
        # A cache cannot be cast, so under autocast the new tokens take its type.
        _WRITE(k_cache, v_cache, *autocast(new_k, new_v, to=k_cache.dtype), slots)


def _sharding(call: Arguments) -> Rule:
    inputs = dict.fromkeys(("k_cache", "v_cache", "new_k", "new_v"), "h.") | {"slots": "."}
    pinned = dict.fromkeys(("k_cache", "v_cache"), "sharded only by KV head, since it changes in place")
    return Rule(inputs, [], "h", pinned=pinned)


_WRITE = Operation(
    "write_cache(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor new_k, Tensor? new_v, Tensor slots) -> ()",
    kernel=partial(_native.write_cache, FRAMEWORK),
    fake=lambda call: None,
    flops=None,
    sharding=_sharding,
)
