"""SDPA, with the copies that repeat KV heads for GQA undone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import _native, _torch
from .._attention import attention
from .._dropin.sdpa import attend_or_fall_back
from .._dropin.sdpa_call import Call, why_not_ours
from . import effects
from .nodes import RESHAPES, bind, equal, is_tensor, name_of, narrowest, source, value
from .operations import viewed, writer
from .rewriter import SELECTIVE, Rewriter, inserted, laid_out

_DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
_INTO = writer(
    "attention_into(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, bool causal,"
    " str? precision)",
    lambda out, q, k, v, mask, scale, causal, precision: _native.attention(
        _torch.FRAMEWORK,
        *(q, k, v),
        {"layout": "bhsd", "mask": mask, "scale": scale, "causal": causal and "top_left", "precision": precision},
        *(False, False, out),
    ),
)


@inserted
def attend(
    *, dtype: torch.dtype, order: Sequence[int], out: Any = None, precision: Any = None, **arguments: Any
) -> Tensor | None:
    call = Call(**arguments | {name: arguments[name].to(dtype) for name in ("query", "key", "value")})
    if out is not None:
        return _INTO(viewed(*out), *call[:4], call.scale, call.is_causal, precision)
    if precision:
        causal: Any = call.is_causal and "top_left"
        return laid_out(
            attention(*call[:3], layout="bhsd", scale=call.scale, causal=causal, precision=precision), order
        )
    return laid_out(attend_or_fall_back(call, torch._C._nn.scaled_dot_product_attention), order)


def can_write(node: Node) -> bool:
    """Whether this call of `attend` can take `out`."""
    call = Call(*(value(node.kwargs[name]) for name in Call._fields))
    return _is_plain(call, allows_gqa=False) and (call.attn_mask is None or call.attn_mask.dtype == torch.bool)


def _is_plain(call: Call, allows_gqa: bool) -> bool:
    """Whether these examples have four axes, of which none broadcasts, and no dropout."""
    (q, k, v), same = call[:3], 1 if allows_gqa else 2
    has_axes = q.dim() == k.dim() == 4 and equal(k.shape[:-1], v.shape[:-1]) and equal(q.shape[:same], k.shape[:same])
    return bool(has_axes and call.dropout_p == 0)


def rewrite(rewriter: Rewriter) -> None:
    chooses = not torch._C._get_flash_sdp_enabled() or effects.calls_any(rewriter.module, "sdpa_kernel")
    for node in rewriter.nodes("scaled_dot_product_attention"):
        if not (given := bind(node, "scaled_dot_product_attention", "query", "key", "value", **_DEFAULTS)):
            continue
        call, dtype = Call(*given), value(node).dtype
        if all(map(is_tensor, call[:3])):
            call = _with_kv_heads(call._replace(query=narrowest(call.query)))
        reason = "sdpa_kernel chooses among torch's backends" if chooses else _obstacle(call, dtype)
        if rewriter.saves_by_operator:
            reason = SELECTIVE
        reason = reason or rewriter.policy.on_attention(value(node), value(call.key))
        what, arguments = "attention", call._asdict() | {"dtype": dtype}
        if rewriter.policy.is_fp8 and not reason and _suits_eight_bits(call, value(node)):
            what, arguments["precision"] = "attention, in 8 bits if that is faster", "fp8"
        rewriter.replace(what, node, attend, arguments, reason=reason)


def _suits_eight_bits(call: Call, result: Tensor) -> bool:
    is_plain = _is_plain(Call(*map(value, call)), allows_gqa=call.enable_gqa is True)
    return is_plain and call.attn_mask is None and not result.requires_grad


def _obstacle(call: Call, dtype: torch.dtype) -> str | None:
    examples = Call(*map(value, call))
    if not hasattr(examples.query, "fake_mode"):
        return f"it takes a {type(examples.query).__name__}"
    if not isinstance(call.is_causal, bool) or is_tensor(call.scale):
        return "is_causal or scale is not known until it runs"
    # Autocast's casts are not in the graph.
    cast = {name: getattr(examples, name).to(dtype) for name in Call._fields[:3]}
    reason = why_not_ours(examples._replace(**cast))
    return reason and f"our kernels cannot take {reason}"


def _with_kv_heads(call: Call) -> Call:
    key, value_ = _unrepeated(call.key), _unrepeated(call.value)
    if key and value_ and equal(value(key).shape[:-1], value(value_).shape[:-1]):
        heads = [value(node).shape[-3:-2] for node in (call.query, call.key, call.value)]
        if equal(heads[0], heads[1]) and equal(heads[0], heads[2]):
            return call._replace(key=narrowest(key), value=narrowest(value_), enable_gqa=True)
    return call._replace(key=narrowest(call.key), value=narrowest(call.value))


def _unrepeated(node: Any) -> Node | None:
    """The (batch, heads, keys, dim) of which `node` repeats each head."""
    node = source(node)
    if value(node).dim() != 4:
        return None
    if repeat := bind(node, "repeat_interleave", "input", "repeats", dim=None, output_size=None):
        return repeat[0] if isinstance(repeat[1], int) and repeat[2] in (1, -3) else None
    expanded = source(node.args[0]) if name_of(node) in RESHAPES and node.args else None
    if name_of(expanded) != "expand" or not is_tensor(single := expanded.args[0]):  # type: ignore[union-attr]
        return None
    adds_axis = name_of(single) in RESHAPES or (name_of(single) == "getitem" and _only_adds_axes(single.args[1]))
    if not adds_axis or not is_tensor(original := single.args[0]) or value(original).dim() != 4:
        return None
    batch, heads, keys, dim = value(original).shape
    shapes = [value(x).shape for x in (single, expanded, node)]
    repeats = shapes[1][-3]
    wanted = (batch, heads, 1, keys, dim), (batch, heads, repeats, keys, dim), (batch, heads * repeats, keys, dim)
    return original if equal(shapes, wanted) and isinstance(original, Node) else None


def _only_adds_axes(indices: Any) -> bool:
    return isinstance(indices, tuple) and all(index in (None, ..., slice(None)) for index in indices)
