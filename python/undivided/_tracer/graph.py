"""The operations that a trace has recorded, and their text: see `function/text.rs` in the crate `expr`."""

from __future__ import annotations

import inspect
import numbers
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .._native import Functions

# A node's kind, in the order of type promotion. The native module works out the exact types.
BOOL, INTEGER, FLOAT = range(3)
# `functions::MAX_NUMBERS` in Rust. Further numbers become literals.
_MAX_NUMBERS = 32
_MAX_RANK = 4
# The types that kernels read, for those that they cannot.
_READ_AS = {torch.float64: torch.float32, torch.int16: torch.int32, torch.int8: torch.int32}
_OWN_FOLDERS = (os.path.dirname(__file__), os.path.dirname(torch.__file__))


class UntranslatableError(NotImplementedError):
    def __init__(self, what: str, place: str) -> None:
        super().__init__(f"expected only elementwise operations in score_mod and mask_mod, got {what}, at {place}")
        self.what = what


def refuse(what: str) -> NoReturn:
    frame = next(frame for frame in inspect.stack() if not frame.filename.startswith(_OWN_FOLDERS))
    raise UntranslatableError(what, f"{frame.filename}:{frame.lineno}: {''.join(frame.code_context or ()).strip()}")


def kind_of(dtype: torch.dtype) -> int:
    return BOOL if dtype == torch.bool else FLOAT if dtype.is_floating_point else INTEGER


class Node:
    """`capture` is the number or the tensor that it reads."""

    def __init__(self, graph: Graph, name: str, kind: int, operands: Sequence[Node] = (), capture: Any = None) -> None:
        self.graph, self.name, self.kind, self.operands, self.capture = graph, name, kind, operands, capture
        self.index = len(graph.nodes)
        graph.nodes.append(self)


class Graph:
    def __init__(self, node_type: type[Node], beside: Tensor) -> None:
        self.node_type, self.beside = node_type, beside
        self.device, self.trains = beside.device, torch.is_grad_enabled()
        self.nodes: list[Node] = []

    def literal(self, value: float) -> Node:
        kind = BOOL if isinstance(value, bool) else INTEGER if isinstance(value, int) else FLOAT
        return self.node_type(self, f"literal {value}", kind)

    def operand(self, value: Any) -> Node:
        if isinstance(value, Node):
            return value
        if isinstance(value, (bool, torch.SymBool)):
            return self.literal(bool(value))
        if isinstance(value, (int, torch.SymInt)):
            return self.node_type(self, "number", INTEGER, (), value)
        if isinstance(value, float):
            return self.node_type(self, "number", FLOAT, (), value)
        if isinstance(value, torch.SymFloat):
            # The compiler would specialize on a float that is an operator's argument, and so compile for each value.
            return self.load(self.beside.new_ones((), dtype=torch.float32) * value, ())
        if isinstance(value, Tensor):
            return self._whole(value)
        if isinstance(value, numbers.Real):
            return self.operand(int(value) if isinstance(value, numbers.Integral) else float(value))
        refuse(f"an operand that is a {type(value).__name__}")

    def _whole(self, tensor: Tensor) -> Node:
        if tensor.numel() != 1:
            refuse(f"a tensor of shape {list(tensor.shape)} where one element is needed")
        if tensor.is_cpu and self.device.type != "cpu":
            # As in torch, a scalar may stay on the CPU.
            if type(tensor) is Tensor and not tensor.requires_grad:
                return self.operand(tensor.item())
            tensor = tensor.to(self.device, non_blocking=True)
        return self.load(tensor.view(()) if tensor.dim() else tensor, ())

    def load(self, tensor: Tensor, indices: Sequence[Node]) -> Node:
        if len(indices) > _MAX_RANK:
            refuse(f"a captured tensor of {len(indices)} axes, where {_MAX_RANK} are the most")
        dtype = tensor.dtype
        node = self.node_type(self, "load", kind_of(dtype), indices, tensor)
        is_widened = dtype in (torch.int16, torch.int8)
        return self.apply(str(dtype).removeprefix("torch."), node, kind=INTEGER) if is_widened else node

    def apply(self, name: str, *operands: Any, kind: int | None = None) -> Node:
        """Without a `kind`, the result has the greatest of its operands'."""
        nodes = [x if isinstance(x, Node) else self.operand(x) for x in operands]
        if kind is None:
            kind = max(x.kind for x in nodes)
        if kind == FLOAT and self.trains and not torch.is_grad_enabled():
            refuse(f"{name} inside an autograd.Function or no_grad, whose gradient would not be followed")
        return self.node_type(self, name, kind, nodes)

    def finish(self, score: Node | None, mask: Node | None) -> Functions:
        """With only the nodes that the two results need."""
        is_needed = [False] * len(self.nodes)
        for node in reversed(self.nodes):
            if is_needed[node.index] or node is score or node is mask:
                is_needed[node.index] = True
                for operand in node.operands:
                    is_needed[operand.index] = True
        places: dict[int, str] = {}
        statements: list[str] = []
        values: list[Any] = []
        tensors: list[Tensor] = []
        for node in self.nodes:
            if not is_needed[node.index]:
                continue
            statement = node.name
            if statement == "number" and len(values) < _MAX_NUMBERS:
                statement = f"number {len(values)}"
                values.append(node.capture)
            elif statement == "number":
                statement = f"literal {node.capture}"
            elif statement == "load":
                statement = f"load {_place_among(tensors, node.capture)}"
            for operand in node.operands:
                statement += places[operand.index]
            places[node.index] = f" {len(statements)}"
            statements.append(statement)
        statements += [name + places[x.index] for name, x in (("score_mod", score), ("mask_mod", mask)) if x is not None]
        tensors = [x.to(_READ_AS[x.dtype]) if x.dtype in _READ_AS else x for x in tensors]
        return ";".join(statements), values, tensors, 0


def _place_among(tensors: list[Tensor], tensor: Tensor) -> int:
    for place, known in enumerate(tensors):
        if known is tensor:
            return place
    tensors.append(tensor)
    return len(tensors) - 1
