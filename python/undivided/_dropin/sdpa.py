"""torch's `scaled_dot_product_attention`, on our kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _get_flash_sdp_enabled, _has_torch_function_variadic
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.utils._device import DeviceContext

from .. import _native, _torch, ops
from .._torch import PLAIN_TYPES, constant_when_compiled, eager_route
from ..ops._operation import autocast
from .fallback import obstacle, warn_once
from .sdpa_autograd import record
from .sdpa_call import Call, is_causal_bias, leading_shape, why_not_ours

if TYPE_CHECKING:
    from .._native import Options

_TORCHS = torch._C._nn.scaled_dot_product_attention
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
    if not is_dynamo_compiling() and _has_torch_function_variadic(query, key, value, attn_mask):
        return _with_torch_function(Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa))
    out: Tensor | None = attend_common(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if out is not None:
        return out
    return attend_or_fall_back(Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa), _TORCHS)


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


def _with_torch_function(call: Call) -> Tensor:
    """Subclasses and modes that handle attention themselves know only torch's function."""
    modes = [x for x in torch.overrides._get_current_function_mode_stack() if not isinstance(x, DeviceContext)]  # type: ignore[no-untyped-call]
    tensors = call.query, call.key, call.value, call.attn_mask
    others = [x for x in tensors if x is not None and type(x) not in PLAIN_TYPES and not is_causal_bias(x)]
    handlers = [*modes, *(x for x in others if not _treats_all_functions_alike(type(x)))]
    if handlers:
        is_patched = torch._C._dispatch_has_kernel_for_dispatch_key("aten::scaled_dot_product_attention", "AutogradCPU")
        if getattr(handlers[0], "is_nested", False):
            warn_once("nested tensors")
        elif _get_flash_sdp_enabled() and not is_patched:
            warn_once(f"a {type(handlers[0]).__name__}'s calls outside patch()")
        return call.run(_TORCHS)
    if others:
        handle: Callable[..., Tensor] = torch.overrides.handle_torch_function
        return call.run(partial(handle, scaled_dot_product_attention, others))
    return attend_or_fall_back(call, _TORCHS)


def _treats_all_functions_alike(kind: Any) -> bool:
    handler = getattr(getattr(kind, "__torch_function__", None), "__func__", None)
    return handler is Tensor.__torch_function__.__func__ or issubclass(kind, torch.fx.Proxy)  # type: ignore[attr-defined]


def attend_common(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: float, is_causal: bool, scale: Any, gqa: bool
) -> Any:
    """The output of an eager call on plain tensors that need no reshaping, or else None."""
    route = eager_route(query, key, value)
    if route is None or not _get_flash_sdp_enabled():
        return None
    options: Options = {"layout": "bhsd", "scale": scale, "causal": "top_left" if is_causal else False}
    if mask is not None:
        if type(mask) is not Tensor or is_causal or mask.requires_grad or mask.ndim < 2:
            return None
        if (dtype := mask.dtype) is torch.bool:
            options["mask"] = mask
        elif dtype is query.dtype or dtype is torch.float32:
            options["bias"] = mask
        else:
            return None
    if dropout_p:
        # A call that goes on to torch must find its generator untouched.
        if obstacle(query, key, value, None):
            return None
        options["dropout"], options["stored_seed"] = dropout_p, _torch.draw_seed(query)
    if route == "autocast":
        query, key, value = autocast(query, key, value)
        route = "training" if _torch.needs_gradient(query, key, value) else "direct"
    results = _native.sdpa(_torch.FRAMEWORK, query, key, value, options, bool(gqa), route == "training")
    if results is None:
        return None
    out, statistics, has_torchs_strides = results
    if statistics is not None:
        out = record(query, key, value, options.get("bias"), (options, out, statistics))
    if not has_torchs_strides:
        out = _with_torchs_strides(out, Call(query, key, value, mask, dropout_p, is_causal, scale, gqa))
    return out


def attend_or_fall_back(call: Call, torchs: Callable[..., Tensor]) -> Tensor:
    """Bad arguments go to torch too, so that the exception is torch's."""
    # Our kernels stand in for the flash backend, which `sdpa_kernel` turns off when another is wanted.
    if not _is_flash_enabled():
        return call.run(torchs)
    reason = why_not_ours(call)
    if reason is None:
        return _attend_any(call)
    out = call.run(torchs)
    warn_once(reason)
    return out


