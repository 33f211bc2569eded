"""Merging as an operation."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from .. import _native
from .._torch import FRAMEWORK, ensure_tensor
from ._operation import Operation, dense_like
from ._sharding import Arguments, Rule


def merge(outs: list[Any], lses: list[Any], layout: str) -> tuple[Any, Any]:
    for name, parts in (("outs", outs), ("lses", lses)):
        for at, part in enumerate(parts):
            ensure_tensor(f"{name}[{at}]", part)
    out, lse = _MERGE.op(outs, lses, layout)
    return out, lse


def _fake(call: Arguments) -> Any:
    out, lse = call["outs"][0], call["lses"][0]
    return dense_like(out), lse.new_empty(lse.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, ctx.layout = inputs
    ctx.save_for_backward(*output, *outs, *lses)


def _differentiate(ctx: Any, grad: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    out, lse, *parts = ctx.saved_tensors
    outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    gradients = _BACKWARD.op(outs, lses, ctx.layout, out, lse, grad, grad_lse)
    return gradients[: len(outs)], gradients[len(outs) :], None


def _sharding(call: Arguments, is_backward: bool) -> Rule:
    is_packed, parts = call["outs"][0].ndim == 3, len(call["outs"])
    tokens, rows = "qh." if is_packed else "bhq." if call["layout"] == "bhsd" else "bqh.", "hq" if is_packed else "bhq"
    inputs = dict.fromkeys(("outs", "out", "grad"), tokens) | dict.fromkeys(("lses", "lse", "grad_lse"), rows)
    return Rule(inputs, [*[tokens] * parts, *[rows] * parts] if is_backward else [tokens, rows], "bhq")


_MERGE = Operation(
    "merge(Tensor[] outs, Tensor[] lses, str layout) -> (Tensor, Tensor)",
    kernel=partial(_native.merge, FRAMEWORK),
    fake=_fake,
    flops=None,
    sharding=partial(_sharding, is_backward=False),
    save=_save,
    backward=_differentiate,
)
_BACKWARD = Operation(
    "merge_backward(Tensor[] outs, Tensor[] lses, str layout, Tensor out, Tensor lse, Tensor grad, Tensor grad_lse) "
    "-> Tensor[]",
    kernel=partial(_native.merge_backward, FRAMEWORK),
    fake=lambda call: [_fake(call)[which] for which in (0, 1) for _ in call["outs"]],
    flops=None,
    sharding=partial(_sharding, is_backward=True),
)
