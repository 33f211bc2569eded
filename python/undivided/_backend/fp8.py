"""FP8 for inference: quantizes each input of the products once, in the norm that makes it if there is one."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..ops._fp8 import BY_ROW, quantize, quantize_rows
from . import passes, products
from .nodes import copied, name_of, readers, storage, value
from .rewriter import Rewriter, between, inserted, nodes_in

_TRANSPOSES = ("t", "T")


@inserted
def quantized_rows(x: Tensor) -> Any:
    return tuple(quantize_rows(x, BY_ROW)[0])


@inserted
def quantized_weight(weight: Tensor, transposed: bool) -> Any:
    """`weights.hoist` takes these calls out of the graph."""
    return tuple(quantize(weight.t() if transposed else weight, BY_ROW)[0])


def _is_inference(node: Node) -> bool:
    result = value(node)
    return (
        node.target is products.multiply
        and bool(node.kwargs["is_fp8"])
        and not (result is not None and result.requires_grad)
    )


def _only_quantized(node: Node) -> bool:
    """Whether all that reads it takes it in FP8."""
    for user in readers(node):
        others = nodes_in({name: given for name, given in user.kwargs.items() if name != "x"})
        if not (_only_quantized(user) if _is_alias(user) else _is_inference(user) and node not in others):
            return False
    return bool(readers(node))


def _is_alias(node: Node) -> bool:
    earlier = copied(node)
    return earlier is not None and storage(value(earlier)) == storage(value(node))


def _fuse_with_norm(rewriter: Rewriter, x: Node) -> Node | None:
    """Makes the norm whose result is `x` give FP8 too, and gives the node of that."""
    call: Any = x.args[0] if x.target is operator.getitem and x.args[1] == 0 else x
    if call.target is not passes.normalize or call.kwargs.get("rotation") or value(x).dim() < 2:
        return None
    # Sizes may still be read from `x`.
    if not _only_quantized(x) or len(readers(x)) != len(x.users) or rewriter.is_written(x) or value(x).requires_grad:
        return None
    call.update_kwarg("quantizes", True)
    rewriter.record("quantizing, in a norm", call, None)
    return x


def _input_of(node: Node) -> Node:
    x: Any = node.kwargs["x"]
    while _is_alias(x):
        x = copied(x)
    return x  # type: ignore[no-any-return]


def _stored(weight: Any, transposed: bool) -> tuple[Node, bool]:
    """The matrix of which this weight is a transpose, if it is one."""
    return _stored(weight.args[0], not transposed) if name_of(weight) in _TRANSPOSES else (weight, transposed)


def rewrite(rewriter: Rewriter) -> None:
    calls = [node for node in rewriter.graph.nodes if _is_inference(node)]
    quantized = {x: _fuse_with_norm(rewriter, x) for x in dict.fromkeys(map(_input_of, calls))}
    for node in calls:
        x = _input_of(node)
        if quantized.get(x) is None or rewriter.is_written(x):
            quantized[x] = rewriter.insert(node, quantized_rows, x)
        given: Any = {name: own for name, own in node.kwargs.items() if name != "is_fp8"}
        weights = {
            name: rewriter.insert(node, quantized_weight, *_stored(*own)) for name, own in given["weights"].items()
        }
        views = [own for own, _ in given["weights"].values() if name_of(own) in _TRANSPOSES]
        given |= {"x": quantized[x], "weights": weights}
        node.replace_all_uses_with(rewriter.insert(node, products.multiply_quantized, example=value(node), **given))
        aliases = between([x], [node.kwargs["x"]])
        rewriter.erase({node, *aliases, *views})
