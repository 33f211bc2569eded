"""FLOP formulas for `FlopCounterMode`. As in torch, they count only GEMMs, and masked scores too."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter

# An operation's arguments, by name.
Arguments = dict[str, Any]


def register(operators: Iterable[Any]) -> None:
    added = {op.overloadpacket: partial(_count, op) for op in operators}
    flop_counter.flop_registry.update(added)
    # A counter copies the registry when it is made, which may have been before our first call.
    for counter in (x for x in gc.get_objects() if issubclass(type(x), flop_counter.FlopCounterMode)):
        counter.flop_registry = added | counter.flop_registry


def _count(op: Any, *arguments: Any, out_val: Any = None, **keywords: Any) -> int:
    named = dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=False))
    return FORMULAS[op._opname](named | keywords, out_val)


def _scores(call: Arguments) -> int:
    q, k = call["q"], call["k"]
    if call["cu_seqlens_q"] is None:
        return math.prod(q.shape[:3]) * int(k.shape[2 if call["layout"] == "bhsd" else 1])
    queries, keys = _lengths(call["cu_seqlens_q"], q.shape[0]), _lengths(call["cu_seqlens_k"], k.shape[0])
    return int(q.shape[1]) * sum(x * y for x, y in zip(queries, keys, strict=True))


def _lengths(offsets: Tensor, tokens: int) -> list[int]:
    """A fake tensor has no values, so its sequences count as equal."""
    sequences = offsets.shape[0] - 1
    return _values(offsets.diff(), tokens // max(sequences, 1))


def _values(tensor: Tensor, guess: int) -> list[int]:
    if is_fake(tensor) or tensor.is_meta:
        return [guess] * tensor.shape[0]
    return tensor.full_tensor().tolist() if hasattr(tensor, "full_tensor") else tensor.tolist()


def _cached(call: Arguments, out: object) -> int:
    q, pages, offsets = call["q"], call["pages"], call["cu_seqlens_q"]
    keys = _values(call["lengths"], call["k_cache"].shape[1] * (1 if pages is None else pages.shape[1]))
    starts = [0] * len(keys) if call["starts"] is None else _values(call["starts"], 0)
    queries = [q.shape[1]] * len(keys) if offsets is None else _lengths(offsets, q.shape[0])
    new = (
        [0] * len(keys)
        if call["new_k"] is None
        else queries
        if offsets is not None
        else [call["new_k"].shape[1]] * len(keys)
    )
    scores = sum(x * max(end + more - start, 0) for x, end, more, start in zip(queries, keys, new, starts, strict=True))
    return int(2 * scores * q.shape[-2] * (q.shape[-1] + call["v_cache"].shape[-1]))


def _no_gemm(call: Arguments, out: object) -> int:
    return 0


FORMULAS: dict[str, Callable[[Arguments, Any], int]] = {
    "attention": lambda call, _: 2 * _scores(call) * (call["q"].shape[-1] + call["v"].shape[-1]),
    # The scores again, dq and dk; dP and dv.
    "attention_backward": lambda call, _: 2 * _scores(call) * (3 * call["q"].shape[-1] + 2 * call["v"].shape[-1]),
    "attention_cached": _cached,
    "attention_cached_append": _cached,
    "matmul": lambda call, out: 2 * out.numel() * call["a"].shape[-1],
    "linear": lambda call, out: 2 * out.numel() * call["x"].shape[-1],
    **dict.fromkeys(("attention_cached_tie", "attention_cached_backward", "prepare_mask"), _no_gemm),
    **{f"{name}{end}": _no_gemm for name in ("activation", "add", "merge", "softmax") for end in ("", "_backward")},
}
