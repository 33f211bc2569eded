"""Operators that only compiled code calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ..ops._operation import _LIBRARY, _OPERATIONS, Operation
from ..ops._sharding import Rule
from .nodes import inverse


def writer(signature: str, kernel: Callable[..., Any]) -> Callable[..., None]:
    """An operator that writes its result into `out`, its first argument. Inductor keeps that write in place."""

    def run(*arguments: Any) -> None:
        kernel(*arguments)

    return Operation(
        f"{signature} -> ()", kernel=run, fake=lambda _: None, flops=None, sharding=lambda _: Rule({}, [], "")
    )


def viewed(buffer: Tensor, axis: int, start: int, length: int, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A slice of `buffer` as a result of this shape, whose axes lie in this order."""
    return buffer.narrow(axis, start, length).view([shape[at] for at in order]).permute(*inverse(order))


def _bare(operation: Operation) -> Any:
    """An overload without autograd, whose wrapper takes the host as long as all the rest of a call."""
    packet, signature = operation.op.overloadpacket, str(operation.op._schema)
    name = f"{packet.__name__}.bare"
    _LIBRARY.define(name + signature[signature.index("(") :], tags=operation.op.tags)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, operation._kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(packet.bare, lambda *arguments: operation.op(*arguments), lib=_LIBRARY)
    return packet.bare


# All are made now, since code from Inductor's cache calls them too.
_BARE = {operation.op: _bare(operation) for operation in _OPERATIONS if not operation.op._schema.is_mutable}


def skip_autograd(graph: Graph) -> None:
    """In a graph that autograd has been through."""
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _BARE:
            # The graph indexes its nodes by target.
            with graph.inserting_before(node):
                bare = graph.call_function(_BARE[node.target], node.args, node.kwargs)
            node.replace_all_uses_with(bare, propagate_meta=True)
            graph.erase_node(node)
