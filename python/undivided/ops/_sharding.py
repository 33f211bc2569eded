"""Sharding rules for DTensor.

A rule names each tensor's axes with letters, as `einsum` does, and lists the letters that a mesh axis may split. An
input without the letter is replicated, and an output without it is a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

# An operation's arguments by name, with a `DTensorSpec` for each tensor.
Arguments = dict[str, Any]
_BATCH_AXES = "ABCDEFGHIJKLMNOP"


@dataclass
class Rule:
    # By the argument's name. The letters end at the last axis, and "." is an axis that is never split.
    inputs: dict[str, str]
    # None where the operation gives None.
    outputs: list[str | None]
    letters: str
    # Inputs that are partial sums where these letters are split.
    partial: dict[str, str] = field(default_factory=dict)
    # Inputs that cannot be redistributed, and what is expected of them.
    pinned: dict[str, str] = field(default_factory=dict)
    # For a letter, a size that its number of shards must divide.
    divides: dict[str, int] = field(default_factory=dict)


def register(operators: Iterable[Any]) -> None:
    for op in operators:
        # `register_sharding` would leave strings and booleans out of the cache's key.
        info = RuntimeSchemaInfo(static_argnum=1, needs_pytree=True)
        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(op, partial(_strategies, op), info)


def _strategies(op: Any, schema: Any) -> OpStrategy:
    call = {x.name: _spec(value) for x, value in zip(op._schema.arguments, schema.args_schema, strict=True)}
    rule = RULES[op._opname](call)
    tensors = [(name, x) for name, value in call.items() for x in _specs(value)]
    mesh, outputs = tensors[0][1].mesh, len(rule.outputs)
    axes = [_own_axes(rule.inputs.get(name, ""), x.shape) for name, x in tensors]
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


def _own_axes(letters: str, shape: Iterable[int]) -> str:
    """An axis of size 1 broadcasts, so it is not split."""
    sizes = list(shape)
    letters = letters.rjust(len(sizes), ".")[len(letters) - len(sizes) if len(letters) > len(sizes) else 0 :]
    return "".join("." if size == 1 else letter for letter, size in zip(letters, sizes, strict=True))


def _placement(axes: str, letter: str, otherwise: Placement) -> Placement:
    return Shard(axes.index(letter)) if letter in axes else otherwise


def _attention(call: Arguments, is_backward: bool) -> Rule:
    is_packed, seed = call["cu_seqlens_q"] is not None, call["stored_seed"]
    tokens, rows = ".h." if is_packed else "bh.." if call["layout"] == "bhsd" else "b.h.", "h." if is_packed else "bh."
    inputs = dict.fromkeys(("q", "k", "v", "grad", "out"), tokens) | dict.fromkeys(
        ("bias", "mask", "mask_bits"), "bh.."
    )
    inputs |= {"sinks": "h", "alibi": ".h" if is_packed else "bh", "key_start": "b", "key_end": "b"}
    inputs |= {"cu_seqlens_q": ".", "cu_seqlens_k": ".", "lse": rows, "grad_lse": rows, "statistics": f"{rows}."}
    inputs["stored_seed"] = "."
    if is_backward:
        wanted = {"q": True, "k": True, "v": True, "bias": call["wants_dbias"], "sinks": call["wants_dsinks"]}
        present = {name: call[name] if is_wanted else None for name, is_wanted in wanted.items()}
        outputs = [None if x is None else _own_axes(inputs[name], x.shape) for name, x in present.items()]
    else:
        outputs = [tokens, rows if call["wants_lse"] else None, f"{rows}." if call["wants_statistics"] else None]
    rule = Rule(inputs, outputs, "bh", divides=_groups(call["q"], call["k"], tokens))
    # Shards count their heads from 0, so each needs a seed of its own, which `draw_seed` gives as a partial sum.
    if call["dropout"] and seed is not None and Partial() in seed.placements:
        rule.partial = {"stored_seed": "bh"}
        rule.pinned = {"q": "sharded only by batch or by whole groups of heads, so that both passes drop the same"}
    elif call["dropout"]:
        rule.letters = ""
    return rule


def _groups(q: Any, k: Any, axes: str) -> dict[str, int]:
    """Under GQA, each shard needs whole groups of heads."""
    heads, kv_heads = (x.shape[axes.index("h") - len(axes)] for x in (q, k))
    return {} if kv_heads in (1, heads) else {"h": kv_heads}


def _cached(call: Arguments) -> Rule:
    is_packed, appends = call["cu_seqlens_q"] is not None, call["new_k"] is not None
    is_shared, tokens = call["pages"] is not None or call["rows"] is not None, ".h." if is_packed else "b.h."
    inputs = dict.fromkeys(("q", "new_k", "new_v"), tokens) | dict.fromkeys(("lengths", "rows", "starts"), "b")
    inputs |= dict.fromkeys(("k_cache", "v_cache"), "..h." if is_shared else "b.h.")
    inputs |= {"pages": "b." if call["rows"] is None else "..", "alibi": "bh", "sinks": "h"}
    inputs |= dict.fromkeys(("cos", "sin", "cu_seqlens_q"), ".")
    # The copies of a shared cache would each get only some of the new keys.
    letters = "h" if is_packed or (is_shared and appends) else "bh"
    expected = "sharded only by KV head or, if each sequence has its own row, by row, since it changes in place"
    pinned = dict.fromkeys(("k_cache", "v_cache"), expected) if appends else {}
    groups = _groups(call["q"], call["k_cache"], ".h.")
    return Rule(inputs, [tokens, "h." if is_packed else "bh."], letters, pinned=pinned, divides=groups)


def _tie(call: Arguments) -> Rule:
    axes = _BATCH_AXES[: call["result"].ndim]
    return Rule({"result": axes, "inputs": "."}, [axes], axes)


def _merge(call: Arguments, is_backward: bool) -> Rule:
    is_packed, parts = call["outs"][0].ndim == 3, len(call["outs"])
    tokens, rows = "qh." if is_packed else "bhq." if call["layout"] == "bhsd" else "bqh.", "hq" if is_packed else "bhq"
    inputs = dict.fromkeys(("outs", "out", "grad"), tokens) | dict.fromkeys(("lses", "lse", "grad_lse"), rows)
    return Rule(inputs, [*[tokens] * parts, *[rows] * parts] if is_backward else [tokens, rows], "bhq")


def _matmul(call: Arguments) -> Rule:
    a, b = call["a"].ndim, call["b"].ndim
    batch, rows, columns = _BATCH_AXES[: max(a, b, 2) - 2], "m" * (a > 1), "n" * (b > 1)
    return Rule({"a": f"{batch}{rows}k", "b": f"{batch}k{columns}"}, [batch + rows + columns], f"{batch}mnk")


def _linear(call: Arguments) -> Rule:
    rows, columns = _BATCH_AXES[: call["x"].ndim - 1], "n" * (call["weight"].ndim > 1)
    inputs = {"x": f"{rows}k", "weight": "nk", "bias": "n"}
    # An activation needs whole sums.
    return Rule(inputs, [rows + columns], f"{rows}n" + "k" * (call["activation"] is None), partial={"bias": "k"})


def _elementwise(call: Arguments) -> Rule:
    """Softmax too, whose `dim` stays whole."""
    tensors = {name: x for name, x in call.items() if _specs(x)}
    axes = _BATCH_AXES[: max(x.ndim for x in tensors.values())]
    return Rule(
        dict.fromkeys(tensors, axes), [axes], axes.replace(axes[call["dim"]], "") if "dim" in call and axes else axes
    )


def _add_backward(call: Arguments) -> Rule:
    """`shape` is the whole result's, so only the axes that are summed can be split."""
    axes = _BATCH_AXES[: call["grad"].ndim]
    kept = _own_axes(axes, call["shape"])
    return Rule({"grad": axes}, ["." * len(kept)], "".join(x for x in axes if x not in kept))


def _prepare_mask(call: Arguments) -> Rule:
    return Rule({"mask": "bh.."}, ["bh.."], "bh")


RULES: dict[str, Callable[[Arguments], Rule]] = {
    "attention": partial(_attention, is_backward=False),
    "attention_backward": partial(_attention, is_backward=True),
    "attention_cached": _cached,
    "attention_cached_append": _cached,
    "attention_cached_tie": _tie,
    "attention_cached_backward": lambda call: Rule({"grad": "."}, [""], ""),
    "prepare_mask": _prepare_mask,
    "merge": partial(_merge, is_backward=False),
    "merge_backward": partial(_merge, is_backward=True),
    "matmul": _matmul,
    "linear": _linear,
    "add_backward": _add_backward,
    **dict.fromkeys(("activation", "activation_backward", "add", "softmax", "softmax_backward"), _elementwise),
}
