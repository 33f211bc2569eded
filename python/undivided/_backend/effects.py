"""What a graph does beside computing values. A fused operation runs later than its first step did, so these matter."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from .nodes import bind, is_tensor, name_of, storage, value

_AUGMENTED = {f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")}
_AUGMENTED |= {"ixor", "ilshift", "irshift", "setitem"}
# These change their running statistics.
_STATEFUL = ("batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant")
_HARMLESS = ("_log_api_usage_once", "_check", "_assert", "_assert_scalar", "_assert_async", "sym_constrain_range")
_OUT_OF_PLACE = {"iadd": operator.add, "add_": torch.add, "imul": operator.mul, "mul_": torch.mul, "relu_": torch.relu}


def _label(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def storages(nodes: Iterable[Any]) -> set[object]:
    return {storage(x) for node in nodes for x in tree_leaves(value(node)) if isinstance(x, Tensor)}


def subgraphs(module: GraphModule, node: Node) -> list[GraphModule]:
    found = (operator.attrgetter(str(x.target))(module) for x in node.all_input_nodes if x.op == "get_attr")
    return [child for child in found if isinstance(child, GraphModule)]


def written(module: GraphModule, node: Node) -> set[object]:
    """The storages that a node may write. Of a call that is not known, those of all its arguments."""
    if not node.op.startswith("call"):
        return set()
    name, target = name_of(node), node.target
    if isinstance(target, HigherOrderOperator) and (children := subgraphs(module, node)):
        writes = any(written(child, inner) for child in children for inner in child.graph.nodes)
    elif isinstance(target, OpOverload):
        writes = target._schema.is_mutable
    elif name in _AUGMENTED or (name.endswith("_") and name not in ("and_", "or_", "not_")) or is_inplace(node):
        return storages(tree_leaves(node.args[:1]) or node.all_input_nodes)
    elif name in ("embedding", "embedding_bag"):
        # With `max_norm`, their fourth argument, they renormalize their weight. `torch.embedding` has a flag there.
        max_norm = node.kwargs.get("max_norm", node.args[3] if node.args[3:] else None)
        writes = max_norm is not None and not isinstance(max_norm, bool)
    else:
        writes = not name or name in _STATEFUL or node.kwargs.get("out") is not None
    return storages(node.all_input_nodes) if writes else set()


def is_inplace(node: Node) -> bool:
    """Whether it is an activation or a dropout that returns its input, changed."""
    if dropout := bind(node, "dropout", "input", p=0.5, training=True, inplace=False):
        return bool(dropout[3])
    is_layer = getattr(node.target, "__module__", "") == "torch.nn.functional"
    return is_layer and is_tensor(node) and storages([node]) == storages(node.all_input_nodes[:1])


def is_fence(node: Node) -> bool:
    """Whether it is there only for an effect, such as a change of autocast, of the grad mode or of the stream."""
    if not node.op.startswith("call") or name_of(node) == "setitem" or _label(node).split(".")[0] in _HARMLESS:
        return False
    kinds = (Tensor, tuple, list, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    return not isinstance(value(node), kinds) or _label(node) in ("_set_grad_enabled", "_enter_autocast")


def calls_any(module: GraphModule, *words: str) -> bool:
    """Whether a function in the graph or beneath it has one of these in its name."""
    graphs = [child.graph for child in module.modules() if isinstance(child, GraphModule)]
    labels = {_label(node) for graph in graphs for node in graph.nodes if node.op == "call_function"}
    return any(word in label for label in labels for word in words)


def transforms_floats(module: GraphModule) -> bool:
    """Whether torch.func or forward mode is at work, other than in a `vmap` of integers, such as makes a mask."""
    if calls_any(module, "grad_increment_nesting", "jvp_increment_nesting", "func_increment_nesting", "dual_level"):
        return True
    for child in (child for child in module.modules() if isinstance(child, GraphModule)):
        depth = 0
        for node in child.graph.nodes:
            depth += _label(node).endswith("increment_nesting") - _label(node).endswith("decrement_nesting")
            if depth and (subgraphs(child, node) or (is_tensor(node) and value(node).is_floating_point())):
                return True
    return False


def make_out_of_place(module: GraphModule) -> None:
    """Turns `x += y` and its like into `x + y`, where nothing else can see `x`."""
    for node in module.graph.nodes:
        name, first = name_of(node), node.args[0] if node.args else None
        is_activation = name in ("relu", "silu") and is_inplace(node)
        if not (name in _OUT_OF_PLACE or is_activation) or not isinstance(first, Node) or not is_tensor(first):
            continue
        # What these give is new and dense.
        if name_of(first) not in ("linear", "addmm", "matmul", "layer_norm", "rms_norm") or len(first.users) > 1:
            continue
        if is_activation:
            node.args, node.kwargs = (first,), {}
        elif all(value(other).dtype == value(first).dtype for other in node.all_input_nodes if is_tensor(other)):
            node.op, node.target = "call_function", _OUT_OF_PLACE[name]
