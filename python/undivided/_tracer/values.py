"""What a traced function gets in place of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._types import MaskMod, ScoreMod
from .graph import BOOL, FLOAT, INTEGER, Graph, Node, refuse
from .operations import DTYPES, INTEGER_CASTS, OPERATIONS

if TYPE_CHECKING:
    from .._native import Functions

_INDICES = ("batch", "head", "query", "key")
_GETITEM = Tensor.__getitem__
# The operators that are one node of the same operands: its name, and its kind if that is not theirs.
_PLAIN_OPERATORS: dict[str, tuple[str, int | None]] = {
    **{name: (name, None) for name in ("add", "sub", "mul")},
    **{name: (f"bitwise_{name}", None) for name in ("and", "or")},
    **{name: (name, BOOL) for name in ("lt", "le", "eq")},
}
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


def _ensure_attribute(name: str) -> None:
    if name.startswith("_") or not hasattr(Tensor, name):
        raise AttributeError(f"a tensor in score_mod or mask_mod has no attribute {name!r}")


class Value(Node):
    """A tensor of no axes."""

    __slots__ = ()
    shape, ndim = (), 0

    @property
    def dtype(self) -> torch.dtype:
        return _integer_type(self, {}) or DTYPES[self.kind]

    @property
    def device(self) -> torch.device:
        return self.graph.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is _GETITEM:
            return index(*arguments)
        return _call(function, arguments, keywords or {})

    def __getattr__(self, name: str) -> Any:
        _ensure_attribute(name)
        if not callable(getattr(Tensor, name)):
            refuse(name)
        return lambda *arguments, **keywords: _operation(name)(self.graph, self, *arguments, **keywords)

    def where(self, condition: Any, other: Any) -> Any:
        return OPERATIONS["where"](self.graph, condition, self, other)

    def __bool__(self) -> NoReturn:
        refuse("if, and, or, not, min or max of a tensor; use torch.where, &, | and ~")

    def __index__(self) -> NoReturn:
        refuse("a tensor as a Python number; use torch's functions, and index tensors rather than lists")

    __float__ = __int__ = __index__


def _integer_type(node: Node, known: dict[int, torch.dtype | None]) -> torch.dtype | None:
    """By torch's promotion. Python's numbers and booleans have none, and take the other operand's."""
    if node.kind != INTEGER or node.name.startswith(("number", "literal")):
        return None
    if node.index not in known:
        if node.name == "load":
            known[node.index] = node.capture.dtype
        elif node.name in INTEGER_CASTS:
            known[node.index] = getattr(torch, node.name)
        else:
            types = [dtype for operand in node.operands if (dtype := _integer_type(operand, known))]
            known[node.index] = functools.reduce(torch.promote_types, types or [torch.int64])
    return known[node.index]


def _define_operators() -> None:
    def define(name: str, operation: Callable[..., Any]) -> None:
        unary, binary = lambda x: operation(x.graph, x), lambda x, other: operation(x.graph, x, other)
        setattr(Value, f"__{name}__", unary if name in ("neg", "pos", "abs", "invert") else binary)
        if name in _OPERATORS.split():
            setattr(Value, f"__r{name}__", lambda self, other: operation(self.graph, other, self))

    for name in f"{_OPERATORS} lt le gt ge eq ne neg pos abs invert".split():
        define(name, OPERATIONS[name])
    for name, (node, kind) in _PLAIN_OPERATORS.items():
        setattr(Value, f"__{name}__", _shortcut(node, kind))


def _shortcut(name: str, kind: int | None) -> Callable[[Value, Any], Node]:
    """`Graph.apply` for the commonest case, two indices or booleans, with fewer calls."""

    def operator(x: Value, other: Any) -> Node:
        if type(other) is Value and x.kind != FLOAT and other.kind != FLOAT:
            return Value(x.graph, name, max(x.kind, other.kind) if kind is None else kind, (x, other))
        return x.graph.apply(name, x, other, kind=kind)

    return operator


_define_operators()


class Slice:
    """A captured tensor with some of its axes indexed. The others' indices are None."""

    def __init__(self, graph: Graph, tensor: Tensor, indices: Sequence[Node | None]) -> None:
        self.graph, self.tensor, self.indices = graph, tensor, indices

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return _call(function, arguments, keywords or {})

    def __getitem__(self, key: Any) -> Any:
        keys, indices = key if isinstance(key, tuple) else (key,), list(self.indices)
        axes = [axis for axis, index in enumerate(indices) if index is None]
        if len(keys) > len(axes):
            raise IndexError(f"expected at most {len(axes)} indices into a captured tensor, got {len(keys)}")
        for axis, index in zip(axes, keys, strict=False):
            if isinstance(index, slice) and index == slice(None):
                continue
            if index is None or index is Ellipsis or isinstance(index, slice):
                refuse(f"the index {index} beside a traced one")
            if isinstance(index, int) and not -self.tensor.shape[axis] <= index < self.tensor.shape[axis]:
                raise IndexError(f"expected an index into an axis of {self.tensor.shape[axis]}, got {index}")
            indices[axis] = self.graph.operand(index)
        given = [index for index in indices if index is not None]
        if len(given) < len(indices):
            return Slice(self.graph, self.tensor, indices)
        return self.graph.load(self.tensor, given)

    def __getattr__(self, name: str) -> NoReturn:
        _ensure_attribute(name)
        refuse(f"{name} of a tensor that has axes left")

    def dot(self, other: Any) -> Any:
        other = _whole(self.graph, other) if isinstance(other, Tensor) else other
        lengths = [
            [x.tensor.shape[axis] for axis, index in enumerate(x.indices) if index is None] for x in (self, other)
        ]
        if len(lengths[0]) != 1 or lengths[0] != lengths[1]:
            refuse(f"dot of shapes {lengths[0]} and {lengths[1]}")
        columns = [self.graph.literal(column) for column in range(lengths[0][0])]
        products = [self[column] * other[column] for column in columns]
        return sum(products[1:], products[0])

    __matmul__ = dot


