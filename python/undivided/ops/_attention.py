"""Attention's passes as operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native, _torch
from ._operation import Operation, autocast, autograd_function, dense_like, is_dispatched, is_recorded
from ._options import from_arguments, names_in, sequence_lengths, to_arguments
from ._sharding import Arguments, Rule, own_axes, whole_groups

if TYPE_CHECKING:
    from .._native import Backward, Options

# `_native.Options` and `_native.Backward`, in a schema. The tensors that have gradients come first.
_TENSOR_SCHEMA = (
    "Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? mask, Tensor? mask_bits, Tensor? key_start, Tensor? key_end, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? stored_seed"
)
OPTION_SCHEMA = (
    f"{_TENSOR_SCHEMA}, str layout, float? scale, str causal, SymInt? diagonal, SymInt[]? window, float? softcap, "
    "float dropout, SymInt? seed, str? precision"
)
BACKWARD_SCHEMA = (
    "Tensor grad, Tensor? grad_lse, Tensor out, Tensor? lse, Tensor? statistics, bool wants_dbias, bool wants_dsinks, "
    "bool deterministic"
)
_TENSORS = frozenset(names_in(_TENSOR_SCHEMA))
_OPTION_NAMES, BACKWARD_NAMES = names_in(OPTION_SCHEMA), names_in(BACKWARD_SCHEMA)
# `mask_blocks::BLOCK` in Rust.
_MASK_BLOCK = 64


def attention(q: Any, k: Any, v: Any, options: Options, wants_lse: bool, deterministic: bool, out: Any = None) -> Any:
    """The output, and the log-sum-exp or None."""
    # The route comes first, since torch 2.8's compiler cannot guard a frozenset.
    if out is None and _torch.eager_route(q, k, v) == "training" and _TENSORS.isdisjoint(options):
        return train(q, k, v, options, wants_lse, deterministic)
    bias, sinks = options.get("bias"), options.get("sinks")
    q, k, v = prepared(q, k, v, options, out, (bias, sinks))
    if is_dispatched((q, k, v, out, *options.values())):
        arguments, trains = to_arguments(_OPTION_NAMES, options), _torch.needs_gradient(q, k, v, bias, sinks)
        result, lse, _ = _FORWARD.op(q, k, v, *arguments, wants_lse, trains, deterministic)
        return result if out is None else _torch.copy_into(out, result), lse
    if out is None and is_recorded(q, k, v, bias, sinks):
        return train(q, k, v, options, wants_lse, deterministic)
    return _native.attention(_torch.FRAMEWORK, q, k, v, options, wants_lse, False, out)[:2]


def prepared(q: Any, k: Any, v: Any, options: Options, out: Any, learners: Sequence[Any]) -> Sequence[Any]:
    """q, k and v after autocast. `learners` are the other tensors that can have gradients."""
    if "alibi" in options and _torch.needs_gradient(options["alibi"]):
        raise ValueError("expected detached slopes, got alibi that requires a gradient; only bias gets one")
    if out is None:
        return autocast(q, k, v)
    _torch.refuse_gradients(q, k, v, *learners, out)
    return q, k, v


def train(q: Any, k: Any, v: Any, options: Options, wants_lse: bool = False, deterministic: bool = False) -> Any:
    """`attention` for an eager call that autograd must record."""
    out, lse, statistics = _native.attention(_torch.FRAMEWORK, q, k, v, options, wants_lse, True, None)
    # Autograd takes time for each argument and result, so it sees only those that can have gradients.
    state = options, deterministic, out, lse, statistics
    if "bias" in options or "sinks" in options:
        results = _record(q, k, v, options.get("bias"), options.get("sinks"), state)
    else:
        results = _record(q, k, v, state)
    return results if wants_lse else (results, None)


def attention_backward(q: Any, k: Any, v: Any, options: Options, backward: Backward) -> Any:
    """`_native.attention_backward`. It records nothing for autograd."""
    with torch.no_grad():
        q, k, v = autocast(q, k, v)
        return _run_backward(q, k, v, options, backward)


def _run_backward(q: Any, k: Any, v: Any, options: Options, backward: Backward) -> Any:
    if not (is_dispatched((q, k, v, *backward.values())) or is_recorded(q, k, v, *backward.values())):
        return _native.attention_backward(_torch.FRAMEWORK, q, k, v, options, backward)
    return _BACKWARD(q, k, v, *to_arguments(_OPTION_NAMES, options), *map(backward.get, BACKWARD_NAMES))


def save_call(ctx: Any, options: Any, *tensors: Any) -> None:
    """The tensors among the options are saved too, so that autograd checks their versions and its hooks see them."""
    if _TENSORS.isdisjoint(options):
        ctx.options, ctx.names = options, ()
        ctx.save_for_backward(*tensors)
    else:
        ctx.names = [name for name in options if name in _TENSORS]
        ctx.options = options | dict.fromkeys(ctx.names)
        ctx.save_for_backward(*tensors, *map(options.get, ctx.names))


def saved_call(ctx: Any) -> tuple[Any, Any]:
    """The options and the tensors that `save_call` got."""
    if not ctx.names:
        return ctx.options, ctx.saved_tensors
    saved, count = ctx.saved_tensors, len(ctx.names)
    return ctx.options | dict(zip(ctx.names, saved[-count:], strict=True)), saved[:-count]


def backward_inputs(
    ctx: Any, out: Tensor, statistics: Tensor, grad: Tensor | None, grad_lse: Tensor | None
) -> Backward:
    """For a node whose inputs start with those that it has of q, k, v, the bias and the sinks."""
    needed = ctx.needs_input_grad
    return {
        "grad": out.new_zeros(()).expand(out.shape) if grad is None else grad,
        "grad_lse": grad_lse,
        "out": out,
        "lse": None,
        "statistics": statistics,
        "wants_dbias": needed[3],
        "wants_dsinks": len(needed) > 4 and needed[4],
        "deterministic": ctx.deterministic or torch._C._get_deterministic_algorithms(),
    }


def gradients(ctx: Any, options: Options, saved: Any, grad: Tensor | None, grad_lse: Tensor | None = None) -> Any:
    """dq, dk, dv, dbias and dsinks."""
    q, k, v, out, statistics = saved
    backward = backward_inputs(ctx, out, statistics, grad, grad_lse)
    if _torch.is_direct(grad, out):
        return _native.attention_backward(_torch.FRAMEWORK, q, k, v, options, backward)
    return _run_backward(q, k, v, options, backward)


def _save_eager(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    options, ctx.deterministic, out, lse, statistics = rest[-1]
    save_call(ctx, options, q, k, v, out, statistics)
    if lse is None:
        return out
    ctx.set_materialize_grads(False)
    return out, lse


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (q, k, v, *arguments, ctx.deterministic), (out, _, statistics) = inputs, output
    if statistics is not None:
        ctx.mark_non_differentiable(statistics)
    save_call(ctx, from_arguments(_OPTION_NAMES, arguments), q, k, v, out, statistics)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None = None, _: None = None) -> tuple[Any, ...]:
    options, saved = saved_call(ctx)
    q, k, v, out, statistics = saved
    if statistics is None:
        # The call was traced for inference, and its graph is trained after all. Its output may be of 8-bit products.
        out, _, statistics = _FORWARD(q, k, v, *to_arguments(_OPTION_NAMES, options), False, True, False)
        saved = q, k, v, out, statistics
    return *gradients(ctx, options, saved, grad, grad_lse), *[None] * (len(ctx.needs_input_grad) - 5)


def _forward_kernel(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    options, (wants_lse, wants_statistics, _) = from_arguments(_OPTION_NAMES, arguments), arguments[-3:]
    return _native.attention(_torch.FRAMEWORK, q, k, v, options, wants_lse, wants_statistics, None)


def _backward_kernel(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    backward: Any = dict(zip(BACKWARD_NAMES, arguments[len(_OPTION_NAMES) :], strict=True))
    return _native.attention_backward(_torch.FRAMEWORK, q, k, v, from_arguments(_OPTION_NAMES, arguments), backward)


def fake_forward(call: Arguments) -> Any:
    q, v, rank = call["q"], call["v"], 4 if call["cu_seqlens_q"] is None else 3
    if q.dim() != rank or v.dim() != rank:
        raise ValueError(f"expected q and v of {rank} axes, got shapes {list(q.shape)} and {list(v.shape)}")
    rows = q.shape[:3] if call["layout"] == "bhsd" else (*q.shape[:-3], q.shape[-2], q.shape[-3])
    lse = q.new_empty(rows, dtype=torch.float32) if call["wants_lse"] else None
    statistics = q.new_empty((*rows, 2), dtype=torch.float32) if call["wants_statistics"] else None
    return dense_like(q, v.shape[-1]), lse, statistics


def fake_backward(call: Arguments) -> Any:
    optional = [call[name] if call[f"wants_d{name}"] else None for name in ("bias", "sinks")]
    return *(dense_like(call[name]) for name in "qkv"), *(None if x is None else x.new_empty(x.shape) for x in optional)


def _scores(call: Arguments) -> int:
    q, k = call["q"], call["k"]
    if call["cu_seqlens_q"] is None:
        return math.prod(q.shape[:3]) * int(k.shape[2 if call["layout"] == "bhsd" else 1])
    queries = sequence_lengths(call["cu_seqlens_q"], q.shape[0])
    keys = sequence_lengths(call["cu_seqlens_k"], k.shape[0])
    return int(q.shape[1]) * sum(x * y for x, y in zip(queries, keys, strict=True))


def forward_flops(call: Arguments, results: object) -> int:
    return int(2 * _scores(call) * (call["q"].shape[-1] + call["v"].shape[-1]))


def backward_flops(call: Arguments, results: object) -> int:
    # The scores again, dq and dk; dP and dv.
    return int(2 * _scores(call) * (3 * call["q"].shape[-1] + 2 * call["v"].shape[-1]))


def _sharding(call: Arguments, is_backward: bool) -> Rule:
    is_packed, seed = call["cu_seqlens_q"] is not None, call["stored_seed"]
    tokens, rows = ".h." if is_packed else "bh.." if call["layout"] == "bhsd" else "b.h.", "h." if is_packed else "bh."
    inputs = dict.fromkeys(("q", "k", "v", "grad", "out"), tokens) | dict.fromkeys(
        ("bias", "mask", "mask_bits"), "bh.."
    )
    inputs |= {"sinks": "h", "alibi": ".h" if is_packed else "bh", "key_start": "b", "key_end": "b"}
    inputs |= {"cu_seqlens_q": ".", "cu_seqlens_k": ".", "lse": rows, "grad_lse": rows, "statistics": f"{rows}."}
    inputs["stored_seed"] = "."
    if is_backward:
        wanted = {"q": True, "k": True, "v": True, "bias": call["wants_dbias"], "sinks": call["wants_dsinks"]}
        present = {name: call[name] if is_wanted else None for name, is_wanted in wanted.items()}
        outputs = [None if x is None else own_axes(inputs[name], x.shape) for name, x in present.items()]
    else:
        outputs = [tokens, rows if call["wants_lse"] else None, f"{rows}." if call["wants_statistics"] else None]
    rule = Rule(inputs, outputs, "bh", divides=whole_groups(call["q"], call["k"], tokens))
    # Shards count their heads from 0, so each needs a seed of its own, which `draw_seed` gives as a partial sum.
    if call["dropout"] and seed is not None and any(x.is_partial() and x.reduce_op == "sum" for x in seed.placements):
        rule.partial = {"stored_seed": "bh"}
        rule.pinned = {"q": "sharded only by batch or by whole groups of heads, so that both passes drop the same"}
    elif call["dropout"]:
        rule.letters = ""
    return rule


def _fake_prepared_mask(call: Arguments) -> Any:
    *_, batch, heads, queries, keys = 1, 1, 1, 1, *_torch.outline(call["mask"]).shape
    query_blocks, key_blocks = ((side + _MASK_BLOCK - 1) // _MASK_BLOCK for side in (queries, keys))
    return call["mask"].new_empty((batch, heads, queries + query_blocks, key_blocks), dtype=torch.int64)


_FORWARD = Operation(
    f"attention(Tensor q, Tensor k, Tensor v, {OPTION_SCHEMA}, bool wants_lse, bool wants_statistics, "
    "bool deterministic) -> (Tensor, Tensor, Tensor)",
    kernel=_forward_kernel,
    fake=fake_forward,
    flops=forward_flops,
    sharding=partial(_sharding, is_backward=False),
    save=_save,
    backward=_differentiate,
)
_record = autograd_function("attention", _save_eager, _differentiate)
_BACKWARD = Operation(
    f"attention_backward(Tensor q, Tensor k, Tensor v, {OPTION_SCHEMA}, {BACKWARD_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_backward_kernel,
    fake=fake_backward,
    flops=backward_flops,
    sharding=partial(_sharding, is_backward=True),
)
prepare_mask = Operation(
    "prepare_mask(Tensor mask) -> Tensor",
    kernel=partial(_native.prepare_mask, _torch.FRAMEWORK),
    fake=_fake_prepared_mask,
    flops=None,
    sharding=lambda call: Rule({"mask": "bh.."}, ["bh.."], "bh"),
)
