"""Of flash-attn's operations, RoPE."""

from . import triton

__all__ = ["triton"]
