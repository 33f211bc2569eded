"""Autograd for the SDPA drop-in. Our kernels give the gradients, and torch's math whatever lies beyond those."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _native, _torch
from ._attention import attention
from ._handover import warn_once
from .ops._attention import _gradients
from .ops._operation import autograd_function

# A head dim that every path runs well.
_COLUMNS = 128


def inputs_of(q: Any, k: Any, v: Any, bias: Any = None, mask: Any = None, seed: Any = None) -> tuple[Any, ...]:
    """`_native.Inputs`."""
    return q, k, v, bias, None, None, mask, None, None, None, None, None, seed


def _forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, others: tuple[Any, ...]) -> Any:
    mask, seed, ctx.settings = others
    out, _, statistics = _native.forward(_torch.FRAMEWORK, inputs_of(q, k, v, bias, mask, seed), others[2], False, True)
    ctx.save_for_backward(q, k, v, bias, mask, seed, out, statistics)
    return out


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved, wants_dbias = ctx.saved_tensors, ctx.needs_input_grad[3]
    if torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._are_functorch_transforms_active():
        warn_once("batched gradients")
        return *_math_gradients(grad, saved[:6], ctx.settings), None
    if torch.is_grad_enabled():
        return *_record_gradients(grad, *saved[:4], (saved, ctx.settings, wants_dbias)), None
    return *_kernel_gradients(grad, saved, ctx.settings, wants_dbias), None


def _kernel_gradients(grad: Tensor, saved: tuple[Any, ...], settings: tuple[Any, ...], wants_dbias: bool) -> Any:
    inputs, results = inputs_of(*saved[:6]), (grad, None, saved[6], None, saved[7])
    choices = wants_dbias, False, torch.are_deterministic_algorithms_enabled()
    if _torch.is_direct(grad, saved[6]):
        return _native.backward(_torch.FRAMEWORK, inputs, settings, results, *choices)[:4]
    return tuple(_gradients(inputs, settings, results, *choices)[:4])


def _first_derivative(ctx: Any, grad: Tensor, *arguments: Any) -> Any:
    saved, ctx.settings, wants_dbias = arguments[-1]
    ctx.save_for_backward(grad, *saved[:6])
    ctx.set_materialize_grads(False)
    return _kernel_gradients(grad, saved, ctx.settings, wants_dbias)


def _second_derivative(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
    warn_once("second derivatives")
    records = torch.is_grad_enabled()
    grad, *saved = ctx.saved_tensors
    with torch.enable_grad():
        leaves = [_alias(x) for x in (grad, *saved[:4])]
        gradients = _math_gradients(leaves[0], (*leaves[1:], *saved[4:]), ctx.settings)
    pairs = [pair for pair in zip(gradients, cotangents, strict=True) if pair[1] is not None]
    return *_differentiate([x for x, _ in pairs], leaves, [x for _, x in pairs], records), None


def _math_gradients(grad: Tensor, saved: tuple[Any, ...], settings: tuple[Any, ...]) -> list[Any]:
    records = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        leaves = [_alias(x) for x in saved[:4]]
        return _differentiate([_math(*leaves, *saved[4:], settings)], leaves, [grad], records)


def _alias(tensor: Tensor | None) -> Any:
    """A node of its own, since one tensor may be the query, the key and the value."""
    if tensor is None:
        return None
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _differentiate(outputs: list[Any], leaves: list[Any], grads: list[Any], records: bool) -> list[Any]:
    present = [x for x in leaves if x is not None]
    found = iter(torch.autograd.grad(outputs, present, grads, create_graph=records, allow_unused=True))
    return [None if x is None else next(found) for x in leaves]


def _math(*arguments: Any) -> Tensor:
    """Attention on (batch, heads, sequence, dim) with its scores in memory, in float32."""
    q, k, v, bias, mask, seed, (_, scale, causal, _, _, _, dropout, _) = arguments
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
        probabilities = probabilities * _kept(scores, dropout, seed) / (1 - dropout or 1)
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


# `(q, k, v, bias, (mask, seed, settings))`, for eager calls on plain tensors.
train = autograd_function("sdpa", _forward, _backward)
_record_gradients = autograd_function("sdpa_backward", _first_derivative, _second_derivative)
