"""The call that the rewrites of norms and of RoPE insert: one pass over memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .. import _native, _torch, ops
from ..ops._norm import NAMES, SCHEMA, options_of, quantizing_norm
from .nodes import inverse
from .operations import viewed, writer
from .rewriter import inserted, laid_out

if TYPE_CHECKING:
    from .._native import NormOptions

_INTO = writer(
    f"norm_into(Tensor(a!) out, Tensor x, {SCHEMA})",
    lambda out, x, *arguments: _native.norm(_torch.FRAMEWORK, x, options_of(arguments), out),
)


class Rotation(NamedTuple):
    """The tables broadcast to the result's rows. They are nodes in a graph, and tensors in a call."""

    cos: Any
    #: None if `cos` is complex, and holds both.
    sin: Any
    interleaved: bool
    per_column: bool
    #: The axis, counted from the end, the start and the length of the part of the tables that is used.
    rows: tuple[int, int, int] | None = None
    #: If the rows of `x` are split into heads after the norm.
    head_dim: int | None = None
    #: If its axes are then permuted.
    axes: Sequence[int] | None = None


def _table(table: Tensor, rotation: Rotation, rank: int) -> Tensor:
    """For the rows of `x`, which has this rank once it is split."""
    table = table[(None,) * (rank - table.dim())]
    if rotation.rows and table.shape[rotation.rows[0]] != 1:
        table = table.narrow(*rotation.rows)
    table = table.permute(*inverse(rotation.axes)) if rotation.axes else table
    table = table.squeeze(-2) if rotation.head_dim else table
    return table if table.stride(-1) == 1 else table.contiguous()


def _folded(steps: Sequence[tuple[str, Tensor]]) -> NormOptions:
    """One weight and one bias that do all `steps`, each of which is "mul", "mul_one_plus" or "add"."""
    options: NormOptions = {}
    for step, operand in steps:
        weight, bias = options.get("weight"), options.get("bias")
        if step == "add":
            options["bias"] = operand if bias is None else bias.float() + operand
        elif weight is None and bias is None:
            options["weight"], options["plus_one"] = operand, step == "mul_one_plus"
        else:
            factor = operand.float() + (step == "mul_one_plus")
            options["weight"] = factor if weight is None else (weight.float() + options.pop("plus_one", False)) * factor
            options["bias"] = None if bias is None else bias * factor
    return options


def can_write(node: Node) -> bool:
    """Whether this call of `normalize` can take `out`, whose heads may not be adjacent."""
    rotation: Any = node.kwargs.get("rotation")
    return not (rotation and Rotation(*rotation).head_dim)


@inserted
def normalize(
    *,
    x: Tensor,
    dtype: torch.dtype,
    order: Sequence[int],
    kind: str | None = None,
    eps: float = 0.0,
    steps: Sequence[tuple[str, Tensor]] = (),
    residual: Tensor | None = None,
    gives_sum: bool = False,
    rotation: Sequence[Any] | None = None,
    out: Any = None,
    quantizes: bool = False,
) -> Any:
    """If it `quantizes`, its result is FP8 data and a scale for each row."""
    options: NormOptions = {"kind": kind, "eps": float(eps), "dtype": dtype, "residual": residual, **_folded(steps)}
    turn = Rotation(*rotation) if rotation else None
    head_dim, axes = (turn.head_dim, turn.axes) if turn else (None, None)
    if turn:
        tables = torch.view_as_real(turn.cos.resolve_conj()).unbind(-1) if turn.sin is None else (turn.cos, turn.sin)
        options["cos"], options["sin"] = (_table(table, turn, x.dim() + bool(head_dim)) for table in tables)
        options["interleaved"], options["per_column"], options["head_dim"] = turn.interleaved, turn.per_column, head_dim
    if out is not None:
        target = viewed(*out).permute(*inverse(axes)) if axes else viewed(*out)
        return _INTO(target.view(x.shape), x, *map(options.get, NAMES))
    if quantizes:
        rows, total = quantizing_norm(x, options)
        return (tuple(rows), total) if gives_sum else tuple(rows)
    result, total = ops.norm(x, options, None)
    result = result.unflatten(-1, (-1, head_dim)) if head_dim else result
    result = laid_out(result.permute(*axes) if axes else result, order)
    return (result, total) if gives_sum else result
