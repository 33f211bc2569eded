"""Replaces a part of a graph by one call, if that changes no meaning, and keeps a record."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._torch import FLOATS
from . import effects
from .nodes import VIEWS, copied, inverse, is_tensor, name_of, readers, stride_order, value
from .policy import Policy

#: The names of the functions that rewrites put into graphs.
INSERTED: set[str] = set()
SELECTIVE = "a policy of selective checkpointing would not know our operator"


def inserted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks such a function. AOTAutograd traces through it. `replace` gives it the keyword `order`."""
    INSERTED.add(f"{function.__module__}.{function.__name__}")
    return function


def laid_out(result: Tensor, order: Sequence[int]) -> Tensor:
    """In the stride order of what it replaces, which later views rely on. This is hardly ever a copy."""
    ordered = result.permute(*order) if order else result
    return result if ordered.is_contiguous() else ordered.contiguous().permute(*inverse(order))


@dataclass(frozen=True)
class Decision:
    """What became of one part of a model."""

    #: Such as "linear + gelu".
    what: str
    #: Why it was left to Inductor, or None if it was taken.
    reason: str | None
    #: The module, or else the name of the graph's node.
    where: str


class Rewriter:
    """For one graph: that of a frame, or that of a checkpointed region in it."""

    def __init__(self, module: GraphModule, policy: Policy, saves_by_operator: bool) -> None:
        self.module, self.graph, self.policy = module, module.graph, policy
        #: Whether a policy of selective checkpointing names the operators to save. It would not know ours.
        self.saves_by_operator = saves_by_operator
        self.decisions: list[Decision] = []
        effects.make_out_of_place(module)
        self.position = {node: at for at, node in enumerate(self.graph.nodes)}
        self._fences = [node for node in self.graph.nodes if effects.is_fence(node)]
        self._writes = {node: found for node in self.graph.nodes if (found := effects.written(module, node))}

    def nodes(self, *names: str) -> Iterator[Node]:
        """The calls of these that are still there when their turn comes."""
        return (node for node in list(self.graph.nodes) if name_of(node) in names and not node._erased)

    def record(self, what: str, node: Node, reason: str | None) -> None:
        modules = list(node.meta.get("nn_module_stack", {}).values())
        path = modules[-1][0].replace("._modules['", ".").replace("']", "").partition(".")[2] if modules else ""
        self.decisions.append(Decision(what, reason, path or node.name))

    def forget(self, what: str) -> None:
        """Drops the record of one such part that was taken, since a larger one has taken it in."""
        for decision in [x for x in self.decisions if x.what == what and x.reason is None][:1]:
            self.decisions.remove(decision)

    def insert(
        self, before: Node, function: Callable[..., Any], *args: Any, example: Any = None, **kwargs: Any
    ) -> Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(function, args, kwargs)
        node.meta = before.meta | {"example_value": example}
        self.position[node] = self.position[before]
        return node

    def replace(
        self,
        what: str,
        root: Node,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        *,
        reason: str | None = None,
        second: Node | None = None,
        effects_too: Sequence[Node] = (),
    ) -> Node | None:
        """Computes `root` by `function(**arguments)`, unless there is a `reason` not to, or another is found.

        Args:
            second: An earlier node, which the function gives as a second result. Its other users come after `root`.
            effects_too: Writes that are part of the computation. The call stands where the last of them did.
        """
        last = max([root, *effects_too], key=self.position.__getitem__)
        inputs = nodes_in(arguments)
        steps = between(inputs, [root, *effects_too])
        results = [root] if second is None else [root, second]
        reason = reason or _unfit([*inputs, root]) or _shared(steps, results) or self.hazard(steps, inputs, last)
        self.record(what, last, reason)
        if reason:
            return None
        examples = tuple(map(value, results))
        order = stride_order(examples[0])
        call = self.insert(last, function, example=examples if second else examples[0], order=order, **arguments)
        for at, result in enumerate(results):
            new = self.insert(last, operator.getitem, call, at, example=examples[at]) if second else call
            result.replace_all_uses_with(new, lambda user: user not in steps)
        self.erase(steps, effects_too)
        return call

    def erase(self, nodes: set[Node], effects_too: Sequence[Node] = ()) -> None:
        """Those that have no user left."""
        for node in sorted(nodes, key=self.position.__getitem__, reverse=True):
            if not node.users and (node in effects_too or node not in self._writes) and node.op != "placeholder":
                self._writes.pop(node, None)
                self.graph.erase_node(node)

    def hazard(self, steps: set[Node], inputs: Sequence[Node], last: Node) -> str | None:
        """Why `steps` cannot all wait until `last`."""
        start, end = min(map(self.position.__getitem__, steps)), self.position[last]
        if any(start <= self.position[fence] <= end for fence in self._fences):
            return "autocast, the grad mode or a hook comes between its steps"
        writes = [(self.position[node], found) for node, found in self._writes.items() if node not in steps]
        read = effects.storages(inputs) if writes else set()
        touched = read | effects.storages(steps) if writes else read
        # An input that is saved for the backward pass must stay as it is.
        trains = any(is_tensor(node) and value(node).requires_grad for node in steps)
        for at, found in writes:
            if (start <= at <= end and found & touched) or (at > end and trains and found & read):
                return "one of its tensors is changed in place"
        return None

    def is_written(self, *nodes: Node) -> bool:
        return any(found & effects.storages(nodes) for found in self._writes.values())


def nodes_in(arguments: dict[str, Any]) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def between(inputs: Sequence[Node], roots: Sequence[Node]) -> set[Node]:
    """The nodes that compute `roots` from `inputs`, without sizes."""
    steps, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in steps and node not in inputs:
            steps.add(node)
            earlier = copied(node)
            waiting += [earlier] if earlier else filter(_holds_tensors, node.all_input_nodes)
    return steps


def _holds_tensors(node: Node) -> bool:
    example = value(node)
    return isinstance(example[0] if isinstance(example, (tuple, list)) and example else example, Tensor)


def _is_empty(node: Node) -> bool:
    return is_tensor(node) and isinstance(count := value(node).numel(), int) and count == 0


def _unfit(nodes: Sequence[Node]) -> str | None:
    tensors = [value(node) for node in nodes if is_tensor(node)]
    for tensor in tensors:
        if not isinstance(tensor, FakeTensor) or tensor.layout != torch.strided or tensor.is_nested:
            return f"it takes a {type(tensor).__name__}" if tensor.layout == torch.strided else "a tensor is sparse"
    if tensors[-1].dtype not in FLOATS or any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors):
        return "it is not in float16, bfloat16 or float32"
    if any(tensor.device != tensors[-1].device for tensor in tensors) or tensors[-1].device.type not in ("cpu", "cuda"):
        return "its tensors are not on one GPU, or all on the CPU"
    return "it is empty" if any(map(_is_empty, nodes)) else None


def _shared(steps: set[Node], results: Sequence[Node]) -> str | None:
    """A step that something else needs too would run twice. Casts and views may stay."""
    needed = [node for node in steps if node not in results and not steps.issuperset(readers(node))]
    while needed:
        if not (copied(node := needed.pop()) or name_of(node) in VIEWS):
            return "something else uses one of its steps"
        needed += [x for x in node.all_input_nodes[:1] if x in steps and x not in results]
    return None
