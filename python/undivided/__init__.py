"""Attention for NVIDIA GPUs and CPUs, on torch tensors and NumPy arrays.

Importing it imports neither library and starts no CUDA.
"""

from ._attention import attention, attention_backward, attention_varlen, attention_varlen_backward
from ._cached import Rotary, attention_cached, merge
from ._mask import PreparedMask, prepare_mask
from ._matmul import linear, matmul
from ._native import __version__
from ._rowwise import add, log_softmax, softmax

__all__ = [
    "PreparedMask",
    "Rotary",
    "__version__",
    "add",
    "attention",
    "attention_backward",
    "attention_cached",
    "attention_varlen",
    "attention_varlen_backward",
    "linear",
    "log_softmax",
    "matmul",
    "merge",
    "prepare_mask",
    "softmax",
]
