"""torch's `scaled_dot_product_attention`, on our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_flash_sdp_enabled, _has_torch_function_variadic
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.utils._device import DeviceContext

from . import _native, _torch, ops
from ._handover import obstacle, warn_once
from ._sdpa_autograd import inputs_of, train
from ._steps import MOST_QUERIES, attend_step, has_many_keys
from ._torch import PLAIN_TYPES, bare_route, constant_when_compiled
from .ops._attention import plain_settings
from .ops._operation import autocast

# query, key, value, attn_mask, dropout_p, is_causal, scale and enable_gqa.
Call = tuple[Any, Any, Any, Any, Any, Any, Any, Any]
_TORCHS = torch._C._nn.scaled_dot_product_attention
# Up to here torch gives 16-bit inputs on a GPU to a backend whose output has the query's stride order.
_WIDEST_IN_FLASH = 256
MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value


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
    """`torch.nn.functional.scaled_dot_product_attention`, with its shapes, its meaning and its errors.

    Tensors are (..., heads, sequence, dim), and their leading axes broadcast. `is_causal` counts from the top left.
    What the kernels cannot take, such as float64, goes on to torch, with one warning for each reason.
    """
    call = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if not is_dynamo_compiling() and _has_torch_function_variadic(query, key, value, attn_mask):
        return _with_torch_function(call)
    if (out := attend_common(call)) is not None:
        return out
    return attend_or_hand_over(call, _TORCHS)


def _scriptable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _prepare_scriptable() -> Callable[..., Tensor]:
    warn_once("TorchScript outside patch()")
    return _scriptable


scaled_dot_product_attention.__prepare_scriptable__ = _prepare_scriptable  # type: ignore[attr-defined]


def call_torch(torchs: Callable[..., Tensor], call: Call) -> Tensor:
    return torchs(*call[:6], scale=call[6], enable_gqa=call[7])


def _with_torch_function(call: Call) -> Tensor:
    """Subclasses and modes that handle attention themselves know only torch's function."""
    modes = [x for x in torch.overrides._get_current_function_mode_stack() if not isinstance(x, DeviceContext)]  # type: ignore[no-untyped-call]
    others = [x for x in call[:4] if x is not None and type(x) not in PLAIN_TYPES and not _is_causal_bias(x)]
    handlers = [*modes, *(x for x in others if not _treats_all_functions_alike(type(x)))]
    if handlers:
        is_patched = torch._C._dispatch_has_kernel_for_dispatch_key("aten::scaled_dot_product_attention", "AutogradCPU")
        if getattr(handlers[0], "is_nested", False):
            warn_once("nested tensors")
        elif _get_flash_sdp_enabled() and not is_patched:
            warn_once(f"a {type(handlers[0]).__name__}'s calls outside patch()")
        return call_torch(_TORCHS, call)
    if others:
        out: Tensor = torch.overrides.handle_torch_function(
            scaled_dot_product_attention, others, *call[:6], scale=call[6], enable_gqa=call[7]
        )
        return out
    return attend_or_hand_over(call, _TORCHS)


def _treats_all_functions_alike(kind: Any) -> bool:
    handler = getattr(getattr(kind, "__torch_function__", None), "__func__", None)
    return handler is Tensor.__torch_function__.__func__ or issubclass(kind, torch.fx.Proxy)  # type: ignore[attr-defined]


def _is_causal_bias(mask: object) -> bool:
    """By its name, since importing it imports the compiler."""
    return type(mask).__name__ == "CausalBias"


