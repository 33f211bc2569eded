"""A linear layer whose logits go only to a cross-entropy loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .nodes import RESHAPES, bind, equal, is_tensor, name_of, operands, source, value
from .products import as_matrix, cast, product_of
from .rewriter import Rewriter, inserted

_DEFAULTS = {
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


@inserted
def loss(
    *,
    x: Tensor,
    rows: Any,
    weight: tuple[Tensor, bool],
    bias: Tensor | None,
    target: Tensor,
    options: tuple[int, str, float, float | None],
    dtypes: tuple[torch.dtype, torch.dtype],
    order: Sequence[int],
) -> Any:
    """`rows` indexes `x` first. `dtypes` are the product's and the loss's."""
    x = (x if rows is None else x[rows]).reshape(-1, x.shape[-1]).to(dtypes[0])
    matrix, bias = as_matrix(*weight, dtypes[0]), cast(bias, dtypes[0])
    ignore_index, reduction, smoothing, softcap = options
    found = ops.linear_cross_entropy(x, matrix, target, bias, int(ignore_index), reduction, float(smoothing), softcap)
    return found.to(dtypes[1])


def _uncapped(node: Any) -> tuple[Any, float] | None:
    """The `x` and the `cap` of `tanh(x / cap) * cap`."""
    for own, cap in operands(node, "mul"):
        tanh = bind(source(own), "tanh", "input")
        quotient = tanh and bind(source(tanh[0]), "div", "input", "other")
        if quotient and isinstance(cap, (int, float)) and 0 < cap == quotient[1]:
            return quotient[0], float(cap)
    return None


def _slices_rows(node: Any) -> bool:
    indices = node.args[1] if name_of(node) == "getitem" and is_tensor(node.args[0]) else None
    if not isinstance(indices, tuple) or not all(index is ... or isinstance(index, slice) for index in indices):
        return False
    return (... not in indices and len(indices) < value(node).dim()) or indices[-1] in (..., slice(None))


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes("cross_entropy"):
        if not (given := bind(node, "cross_entropy", "input", "target", **_DEFAULTS)):
            continue
        logits, target, weights, size_average, ignore_index, reduce, reduction, smoothing = given
        classes, rows, softcap, is_reshaped = value(logits).shape[-1:], None, None, False
        step = source(logits)
        while step.args and is_tensor(step.args[0]) and equal(value(step.args[0]).shape[-1:], classes):
            if name_of(step) in RESHAPES:
                step, is_reshaped = source(step.args[0]), rows is not None
            elif rows is None and _slices_rows(step):
                step, rows = source(step.args[0]), step.args[1]
            elif softcap is None and (capped := _uncapped(step)):
                step, softcap = source(capped[0]), capped[1]
            else:
                break
        product = None if is_reshaped else product_of(step)
        if not product or not equal(value(step).shape[-1:], classes):
            rewriter.record("cross_entropy", node, "its logits do not come straight from a linear layer")
            continue
        reason = rewriter.policy.on_product(value(step), product.matrix, is_fused=True)
        if (
            value(logits).dim() != 2
            or value(target).dtype != torch.int64
            or (weights, size_average, reduce) != (None,) * 3
        ):
            reason = "it has class weights, soft targets or classes on an inner axis"
        elif reduction == "none":
            reason = "without a reduction, the backward pass would compute the logits again"
        elif len(step.users) > 1:
            reason = "the logits have another use. To fuse it, compile a function that returns only the loss"
        arguments = {"x": product.x, "rows": rows, "weight": (product.weight, product.transposed), "bias": product.bias}
        arguments |= {"target": target, "options": (ignore_index, reduction, smoothing, softcap)}
        arguments |= {"dtypes": (value(step).dtype, value(node).dtype)}
        rewriter.replace("linear + cross_entropy", node, loss, arguments, reason=reason)
