"""RMSNorm and LayerNorm, with the sum before them and the weights, the modulation and the RoPE after them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._shapes import MAX_RANK
from .._torch import FLOATS
from .neighbours import is_fused_with_producer, is_fused_with_users
from .nodes import (
    RESHAPES,
    bind,
    broadcasts,
    copies,
    equal,
    estimate,
    is_last_axis,
    is_number,
    is_tensor,
    name_of,
    narrowest,
    operands,
    other_operand,
    permutation,
    readers,
    source,
    successor,
    value,
)
from .passes import Rotation, normalize
from .products import multiply
from .rewriter import Rewriter, between, nodes_in

# The gradient of a weight or a bias goes through partial sums, which pay if so many rows share it.
_ROWS_PER_PARAMETER = 8


class _Core(NamedTuple):
    kind: str
    x: Node
    eps: Any
    steps: list[tuple[str, Node]]


def _mean_of(node: Any) -> Any:
    given = bind(source(node), "mean", "input", "dim", keepdim=False)
    return given[0] if given and given[2] is True and is_last_axis(given[1], given[0]) else None


def _squared(node: Any) -> Any:
    node = source(node)
    if given := bind(node, "pow", "input", "exponent"):
        return given[0] if given[1] == 2 else None
    given = bind(node, "square", "input") or bind(node, "mul", "input", "other")
    return given[0] if given and source(given[0]) is source(given[-1]) else None


def _centered(node: Any) -> Node | None:
    """The `x` of `x − mean(x)`."""
    given = bind(source(node), "sub", "input", "other")
    return given[0] if given and is_tensor(given[0]) and source(_mean_of(given[1])) is source(given[0]) else None


def _spelled_out(node: Node) -> _Core | None:
    """`x * rsqrt(mean(x²) + eps)`, where `x` may be centered."""
    found = [(x, bind(source(other), "rsqrt", "input")) for x, other in operands(node, "mul")]
    for x, other in operands(node, "mul"):
        power = bind(source(other), "pow", "input", "exponent")
        found.append((x, power if power and power[1] == -0.5 else None))
    if quotient := bind(node, "div", "input", "other"):
        found.append((quotient[0], bind(source(quotient[1]), "sqrt", "input")))
    for x, root in found:
        for variance, eps in operands(source(root[0]), "add") if root and is_tensor(x) else ():
            if not is_number(eps) or (squared := _squared(_mean_of(variance))) is None:
                continue
            if (center := _centered(x)) and source(center) is source(_centered(squared)):
                return _Core("layer_norm", center, eps, [])
            if source(squared) is source(x):
                return _Core("rms_norm", x, eps, [])
    return None


def _core(node: Node) -> _Core | None:
    name = name_of(node)
    if given := bind(
        node, "layer_norm", "input", "normalized_shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True
    ):
        x, shape, weight, bias, eps, _ = given
    elif given := bind(node, "rms_norm", "input", "normalized_shape", weight=None, eps=None):
        (x, shape, weight, eps), bias = given, None
        eps = torch.finfo(torch.float32).eps if eps is None and value(x).dtype == torch.float32 else eps
    else:
        return _spelled_out(node)
    steps = [(step, narrowest(operand)) for step, operand in (("mul", weight), ("add", bias)) if operand is not None]
    return _Core(name, x, eps, steps) if len(value(shape)) == 1 and is_number(eps) else None


def _step_after(node: Node) -> tuple[Node, tuple[str, Node]] | None:
    """A weight or a bias, of a layer or of modulation."""
    x = value(node)
    for step in ("mul", "add"):
        if not (found := other_operand(node, step)) or not is_tensor(operand := found[1]):
            continue
        ones = [own for own, one in operands(source(operand), "add") if isinstance(one, (int, float)) and one == 1]
        if step == "mul" and ones and is_tensor(ones[0]) and len(readers(source(operand))) == 1:
            step, operand = "mul_one_plus", ones[0]
        own = value(operand)
        is_shared = (
            not own.requires_grad
            or own.dim() == 1
            or _ROWS_PER_PARAMETER * estimate(own.numel()) <= estimate(x.numel())
        )
        if is_shared and own.dtype in FLOATS and equal(own.shape[-1:], x.shape[-1:]) and broadcasts(own.shape, x.shape):
            return found[0], (step, narrowest(operand))
    return None


def _rotation_after(node: Node) -> tuple[Node, Rotation] | None:
    """RoPE that has been rewritten, perhaps after a split into heads and a permutation."""
    (last, user), shape = successor(node), value(node).shape
    head_dim, axes = None, None
    if user and name_of(user) in RESHAPES and equal(value(user).shape[:-2], shape[:-1]):
        head_dim, (last, user) = value(user).shape[-1], successor(user)
    if user and (axes := permutation(user)):
        last, user = successor(user)
    if not user or user.target is not normalize or user.kwargs["x"] is not last or "kind" in user.kwargs:
        return None
    rotation, rank = Rotation(*user.kwargs["rotation"]), value(user).dim()  # type: ignore[misc]
    if axes and axes[-1] != rank - 1:
        return None
    if head_dim is not None:
        heads = (axes.index(rank - 2) if axes else rank - 2) - rank
        sizes = value(rotation.cos).shape
        if not isinstance(head_dim, int) or (len(sizes) >= -heads and not equal(sizes[heads], 1)):
            return None
    return user, rotation._replace(head_dim=head_dim, axes=axes)


def _type_read(node: Node) -> torch.dtype:
    """Under autocast, the products that follow a norm would each cast its result."""
    users: list[Any] = list(node.users)
    types = {user.kwargs["dtype"] if user.target is multiply and user.kwargs["x"] is node else None for user in users}
    is_only_input = all(user.kwargs.get(name) is not node for user in users for name in ("residual", "scale"))
    dtype: torch.dtype = (types.pop() if len(types) == 1 and is_only_input else None) or value(node).dtype
    return dtype


def _with_sum(rewriter: Rewriter, arguments: dict[str, Any], root: Node) -> dict[str, Any] | None:
    """The arguments with the terms of `x`, if it is a sum that nothing else needs before `root`."""
    total = arguments["x"]
    if not (terms := bind(total, "add", "input", "other")) or not all(map(is_tensor, terms)):
        return None
    own = value(total)
    if not all(x.dtype == own.dtype and equal(x.shape, own.shape) and x.is_contiguous() for x in map(value, terms)):
        return None
    arguments = arguments | {"x": terms[0], "residual": terms[1], "gives_sum": True}
    inputs = nodes_in(arguments)
    others = set(total.users) - between(inputs, [root])
    is_late = total not in inputs and all(rewriter.position[user] > rewriter.position[root] for user in others)
    return arguments if is_late else None


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes("layer_norm", "rms_norm", "mul", "div"):
        if not is_tensor(node) or not (core := _core(node)):
            if name_of(node).endswith("_norm"):
                rewriter.record(name_of(node), node, "it is over several axes, or has no eps")
            continue
        root, steps, x, what = node, core.steps, narrowest(core.x), [core.kind]
        while found := _step_after(root):
            root, steps = found[0], [*steps, found[1]]
        arguments: dict[str, Any] = {"x": x, "kind": core.kind, "eps": core.eps, "steps": steps}
        if rotated := _rotation_after(root):
            root, arguments["rotation"] = rotated[0], tuple(rotated[1])
            what.append("rotary")
        *_, root = copies(root)
        inputs, total = [x], None
        if summed := _with_sum(rewriter, arguments, root):
            inputs, total, arguments = [summed["x"], summed["residual"]], x, summed
            what.insert(0, "add")
        reason = _obstacle(rewriter, inputs, root, core.eps)
        arguments["dtype"] = _type_read(root)
        if rewriter.replace(" + ".join(what), root, normalize, arguments, reason=reason, second=total) and rotated:
            rewriter.forget("rotary")


def _obstacle(rewriter: Rewriter, inputs: list[Node], root: Node, eps: Any) -> str | None:
    x = value(inputs[0])
    if x.dtype not in FLOATS or not 1 <= x.dim() <= MAX_RANK or (isinstance(eps, (int, float)) and not eps >= 0):
        return f"it has more than {MAX_RANK} axes, a negative eps or another type than ours"
    if reason := None if root.target is normalize else rewriter.policy.on_pass(x):
        return reason
    if not equal(x.stride(-1), 1):
        return "its rows are not contiguous"
    if is_fused_with_users(root) or any(
        is_fused_with_producer(x, rewriter.position[root], rewriter.position) for x in inputs
    ):
        return "Inductor fuses it with the pointwise operations beside it"
    return None
