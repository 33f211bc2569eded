"""After autograd: a gradient that is added to another is added by the kernel that makes it.

Such sums arise wherever a tensor has several users, as the residual stream and the input of q, k and v do.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..ops._fp8 import SCALED_LINEAR
from ..ops._matmul import _MATMUL, FUSED_LINEAR
from ..ops._norm import BACKWARD
from .nodes import equal

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)


def fuse(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_aten.add.Tensor):
        terms: list[Any] = list(node.args)
        if not node.kwargs and terms[0] is not terms[1] and all(_is_like(term, node) for term in [node, *terms]):
            _fuse(graph, node, *sorted(terms))


def _is_like(term: Any, total: Node) -> bool:
    own, other = (node.meta.get("val") if isinstance(node, Node) else None for node in (term, total))
    if not (isinstance(own, Tensor) and isinstance(other, Tensor)):
        return False
    return own.dtype == other.dtype and equal(own.shape, other.shape) and own.is_contiguous()


def _call(graph: Graph, function: Any, *arguments: Any) -> Node:
    node = graph.call_function(function, arguments)
    node.meta["val"] = function(*map_arg(arguments, lambda x: x.meta["val"]))
    return node


def _fuse(graph: Graph, total: Node, earlier: Node, later: Node) -> None:
    """`total` is `earlier + later`."""
    result: Any = later
    while result.target in _RESHAPES and len(result.users) == 1:
        result = result.args[0]
    maker = result.args[0] if result.target is operator.getitem and result.args[1] == 0 else result
    if len(result.users) > 1 or not earlier < maker:
        return
    # Where these operations take a term to add.
    place = {FUSED_LINEAR.op: FUSED_LINEAR.names.index("residual"), BACKWARD.op: BACKWARD.names.index("grad_sum")}
    if maker.target is SCALED_LINEAR.op and maker.args[SCALED_LINEAR.names.index("gate")] is None:
        place[maker.target] = SCALED_LINEAR.names.index("residual")
    with graph.inserting_before(maker):
        if maker.target in place and maker.args[place[maker.target]] is None and _is_like(earlier, result):
            maker.update_arg(place[maker.target], earlier)
            maker.meta.pop("eager_input_vals", None)
        elif maker.target is _MATMUL.op and all(x.meta["val"].dim() == 2 for x in maker.args):
            if not isinstance(columns := maker.meta["val"].shape[1], int) or columns == 0:
                return
            weight = _call(graph, _aten.permute.default, maker.args[1], [1, 0])
            residual = _call(graph, _aten.reshape.default, earlier, [-1, columns])
            fused = _call(graph, FUSED_LINEAR.op, maker.args[0], weight, None, None, residual, None, False)
            result = _call(graph, operator.getitem, fused, 0)
            maker.replace_all_uses_with(result)
            graph.erase_node(maker)
            later = result if later is maker else later
        else:
            return
    total.replace_all_uses_with(later)
    graph.erase_node(total)
