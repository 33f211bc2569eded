"""Inductor fuses a pass over memory with the pointwise operations beside it, and cannot fuse those into ours."""

from __future__ import annotations

from torch.fx import Node

from .nodes import VIEWS, copied, name_of, readers, storage, value

_POINTWISE = {"add", "sub", "mul", "div", "neg", "pow", "where", "masked_fill", "clamp", "clip", "dropout", "exp"}
_POINTWISE |= {"relu", "gelu", "silu", "tanh", "sigmoid", "iadd", "imul", "add_", "mul_", "sum", "mean", "pad"}


def _is_alias(node: Node) -> bool:
    earlier = copied(node)
    return storage(value(earlier)) == storage(value(node)) if earlier else name_of(node) in VIEWS


def _is_pointwise(node: Node) -> bool:
    return name_of(node) in _POINTWISE or (copied(node) is not None and name_of(node) != "cat")


def is_fused_with_users(node: Node) -> bool:
    """Whether Inductor would never write its value."""
    users = readers(node)
    return bool(users) and all(is_fused_with_users(x) if _is_alias(x) else _is_pointwise(x) for x in users)


def is_fused_with_producer(node: Node, after: int, position: dict[Node, int]) -> bool:
    """The same of an input, whose users up to the position `after` are the pass itself."""
    while all(position[user] <= after for user in readers(node)):
        if not (_is_alias(node) and node.args and isinstance(earlier := node.args[0], Node)):
            return _is_pointwise(node)
        node = earlier
    return False
