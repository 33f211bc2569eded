"""What flash-attn writes in Triton. Nothing here uses it."""

from . import rotary

__all__ = ["rotary"]
