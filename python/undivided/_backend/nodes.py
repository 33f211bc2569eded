"""Reads Dynamo's graph, where one operation has many spellings and a value passes through casts and views."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from .._torch import FLOATS

_MODULES = ("_operator", "torch", "torch._C._nn", "torch.nn.functional")
_SYNONYMS = {
    "concat": "cat",
    "concatenate": "cat",
    "multiply": "mul",
    "subtract": "sub",
    "truediv": "div",
    "true_divide": "div",
    "negative": "neg",
    "swapaxes": "transpose",
}
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
#: These keep the order of the elements.
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
VIEWS = (*RESHAPES, "transpose", "permute", "t", "expand", "getitem", "narrow", "select", "chunk", "split", "unbind")


def value(node: Any) -> Any:
    """The fake tensor, or other example, that a node gives. A constant is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def is_number(node: Any) -> bool:
    return isinstance(value(node), (int, float, torch.SymFloat))


def name_of(node: Any) -> str:
    """The same for `torch.mul(a, b)`, `a.mul(b)` and `a * b`. Empty for what is not torch's."""
    if not isinstance(node, Node):
        return ""
    if node.target in (torch.ops.aten.numpy_T, torch.ops.aten.mT) or (
        node.target is getattr and node.args[1] in ("T", "mT")
    ):
        return "T"
    is_torchs = node.op == "call_function" and getattr(node.target, "__module__", None) in _MODULES
    name = str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "") * is_torchs
    if name == "view" and any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values())):
        return "view_bits"
    return _SYNONYMS.get(name, name)


def bind(node: Any, name: str, *required: str, **defaults: Any) -> list[Any] | None:
    """The arguments of a call of `name`, in the order given. None if it is something else, or has others."""
    names = [*required, *defaults]
    if name_of(node) != name or len(node.args) > len(names):
        return None
    given = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return [given[name] for name in names] if given.keys() == set(names) else None


