"""Attention for Hugging Face transformers: call `register()`, then give `attn_implementation="undivided"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attend import attend
from ._masking import make_mask

__all__ = ["register"]


def register() -> None:
    """Makes `"undivided"` a value of `attn_implementation` and of `set_attn_implementation`."""
    AttentionInterface.register("undivided", attend)
    AttentionMaskInterface.register("undivided", make_mask)
