"""Kernels for torch's fused attention operators, with their conventions and the strides that compiled code expects."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._attention import attention, attention_backward, attention_varlen_backward
from .._cached import attention_cached
from .varlen import as_pages, attend_pages, attend_used

# The memory-efficient backend pads the rows of its LSE and of a bias's gradient to these.
_LSE_MULTIPLE, _BIAS_MULTIPLE = 32, 16


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        raise ValueError("expected return_debug_mask=False, since undivided keeps no probabilities, got True")
    if cum_seq_q is None and (seqused_k is not None or block_table is not None):
        raise ValueError("expected cum_seq_q with seqused_k or block_table, got None")
    state = _torch.draw_seed(query).repeat(2) if dropout_p else query.new_empty(2, dtype=torch.int64)
    options = _options(dropout_p, state, is_causal, scale, window_size_left, window_size_right)
    options.update(alibi=alibi_slopes, return_lse=True)
    # A fixed number of splits is torch's way to ask for batch invariance, which only the kernels for caches have.
    if num_splits and dropout_p:
        raise ValueError(f"expected dropout_p=0 with num_splits={num_splits}, got {dropout_p}")
    if cum_seq_q is None and num_splits:
        del options["dropout"], options["seed"]
        lengths = torch.full(key.shape[:1], key.shape[1], dtype=torch.int32, device=key.device)
        out, lse = attention_cached(query, key, value, lengths, batch_invariant=True, **options)
    elif cum_seq_q is None:
        out, lse = attention(query, key, value, **options)
    elif block_table is not None or num_splits:
        if block_table is None:
            key, value, block_table = as_pages(key, value, cum_seq_k, max_k)
        options["batch_invariant"] = bool(num_splits)
        out, lse = attend_pages(query, key, value, cum_seq_q, cum_seq_k, seqused_k, block_table, options)
    else:
        out, lse = attend_used(query, key, value, cum_seq_q, cum_seq_k, None, seqused_k, options)
    return out, lse, state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def flash_forward_into(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    found, lse, *_ = flash_forward(*arguments, **keywords)
    out.copy_(found)
    return lse


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    options = _options(dropout_p, state, is_causal, scale, window_size_left, window_size_right)
    options.update(grad_lse=grad_logsumexp, deterministic=torch.are_deterministic_algorithms_enabled())
    if cum_seq_q is None:
        return tuple(attention_backward(grad, query, key, value, out, lse, **options))
    return tuple(attention_varlen_backward(grad, query, key, value, out, lse, cum_seq_q, cum_seq_k, **options))


def _options(dropout: float, state: Tensor, causal: bool, scale: float | None, *window: int | None) -> dict[str, Any]:
    seed = state.view(torch.int64)[:1] if dropout else None
    return {"dropout": dropout, "seed": seed, "causal": causal, "scale": scale, "window": window}


def flash_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    lengths = query.shape[2], key.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out, lse, *rest = flash_forward(q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale)
    return _like(out.transpose(1, 2), query), lse, None, None, *lengths, *rest


def flash_sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    tensors = [x.transpose(1, 2) for x in arguments[:5]]
    gradients = flash_backward(*tensors, *arguments[5:], scale=scale)
    return tuple(_like(x.transpose(1, 2), y) for x, y in zip(gradients, arguments[1:4], strict=True))


def cpu_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    out, lse = _biased(query, key, value, attn_mask, True, is_causal, scale)
    return _like(out, query), _tokens_first(lse)


def cpu_sdpa_backward(*arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
    *tensors, _, is_causal = arguments
    return tuple(map(_tokens_first, _biased_backward(tensors, attn_mask, is_causal, scale)))


def cudnn_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    out, lse = _biased(query, key, value, attn_bias, compute_log_sumexp, is_causal, scale)
    lse = None if lse is None else lse.unsqueeze(-1)
    return _like(out, query), lse, None, None, query.shape[2], key.shape[2], *_no_seed(query), None


def cudnn_sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    grad, query, key, value, out, lse, _, _, attn_bias, *_, is_causal = arguments
    gradients = _biased_backward((grad, query, key, value, out, lse.flatten(2)), attn_bias, is_causal, scale)
    return tuple(map(_like, gradients, (query, key, value)))


def efficient_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    out, lse = _biased(query, key, value, attn_bias, compute_log_sumexp, is_causal, scale)
    if lse is None:
        lse = query.new_empty((*query.shape[:2], 0), dtype=torch.float32)
    return _tokens_first(out), _padded(lse, _LSE_MULTIPLE, math.inf), *_no_seed(query)


def efficient_sdpa_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    philox_seed: Tensor,
    philox_offset: Tensor,
    dropout_p: float,
    grad_input_mask: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    wants_dbias = attn_bias is not None and grad_input_mask[3]
    tensors = grad, query, key, value, out, lse[..., : query.shape[2]]
    gradients = _biased_backward(tensors, attn_bias, is_causal, scale, bias_gradient=wants_dbias)
    dbias = gradients.dbias
    dbias = None if dbias is None else _padded(dbias, _BIAS_MULTIPLE, 0)[..., : key.shape[2]]
    return *map(_tokens_first, gradients), dbias


def _biased(*arguments: Any) -> tuple[Tensor, Any]:
    """The output, and the LSE or None. As in torch, a row that sees no key has the LSE 0."""
    query, key, value, bias, wants_lse, is_causal, scale = arguments
    options = _biased_options(bias, is_causal, scale)
    if not wants_lse:
        return attention(query, key, value, **options), None
    out, lse = attention(query, key, value, return_lse=True, **options)
    return out, lse if bias is None else lse.masked_fill_(lse == -math.inf, 0)


def _biased_backward(tensors: Any, bias: Tensor | None, causal: bool, scale: float | None, **options: Any) -> Any:
    deterministic = torch.are_deterministic_algorithms_enabled()
    options.update(_biased_options(bias, causal, scale), deterministic=deterministic)
    return attention_backward(*tensors, **options)


def _biased_options(bias: Tensor | None, causal: bool, scale: float | None) -> dict[str, Any]:
    return {"layout": "bhsd", "causal": "top_left" if causal else False, "bias": bias, "scale": scale}


def _no_seed(query: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty((), dtype=torch.int64), query.new_empty((), dtype=torch.int64)


def _padded(tensor: Tensor, multiple: int, value: float) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return (torch.nn.functional.pad(tensor, (0, missing), value=value) if missing else tensor).contiguous()


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _like(tensor: Tensor, model: Tensor) -> Tensor:
    """With the strides of `empty_like(model)`, which orders an expanded axis otherwise than our outputs do."""
    if tensor.shape == model.shape and 0 in model.stride():
        return torch.empty_like(model).copy_(tensor)
    return tensor
