"""Attention for NVIDIA GPUs and CPUs, on torch tensors and NumPy arrays.

Importing it imports neither library and starts no CUDA.
"""

from ._attention import attention, attention_backward, attention_varlen, attention_varlen_backward
from ._mask import PreparedMask, prepare_mask
from ._native import __version__

__all__ = [
    "PreparedMask",
    "__version__",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "prepare_mask",
]
