"""Turns sharding rules into DTensor's strategies."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from ._sharding import Arguments, Rule, own_axes


def register(op: Any, sharding: Callable[[Arguments], Rule]) -> None:
    # `register_sharding` would leave strings and booleans out of the cache's key.
    info = RuntimeSchemaInfo(static_argnum=1, needs_pytree=True)
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(op, partial(_strategies, op, sharding), info)


def _strategies(op: Any, sharding: Callable[[Arguments], Rule], schema: Any) -> OpStrategy:
    call = {x.name: _spec(value) for x, value in zip(op._schema.arguments, schema.args_schema, strict=True)}
    rule = sharding(call)
    if not rule.outputs and torch.__version__ < "2.9":
        raise NotImplementedError("expected a torch newer than 2.8 for DTensors in an operation with no result")
    tensors = [(name, x) for name, value in call.items() for x in _specs(value)]
    mesh, outputs = tensors[0][1].mesh, len(rule.outputs)
    axes = [own_axes(rule.inputs.get(name, ""), x.shape) for name, x in tensors]
    # A tensor that the rule does not know might mean anything along these axes.
    letters = rule.letters if all(name in rule.inputs for name, _ in tensors) else ""
    choices = []
    for letter in ["-", *(x for x in letters if any(x in own for own in axes))]:
        summed = Replicate() if letter == "-" else Partial()
        results = [None if x is None else _placement(x, letter, summed) for x in rule.outputs]
        operands = [
            _placement(own, letter, Partial() if letter in rule.partial.get(name, "") else Replicate())
            for (name, _), own in zip(tensors, axes, strict=True)
        ]
        choices.append([*results, *operands])

    def fits(strategy: Any) -> bool:
        wanted = [x.placements for x in strategy.input_specs]
        if any(name in rule.pinned and x.placements != own for (name, x), own in zip(tensors, wanted, strict=True)):
            return False
        shards = {
            x: [mesh.size(i) for i, p in enumerate(wanted[0]) if p == Shard(axes[0].find(x))] for x in rule.divides
        }
        return all(size % math.prod(shards[letter]) == 0 for letter, size in rule.divides.items())

    found = expand_to_full_mesh_op_strategy(mesh, schema, choices, input_index=outputs).strategies
    if not (kept := list(filter(fits, found))):
        name, expected = next(iter(rule.pinned.items()))
        raise ValueError(f"expected {name} to be {expected}, got {call[name].placements}")
    return OpStrategy(kept)


def _spec(value: Any) -> Any:
    if isinstance(value, TupleStrategy):
        if not hasattr(value, "children"):
            raise NotImplementedError("expected a torch newer than 2.8 for a list of DTensors, as in merge")
        return [_spec(x) for x in value.children]
    return value.strategies[0].output_spec if isinstance(value, OpStrategy) else value


def _specs(value: Any) -> list[Any]:
    return [x for x in (value if isinstance(value, list) else [value]) if hasattr(x, "placements")]


def _placement(axes: str, letter: str, otherwise: Placement) -> Placement:
    return Shard(axes.index(letter)) if letter in axes else otherwise
