"""Registers our kernels with torch's dispatcher in place of its fused attention, and removes them again."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import aten
from .fallback import is_of_earlier_call, obstacle, warn_once

Kernel = Callable[..., Any]
# By device, then by operator.
Kernels = dict[str, dict[str, Kernel]]

# Each forward and backward pass here works with torch's other one, so a patch may begin or end between the two.
SDPA_KERNELS: Kernels = {
    "CUDA": {
        "_scaled_dot_product_flash_attention": aten.flash_sdpa,
        "_scaled_dot_product_flash_attention_backward": aten.flash_sdpa_backward,
        "_scaled_dot_product_cudnn_attention": aten.cudnn_sdpa,
        "_scaled_dot_product_cudnn_attention_backward": aten.cudnn_sdpa_backward,
        "_scaled_dot_product_efficient_attention": aten.efficient_sdpa,
        "_scaled_dot_product_efficient_attention_backward": aten.efficient_sdpa_backward,
    },
    "CPU": {
        "_scaled_dot_product_flash_attention_for_cpu": aten.cpu_sdpa,
        "_scaled_dot_product_flash_attention_for_cpu_backward": aten.cpu_sdpa_backward,
    },
}
FLASH_KERNELS: Kernels = {
    "CUDA": {
        "_flash_attention_forward": aten.flash_forward,
        "_flash_attention_forward_no_dropout_inplace": aten.flash_forward_into,
        "_flash_attention_backward": aten.flash_backward,
        **{name: kernel for name, kernel in SDPA_KERNELS["CUDA"].items() if "flash" in name},
    },
    "CPU": SDPA_KERNELS["CPU"],
}

_live: set[Overrides] = set()
# torch's kernels, found while no override of ours hid them.
_own: dict[tuple[str, str], Any] = {}
# The memory of the LSEs that those gave meanwhile. Their backward passes stay torch's too.
_own_lses: weakref.WeakSet[Any] = weakref.WeakSet()


class Overrides:
    """Kernels that hide torch's until `remove`. Several may be live, and end in any order."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        _live.add(self)

    def add(self, name: str, key: str, kernel: Kernel, with_keyset: bool = False) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            # `Library.impl` refuses a second kernel from Python, and then forgets both when one is removed.
            self._library.m.impl(name, getattr(torch._C.DispatchKey, key), kernel, with_keyset)  # type: ignore[union-attr]

    def own(self, name: str, device: str) -> Kernel:
        """torch's kernel, which takes the dispatch keys first."""
        if (name, device) not in _own:
            _own[name, device] = torch.library.get_kernel(f"aten::{name}", device)
        kernel: Kernel = _own[name, device].call_boxed
        return kernel

    def add_fused(self, kernels: Kernels) -> None:
        for device, named in kernels.items():
            for name, kernel in named.items():
                if hasattr(torch.ops.aten, name):
                    self.add(name, device, _or_else(name, kernel, self.own(name, device)), with_keyset=True)

    def remove(self) -> None:
        self._library._destroy()  # type: ignore[no-untyped-call]
        _live.discard(self)
        if not _live:
            _own.clear()


class Activation(Overrides):
    """What `activate_flash_attention_impl("undivided")` keeps."""

    def __init__(self) -> None:
        super().__init__()
        self.add_fused(FLASH_KERNELS)
        # On Hopper torch tries cuDNN first, and would never reach these operators.
        self._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
        torch.backends.cuda.enable_cudnn_sdp(False)

    def remove(self) -> None:
        super().remove()
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)


def _or_else(name: str, kernel: Kernel, own: Kernel) -> Kernel:
    """`kernel`, but for the calls that must stay with torch's."""
    names = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
    is_backward, has_seed = name.endswith("_backward"), "flash" in name and "cpu" not in name

    def either(keys: object, *arguments: Any, **keywords: Any) -> Any:
        call = dict(zip(names, arguments, strict=False))
        if call["logsumexp"].untyped_storage() in _own_lses if is_backward else not torch._C._get_flash_sdp_enabled():
            return with_torch(keys, *arguments, **keywords)
        reason = obstacle(call["query"], call["key"], call["value"], None)
        # Only our backward pass has the same dropout mask, and a patch often ends before that.
        if call.get("dropout_p") and not (has_seed and any(isinstance(x, Activation) for x in _live)):
            reason = "dropout in compiled code or beneath a mode or a subclass"
        if call.get("return_debug_mask"):
            reason = "return_debug_mask"
        if reason is None:
            try:
                # torch's own formulas differentiate these operators.
                with torch.no_grad():
                    return kernel(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                if is_of_earlier_call(error):
                    raise
                results = with_torch(keys, *arguments, **keywords)
                warn_once("some arguments that torch takes", example=str(error))
                return results
        warn_once(reason)
        return with_torch(keys, *arguments, **keywords)

    def with_torch(*arguments: Any, **keywords: Any) -> Any:
        results = own(*arguments, **keywords)
        if not is_backward and isinstance(results, tuple) and isinstance(results[1], Tensor):
            _own_lses.add(results[1].untyped_storage())
        return results

    return either