def operands(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Of a commutative operation, in both orders."""
    pair = bind(node, name, "input", "other")
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def integers(node: Node) -> list[Any]:
    """The sizes or axes of a call such as `x.view(2, 3)` or `x.view((2, 3))`."""
    given = [*node.args[1:], *node.kwargs.values()]
    return list(given[0]) if len(given) == 1 and isinstance(given[0], (tuple, list)) else given


def equal(first: Any, second: Any) -> bool:
    """Of sizes or sequences of them. It adds no guard."""
    if isinstance(first, Sequence):
        return len(first) == len(second) and all(map(equal, first, second))
    return bool(statically_known_true(first == second))


def is_width(first: Any, second: Any) -> bool:
    """Like `equal`, of two widths. Those never change between calls, so a guard that they agree costs nothing."""
    return estimate(first) == estimate(second) and guard_or_false(first == second)


def broadcasts(shape: Sequence[Any], to: Sequence[Any]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(equal(own, 1) or equal(own, other) for own, other in pairs)


def is_last_axis(axis: Any, node: Node) -> bool:
    axis = axis[0] if isinstance(axis, (tuple, list)) and len(axis) == 1 else axis
    return isinstance(axis, int) and axis in (-1, value(node).dim() - 1)


def storage(tensor: Tensor) -> StorageWeakRef | None:
    tensor = torch.func.debug_unwrap(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None  # type: ignore[no-untyped-call]


def copied(node: Any) -> Node | None:
    """What `node` is a copy of: in another float type, in another layout, or in name only."""
    if not is_tensor(node):
        return None
    name, first = name_of(node), node.args[0] if node.args else None
    if name == "cat" and isinstance(first, (tuple, list)):
        # As a cache that is empty makes it.
        parts = [part for part in first if not equal(value(part).numel(), 0)]
        first = parts[0] if len(parts) == 1 else None
    elif dropout := bind(node, "dropout", "input", p=0.5, training=True, inplace=False):
        first = first if dropout[1] == 0 or dropout[2] is False else None
    elif name == "getitem":
        indices = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        first = first if all(index is ... or isinstance(index, slice) for index in indices) else None
    elif name not in (*_CASTS, *RESHAPES, "contiguous", "clone"):
        return None
    if not is_tensor(first):
        return None
    own, other = value(node), value(first)
    is_alike = own.dtype in FLOATS and other.dtype in FLOATS and own.device == other.device
    return first if is_alike and equal(own.shape, other.shape) and isinstance(first, Node) else None


def source(node: Any) -> Any:
    """The first node that has this one's values, but for roundings. Fusion may skip those."""
    while earlier := copied(node):
        node = earlier
    return node


def narrowest(node: Any) -> Any:
    """The first node that has exactly this one's values, in rows that our kernels read at full speed."""
    while (earlier := copied(node)) and value(node).dtype in (value(earlier).dtype, torch.float32):
        if not (equal(value(earlier).stride()[-1:], [1]) or equal(value(earlier).stride(), value(node).stride())):
            break
        node = earlier
    return node


def readers(node: Node) -> list[Node]:
    """Its users, without those that only ask for its type."""
    return [user for user in node.users if name_of(user) != "type_as" or user.args[0] is node]


def copies(node: Node) -> Iterator[Node]:
    """`node`, and then for as long as the last has one user and that is a copy, this copy."""
    yield node
    while len(users := readers(node)) == 1 and copied(users[0]) is node:
        yield (node := users[0])


def successor(node: Node) -> tuple[Node, Node | None]:
    """The last of `copies`, and its one user if it has no other."""
    *_, last = copies(node)
    users = readers(last)
    return last, users[0] if len(users) == 1 else None


def other_operand(node: Node, name: str) -> tuple[Node, Any] | None:
    """If all that `node` goes to is a sum or a product with something else: that node, and the other operand."""
    last, user = successor(node)
    others = [other for own, other in operands(user, name) if own is last and other is not last]
    return (user, others[0]) if user and others else None


def in_type(node: Node, dtype: torch.dtype) -> Node | None:
    return next((copy for copy in copies(node) if value(copy).dtype == dtype), None)


def permutation(node: Any) -> list[int] | None:
    """The axes of its input that a `transpose` or a `permute` gives."""
    if name_of(node) not in ("transpose", "permute") or not node.args:
        return None
    rank, axes = value(node).dim(), integers(node)
    if rank == 0 or not all(isinstance(axis, int) for axis in axes):
        return None
    axes = [axis % rank for axis in axes]
    if name_of(node) == "permute":
        return axes
    return [axes[1] if axis == axes[0] else axes[0] if axis == axes[1] else axis for axis in range(rank)]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def estimate(size: Any) -> int:
    """A size's value in the call that is being compiled. One that depends on data is taken to be large."""
    if isinstance(size, int):
        return size
    return int(size.node.hint) if size.node.has_hint() else 1 << 20


def stride_order(tensor: Tensor) -> list[int]:
    """Outermost first."""
    return sorted(range(tensor.dim()), key=lambda axis: -estimate(tensor.stride(axis)))


def half_of(node: Any) -> tuple[Node, int, bool] | None:
    """If `node` views half of the last axis of another: that one, which half, and whether the halves are interleaved.

    Slices, chunks and unbound pairs all come down to strides and an offset.
    """
    whole = node = source(node)
    if not is_tensor(node) or (half := value(node)).dim() == 0:
        return None
    while name_of(whole) in VIEWS and whole.args and isinstance(whole := whole.args[0], Node):
        full = value(whole)
        if not isinstance(full, Tensor) or full.dim() != half.dim() or not equal(full.shape[:-1], half.shape[:-1]):
            continue
        if not is_width(full.shape[-1], 2 * half.shape[-1]):
            continue
        axes = [axis for axis in range(half.dim() - 1) if not equal(half.shape[axis], 1)]
        if storage(full) != storage(half) or not all(equal(full.stride(axis), half.stride(axis)) for axis in axes):
            return None
        step, offset = full.stride(-1), half.storage_offset() - full.storage_offset()
        for interleaved, stride, apart in ((False, step, half.shape[-1] * step), (True, 2 * step, step)):
            if equal(half.stride(-1), stride) and (equal(offset, 0) or equal(offset, apart)):
                return whole, int(not equal(offset, 0)), interleaved
    return None


def with_own_graphs(module: GraphModule) -> GraphModule:
    """A copy that has the same tensors."""
    twin = GraphModule(module, copy.deepcopy(module.graph))
    # AOTAutograd learns from these where the inputs come from, and which of them keep their addresses.
    twin.meta = module.meta
    vars(twin)["_param_name_to_source"] = getattr(module, "_param_name_to_source", {})
    for old, new in zip(*(it.graph.find_nodes(op="placeholder") for it in (module, twin)), strict=True):
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            setattr(twin, name, with_own_graphs(child))
    return twin
