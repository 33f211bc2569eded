"""The package `flash_attn_3`."""

from .. import hopper as flash_attn_interface

__all__ = ["flash_attn_interface"]