def _whole(graph: Graph, tensor: Tensor) -> Slice:
    return Slice(graph, tensor, [None] * tensor.dim())


def _operation(name: str) -> Callable[..., Any]:
    if name not in OPERATIONS:
        refuse(name)
    return OPERATIONS[name]


def _graph_of(arguments: Sequence[Any]) -> Graph | None:
    for argument in arguments:
        if isinstance(argument, (Node, Slice)):
            return argument.graph
        if isinstance(argument, (tuple, list)) and (graph := _graph_of(argument)) is not None:
            return graph
    return None


def _call(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name = function.__name__
    if name == "__getitem__":
        return index(*arguments)
    name = name[2:-2] if name.startswith("__") else name
    graph = _graph_of([*arguments, *keywords.values()])
    assert graph is not None
    if isinstance(function, (torch._ops.OpOverloadPacket, torch._ops.OpOverload)):
        return _call_operator(graph, str(function), arguments, keywords)
    if name == "dot":
        return arguments[0].dot(arguments[1]) if isinstance(arguments[0], Slice) else arguments[1].dot(arguments[0])
    if function is Tensor.where:
        return OPERATIONS["where"](graph, arguments[1], arguments[0], *arguments[2:], **keywords)
    return _operation(name)(graph, *arguments, **keywords)


def _call_operator(graph: Graph, qualified: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    namespace, name = qualified.split(".")[:2]
    # attention-gym's fast tanh, which it calls inside an autograd.Function that has tanh's derivative.
    if (namespace, name) == ("approx", "tanh"):
        return Value(graph, "tanh", FLOAT, [arguments[0]])
    return _operation(name if namespace == "aten" else qualified)(graph, *arguments, **keywords)


class Traced(NamedTuple):
    # None if they change nothing.
    functions: Functions | None
    # (batch, heads, queries, keys), where axes of 1 broadcast.
    bias: Tensor | None


def arguments_of(beside: Tensor) -> list[Value]:
    """The score and the four indices, of a new graph."""
    graph = Graph(Value, beside)
    return [Value(graph, "score", FLOAT), *[Value(graph, name, INTEGER) for name in _INDICES]]


def apply(score_mod: ScoreMod | None, mask_mod: MaskMod | None, arguments: Sequence[Any]) -> tuple[Any, Any]:
    return arguments[0] if score_mod is None else score_mod(*arguments), True if mask_mod is None else mask_mod(
        *arguments[1:]
    )


def index(tensor: Any, key: Any) -> Any:
    """`tensor[key]`."""
    keys = key if isinstance(key, tuple) else (key,)
    if not isinstance(tensor, Tensor):
        return tensor[key]
    if set(map(type, keys)) == {Value} and len(keys) == tensor.dim():
        return keys[0].graph.load(tensor, keys)
    graph = _graph_of(keys)
    return tensor[key] if graph is None else _whole(graph, tensor)[key]


def traced(given: Value, results: Sequence[Any], bias_shape: Sequence[int] | None) -> Traced:
    """From the score that the functions were `given`, and their `results`.

    With a `bias_shape`, a last term that is a plain bias comes apart: kernels load that faster.
    """
    graph = given.graph
    score, mask = [graph.operand(result) for result in results]
    if mask.kind != BOOL:
        raise TypeError(f"expected mask_mod to give a bool, got {DTYPES[mask.kind]}")
    bias = None
    if bias_shape is not None and score.name == "add":
        for rest, term in score.operands, score.operands[::-1]:
            if bias is None and (bias := _as_bias(term, bias_shape)) is not None:
                score = rest
    changes, hides = score is not given, mask.name != "literal True"
    return Traced(graph.finish(score if changes else None, mask if hides else None) if changes or hides else None, bias)


def _as_bias(term: Node, shape: Sequence[int]) -> Tensor | None:
    """A view of a tensor that is indexed by the query, the key, and nothing but the batch, the head and numbers."""
    if term.name != "load":
        return None
    names = [index.name for index in term.operands]
    if "query" not in names or "key" not in names:
        return None
    tensor, own = term.capture, [name for name in names if name != "number"]
    if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    if any(name not in _INDICES or own.count(name) > 1 for name in own):
        return None
    keys = [x.capture if x.name == "number" else slice(shape[_INDICES.index(x.name)]) for x in term.operands]
    if any(isinstance(key, slice) and key.stop > extent for key, extent in zip(keys, tensor.shape, strict=True)):
        return None
    ordered = tensor[tuple(keys)].permute([own.index(name) for name in _INDICES if name in own])
    return ordered[tuple(slice(None) if name in own else None for name in _INDICES)]  # type: ignore[no-any-return]
