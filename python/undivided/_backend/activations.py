"""Recognises activations: those that torch has a function for, and those that a model spells out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from .nodes import bind, copied, name_of, readers, successor

_NAMED: dict[str, Callable[[float], float]] = {
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + math.exp(-x)),
}
# All are analytic, so a formula of them that agrees with an activation on an interval is that activation.
_ANALYTIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "tanh": math.tanh,
    "erf": math.erf,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}
_PROBES = [step * 0.37 - 9.1 for step in range(50)]
# Models give the constants to eight digits or more.
_TOLERANCE = 1e-7


def activation_after(node: Node) -> tuple[Node, str] | None:
    """If all that `node` goes to is an activation: its last node, and its name."""
    last, user = successor(node)
    if user and (gelu := bind(user, "gelu", "input", approximate="none")):
        return user, "gelu_tanh" if gelu[1] == "tanh" else "gelu"
    for name in ("relu", "silu"):
        if user and (given := bind(user, name, "input", inplace=False)) and not given[1]:
            return user, name
    return _spelled_out(last)


def _spelled_out(start: Node) -> tuple[Node, str] | None:
    samples, waiting = {start: _PROBES}, set(readers(start))
    while ready := [user for user in waiting if all(x in samples for x in user.all_input_nodes)]:
        node = min(ready)
        if (found := _evaluated(node, samples)) is None:
            return None
        samples[node] = found
        waiting.remove(node)
        for name, function in _NAMED.items() if not waiting else ():
            if all(abs(own - function(x)) <= _TOLERANCE for own, x in zip(found, _PROBES, strict=True)):
                return node, name
        waiting.update(readers(node))
    return None


def _evaluated(node: Node, samples: dict[Node, list[float]]) -> list[float] | None:
    if earlier := copied(node):
        return samples[earlier]
    if name_of(node) not in _ANALYTIC or node.kwargs:
        return None
    columns: list[Any] = [samples[x] if isinstance(x, Node) else [x] * len(_PROBES) for x in node.args]
    try:
        return [float(result) for result in map(_ANALYTIC[name_of(node)], *columns)]
    except (ArithmeticError, TypeError):
        return None
