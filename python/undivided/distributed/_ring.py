"""Ring attention: queries stay, while keys and values go round the ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _torch
from .._attention import attention, attention_backward
from .._merge import merge
from .._types import Layout, Window
from ..ops._operation import autocast
from ._chunks import Chunk, chunks_of, reorder
from ._group import Group


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    zigzag: bool = False,
    layout: Layout = "bshd",
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    deterministic: bool = False,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`attention` on the whole sequence, for this rank's queries. Every rank calls it, with equally many tokens.

    Rank r holds the r-th run of tokens, or with `zigzag` what `shard(..., zigzag=True)` gives. Causal work is balanced
    either way, but tokens that are not in zigzag order have to travel there and back.
    `out` takes a copy of the result, with the rules of `attention`'s.
    """
    ranks = Group(group)
    ranks.check(q, k, v)
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f'expected layout to be "bshd" or "bhsd", got {layout!r}')
    inputs = autocast(q, k, v) if out is None else (q, k, v)
    q, k, v = (x.transpose(1, 2) if layout == "bhsd" else x for x in inputs)
    if causal not in (False, True):
        raise ValueError(f"expected causal to be True or False, got {causal!r}")
    is_positional = causal or window is not None or alibi is not None
    if is_positional and q.shape[1] != k.shape[1]:
        lengths = f"{q.shape[1]} and {k.shape[1]}"
        raise ValueError(f"expected q and k of one length with causal, window or alibi, got {lengths}")
    if alibi is not None and alibi.requires_grad and torch.is_grad_enabled():
        raise ValueError("expected detached slopes, got alibi that requires a gradient")

    # With a window, every rank has as much to do already.
    travels = causal and not zigzag and ranks.size > 1 and (window is None or window[0] in (None, -1))
    if travels:
        q, k, v = (reorder(x, 1, ranks, to_zigzag=True) for x in (q, k, v))
    options = {"scale": scale, "causal": causal, "window": window, "softcap": softcap, "alibi": alibi}
    options.update(dropout=dropout, deterministic=deterministic)
    seed = _torch.draw_seed(q) if dropout and seed is None else seed
    schedule = _Schedule(ranks, bool(is_positional and (zigzag or travels)), q.shape[1], k.shape[1], options, seed)
    result, lse = _Ring.apply(q, k, v, sinks, schedule)  # type: ignore[no-untyped-call,unused-ignore]
    if travels:
        result = reorder(result, 1, ranks, to_zigzag=False)
        lse = reorder(lse, 2, ranks, to_zigzag=False) if return_lse else lse
    result = result.transpose(1, 2) if layout == "bhsd" else result
    out = result if out is None else _torch.copy_into(out, result)
    return (out, lse) if return_lse else out


@dataclass
class _Schedule:
    group: Group
    zigzag: bool
    queries: int
    keys: int
    options: dict[str, Any]
    seed: int | Tensor | None

    def blocks(self, step: int, sinks: Tensor | None) -> Iterator[tuple[int, Chunk, Chunk, dict[str, Any]]]:
        """The chunks of queries, with their indices, that see chunks of the keys held at `step`; and their options."""
        rank, size = self.group.rank, self.group.size
        for i, queries in enumerate(chunks_of(rank, size, self.queries, self.zigzag)):
            for j, keys in enumerate(chunks_of((rank - step) % size, size, self.keys, self.zigzag)):
                is_own = step == 0 and i == j
                if is_own or self._sees(queries, keys):
                    # The sink joins each row once, and no two blocks have the same dropout mask.
                    options = {"diagonal": queries.start - keys.start, "sinks": sinks if is_own else None}
                    if self.seed is not None:
                        options["seed"] = self.seed ^ (((rank * size + step) * 2 + i) * 2 + j)
                    yield i, queries, keys, self.options | options

    def _sees(self, queries: Chunk, keys: Chunk) -> bool:
        left, right = self.options["window"] or (None, None)
        right = 0 if self.options["causal"] else right
        is_ahead = right not in (None, -1) and keys.start - (queries.start + queries.length - 1) > right
        is_behind = left not in (None, -1) and queries.start - (keys.start + keys.length - 1) > left
        return not is_ahead and not is_behind

    def rounds(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each rank's keys and values in turn. The next are on their way while the caller computes."""
        held: Sequence[Tensor] = k.contiguous(), v.contiguous()
        for step in range(self.group.size - 1):
            wait = self.group.pass_on(held)
            yield step, held[0], held[1]
            held = wait()
        yield self.group.size - 1, held[0], held[1]


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, schedule: _Schedule
    ) -> tuple[Tensor, Tensor]:
        # For each chunk of queries, the float32 output and the LSE over the keys so far.
        sums: dict[int, tuple[Tensor, Tensor]] = {}
        for step, held_k, held_v in schedule.rounds(k, v):
            for i, queries, keys, options in schedule.blocks(step, sinks):
                out, lse = attention(queries.of(q), keys.of(held_k), keys.of(held_v), return_lse=True, **options)
                sums[i] = merge([sums[i][0], out.float()], [sums[i][1], lse]) if i in sums else (out.float(), lse)
        out = torch.cat([sums[i][0].to(q.dtype) for i in sorted(sums)], 1)
        lse = torch.cat([sums[i][1] for i in sorted(sums)], 2)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.schedule = schedule
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        schedule: _Schedule = ctx.schedule
        dq = q.new_zeros(q.shape, dtype=torch.float32)
        dsinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        # The sums of dk and dv follow their keys round the ring, a step behind, and end where those began.
        wait: Any = lambda: [x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v)]  # noqa: E731
        for step, held_k, held_v in schedule.rounds(k, v):
            parts = []
            for _, queries, keys, options in schedule.blocks(step, sinks):
                options["deterministic"] = options["deterministic"] or torch.are_deterministic_algorithms_enabled()
                inputs = queries.of(grad), queries.of(q), keys.of(held_k), keys.of(held_v), queries.of(out)
                found = attention_backward(*inputs, queries.of(lse, 2), grad_lse=queries.of(grad_lse, 2), **options)
                queries.of(dq).add_(found[0])
                if dsinks is not None and found.dsinks is not None:
                    dsinks += found.dsinks
                parts.append((keys, found[1], found[2]))
            dk, dv = wait()
            for keys, part_dk, part_dv in parts:
                keys.of(dk).add_(part_dk)
                keys.of(dv).add_(part_dv)
            wait = schedule.group.pass_on([dk, dv])
        dk, dv = wait()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None if dsinks is None else dsinks.to(sinks.dtype), None
