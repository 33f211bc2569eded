"""Attention over a cache, and merging, as operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from .._torch import FRAMEWORK, announce_write, ensure_tensor
from ._attention import typed_causal, typed_window, untyped_causal
from ._operation import Operation, autocast, dense_like, is_dispatched

if TYPE_CHECKING:
    from .._native import CachedInputs, CachedSettings

_AFTER_CACHES = (
    "Tensor lengths, Tensor? pages, Tensor? rows, Tensor? starts, Tensor? new_k, Tensor? new_v, Tensor? cos, "
    "Tensor? sin, Tensor? cu_seqlens_q, Tensor? alibi, Tensor? sinks, float? scale, str causal, SymInt[]? window, "
    "float? softcap, bool interleaved, str query_positions, bool batch_invariant"
)
# Where the settings start among the arguments.
_SETTINGS = 14


def attention_cached(inputs: CachedInputs, settings: CachedSettings, wants_lse: bool) -> tuple[Any, Any]:
    # A cache cannot be cast, so under autocast the new tokens take its type.
    q, new_k, new_v = autocast(inputs[0], *inputs[7:9], to=getattr(inputs[1], "dtype", None))
    inputs = (q, *inputs[1:7], new_k, new_v, *inputs[9:])
    operation = _READ if new_k is None else _APPEND
    if is_dispatched(inputs):
        scale, causal, window, softcap, interleaved, positions, invariant = settings
        causal, window = typed_causal(causal), typed_window(window)
        trained = [x for x in inputs if x is not None and x.requires_grad] if torch.is_grad_enabled() else []
        with torch.no_grad():
            out, lse = operation.op(
                *inputs, scale, causal, window, softcap, bool(interleaved), positions, bool(invariant)
            )
        if trained:
            out, lse = (_TIE.op(result, trained) for result in (out, lse))
    else:
        out, lse = operation.eager(*inputs, *settings)
    return out, lse if wants_lse else None


def _run_cached(*arguments: Any) -> Any:
    inputs, (scale, causal, *others) = arguments[:_SETTINGS], arguments[_SETTINGS:]
    if inputs[7] is not None:
        announce_write("k_cache", inputs[1])
        announce_write("v_cache", inputs[2])
    return _native.attention_cached(FRAMEWORK, inputs, (scale, untyped_causal(causal), *others), True)


def _fake_cached(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Any:
    if q.dim() not in (3, 4) or v_cache.dim() != 4:
        raise ValueError(f"q has shape {list(q.shape)} and v_cache {list(v_cache.shape)}; 3 or 4 axes and 4 would fit")
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    return dense_like(q, v_cache.shape[-1]), lse


def _save_tied(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.kinds = [(x.shape, x.dtype) for x in inputs[1]]


def _differentiate_tied(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    refused = _REFUSE.op(grad)
    return None, [refused.to(dtype).expand(shape) for shape, dtype in ctx.kinds]


def _refuse(grad: Tensor) -> Tensor:
    raise RuntimeError("undivided's attention_cached has no derivative")


def merge(outs: list[Any], lses: list[Any], layout: str) -> tuple[Any, Any]:
    for name, parts in (("outs", outs), ("lses", lses)):
        for at, part in enumerate(parts):
            ensure_tensor(f"{name}[{at}]", part)
    out, lse = _MERGE.op(outs, lses, layout)
    return out, lse


def _fake_merge(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str) -> Any:
    return dense_like(outs[0]), lses[0].new_empty(lses[0].shape)


def _save_merge(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, ctx.layout = inputs
    ctx.save_for_backward(*output, *outs, *lses)


def _differentiate_merge(ctx: Any, grad: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    out, lse, *parts = ctx.saved_tensors
    outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    gradients = _MERGE_BACKWARD.op(outs, lses, ctx.layout, out, lse, grad, grad_lse)
    return gradients[: len(outs)], gradients[len(outs) :], None


def _run_merge_backward(outs: list[Tensor], lses: list[Tensor], layout: str, *results: Tensor) -> Any:
    of_outs, of_lses = _native.merge_backward(FRAMEWORK, outs, lses, layout, results)
    return of_outs + of_lses


def _fake_merge_backward(outs: list[Tensor], lses: list[Tensor], layout: str, *results: Tensor) -> Any:
    return [_fake_merge(outs, lses, layout)[which] for which in (0, 1) for _ in outs]


_READ = Operation(
    f"attention_cached(Tensor q, Tensor k_cache, Tensor v_cache, {_AFTER_CACHES}) -> (Tensor, Tensor)",
    _run_cached,
    _fake_cached,
)
_APPEND = Operation(
    f"attention_cached_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_AFTER_CACHES}) -> (Tensor, Tensor)",
    _run_cached,
    _fake_cached,
)
# An operator that changes an argument can have no backward pass, and autograd would drop its gradients. So a traced
# call ties its results to its inputs. A compiler traces backward passes that may never run, so an operator raises.
_TIE = Operation(
    "attention_cached_tie(Tensor result, Tensor[] inputs) -> Tensor",
    lambda result, inputs: result.clone(),
    lambda result, inputs: result.clone(),
    _save_tied,
    _differentiate_tied,
)
_REFUSE = Operation("attention_cached_backward(Tensor grad) -> Tensor", _refuse, lambda grad: grad.new_empty(()))
_MERGE = Operation(
    "merge(Tensor[] outs, Tensor[] lses, str layout) -> (Tensor, Tensor)",
    lambda outs, lses, layout: _native.merge(FRAMEWORK, outs, lses, layout),
    _fake_merge,
    _save_merge,
    _differentiate_merge,
)
_MERGE_BACKWARD = Operation(
    "merge_backward(Tensor[] outs, Tensor[] lses, str layout, Tensor out, Tensor lse, Tensor grad, Tensor grad_lse) "
    "-> Tensor[]",
    _run_merge_backward,
    _fake_merge_backward,
)
