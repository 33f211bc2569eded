"""flash-attn's modules import einops' functions, and some programs take them from there."""

from importlib import import_module
from typing import Any


def einops_function(name: str) -> Any:
    """A module's `__getattr__`."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"undivided's flash_attn has no {name!r} in this module")
    return getattr(import_module("einops"), name)
