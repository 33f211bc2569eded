"""Traces what an expert does between its two GEMMs: a function of a row of pre-activations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from .graph import FLOAT, Graph, Node, refuse
from .values import Value


class Gate(NamedTuple):
    """As in `ExpertsCall`."""

    text: str
    arrangement: str


class _Literals(Graph):
    """A gate's numbers are a model's constants, so they go into the kernel."""

    def operand(self, value: Any) -> Node:
        return self.literal(value) if type(value) in (int, float) else super().operand(value)

    def load(self, *_: Any) -> NoReturn:
        refuse("a gate that reads a tensor of its own")


class _Row:
    """The pre-activations, which a function may only take apart."""

    def __init__(self, inputs: list[Value], width: int) -> None:
        self.inputs, self.width, self.arrangements = inputs, width, set[str]()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return getattr(arguments[0], function.__name__)(*arguments[1:], **keywords or {})

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"{name} of the gate's and the up projection's columns together")

    def __getitem__(self, key: Any) -> Value:
        half = self.width // 2
        known = {
            "halves": [range(half), range(half, self.width)],
            "interleaved": [range(first, self.width, 2) for first in (0, 1)],
        }
        takes_all_rows = isinstance(key, tuple) and len(key) == 2 and key[0] in (..., slice(None))
        columns = range(self.width)[key[1]] if takes_all_rows and isinstance(key[1], slice) else None
        for arrangement, parts in known.items():
            if columns in parts:
                self.arrangements.add(arrangement)
                return self.inputs[parts.index(columns)]
        refuse(f"the index {key} of the pre-activations")

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Value, Value]:
        if chunks != 2 or dim not in (1, -1):
            refuse(f"{chunks} chunks along axis {dim} of the pre-activations")
        return self[..., : self.width // 2], self[..., self.width // 2 :]


for _name in [f"{side}{name}" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")] + ["neg"]:
    setattr(_Row, f"__{_name}__", lambda self, *_, name=_name: self.__getattr__(name))


def _trace(function: Callable[[Any], Any], width: int | None) -> Gate:
    graph = _Literals(Value, torch.empty(0))
    inputs = [Value(graph, f"input {index}", FLOAT) for index in (0, 1)]
    row = None if width is None else _Row(inputs, width)
    result = graph.operand(function(inputs[0] if row is None else row))
    arrangements = {"ungated"} if row is None else row.arrangements
    if len(arrangements) != 1:
        refuse("a gate that takes its columns in two ways")
    return Gate(graph.finish(result, None)[0], arrangements.pop())


@functools.cache
def _activations() -> dict[str, str]:
    """The names of the gates that a GEMM's epilogue has, by their texts."""
    functions: dict[str, Callable[[Tensor], Tensor]] = {"silu": functional.silu, "relu": functional.relu}
    functions |= {"gelu": functional.gelu, "gelu_tanh": functools.partial(functional.gelu, approximate="tanh")}

    def text(activation: Callable[[Tensor], Tensor]) -> str:
        return _trace(lambda row: activation(row[..., :1]) * row[..., 1:], 2).text

    return {text(function): name for name, function in functions.items()}


def trace_gate(function: Callable[[Any], Any], width: int | None) -> Gate:
    """`width` counts the columns that `function` takes apart. It is None if that is a plain activation."""
    text, arrangement = _trace(function, width)
    return Gate(_activations().get(text, text), arrangement)
