"""Attention's passes as operations. Their arguments are those of `_native`, laid end to end."""

from __future__ import annotations

from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native, _torch
from ._operation import Operation, autocast, autograd_function, dense_like, is_dispatched, is_recorded

if TYPE_CHECKING:
    from .._native import Inputs, Results, Settings

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? mask, Tensor? mask_bits, "
    "Tensor? key_start, Tensor? key_end, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? stored_seed, "
    "str layout, float? scale, str causal, SymInt? diagonal, SymInt[]? window, float? softcap, float dropout, "
    "SymInt? seed"
)
# Where the settings start and end among the arguments.
_SETTINGS, _REST = _CALL.count("Tensor"), len(_CALL.split(", "))
NO_OTHER_INPUTS = (None,) * (_SETTINGS - 3)
# `mask_blocks::BLOCK`.
_MASK_BLOCK = 64


def plain_settings(layout: str, scale: object, causal: object, dropout: object = 0.0) -> Settings:
    """With every other setting off."""
    return layout, scale, causal, None, None, None, dropout, None


def attention(inputs: Inputs, settings: Settings, wants_lse: bool, deterministic: bool) -> Any:
    """The output and, if it is wanted, the log-sum-exp."""
    is_bare = not (wants_lse or deterministic) and _torch.bare_route(*inputs[:3]) == "training"
    if is_bare and all(map(is_, inputs[3:], NO_OTHER_INPUTS)):
        return train_bare_attention(*inputs[:3], settings), None
    if inputs[5] is not None and getattr(inputs[5], "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError("alibi requires a gradient, but slopes get none; detach them, or give their terms as bias")
    if torch._C._is_any_autocast_enabled():
        inputs = (*autocast(*inputs[:3]), *inputs[3:])
    differentiable = inputs[:5]
    if is_dispatched(inputs):
        trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in differentiable)
        return _FORWARD.op(*inputs, *_typed(settings), wants_lse, trains, deterministic)[:2]
    if is_recorded(*differentiable):
        return _record(*differentiable, (inputs, settings, wants_lse, deterministic))
    return _native.forward(_torch.FRAMEWORK, inputs, settings, wants_lse, False)[:2]


def attention_backward(inputs: Inputs, settings: Settings, results: Results, *choices: bool) -> Any:
    """`_native.backward`. It records nothing for autograd."""
    with torch.no_grad():
        return _gradients((*autocast(*inputs[:3]), *inputs[3:]), settings, results, *choices)


def _gradients(inputs: Inputs, settings: Settings, results: Results, *choices: bool) -> Any:
    if is_dispatched((*inputs, *results)):
        return _BACKWARD.op(*inputs, *_typed(settings), *results, *choices)
    return _BACKWARD.eager(*inputs, *settings, *results, *choices)


def _typed(settings: tuple[Any, ...]) -> Settings:
    """The settings in the schema's types."""
    layout, scale, causal, diagonal, window, softcap, dropout, seed = settings
    if seed is not None and seed >= 2**63:
        seed -= 2**64
    return layout, scale, typed_causal(causal), diagonal, typed_window(window), softcap, dropout, seed


def typed_causal(causal: object) -> str:
    return causal if isinstance(causal, str) else "bottom_right" if causal else "no"


def untyped_causal(causal: object) -> object:
    return False if causal == "no" else causal


def typed_window(window: Any) -> list[Any] | None:
    return None if window is None else [-1 if side is None else side for side in window]


def _settings(arguments: tuple[Any, ...]) -> Settings:
    layout, scale, causal, *others = arguments[_SETTINGS:_REST]
    return layout, scale, untyped_causal(causal), *others


def _run_forward(*arguments: Any) -> Any:
    return _native.forward(_torch.FRAMEWORK, arguments[:_SETTINGS], _settings(arguments), *arguments[_REST:-1])


def _fake_forward(*arguments: Any) -> Any:
    q, _, v, *_, cu_seqlens_q, _, _, layout = arguments[: _SETTINGS + 1]
    wants_lse, wants_statistics, _ = arguments[_REST:]
    rank = 4 if cu_seqlens_q is None else 3
    if q.dim() != rank or v.dim() != rank:
        raise ValueError(f"q has shape {list(q.shape)} and v {list(v.shape)}; both must have {rank} axes")
    rows = q.shape[:3] if layout == "bhsd" else (*q.shape[:-3], q.shape[-2], q.shape[-3])
    lse = q.new_empty(rows, dtype=torch.float32) if wants_lse else None
    statistics = q.new_empty((*rows, 2), dtype=torch.float32) if wants_statistics else None
    return dense_like(q, v.shape[-1]), lse, statistics


