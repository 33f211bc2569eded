"""Takes torch's SDPA at the dispatcher, beneath everything that knows the Python function.

An eager call on plain tensors is taken whole. Compilers, modes and subclasses see torch pick a fused operator as
always, and our kernels run as that operator.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nested._internal import ops as jagged
from torch.nn.functional import linear, scaled_dot_product_attention

from .._torch import is_concrete
from . import flex
from .fallback import warn_once
from .overrides import SDPA_KERNELS, Kernel, Overrides
from .sdpa import MATH, attend_common, attend_or_fall_back
from .sdpa_call import Call

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE: Callable[..., Tensor] = functools.partial(_SDPA._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
_JAGGED = vars(jagged)["jagged_scaled_dot_product_attention"]
# Before torch 2.9, an override cannot call the kernel that it hides.
_CAN_OVERRIDE_FUSED = hasattr(torch.library, "get_kernel")


class Patch:
    """What `patch` returns. torch's own kernels come back once every patch has been removed."""

    _lock = threading.Lock()
    _live: set[Patch] = set()  # noqa: RUF012
    _overrides: Overrides

    def __init__(self) -> None:
        with Patch._lock:
            if not Patch._live:
                Patch._overrides = _override()
                vars(jagged)[_JAGGED.__name__] = _jagged
                flex.install()
            Patch._live.add(self)

    def remove(self) -> None:
        """Ends this patch. A second call does nothing."""
        with Patch._lock:
            if Patch._live == {self}:
                Patch._overrides.remove()
                vars(jagged)[_JAGGED.__name__] = _JAGGED
                flex.remove()
            Patch._live.discard(self)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def patch() -> Patch:
    """Runs torch's `scaled_dot_product_attention` and `flex_attention` on our kernels, from now on and in every thread.

    Use the result in a `with` statement, or call its `remove()`, to end that.
    """
    return Patch()


def _override() -> Overrides:
    overrides = Overrides()
    for device in "CPU", "CUDA":
        # Inference mode skips the key of autograd.
        for key in device, f"Autograd{device}":
            overrides.add("scaled_dot_product_attention", key, _sdpa)
        if _CAN_OVERRIDE_FUSED:
            name = "_native_multi_head_attention"
            overrides.add(name, device, functools.partial(_multi_head, overrides.own(name, device)), with_keyset=True)
    # Only to warn that these go on to torch.
    for kind in "NestedTensor", "Meta", "MPS", "XPU":
        overrides.add("scaled_dot_product_attention", f"Autograd{kind}", _sdpa)
    if _CAN_OVERRIDE_FUSED:
        overrides.add_fused(SDPA_KERNELS)
    return overrides


def _sdpa(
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
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    # The patch may have ended when a checkpoint is recomputed, so the call must save what torch's saves.
    if is_grad_enabled() and _is_checkpointed() and _CAN_OVERRIDE_FUSED and not dropout_p:
        call = Call(*arguments)
        if _is_fused(call):
            return call.run(_COMPOSITE)
    out: Tensor | None = attend_common(*arguments)
    if out is not None:
        return out
    call = Call(*arguments)
    if is_concrete(query, key, value, attn_mask):
        return attend_or_fall_back(call, _COMPOSITE)
    out = call.run(_COMPOSITE)
    if torch._C._get_flash_sdp_enabled():
        _warn_unless_fused(call)
    return out


def _jagged(*arguments: Any, **keywords: Any) -> Any:
    """Jagged tensors pick their kernel in Python, and never get to the operator."""
    warn_once("nested tensors")
    return _JAGGED(*arguments, **keywords)


def _warn_unless_fused(call: Call) -> None:
    where = "in compiled code or beneath a mode or a subclass"
    if not _CAN_OVERRIDE_FUSED:
        warn_once(f"calls {where} before torch 2.9")
    elif not _is_fused(call):
        warn_once(f"what torch gives to its math backend {where}")


def _is_fused(call: Call) -> bool:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # type: ignore[no-untyped-call,unused-ignore]
        return call.run(torch._fused_sdp_choice) != MATH


def _is_checkpointed() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def _multi_head(own: Kernel, keys: object, *arguments: Any) -> Any:
    """The inference path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which would skip SDPA."""
    defaults: list[Any] = [None, True, True, None]
    *inputs, width, heads, weight, bias, out_weight, out_bias = arguments[:9]
    mask, need_weights, _, mask_type = [*arguments[9:], *defaults[len(arguments) - 9 :]]
    if need_weights or not torch._C._get_flash_sdp_enabled() or inputs[0].dim() != 3:
        return own(keys, *arguments)
    if inputs[0] is inputs[1] is inputs[2]:
        projected = list(linear(inputs[0], weight, bias).chunk(3, -1))
    else:
        projected = list(map(linear, inputs, weight.chunk(3), bias.chunk(3)))
    q, k, v = (torch.unflatten(x, -1, (heads, width // heads)).transpose(1, 2) for x in projected)
    if mask is not None:
        # Any other value hides a key. Type 1 is padding, of (batch, keys).
        mask = (mask[:, None, None] if mask_type == 1 and mask.dim() == 2 else mask) == 0
    out = scaled_dot_product_attention(q, k, v, mask)
    return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None
