"""The operations that a trace has recorded, and their text: see `function/text.rs` in the crate `expr`."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from .._shapes import MAX_RANK

if TYPE_CHECKING:
    from .._native import Functions

# A node's kind, in the order of type promotion. The native module works out the exact types.
BOOL, INTEGER, FLOAT = range(3)
# `functions::MAX_NUMBERS` in Rust. Further numbers become literals.
_MAX_NUMBERS = 32
# The types that kernels read, for those that they cannot.
_READ_AS = {torch.float64: torch.float32, torch.int16: torch.int32, torch.int8: torch.int32}
_OWN_FOLDERS = (os.path.dirname(__file__), os.path.dirname(torch.__file__))
_index_of = operator.attrgetter("index")


class UntranslatableError(NotImplementedError):
    def __init__(self, what: str, place: str) -> None:
        super().__init__(f"expected only elementwise operations in score_mod and mask_mod, got {what}, at {place}")
        self.what = what


def refuse(what: str) -> NoReturn:
    frame = next(frame for frame in inspect.stack() if not frame.filename.startswith(_OWN_FOLDERS))
    raise UntranslatableError(what, f"{frame.filename}:{frame.lineno}: {''.join(frame.code_context or ()).strip()}")


def kind_of(dtype: torch.dtype) -> int:
    return BOOL if dtype is torch.bool else FLOAT if dtype.is_floating_point else INTEGER


class Node:
    """`capture` is the number or the tensor that it reads."""

    __slots__ = "capture", "graph", "index", "kind", "name", "operands"

    def __init__(self, graph: Graph, name: str, kind: int, operands: Sequence[Node] = (), capture: Any = None) -> None:
        self.graph, self.name, self.kind, self.operands, self.capture = graph, name, kind, operands, capture
        steps = graph.steps
        self.index = index = len(steps)
        if capture is not None:
            graph.captures[index] = capture
        # Each call traces its functions again, and most nodes have two operands or none.
        if len(operands) == 2:
            steps.append((name, operands[0].index, operands[1].index))
        else:
            steps.append((name, *map(_index_of, operands)) if operands else (name,))


class Graph:
    """It does not hold its nodes, since a cycle would keep tensors alive until the next garbage collection."""

    def __init__(self, node_type: type[Node], beside: Tensor) -> None:
        self.node_type, self.beside, self.trains = node_type, beside, torch.is_grad_enabled()
        # Each node's name, and then its operands' indices.
        self.steps: list[tuple[Any, ...]] = []
        self.captures: dict[int, Any] = {}

    @property
    def device(self) -> torch.device:
        return self.beside.device

    def literal(self, value: float) -> Node:
        kind = BOOL if isinstance(value, bool) else INTEGER if isinstance(value, int) else FLOAT
        return self.node_type(self, f"literal {value}", kind)

    def operand(self, value: Any) -> Node:
        if type(value) is int or type(value) is float:
            return self.node_type(self, "number", INTEGER if type(value) is int else FLOAT, (), value)
        if isinstance(value, Node):
            return value
        if isinstance(value, (bool, torch.SymBool)):
            return self.literal(bool(value))
        if isinstance(value, torch.SymInt):
            return self.node_type(self, "number", INTEGER, (), value)
        if isinstance(value, torch.SymFloat):
            # The compiler would specialize on a float that is an operator's argument, and so compile for each value.
            return self.load(self.beside.new_ones((), dtype=torch.float32).mul(value), ())
        if isinstance(value, Tensor):
            return self._whole(value)
        if isinstance(value, Real):
            return self.operand(int(value) if isinstance(value, Integral) else float(value))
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
        if len(indices) > MAX_RANK:
            refuse(f"a captured tensor of {len(indices)} axes, where {MAX_RANK} are the most")
        dtype = tensor.dtype
        node = self.node_type(self, "load", kind_of(dtype), indices, tensor)
        is_widened = dtype is torch.int16 or dtype is torch.int8
        return self.apply(str(dtype).removeprefix("torch."), node, kind=INTEGER) if is_widened else node

    def apply(self, name: str, *operands: Any, kind: int | None = None) -> Node:
        """Without a `kind`, the result has the greatest of its operands'."""
        nodes, greatest = [], BOOL
        for operand in operands:
            node = operand if isinstance(operand, Node) else self.operand(operand)
            nodes.append(node)
            if node.kind > greatest:
                greatest = node.kind
        kind = greatest if kind is None else kind
        if kind == FLOAT and self.trains and not torch.is_grad_enabled():
            refuse(f"{name} inside an autograd.Function or no_grad, whose gradient would not be followed")
        return self.node_type(self, name, kind, nodes)

    def finish(self, score: Node | None, mask: Node | None) -> Functions:
        """With only the nodes that the two results need."""
        captures, results = (
            self.captures,
            (None if score is None else score.index, None if mask is None else mask.index),
        )
        text, numbers, loads = _write(tuple(self.steps), results)
        tensors: list[Tensor] = []
        places: list[int] = []
        known: dict[int, int] = {}
        for index in loads:
            tensor = captures[index]
            places.append(known.setdefault(id(tensor), len(tensors)))
            if places[-1] == len(tensors):
                tensors.append(tensor.to(_READ_AS[tensor.dtype]) if tensor.dtype in _READ_AS else tensor)
        values = [captures[index] for index in numbers]
        return text.format(*places, *values[_MAX_NUMBERS:]), values[:_MAX_NUMBERS], tensors, 0


@functools.lru_cache(maxsize=1024)
def _write(
    steps: tuple[tuple[Any, ...], ...], results: tuple[int | None, int | None]
) -> tuple[str, list[int], list[int]]:
    """The text of the steps that `results` need, and those of them that are numbers, and that are loads.

    The text has a field for each load's tensor, and then for each number that becomes a literal.
    """
    needed = set(results)
    for index in reversed(range(len(steps))):
        if index in needed:
            needed.update(steps[index][1:])
    kept = [index for index in range(len(steps)) if index in needed]
    numbers, loads = [[index for index in kept if steps[index][0] == name] for name in ("number", "load")]
    names = {index: f"number {at}" for at, index in enumerate(numbers[:_MAX_NUMBERS])}
    for field, index in enumerate(loads + numbers[_MAX_NUMBERS:]):
        names[index] = f"{'load' if field < len(loads) else 'literal'} {{{field}}}"
    places = {index: str(place) for place, index in enumerate(kept)}
    statements = [[names.get(index, steps[index][0]), *[places[x] for x in steps[index][1:]]] for index in kept]
    statements += [
        [name, places[x]] for name, x in zip(("score_mod", "mask_mod"), results, strict=True) if x is not None
    ]
    return ";".join(map(" ".join, statements)), numbers, loads
