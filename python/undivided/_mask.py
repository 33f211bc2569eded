"""Boolean masks that are analysed once for many calls."""

from __future__ import annotations

from typing import Generic

from . import _native
from ._libraries import library_of, torch_ops
from ._types import Array


class PreparedMask(Generic[Array]):
    """What `prepare_mask` returns. Give it as `mask`."""

    # The outline only carries the mask's shape. The layout of the bits is that of `mask_blocks::prepared_for` in Rust.
    __slots__ = ("_bits", "_outline")

    def __init__(self, mask: Array) -> None:
        library = library_of("mask", mask)
        if library.is_direct(mask):
            self._bits: Array = _native.prepare_mask(library.FRAMEWORK, mask)
        else:
            self._bits = torch_ops().prepare_mask(mask)
        self._outline: Array = library.outline(mask)


def prepare_mask(mask: Array) -> PreparedMask[Array]:
    """Packs a boolean mask into bits, and finds its wholly hidden and wholly seen blocks, once for every layer.

    The result is a copy: later changes to `mask` do not reach it.

    Args:
        mask: Booleans that broadcast to (batch, heads, queries, keys), where True means seen.
    """
    return PreparedMask(mask)