def attend_common(call: Call) -> Tensor | None:
    """The output of an eager call with no dropout that needs no reshaping, or else None."""
    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa = call
    route = bare_route(query, key, value)
    if route is None or dropout_p or query.is_nested or value.is_nested or not _get_flash_sdp_enabled():
        return None
    mask = bias = None
    if attn_mask is not None:
        if type(attn_mask) is not Tensor or is_causal or attn_mask.requires_grad or attn_mask.ndim < 2:
            return None
        if (dtype := attn_mask.dtype) is torch.bool:
            mask = attn_mask
        elif dtype is query.dtype:
            bias = attn_mask
        else:
            return None
    # Trying takes less host time than finding out whether the arguments are right.
    try:
        (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = query.shape, value.shape
        if not (enable_gqa or heads == key_heads):
            return None
        settings = plain_settings("bhsd", scale, "top_left" if is_causal else False)
        if route == "training":
            out: Tensor = train(query, key, value, bias, (mask, None, settings))
        elif queries <= MOST_QUERIES and not is_causal and attn_mask is None and has_many_keys(batch, keys):
            q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            out = attend_step(q, k, v, scale=scale).transpose(1, 2)
        else:
            out = _native.forward(_torch.FRAMEWORK, inputs_of(query, key, value, bias, mask), settings, False, False)[0]
    except (TypeError, ValueError):
        return None
    # Asking torch for its backend is slow, so these are the calls where each that it may pick has the query's order.
    strides = query.stride()
    if dim == value_dim and strides[3] == key.stride(3) == value.stride(3) == 1:
        is_flash = attn_mask is None and dim <= _WIDEST_IN_FLASH and (queries == keys or not is_causal)
        if (is_flash and query.itemsize == 2) or query.is_cpu:
            return out
        is_efficient = heads == key_heads and dim % 8 == 0 and (attn_mask is None or attn_mask.stride(-1) == 1)
        if is_efficient and strides[1] < strides[2] <= strides[0]:
            return out
    return _with_torchs_strides(out, call)


def attend_or_hand_over(call: Call, torchs: Callable[..., Tensor]) -> Tensor:
    """Bad arguments go to torch too, so that the exception is torch's. Our own message is its context."""
    # Our kernels stand in for the flash backend, which `sdpa_kernel` turns off when another is wanted.
    if not _is_flash_enabled():
        return call_torch(torchs, call)
    try:
        reason = obstacle(*call[:3], None if _is_causal_bias(call[3]) else call[3]) or _own_obstacle(call)
        if reason is None:
            return _attend_any(call)
    except (TypeError, ValueError) as error:
        # torch's CPU kernel would read past the values, where its other backends raise this.
        if all(isinstance(x, Tensor) and x.dim() > 1 for x in call[1:3]) and call[1].shape[-2] != call[2].shape[-2]:
            raise RuntimeError(str(error)) from None
        out = call_torch(torchs, call)
        warn_once("some arguments that torch takes", example=str(error))
        return out
    out = call_torch(torchs, call)
    warn_once(reason)
    return out


@constant_when_compiled
def _is_flash_enabled() -> bool:
    return _get_flash_sdp_enabled()


def _own_obstacle(call: Call) -> str | None:
    """Calls that the kernels could take, but that torch refuses in some versions or backends."""
    query, _, _, mask, _, is_causal, _, _ = call
    if mask is None:
        return None
    if is_causal:
        return "a mask together with is_causal"
    if _is_causal_bias(mask):
        return None
    if mask.dim() < 2:
        return "a mask of fewer than 2 axes"
    is_cast = torch._C._is_any_autocast_enabled() and mask.is_floating_point()
    return None if is_cast or mask.dtype in (torch.bool, torch.float32, query.dtype) else f"a mask of {mask.dtype}"


def _attend_any(call: Call) -> Tensor:
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    query, key, value = autocast(query, key, value)
    causal = "top_left" if is_causal else False
    if _is_causal_bias(mask):
        mask, causal = None, _causal_of(mask, query, key)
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
        out = _attend(query, key, value, mask, settings)
    else:
        out = _attend_broadcast(query, key, value, mask, settings, enable_gqa)
    if _torch.is_traced():
        return out
    return _with_torchs_strides(out, (query, key, value, mask, dropout_p, is_causal, scale, enable_gqa))


def torchs_backend(call: Call) -> int:
    return torch._fused_sdp_choice(*call[:6], scale=call[6], enable_gqa=call[7])


def _with_torchs_strides(out: Tensor, call: Call) -> Tensor:
    """Callers `view` the output, whose strides depend on the backend that torch would have picked."""
    backend = torchs_backend(call)
    if backend == MATH:
        return out.contiguous()
    if backend == _EFFICIENT and out.dim() >= 3:
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    return out


def _causal_of(bias: Any, query: Tensor, key: Tensor) -> Any:
    """The `causal` that means what a `torch.nn.attention.bias.CausalBias` does. That has no values."""
    sizes, lengths = (bias.seq_len_q, bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    if sizes != lengths:
        raise ValueError(f"expected a causal bias of sizes {lengths}, got {sizes}")
    return "top_left" if bias.variant.name == "UPPER_LEFT" else True


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    mask, bias = (attn_mask, None) if attn_mask is None or attn_mask.dtype == torch.bool else (None, attn_mask)
    *_, dropout_p, _ = settings
    seed = _torch.draw_seed(query) if dropout_p else None
    if not _torch.is_traced() and torch.is_grad_enabled() and torch._C._any_requires_grad(query, key, value, bias):
        out: Tensor = train(query, key, value, bias, (mask, seed, settings))
        return out
    return ops.attention(inputs_of(query, key, value, bias, mask, seed), settings, False, False)[0]  # type: ignore[no-any-return]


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
