"""Which tokens each rank holds."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import copy_into
from ._group import Group


class Chunk(NamedTuple):
    """A run of tokens: where it starts in the whole sequence, and where among its rank's tokens."""

    start: int
    place: int
    length: int

    def of(self, tensor: Tensor, axis: int = 1) -> Tensor:
        return tensor.narrow(axis, self.place, self.length)


def chunks_of(rank: int, ranks: int, tokens: int, zigzag: bool) -> list[Chunk]:
    """Each rank holds `tokens`. In zigzag order they are an early half and a late one, which balances a causal mask."""
    if not zigzag:
        return [Chunk(rank * tokens, 0, tokens)]
    early, late = _half(rank, tokens), _half(2 * ranks - 1 - rank, tokens)
    return [early._replace(place=0), late._replace(place=early.length)]


def _half(index: int, tokens: int) -> Chunk:
    """Of the sequence in order, where half `index` lies on rank `index // 2`. An odd token goes to the first half."""
    place, length = ((tokens + 1) // 2, tokens // 2) if index % 2 else (0, (tokens + 1) // 2)
    return Chunk(index // 2 * tokens + place, place, length)


def reorder(tensor: Tensor, axis: int, group: Group, to_zigzag: bool) -> Tensor:
    """Moves the ranks' tokens into zigzag order, or back. It is differentiable."""
    tokens, ranks = tensor.shape[axis], group.size
    # Each half's rank and place, in order and in zigzag.
    moves = []
    for rank in range(ranks):
        for index, chunk in zip((rank, 2 * ranks - 1 - rank), chunks_of(rank, ranks, tokens, True), strict=True):
            ends = (index // 2, _half(index, tokens)), (rank, chunk)
            moves.append(ends if to_zigzag else ends[::-1])
    leaving = sorted((to, chunk) for (origin, chunk), (to, _) in moves if origin == group.rank)
    arriving = sorted((origin, sent, chunk) for (origin, sent), (to, chunk) in moves if to == group.rank)
    sent = [sum(chunk.length for to, chunk in leaving if to == rank) for rank in range(ranks)]
    received = [sum(chunk.length for origin, _, chunk in arriving if origin == rank) for rank in range(ranks)]
    tensor = group.exchange(
        torch.cat([chunk.of(tensor, axis).movedim(axis, 0) for _, chunk in leaving]), sent, received
    )
    parts = zip(arriving, tensor.split_with_sizes([chunk.length for *_, chunk in arriving]), strict=True)
    return torch.cat([part.movedim(0, axis) for _, part in sorted(parts, key=lambda pair: pair[0][2].start)], axis)


def shard(
    tensor: Tensor,
    dim: int = 1,
    *,
    zigzag: bool = False,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's part of a whole sequence along `dim`: its tokens, say, or their positions or labels.

    With `zigzag`, it is an early and a late chunk, as `ring_attention` takes them. `out` takes a copy of the result.
    """
    ranks = Group(group)
    tokens, rest = divmod(tensor.shape[dim], ranks.size)
    if rest:
        raise ValueError(f"expected the tokens to be a multiple of {ranks.size} ranks, got {tensor.shape[dim]}")
    chunks = chunks_of(ranks.rank, ranks.size, tokens, zigzag)
    result = torch.cat([tensor.narrow(dim, chunk.start, chunk.length) for chunk in chunks], dim)
    return result if out is None else copy_into(out, result)


def unshard(
    tensor: Tensor,
    dim: int = 1,
    *,
    zigzag: bool = False,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The whole sequence on every rank, from each rank's `shard`. It has no gradient. `out` takes a copy of it."""
    ranks = Group(group)
    parts = [
        (chunk.start, chunk.of(theirs, dim))
        for rank, theirs in enumerate(ranks.gather(tensor.detach()))
        for chunk in chunks_of(rank, ranks.size, tensor.shape[dim], zigzag)
    ]
    result = torch.cat([part for _, part in sorted(parts, key=lambda pair: pair[0])], dim)
    return result if out is None else copy_into(out, result)