def _keep(
    ctx: Any, out: Tensor, statistics: Tensor | None, inputs: Inputs, settings: Settings, deterministic: bool
) -> None:
    ctx.save_for_backward(out, statistics, *inputs)
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.deterministic = settings, deterministic


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    out, _, statistics = output
    if statistics is not None:
        ctx.mark_non_differentiable(statistics)
    _keep(ctx, out, statistics, inputs[:_SETTINGS], inputs[_SETTINGS:_REST], inputs[-1])


def _run_and_save(ctx: Any, *arguments: Any) -> tuple[Any, Any]:
    inputs, settings, wants_lse, deterministic = arguments[-1]
    out, lse, statistics = _native.forward(_torch.FRAMEWORK, inputs, settings, wants_lse, True)
    _keep(ctx, out, statistics, inputs, settings, deterministic)
    return out, lse


def _differentiate(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    out, statistics, inputs = saved[0], saved[1], saved[2:]
    if statistics is None:
        # The call was traced for inference, and its graph is trained after all.
        statistics = _FORWARD(*inputs, *ctx.settings, False, True, False)[2]
    if grad is None:
        grad = out.new_zeros(()).expand(out.shape)
    needed = ctx.needs_input_grad
    deterministic = ctx.deterministic or torch.are_deterministic_algorithms_enabled()
    results = (grad, grad_lse, out, None, statistics)
    gradients = _gradients(inputs, ctx.settings, results, needed[3], needed[4], deterministic)
    return (*gradients, *[None] * (len(needed) - len(gradients)))


def _run_and_save_bare(ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Any:
    out, _, statistics = _native.forward(_torch.FRAMEWORK, (q, k, v, *NO_OTHER_INPUTS), settings, False, True)
    ctx.save_for_backward(q, k, v, out, statistics)
    ctx.settings = settings
    return out


def _differentiate_bare(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    q, k, v, out, statistics = ctx.saved_tensors
    inputs, results = (q, k, v, *NO_OTHER_INPUTS), (grad, None, out, None, statistics)
    deterministic = torch._C._get_deterministic_algorithms()
    if _torch.is_direct(grad, out):
        return _native.backward(_torch.FRAMEWORK, inputs, ctx.settings, results, False, False, deterministic)[:4]
    return tuple(_gradients(inputs, ctx.settings, results, False, False, deterministic)[:4])


def _run_backward(*arguments: Any) -> Any:
    inputs, results = arguments[:_SETTINGS], arguments[_REST:-3]
    return _native.backward(_torch.FRAMEWORK, inputs, _settings(arguments), results, *arguments[-3:])


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, *rest: Any) -> Any:
    wants_dbias, wants_dsinks, _ = rest[-3:]
    dbias = bias.new_empty(bias.shape) if wants_dbias and bias is not None else None
    dsinks = sinks.new_empty(sinks.shape) if wants_dsinks and sinks is not None else None
    return dense_like(q), dense_like(k), dense_like(v), dbias, dsinks


def _fake_prepared_mask(mask: Tensor) -> Tensor:
    *_, batch, heads, queries, keys = 1, 1, 1, 1, *_torch.outline(mask).shape
    bands, blocks = ((side + _MASK_BLOCK - 1) // _MASK_BLOCK for side in (queries, keys))
    return mask.new_empty((batch, heads, queries + bands, blocks), dtype=torch.int64)


_FORWARD = Operation(
    f"attention({_CALL}, bool wants_lse, bool wants_statistics, bool deterministic) -> (Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    _save,
    _differentiate,
)
# Autograd takes time for each argument and result, so eager calls show it only those that have gradients.
_record = autograd_function("attention", _run_and_save, _differentiate)
# `(q, k, v, settings)`, for a call whose `bare_route` is "training", with no other input, LSE or `deterministic`.
train_bare_attention = autograd_function("bare_attention", _run_and_save_bare, _differentiate_bare)
_BACKWARD = Operation(
    f"attention_backward({_CALL}, Tensor grad, Tensor? grad_lse, Tensor out, Tensor? lse, Tensor? statistics, "
    "bool wants_dbias, bool wants_dsinks, bool deterministic) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
prepare_mask = Operation(
    "prepare_mask(Tensor mask) -> Tensor",
    lambda mask: _native.prepare_mask(_torch.FRAMEWORK, mask),
    _fake_prepared_mask,
)
