"""Products with a weight, and what follows them: a bias, an activation, a gate, a second product, a residual."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import _native, _torch, ops
from .._shapes import MAX_RANK
from ..ops._fp8 import LAYER_SCHEMA, Scaled, run_scaled_linear, scaled_linear
from .activations import activation_after
from .nodes import (
    RESHAPES,
    bind,
    broadcasts,
    equal,
    half_of,
    in_type,
    integers,
    is_tensor,
    name_of,
    narrowest,
    other_operand,
    readers,
    source,
    successor,
    value,
)
from .operations import viewed, writer
from .rewriter import SELECTIVE, Rewriter, inserted, laid_out

NAMES = ("linear", "addmm", "matmul", "mm")
_INTO = writer(
    "linear_into(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, str? activation, Tensor? residual, "
    "Tensor? scale)",
    lambda out, x, weight, bias, activation, residual, scale: _native.fused_linear(
        _torch.FRAMEWORK, x, weight, activation, bias=bias, residual=residual, scale=scale, out=out
    ),
)
_SCALED_INTO = writer(
    f"scaled_linear_into(Tensor(a!) out, {LAYER_SCHEMA})", lambda out, *layer: run_scaled_linear(*layer, False, out)
)


@dataclass(frozen=True)
class Product:
    """`x @ weight.T + bias`, whose value is that of `end`."""

    x: Node
    weight: Node
    bias: Node | None
    #: Whether the graph has the weight as (in, out).
    transposed: bool
    end: Node
    #: The result's sizes but the last, if they are not those of `x`.
    leading: list[Any] | None = None

    @property
    def matrix(self) -> Tensor:
        weight: Tensor = value(self.weight)
        return weight.mT if self.transposed else weight


def as_matrix(weight: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    return (weight.t() if transposed else weight).to(dtype)


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


@inserted
def multiply(
    *,
    x: Tensor,
    leading: Sequence[int] | None,
    weights: dict[str, tuple[Tensor, bool]],
    biases: dict[str, Tensor],
    dtype: torch.dtype,
    order: Sequence[int],
    activation: str | None = None,
    gate_half: int | None = None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    out: Any = None,
    is_fp8: bool = False,
) -> Tensor | None:
    """`weights` and `biases` are by name: "up", and perhaps "gate" and "down". Or a half of "up" is the gate.

    With `is_fp8` it is for training: see `multiply_quantized` for inference.
    """
    x = (x if leading is None else x.reshape(*leading, x.shape[-1])).to(dtype)
    up, gate, down = (as_matrix(*weights[name], dtype) if name in weights else None for name in ("up", "gate", "down"))
    up_bias, down_bias = (cast(biases.get(name), dtype) for name in ("up", "down"))
    assert up is not None
    if gate_half is not None:
        gate, up = up.chunk(2)[:: -1 if gate_half else 1]
    if out is not None:
        return _INTO(viewed(*out), x, up, up_bias, activation, residual, scale)
    if is_fp8:
        gated, added = None if gate is None else Scaled(gate), residual if scale is None else None
        result = ops.fp8_linear(Scaled(x), Scaled(up), gated, up_bias, activation, added, None, True)
        result = result if scale is None or residual is None else (residual + scale * result).to(residual.dtype)
    elif activation and down is not None:
        result = ops.mlp(
            x, up, down, activation, gate_weight=gate, up_bias=up_bias, down_bias=down_bias, residual=residual
        )
    elif activation and gate is not None:
        result = ops.gated_linear(x, gate, up, activation, None)
    else:
        result = ops.linear(x, up, up_bias, activation, None, residual, scale)
    return laid_out(result, order)


@inserted
def multiply_quantized(
    *,
    x: Sequence[Tensor],
    leading: Sequence[int] | None,
    weights: dict[str, Sequence[Tensor]],
    biases: dict[str, Tensor],
    dtype: torch.dtype,
    order: Sequence[int],
    activation: str | None = None,
    gate_half: int | None = None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    out: Any = None,
) -> Tensor | None:
    """`multiply` of FP8 data with a scale for each row."""
    rows, up, bias = Scaled(*x), Scaled(*weights["up"]), cast(biases.get("up"), dtype)
    rows = rows if leading is None else rows.unflattened(leading)
    gate = Scaled(*weights["gate"]) if "gate" in weights else None
    if gate_half is not None:
        gate, up = list(map(Scaled, up.data.chunk(2), up.scale.chunk(2)))[:: -1 if gate_half else 1]
    if out is not None:
        return _SCALED_INTO(viewed(*out), *rows, *up, None, None, bias, activation, residual, scale, dtype)
    epilogue: dict[str, Any] = {"bias": bias, "activation": activation, "residual": residual, "scale": scale}
    return laid_out(scaled_linear(rows, up, gate=gate, dtype=dtype, **epilogue), order)


def can_write(node: Node) -> bool:
    """Whether this call of `multiply` can take `out`."""
    arguments: Any = node.kwargs
    return len(arguments["weights"]) == 1 and arguments.get("gate_half") is None


def product_of(node: Any) -> Product | None:
    if given := bind(node, "linear", "input", "weight", bias=None):
        product = Product(given[0], given[1], given[2], False, node)
    elif given := bind(node, "addmm", "input", "mat1", "mat2"):
        product = Product(given[1], given[2], given[0], True, node)
    elif given := bind(node, "matmul", "input", "other") or bind(node, "mm", "input", "mat2"):
        product = Product(given[0], given[1], None, True, node)
    else:
        return None
    if not (is_tensor(product.x) and is_tensor(product.weight)):
        return None
    if not (1 <= value(product.x).dim() <= MAX_RANK and value(product.weight).dim() == 2):
        return None
    return product if product.bias is None or equal(value(product.bias).shape, value(node).shape[-1:]) else None


def _extended(product: Product) -> Product:
    """With a reshaping of its rows, and a bias that is added apart."""
    _, user = successor(product.end)
    if user and name_of(user) in ("view", "reshape") and len(sizes := integers(user)) == value(user).dim() <= MAX_RANK:
        before, after = value(product.end), value(user)
        if after.dtype == before.dtype and equal(after.shape[-1:], before.shape[-1:]):
            product = replace(product, end=user, leading=sizes[:-1])
    if product.bias is None and (found := other_operand(product.end, "add")) and is_tensor(found[1]):
        result, bias = value(product.end), value(found[1])
        if equal(bias.shape, result.shape[-1:]) and bias.dtype == value(found[0]).dtype == result.dtype:
            return replace(product, bias=found[1], end=found[0])
    return product


class _Match:
    """Grows from a product for as long as one call can take what follows."""

    def __init__(self, product: Product) -> None:
        self.first, self.root, self.dtype = product, product.end, value(product.end).dtype
        self.products = {"up": product}
        self.options: dict[str, Any] = {}
        self.steps = ["linear"]

    def _advance(self, node: Node, step: str, **options: Any) -> bool:
        """A result that stays wider than the product would be rounded once more than it was."""
        if root := in_type(node, self.dtype):
            self.root, self.options, self.steps = root, self.options | options, [*self.steps, step]
        return root is not None

    def take_activation(self) -> bool:
        if found := activation_after(self.root):
            return self._advance(found[0], found[1], activation=found[1])
        return self._take_halves()

    def _take_halves(self) -> bool:
        """The gate is one half of the result, as where both weights are one tensor."""
        last, user = successor(self.root)
        halves = readers(user if user and isinstance(value(user), (tuple, list)) else last)
        for half in halves if len(halves) == 2 and self.first.bias is None else ():
            gate, found = half_of(half), activation_after(half)
            if not (gate and found and gate[0] is last and not gate[2]):
                continue
            if (times := other_operand(found[0], "mul")) and half_of(times[1]) == (last, 1 - gate[1], False):
                return self._advance(times[0], f"{found[1]} + gate", activation=found[1], gate_half=gate[1])
        return False

    def take_gate(self) -> None:
        times = other_operand(self.root, "mul")
        up = product_of(source(times[1])) if times and "gate_half" not in self.options else None
        if not (times and up and up.bias is None and self.first.bias is None and self.first.leading is None):
            return
        is_alike = equal(up.matrix.shape, self.first.matrix.shape) and value(up.end).dtype == self.dtype
        is_own = successor(up.end)[1] is times[0] and narrowest(up.x) is narrowest(self.first.x)
        if is_alike and is_own and self._advance(times[0], "gate"):
            self.products = {"gate": self.first, "up": up}

    def take_second_product(self) -> None:
        """Backward, the activation's gradient is then the epilogue of that one's dx."""
        last, user = successor(self.root)
        if user and name_of(user) in RESHAPES and equal(value(user).shape[-1:], value(last).shape[-1:]):
            last, user = successor(user)
        if not (down := product_of(user)) or down.x is not last or last in (down.weight, down.bias):
            return
        down = _extended(down)
        if value(down.end).dtype == self.dtype and equal(value(down.end).shape[:-1], value(self.root).shape[:-1]):
            self.products["down"] = down
            self._advance(down.end, "linear")

    def take_residual(self) -> None:
        result, node, options = value(self.root), self.root, {}

        def fits(operand: Any) -> bool:
            if not is_tensor(operand) or value(operand).device != result.device:
                return False
            has_type = value(operand).dtype in (self.dtype, torch.float32)
            return has_type and broadcasts(value(operand).shape, result.shape)

        # A scale's own gradient would take more passes than Inductor's kernel for both does.
        if (times := other_operand(node, "mul")) and fits(times[1]) and not value(times[0]).requires_grad:
            node, options = times[0], {"scale": narrowest(times[1])}
        if not (plus := other_operand(node, "add")) or not fits(plus[1]) or not fits(residual := narrowest(plus[1])):
            return
        if (root := in_type(plus[0], value(residual).dtype)) and all(map(fits, options.values())):
            self.root, self.options = root, self.options | options | {"residual": residual}
            self.steps += [*options, "residual"]

    def arguments(self) -> dict[str, Any]:
        weights = {name: (product.weight, product.transposed) for name, product in self.products.items()}
        biases = {name: product.bias for name, product in self.products.items() if product.bias is not None}
        given = {"x": self.first.x, "leading": self.first.leading, "weights": weights, "biases": biases}
        return given | self.options | {"dtype": self.dtype}


def _grown(product: Product, is_fp8: bool) -> _Match:
    match = _Match(_extended(product))
    if match.take_activation():
        match.take_gate()
        if value(match.root).requires_grad and not is_fp8:
            match.take_second_product()
    is_gated = "gate" in match.products or "gate_half" in match.options
    if "down" in match.products or not is_gated:
        match.take_residual()
    return match


def _gate_of(product: Product) -> Product | None:
    """The product whose activation multiplies this one, if that comes later in the graph."""
    times = other_operand(product.end, "mul")
    for sibling in readers(product.x) if times else ():
        other = product_of(sibling)
        if other and _grown(other, True).products["up"] == product != other:
            return other
    return None


def _adds_residual(node: Node) -> bool:
    """Whether it is a sum of which no term is a bias, and not both are products, as with an adapter."""

    def is_product(term: Any) -> bool:
        inputs = [x for x in term.all_input_nodes if is_tensor(x)]
        is_own = name_of(term) in NAMES or (term.target is multiply and term.kwargs.get("residual") is None)
        return is_own or (len(inputs) == 1 and is_product(inputs[0]))

    terms = node.args[:2] if name_of(node) in ("add", "iadd", "add_") else ()
    is_whole = len(terms) == 2 and all(is_tensor(x) and equal(value(x).shape, value(node).shape) for x in terms)
    return is_whole and not all(map(is_product, terms))


def _is_output_layer(node: Node) -> bool:
    """Whether no product follows it, in this graph or, as a sum with a residual suggests, in a later one."""
    seen, waiting = set(), list(node.users)
    while waiting:
        if (user := waiting.pop()) not in seen:
            # A loss that has taken in its product stands for that.
            if _adds_residual(user) or name_of(user) in NAMES or getattr(user.target, "__name__", "") == "loss":
                return False
            seen.add(user)
            waiting += user.users
    return True


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(*NAMES):
        if not (product := product_of(node)):
            rewriter.record(name_of(node), node, "it is no product with one matrix, or has other options")
            continue
        policy, is_fp8 = rewriter.policy, rewriter.policy.is_fp8
        match = _grown(_gate_of(product) or product, is_fp8)
        if is_fp8 and (
            why_not := policy.on_fp8(value(node), product.matrix) or _is_output_layer(node) * "it is the output layer"
        ):
            rewriter.record("FP8", node, why_not)
            is_fp8 = False
        reason = None if is_fp8 else policy.on_product(value(node), product.matrix, is_fused=len(match.steps) > 1)
        if rewriter.saves_by_operator:
            reason = SELECTIVE
        what, arguments = " + ".join(match.steps) + " in FP8" * is_fp8, match.arguments() | {"is_fp8": is_fp8}
        rewriter.replace(what, match.root, multiply, arguments, reason=reason)
