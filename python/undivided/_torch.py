"""torch's tensors, and autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _native

if TYPE_CHECKING:
    from ._native import Description, Inputs, Settings

_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "uint8")}
# Private to torch, and only guards: a version without one loses the guard, not the operation.
_is_tracing = getattr(torch._C, "_is_tracing", bool)
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", bool)


def _describe(name: str, tensor: object) -> Description:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}; a torch tensor would fit, as q is one")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory cannot be read; a plain tensor would fit")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} is a {kind} tensor; a dense one would fit")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; cpu or cuda would fit")
    # Both are lazy: their memory does not hold their values.
    plain = tensor.detach().clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor
    try:
        has_memory = plain.numel() == 0 or plain.untyped_storage().data_ptr() != 0
        address = plain.data_ptr()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise TypeError(f"{name} has no memory of its own, as under torch.func's transforms; a plain tensor would fit")
    dtype = str(plain.dtype).removeprefix("torch.")
    return plain, address, dtype, plain.shape, plain.stride(), plain.device.index if plain.is_cuda else None


def _empty(beside: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
    # torch takes longer to parse a keyword than to allocate.
    if beside.dtype is _DTYPES[dtype]:
        return beside.new_empty_strided(shape, strides)
    return beside.new_empty_strided(shape, strides, dtype=_DTYPES[dtype])


def _stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


FRAMEWORK = _native.Framework(_describe, _empty, _stream, (Tensor, torch.nn.Parameter))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, wants_lse: bool, deterministic: bool, *inputs: Any) -> tuple[Any, Any]:
        out, lse, statistics = _native.forward(FRAMEWORK, inputs, settings, wants_lse, True)
        ctx.save_for_backward(out, statistics, *inputs)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.deterministic = settings, deterministic
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        out, statistics, inputs = saved[0], saved[1], saved[2:]
        if grad is None:
            grad = out.new_zeros(()).expand(out.shape)
        wants_dbias, wants_dsinks = ctx.needs_input_grad[6:8]
        deterministic = bool(ctx.deterministic) or torch.are_deterministic_algorithms_enabled()
        results = (grad, grad_lse, out, None, statistics)
        gradients = _native.backward(FRAMEWORK, inputs, ctx.settings, results, wants_dbias, wants_dsinks, deterministic)
        if torch.is_grad_enabled():
            gradients = _Final.apply(gradients, grad, grad_lse, *inputs)
        return (None, None, None, *gradients, *[None] * (len(inputs) - len(gradients)))


class _Final(torch.autograd.Function):
    """Ties gradients to all that they depend on. `once_differentiable` would let some pass for constants."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Any, ...], *dependencies: Any) -> tuple[Any, ...]:
        return gradients

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError("undivided's attention has no second derivative: it cannot be differentiated twice")


def _needs_gradient(inputs: Inputs) -> bool:
    q, k, v, bias, sinks, alibi = inputs[:6]
    if alibi is not None and getattr(alibi, "requires_grad", False):
        raise ValueError("alibi requires a gradient, but slopes get none; detach them, or give their terms as bias")
    try:
        return bool(
            q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or (bias is not None and bias.requires_grad)
            or (sinks is not None and sinks.requires_grad)
        )
    except AttributeError:
        # One is no tensor, and the forward pass will say which.
        return False


def forward(inputs: Inputs, settings: Settings, wants_lse: bool, deterministic: bool) -> tuple[Any, ...]:
    if _dispatch_modes() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        raise RuntimeError("make_fx cannot trace undivided's attention: its graph would hold only the allocation")
    # Forward-mode tangents and traces would pass a bare call by, without a word.
    is_watched = forward_ad._current_level >= 0 or _is_tracing()
    if is_watched or (torch.is_grad_enabled() and _needs_gradient(inputs)):
        return *_Attention.apply(settings, wants_lse, deterministic, *inputs), None
    return _native.forward(FRAMEWORK, inputs, settings, wants_lse, False)


def draw_seed(beside: Tensor) -> Tensor:
    # Drawn on the device, so that checkpointing draws it again and a graph's replays draw others.
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=beside.device)


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
