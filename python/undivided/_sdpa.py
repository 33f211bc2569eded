"""torch's `scaled_dot_product_attention`, on our kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _native, _torch, ops
from ._handover import FLOATS, obstacle, warn_once
from ._steps import MOST_QUERIES, attend_step, has_many_keys
from ._torch import bare_route
from .ops._attention import NO_OTHER_INPUTS, plain_settings, train_bare_attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its shapes and its meaning.

    Tensors are (..., heads, sequence, dim), and their leading axes broadcast. `is_causal` counts from the top left.
    What the kernels cannot take, such as float64, goes on to torch, with one warning for each reason.
    """
    causal = "top_left" if is_causal else False
    is_bare = attn_mask is None and not dropout_p and not getattr(query, "is_nested", True)
    if is_bare and (route := bare_route(query, key, value)):
        # Most calls need no reshaping, and trying takes less host time than finding that out.
        try:
            (batch, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
            if enable_gqa or heads == key_heads:
                settings = plain_settings("bhsd", scale, causal)
                if route == "training":
                    return train_bare_attention(query, key, value, settings)  # type: ignore[no-any-return]
                if queries <= MOST_QUERIES and not is_causal and has_many_keys(batch, keys):
                    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
                    return attend_step(q, k, v, scale=scale).transpose(1, 2)  # type: ignore[no-any-return]
                inputs = (query, key, value, *NO_OTHER_INPUTS)
                return _native.forward(_torch.FRAMEWORK, inputs, settings, False, False)[0]  # type: ignore[no-any-return]
        except (AttributeError, TypeError, ValueError):
            pass

    if attn_mask is not None and is_causal:
        raise ValueError("attn_mask came with is_causal=True; give just one, as torch asks")
    # It has no values, and finds torch's function by its name, which `patch` changes.
    if type(attn_mask).__name__ == "CausalBias":
        attn_mask, causal = _without_values(attn_mask, query, key)
    if reason := obstacle(query, key, value, attn_mask):
        warn_once(reason)
        if causal is True:
            queries, keys = query.shape[-2], key.shape[-2]
            attn_mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, causal == "top_left", scale=scale, enable_gqa=enable_gqa
        )

    # torch takes a tensor of one element for a number, unless it wants a gradient.
    scale = scale.item() if isinstance(scale, Tensor) and not scale.requires_grad else scale
    settings = plain_settings("bhsd", scale, causal, dropout_p)
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        return _attend(query, key, value, attn_mask, settings)
    return _attend_broadcast(query, key, value, attn_mask, settings, enable_gqa)


def _without_values(bias: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, Any]:
    """The mask and the `causal` that mean what a `torch.nn.attention.bias.CausalBias` does."""
    sizes, lengths = (bias.seq_len_q, bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    if sizes != lengths:
        raise ValueError(f"attn_mask is a causal bias of sizes {sizes}; the lengths {lengths} would fit")
    return None, "top_left" if bias.variant.name == "UPPER_LEFT" else True


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    mask, bias = (attn_mask, None) if attn_mask is None or attn_mask.dtype == torch.bool else (None, attn_mask)
    if bias is not None and bias.dtype not in FLOATS:
        raise TypeError(f"attn_mask is {bias.dtype}; bool, float16, bfloat16 or float32 would fit")
    *_, dropout_p, _ = settings
    seed = _torch.draw_seed(query) if dropout_p else None
    inputs = (query, key, value, bias, None, None, mask, None, None, None, None, None, seed)
    out: Tensor = ops.attention(inputs, settings, False, False)[0]
    return out


def _attend_broadcast(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, settings: tuple[Any, ...], enable_gqa: bool
) -> Tensor:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; (..., sequence, dim) would fit")
    rank = max(query.dim(), key.dim(), value.dim())
    if attn_mask is not None and attn_mask.dim() > rank:
        raise ValueError(f"attn_mask has {attn_mask.dim()} axes; at most the scores' {rank} fit")
    query, key, value = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    batch = [_common("batch sizes", query.shape[i], key.shape[i], value.shape[i]) for i in range(query.dim() - 3)]
    heads, key_heads, value_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    if not enable_gqa:
        heads = _common("heads, without enable_gqa,", heads, key_heads, value_heads)
    if key_heads != value_heads:
        if not key_heads or not value_heads or heads % key_heads or heads % value_heads:
            raise ValueError(f"query has {heads} heads; they must be a multiple of {key_heads} and of {value_heads}")
        shared = key_heads if value_heads == 1 else value_heads if key_heads == 1 else heads
        key, value = (_with_heads(tensor, shared) for tensor in (key, value))
    query = query.expand(*batch, heads, -1, -1)
    key, value = key.expand(*batch, -1, -1, -1), value.expand(*batch, -1, -1, -1)
    attn_mask = None if attn_mask is None else _with_rank(attn_mask, query.dim())
    out = _attend_batches(query, key, value, attn_mask, settings)
    return out.squeeze(tuple(range(4 - rank))) if rank < 4 else out


def _attend_batches(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, settings: tuple[Any, ...]
) -> Tensor:
    """For tensors that agree in all their batch axes, and a mask of their rank."""
    if query.dim() == 4:
        return _attend(query, key, value, attn_mask, settings)
    outer, inner = query.shape[:2]
    if attn_mask is not None:
        if attn_mask.shape[0] not in (1, outer) or attn_mask.shape[1] not in (1, inner):
            shapes = f"{list(attn_mask.shape)}, which does not broadcast to the batch {list(query.shape[:-3])}"
            raise ValueError(f"attn_mask has shape {shapes}")
        if attn_mask.shape[0] != 1 or attn_mask.shape[1] != 1:
            attn_mask = attn_mask.expand(outer, inner, *attn_mask.shape[2:])
            # Joining the two axes would copy the mask.
            if outer > 1 and inner > 1 and attn_mask.stride(0) != inner * attn_mask.stride(1):
                parts = zip(query.unbind(), key.unbind(), value.unbind(), attn_mask.unbind(), strict=True)
                return torch.stack([_attend_batches(*part, settings) for part in parts])
        attn_mask = attn_mask.flatten(0, 1)
    out = _attend_batches(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), attn_mask, settings)
    return out.view(outer, inner, *out.shape[1:])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Each head repeated, without a copy if there is just one or none is repeated."""
    *batch, own, length, dim = tensor.shape
    return tensor.unsqueeze(-3).expand(*batch, own, heads // own, length, dim).flatten(-4, -3)


def _common(what: str, *sizes: int) -> int:
    larger = [size for size in sizes if size != 1]
    if any(size != larger[0] for size in larger):
        raise ValueError(f"the {what} of query, key and value are {list(sizes)}; they must agree or be 1")
    return larger[0] if larger else 1
