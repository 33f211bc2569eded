"""Autograd for the SDPA drop-in. Our kernels give the gradients, and torch's math whatever lies beyond those."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from ..ops._attention import gradients, save_call, saved_call
from ..ops._operation import autograd_function
from .fallback import warn_once

# A head dim that every path runs well.
_COLUMNS = 128


def _save(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, state: tuple[Any, Tensor, Tensor]) -> Tensor:
    (options, out, statistics), ctx.deterministic = state, False
    save_call(ctx, options, q, k, v, out, statistics)
    return out


def _backward(ctx: Any, grad: Tensor) -> Any:
    options, saved = saved_call(ctx)
    if torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._are_functorch_transforms_active():
        warn_once("batched gradients")
        return *_math_gradients(grad, [*saved[:3], options.get("bias")], options), None
    if torch.is_grad_enabled():
        return *_record_gradients(grad, *saved[:3], options.get("bias"), (ctx, options, saved)), None
    return gradients(ctx, options, saved, grad)


def _first_derivative(ctx: Any, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: object, state: Any) -> Any:
    forward_ctx, options, saved = state
    save_call(ctx, options, grad, q, k, v)
    ctx.set_materialize_grads(False)
    return tuple(gradients(forward_ctx, options, saved, grad)[:4])


def _second_derivative(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
    warn_once("second derivatives")
    (options, saved), records = saved_call(ctx), torch.is_grad_enabled()
    with torch.enable_grad():
        leaves = [_alias(x) for x in (*saved, options.get("bias"))]
        first = _math_gradients(leaves[0], leaves[1:], options)
    pairs = [pair for pair in zip(first, cotangents, strict=True) if pair[1] is not None]
    return *_differentiate([x for x, _ in pairs], leaves, [x for _, x in pairs], records), None


def _math_gradients(grad: Tensor, inputs: list[Any], options: dict[str, Any]) -> list[Any]:
    """Of the inputs q, k, v and bias."""
    records = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        q, k, v, bias = leaves = [_alias(x) for x in inputs]
        return _differentiate([_math(q, k, v, bias, options)], leaves, [grad], records)


def _alias(tensor: Tensor | None) -> Any:
    """A node of its own, since one tensor may be the query, the key and the value."""
    if tensor is None:
        return None
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _differentiate(outputs: list[Any], leaves: list[Any], grads: list[Any], records: bool) -> list[Any]:
    present = [x for x in leaves if x is not None]
    found = iter(torch.autograd.grad(outputs, present, grads, create_graph=records, allow_unused=True))
    return [None if x is None else next(found) for x in leaves]


def _math(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Attention on (batch, heads, sequence, dim) with its scores in memory, in float32."""
    scale, causal, mask, dropout = options["scale"], options["causal"], options.get("mask"), options.get("dropout")
    (_, heads, queries, dim), keys = q.shape, k.shape[2]
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * (dim**-0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(
            keys - queries if causal is True else 0
        )
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    probabilities = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    if dropout:
        probabilities = probabilities * _kept(scores, dropout, options["stored_seed"]) / (1 - dropout or 1)
    out: Tensor = (probabilities @ v).to(q.dtype)
    return out


def _kept(scores: Tensor, dropout: float, seed: Tensor) -> Tensor:
    """The kernels' dropout mask: with the identity as values, attention's output is its probabilities."""
    (batch, heads, queries, keys), device = scores.shape, scores.device
    q, k = (torch.zeros(_COLUMNS, device=device).expand(batch, heads, length, -1) for length in (queries, keys))
    identity = torch.eye(keys, keys + -keys % _COLUMNS, device=device).expand(batch, heads, -1, -1)
    blocks = torch.split(identity, _COLUMNS, -1)
    parts = [attention(q, k, v, layout="bhsd", dropout=dropout, seed=seed) for v in blocks]
    return torch.cat(parts, -1)[..., :keys] != 0


# `record(q, k, v, bias, (options, out, statistics))` gives the output of an eager call its gradients.
record = autograd_function("sdpa", _save, _backward)
_record_gradients = autograd_function("sdpa_backward", _first_derivative, _second_derivative)
