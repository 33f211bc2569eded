"""Attention, GEMM and softmax kernels for NVIDIA GPUs and CPUs, on torch tensors and NumPy arrays.

Importing it imports neither library and starts no CUDA.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from . import _hooks
from ._attention import attention, attention_backward, attention_varlen, attention_varlen_backward
from ._cached import attention_cached, write_cache
from ._experts import experts, grouped_matmul
from ._mask import PreparedMask, prepare_mask
from ._matmul import gated_linear, linear, linear_cross_entropy, matmul
from ._merge import merge
from ._native import __version__
from ._norm import apply_rotary, layer_norm, rms_norm
from ._quantized import Quantized, quantize
from ._rotary import Rotary
from ._rowwise import add, log_softmax, softmax
from ._warm_up import warm_up

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import flash_attn as flash_attn
    from . import lab as lab
    from . import transformers as transformers
    from ._backend import explain as explain
    from ._dropin.patch import patch as patch
    from ._dropin.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from ._flex import flex_attention as flex_attention

__all__ = [
    "PreparedMask",
    "Quantized",
    "Rotary",
    "__version__",
    "add",
    "apply_rotary",
    "attention",
    "attention_backward",
    "attention_cached",
    "attention_varlen",
    "attention_varlen_backward",
    "experts",
    "gated_linear",
    "grouped_matmul",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "merge",
    "prepare_mask",
    "quantize",
    "rms_norm",
    "softmax",
    "warm_up",
    "write_cache",
]


def _activate_flash_attention() -> object:
    from ._dropin.overrides import Activation

    return Activation()


def _register_with_torch() -> None:
    """Makes "undivided" a name that `torch.nn.attention.activate_flash_attention_impl` knows, if torch is imported."""
    register = getattr(sys.modules.get("torch.nn.attention"), "register_flash_attention_impl", None)
    # The copy in an exported kernel leaves the name to the installed package.
    if register and __name__ == "undivided":
        register("undivided", register_fn=_activate_flash_attention)


_register_with_torch()
_hooks.ON_TORCH.append(_register_with_torch)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These need torch, so they are imported on first use."""
        if name in ("distributed", "flash_attn", "lab", "transformers"):
            return import_module(f".{name}", __name__)
        modules = {
            "explain": "._backend",
            "flex_attention": "._flex",
            "patch": "._dropin.patch",
            "scaled_dot_product_attention": "._dropin.sdpa",
        }
        if module := modules.get(name):
            return globals().setdefault(name, getattr(import_module(module, __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
