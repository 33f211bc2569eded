"""Concatenations that need no copy: our kernels write their parts in place, or the parts are one tensor already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import attention, passes, products
from .nodes import RESHAPES, bind, copied, equal, is_tensor, name_of, permutation, readers, storage, stride_order, value
from .operations import viewed
from .rewriter import Rewriter, inserted

# The calls that take `out`, each with a test of whether it can.
_WRITERS: dict[object, Callable[[Node], bool]] = {
    attention.attend: attention.can_write,
    products.multiply: products.can_write,
    passes.normalize: passes.can_write,
}


@inserted
def copy(*, x: Tensor, out: Any) -> None:
    viewed(*out).copy_(x)


def _parts(node: Node) -> tuple[Sequence[Node], int] | None:
    given = bind(node, "cat", "tensors", dim=0)
    if not given or not isinstance(given[0], (tuple, list)) or not isinstance(given[1], int) or copied(node):
        return None
    whole = value(node)
    is_alike = all(value(x).dtype == whole.dtype and value(x).dim() == whole.dim() for x in given[0])
    return (given[0], given[1] % whole.dim()) if is_alike and whole.is_contiguous() else None


def rejoin(rewriter: Rewriter) -> None:
    """`cat([x[:n], x[n:]])` is `x`."""
    for node in rewriter.nodes("cat"):
        if not (found := _parts(node)) or not all(name_of(x) == "getitem" and is_tensor(x.args[0]) for x in found[0]):
            continue
        (parts, axis), whole = found, found[0][0].args[0]
        assert isinstance(whole, Node)
        full, start = value(whole), 0
        # An output or a tensor that is written must stay a copy.
        is_same = not rewriter.is_written(whole, node) and not _escapes(node) and hasattr(full, "fake_mode")
        for part in parts:
            own, offset = value(part), full.storage_offset() + start * full.stride(axis)
            is_same = is_same and part.args[0] is whole and storage(own) == storage(full)
            is_same = is_same and equal((own.storage_offset(), *own.stride()), (offset, *full.stride()))
            start += own.shape[axis]
        if (
            is_same
            and equal(full.shape, value(node).shape)
            and full.is_contiguous()
            and _has_one_mode(rewriter, parts, node)
        ):
            node.replace_all_uses_with(whole)
            rewriter.erase({node, *parts})


def _has_one_mode(rewriter: Rewriter, parts: Sequence[Node], node: Node) -> bool:
    whole = value(parts[0].args[0])
    return whole.requires_grad == value(node).requires_grad and not rewriter.hazard({*parts, node}, (), node)


def _escapes(node: Node) -> bool:
    """Whether it or a view of it may leave the graph."""
    own = storage(value(node))
    aliases = [x for x in readers(node) if not is_tensor(x) or storage(value(x)) == own]
    return any(not is_tensor(x) or _escapes(x) for x in aliases)


def _producer(part: Node) -> list[Node] | None:
    """The call of ours that can write `part`, and the views from there to `part`, which only have each other."""
    chain = [part]
    while len(readers(node := chain[0])) == 1 and is_tensor(node):
        if can_write := _WRITERS.get(node.target):
            return chain if value(part).is_contiguous() and can_write(node) else None
        is_view = name_of(node) in RESHAPES or permutation(node) or copied(node)
        if not (is_view and is_tensor(earlier := node.args[0]) and storage(value(earlier)) == storage(value(node))):
            return None
        chain.insert(0, earlier)  # type: ignore[arg-type]
    return None


def _place(whole: Tensor, axis: int, start: int, part: Node, result: Node) -> tuple[Any, ...] | None:
    """The arguments of `viewed` after the buffer, if such a view exists and has aligned rows."""
    place = axis, start, value(part).shape[axis], tuple(value(result).shape), stride_order(value(result))
    try:
        target = viewed(torch.empty(whole.shape, dtype=whole.dtype, device="meta"), *place)
    except (RuntimeError, ValueError):
        return None
    offsets = (target.storage_offset(), *target.stride()[:-1])
    return place if target.stride(-1) == 1 and all(x * whole.element_size() % 16 == 0 for x in offsets) else None


def write_in_place(rewriter: Rewriter) -> None:
    """Only for static shapes, and without gradients."""
    for node in rewriter.nodes("cat"):
        whole, found = value(node), _parts(node)
        if not found or whole.requires_grad or not all(isinstance(size, int) for size in whole.shape):
            continue
        (parts, axis), start, writers = found, 0, []
        for part in parts:
            chain = _producer(part) if parts.count(part) == 1 else None
            place = chain and _place(whole, axis, start, part, chain[0])
            writers.append((chain, place) if place else (None, _place(whole, axis, start, part, part)))
            start += value(part).shape[axis]
        chains = [chain for chain, _ in writers if chain]
        if not chains or not all(place for _, place in writers):
            continue
        steps = {node, *(step for chain in chains for step in chain)}
        reason = rewriter.hazard(steps, (), node)
        rewriter.record("cat, written in place", node, reason)
        if reason:
            continue
        first = min(chain[0] for chain in chains)
        buffer = rewriter.insert(
            first, torch.empty, tuple(whole.shape), example=whole, dtype=whole.dtype, device=whole.device
        )
        for part, (chain, place) in zip(parts, writers, strict=True):
            if chain:
                rewriter.insert(chain[0], chain[0].target, **chain[0].kwargs, out=(buffer, *place))  # type: ignore[arg-type,misc]
            else:
                rewriter.insert(node, copy, x=part, out=(buffer, *place))  # type: ignore[misc]
        node.replace_all_uses_with(buffer)
        rewriter.erase(steps)
