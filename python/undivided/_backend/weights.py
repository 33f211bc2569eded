"""Takes the quantizing of parameters out of a graph, whose compiled code then gets their FP8 copies as inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import effects
from .fp8 import quantized_weight
from .nodes import value, with_own_graphs
from .weight_copies import current


def hoist(module: GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]) -> Any:
    """Calls the `compiler` on a graph that takes its FP8 weights as inputs. The result takes the old inputs."""
    if not module.graph.find_nodes(op="call_function", target=quantized_weight):
        return compiler(module, inputs)
    # Dynamo goes on to read its own graph's inputs.
    module = with_own_graphs(module)
    graph, examples = module.graph, list(inputs)
    placeholders = graph.find_nodes(op="placeholder")
    # Our own calls write no input.
    foreign = (node for node in graph.nodes if not getattr(node.target, "__module__", "").startswith(str(__package__)))
    written = set().union(*(effects.written(module, node) for node in foreign))
    hoisted: dict[tuple[int, bool], tuple[Node, ...]] = {}
    last = placeholders[-1]
    for call in graph.find_nodes(op="call_function", target=quantized_weight):
        weight, transposed = call.args
        if weight not in placeholders or effects.storages([weight]) & written:
            continue
        key, example = (placeholders.index(weight), transposed), value(weight)
        if not isinstance(inputs[key[0]], torch.nn.Parameter) or not all(isinstance(x, int) for x in example.shape):
            continue
        if key not in hoisted:
            hoisted[key] = ()
            with example.fake_mode:
                parts = quantized_weight(example, transposed)
            for name, part in zip(("data", "scale"), parts, strict=True):
                with graph.inserting_after(last):
                    last = graph.placeholder(f"{weight.name}_{name}{'_t' * transposed}")
                examples.append(part)
                last.meta = {"example_value": part, "tensor_dict": {"_dynamo_static_input_type": "unguarded"}}
                last._dynamo_source = None  # type: ignore[attr-defined,unused-ignore]
                hoisted[key] += (last,)
        for user in list(call.users):
            user.kwargs = torch.fx.node.map_arg(user.kwargs, lambda own: hoisted[key] if own is call else own)  # noqa: B023
        graph.erase_node(call)
    # Compiled code reads its inputs' addresses, which would clear their marks.
    unused = {at for at, _ in hoisted if not placeholders[at].users}
    for at in unused:
        graph.erase_node(placeholders[at])
    module.recompile()
    kept = [at for at in range(len(inputs)) if at not in unused]
    compiled = compiler(module, [example for at, example in enumerate(examples) if at not in unused])

    def run(*given: Any) -> Any:
        copies = [part for at, turned in hoisted for part in current(given[at], turned)]
        return compiled(*(given[at] for at in kept), *copies)

    return run
