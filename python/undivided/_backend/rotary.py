"""RoPE, in the ways that models write it: with `rotate_half`, pair by pair, or as a product of complex numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._shapes import MAX_RANK
from .neighbours import is_fused_with_users
from .nodes import (
    RESHAPES,
    bind,
    broadcasts,
    copies,
    equal,
    half_of,
    is_last_axis,
    is_tensor,
    is_width,
    name_of,
    narrowest,
    operands,
    readers,
    source,
    successor,
    value,
)
from .passes import Rotation, normalize
from .rewriter import Rewriter


@dataclass
class _Match:
    root: Node
    x: Node
    rotation: Rotation
    writes: Sequence[Node] = ()


def _joined(node: Any) -> tuple[Any, Any, bool] | None:
    """The halves that `node` joins along the last axis, and whether it interleaves them."""
    node = source(node)
    if (cat := bind(node, "cat", "tensors", dim=0)) and len(cat[0]) == 2 and is_last_axis(cat[1], node):
        return cat[0][0], cat[0][1], False
    stacked = source(node.args[0]) if name_of(node) in RESHAPES and node.args else None
    if (stack := bind(stacked, "stack", "tensors", dim=0)) and len(stack[0]) == 2 and isinstance(stack[1], int):
        shape, axis = value(stack[0][0]).shape, stack[1] % value(stacked).dim()
        if shape and equal(value(node).shape, (*shape[:-1], 2 * shape[-1])) and axis >= len(shape) - 1:
            return stack[0][0], stack[0][1], axis == len(shape)
    return None


def _is_half(node: Any, x: Node, which: int, interleaved: bool) -> bool:
    found = half_of(node)
    return found is not None and (source(found[0]), *found[1:]) == (source(x), which, interleaved)


def _factors(node: Any) -> list[tuple[Any, Any]]:
    return [pair for pair in operands(source(node), "mul") if all(map(is_tensor, pair))]


def _by_columns(node: Node) -> _Match | None:
    """`x * cos + rotate_half(x) * sin`."""
    for own, turned in operands(node, "add"):
        for (x, cos), (halves, sin) in ((first, second) for first in _factors(own) for second in _factors(turned)):
            if not (joined := _joined(halves)) or not (negated := bind(source(joined[0]), "neg", "input")):
                continue
            if _is_half(negated[0], x, 1, joined[2]) and _is_half(joined[1], x, 0, joined[2]):
                return _Match(node, x, Rotation(narrowest(cos), narrowest(sin), joined[2], True))
    return None


def _by_pairs(root: Node, first: Any, second: Any, interleaved: bool) -> _Match | None:
    """`a * cos − b * sin` and `b * cos + a * sin`, where `a` and `b` are the halves of x."""
    terms = bind(source(first), "sub", "input", "other")
    for (a, cos), (b, sin) in ((x, y) for x in _factors(terms[0]) for y in _factors(terms[1])) if terms else ():
        if not (half := half_of(a)) or half[1:] != (0, interleaved) or not _is_half(b, half[0], 1, interleaved):
            continue

        def is_term(node: Any, which: int, table: Node, x: Node = half[0]) -> bool:
            return any(_is_half(own, x, which, interleaved) and other is table for own, other in _factors(node))

        if any(is_term(one, 1, cos) and is_term(other, 0, sin) for one, other in operands(source(second), "add")):
            return _Match(root, half[0], Rotation(narrowest(cos), narrowest(sin), interleaved, False))
    return None


def _by_assignment(node: Node, position: dict[Node, int]) -> _Match | None:
    """The same, assigned to the even and the odd columns of an empty tensor."""
    writes = sorted(readers(node), key=position.__getitem__)[:2]
    if [name_of(write) for write in writes] != ["setitem"] * 2 or any(write.args[0] is not node for write in writes):
        return None
    even, odd = [(..., slice(start, None, 2)) for start in (None, 0)], (..., slice(1, None, 2))
    first, second = writes if writes[1].args[1] == odd else writes[::-1]
    if first.args[1] not in even or second.args[1] != odd:
        return None
    if match := _by_pairs(node, first.args[2], second.args[2], True):
        match.writes = writes
    return match


def _by_complex_numbers(node: Node) -> _Match | None:
    """`view_as_real(view_as_complex(pairs) * angles)`, flattened."""
    real, root = bind(node, "view_as_real", "input"), successor(node)[1]
    for own, angles in _factors(real[0]) if real and root and name_of(root) in RESHAPES else ():
        pairs = (bind(own, "view_as_complex", "input") or [None])[0]
        if value(angles).dtype != torch.complex64 or name_of(pairs := source(pairs)) not in RESHAPES:
            continue
        if root and is_tensor(x := pairs.args[0]) and equal(value(pairs).shape[:-2], value(x).shape[:-1]):
            return _Match(root, x, Rotation(angles, None, True, False))
    return None


def _match(node: Node, position: dict[Node, int]) -> _Match | None:
    name = name_of(node)
    if name == "add":
        return _by_columns(node)
    if name == "view_as_real":
        return _by_complex_numbers(node)
    if name in ("empty_like", "empty", "new_empty"):
        return _by_assignment(node, position)
    joined = _joined(node) if source(node) is node else None
    return _by_pairs(node, *joined) if joined else None


def _obstacle(x: Tensor, rotation: Rotation, root: Tensor) -> str | None:
    tables = [value(table) for table in (rotation.cos, rotation.sin) if table is not None]
    if any(table.requires_grad for table in tables):
        return "its angles have gradients"
    is_whole = root.dim() == x.dim() > 0 and is_width(root.shape[-1], x.shape[-1])
    entries = x.shape[-1] if rotation.per_column else x.shape[-1] // 2
    is_alike = equal(tables[0].shape, tables[-1].shape) and tables[0].dtype == tables[-1].dtype
    fits = (
        tables[0].dim() > 0
        and is_width(tables[0].shape[-1], entries)
        and broadcasts(tables[0].shape[:-1], x.shape[:-1])
    )
    if not (
        is_whole and is_alike and fits and equal(root.shape, x.shape) and x.dim() <= MAX_RANK and x.is_floating_point()
    ):
        return "its tables do not broadcast to its rows, or it has too many axes"
    return None


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes("add", "cat", "view_as_real", "empty_like", "empty", "new_empty", *RESHAPES):
        if not is_tensor(node) or not (match := _match(node, rewriter.position)):
            continue
        root = match.root if match.writes else [*copies(match.root)][-1]
        x = narrowest(match.x)
        reason = _obstacle(value(x), match.rotation, value(root)) or rewriter.policy.on_pass(value(x))
        if not match.writes and is_fused_with_users(root):
            reason = reason or "Inductor fuses it with what follows"
        arguments = {"x": x, "rotation": tuple(match.rotation), "dtype": value(root).dtype}
        if call := rewriter.replace("rotary", root, normalize, arguments, reason=reason, effects_too=match.writes):
            _rotate_each_part(rewriter, call)


def _rotate_each_part(rewriter: Rewriter, call: Node) -> None:
    """Moves the rotation of a concatenation of rows to its parts, where it can join their norms."""
    joined: Any = call.kwargs["x"]
    given = bind(joined, "cat", "tensors", dim=0)
    if not given or readers(joined) != [call] or is_last_axis(given[1], joined) or not value(call).is_contiguous():
        return
    parts, shape = given[0], value(joined).shape
    is_static = all(isinstance(size, int) for size in shape) and all(value(x).dim() == len(shape) for x in parts)
    if not is_static or rewriter.hazard({joined, call}, parts, call):
        return
    rotated, axis, start = [], given[1] % len(shape) - len(shape), 0
    for part in parts:
        length, example = value(part).shape[axis], value(call).new_empty(value(part).shape)
        rotation = Rotation(*call.kwargs["rotation"])._replace(rows=(axis, start, length))  # type: ignore[misc]
        arguments = {**call.kwargs, "x": part, "rotation": tuple(rotation)}
        rotated.append(
            rewriter.insert(call, normalize, example=example.requires_grad_(value(call).requires_grad), **arguments)
        )
        start += length
    call.replace_all_uses_with(rewriter.insert(call, torch.cat, rotated, axis, example=value(call)))
    rewriter.erase({call})
    rewriter.erase({joined})