@constant_when_compiled
def _is_flash_enabled() -> bool:
    return _get_flash_sdp_enabled()


def _attend_any(call: Call) -> Tensor:
    (query, key, value), mask = autocast(call.query, call.key, call.value), call.attn_mask
    scale = call.scale.item() if isinstance(call.scale, Tensor) else call.scale
    options: Options = {"layout": "bhsd", "scale": scale, "causal": "top_left" if call.is_causal else False}
    if is_causal_bias(mask):
        options["causal"], mask = "top_left" if mask.variant.name == "UPPER_LEFT" else True, None
    if call.dropout_p:
        options["dropout"] = call.dropout_p
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (call.enable_gqa or q_shape[1] == k_shape[1])
    ):
        out: Tensor = _attend(query, key, value, mask, options)
    else:
        out = _attend_broadcast(query, key, value, mask, options, call.enable_gqa)
    if _torch.is_traced():
        return out
    cast = Call(query, key, value, mask, call.dropout_p, call.is_causal, scale, call.enable_gqa)
    return _with_torchs_strides(out, cast)


def _with_torchs_strides(out: Tensor, call: Call) -> Tensor:
    """Callers `view` the output, whose strides depend on the backend that torch would have picked."""
    backend = call.run(torch._fused_sdp_choice)
    if backend == MATH:
        # That backend does not save its output for the backward pass, so callers may write to it.
        return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    if backend == _EFFICIENT and out.dim() >= 3:
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    return out


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Any:
    """For tensors of four axes that need no broadcasting."""
    options, bias = {**options}, None
    if mask is not None and mask.dtype == torch.bool:
        options["mask"] = mask
    elif mask is not None:
        options["bias"] = bias = mask
    if "dropout" in options:
        options["stored_seed"] = _torch.draw_seed(query)
    if not _torch.is_traced() and torch.is_grad_enabled() and torch._C._any_requires_grad(query, key, value, bias):
        out, _, statistics = _native.attention(_torch.FRAMEWORK, query, key, value, options, False, True, None)
        return record(query, key, value, bias, (options, out, statistics))
    return ops.attention(query, key, value, options, False, False)[0]


def _attend_broadcast(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Options, gqa: bool) -> Any:
    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    leading = leading_shape(query.shape, key.shape, value.shape, gqa)
    assert leading is not None
    (*batch, heads), key_heads, value_heads = leading, key.shape[-3], value.shape[-3]
    if key_heads != value_heads:
        shared = key_heads if value_heads == 1 else value_heads if key_heads == 1 else heads
        key, value = (_with_heads(tensor, shared) for tensor in (key, value))
    query = query.expand(*batch, heads, -1, -1)
    key, value = key.expand(*batch, -1, -1, -1), value.expand(*batch, -1, -1, -1)
    out = _attend_batches(query, key, value, None if mask is None else _with_rank(mask, query.dim()), options)
    return out.squeeze(tuple(range(4 - rank))) if rank < 4 else out


def _attend_batches(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Any:
    """For tensors that agree in all their batch axes, and a mask of their rank."""
    if query.dim() == 4:
        return _attend(query, key, value, mask, options)
    outer, inner = query.shape[:2]
    if mask is not None:
        if mask.shape[0] != 1 or mask.shape[1] != 1:
            mask = mask.expand(outer, inner, *mask.shape[2:])
            # Joining the two axes would copy the mask.
            if outer > 1 and inner > 1 and mask.stride(0) != inner * mask.stride(1):
                parts = zip(query.unbind(), key.unbind(), value.unbind(), mask.unbind(), strict=True)
                return torch.stack([_attend_batches(*part, options) for part in parts])
        mask = mask.flatten(0, 1)
    out = _attend_batches(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), mask, options)
    return out.view(outer, inner, *out.shape[1:])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Each head repeated, without a copy if there is just one or none is repeated."""
    *batch, own, length, dim = tensor.shape
    return tensor.unsqueeze(-3).expand(*batch, own, heads // own, length, dim).flatten(-4, -3)
