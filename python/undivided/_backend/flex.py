"""torch's `flex_attention`, whose two functions Dynamo has made graphs of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._dropin.fallback import obstacle
from .._flex import ONE_BLOCK, with_axes
from .._tracer import values
from .._types import MaskMod, ScoreMod
from ..ops import attention_with_functions
from .nodes import stride_order, value
from .rewriter import SELECTIVE, Rewriter, inserted, laid_out


def _functions(graphs: Sequence[GraphModule], captures: Sequence[Sequence[Any]]) -> tuple[ScoreMod, MaskMod]:
    return lambda *at: graphs[0].forward(*at, *captures[0]), lambda *at: graphs[1].forward(*at, *captures[1])


@inserted
def attend_flex(
    *,
    qkv: Sequence[Tensor],
    graphs: Sequence[GraphModule],
    captures: Sequence[Sequence[Any]],
    block_size: Sequence[int],
    lists: Sequence[Tensor | None],
    scale: float,
    wants_lse: bool,
    dtype: torch.dtype,
    order: Sequence[int],
) -> tuple[Tensor, Tensor | None, None]:
    """The operator's results. Its log-sum-exp has base 2."""
    q, k, v = (x.to(dtype).expand(qkv[0].shape[0], -1, -1, -1) for x in qkv)
    options: Any = {"layout": "bhsd", "scale": scale, "causal": False}
    if list(block_size) != [ONE_BLOCK] * 2:
        options["block_mask"] = list(block_size), list(map(with_axes, lists, (3, 4, 3, 4, 3, 3)))
    with torch.autocast(q.device.type, enabled=False):
        out, lse = attention_with_functions(q, k, v, options, _functions(graphs, captures), wants_lse, False)
    return laid_out(out, order), lse * math.log2(math.e) if wants_lse else None, None


def rewrite(rewriter: Rewriter) -> None:
    for node in [x for x in rewriter.graph.nodes if x.target is torch.ops.higher_order.flex_attention]:
        q, k, v, score_mod, mask, scale, _, *captures = node.args
        wanted = {user.args[1] for user in node.users if user.users}
        graphs = [getattr(rewriter.module, x.target) for x in (score_mod, mask[-1])]
        reason = _obstacle(rewriter, node, _functions(graphs, map_arg(captures, value)), wanted)
        rewriter.record("flex attention", node, reason)
        if reason:
            continue
        # After the lengths come the partial and the full lists of the rows, and then those of the columns.
        blocks: Any = mask
        arguments = {"qkv": (q, k, v), "graphs": (score_mod, blocks[-1]), "captures": captures, "scale": scale}
        arguments |= {"block_size": blocks[-3:-1], "lists": (*blocks[2:7], blocks[8]), "wants_lse": 1 in wanted}
        out = value(node)[0]
        call = rewriter.insert(
            node, attend_flex, example=value(node), dtype=out.dtype, order=stride_order(out), **arguments
        )
        node.replace_all_uses_with(call)
        rewriter.erase({node})


def _obstacle(rewriter: Rewriter, node: Node, functions: tuple[ScoreMod, MaskMod], wanted: set[Any]) -> str | None:
    q, k, v = map(value, node.args[:3])
    if reason := obstacle(q, k, v, None):
        return f"our kernels cannot take {reason}"
    if rewriter.saves_by_operator:
        return SELECTIVE
    if not wanted <= {0, 1}:
        return "its max_scores would take a second pass"
    try:
        with q.fake_mode:
            given = values.arguments_of(q)
            values.traced(given[0], values.apply(*functions, given), None)
    except (NotImplementedError, TypeError) as error:
        return f"its functions have {getattr(error, 'what', error)}"
    return None
