"""Boolean masks that are analysed once for many calls."""

from __future__ import annotations

from typing import Generic, TypeVar

from . import _native
from ._libraries import library_of

Array = TypeVar("Array")


class PreparedMask(Generic[Array]):
    """What `prepare_mask` returns. Give it as `mask`."""

    # The outline has the mask's shape and one element, which nothing reads. `mask_blocks::prepared_for` has the bits.
    __slots__ = ("_bits", "_outline")

    def __init__(self, mask: Array) -> None:
        library = library_of("mask", mask)
        if library.is_direct(mask):
            self._bits: Array = _native.prepare_mask(library.FRAMEWORK, mask)
        else:
            from . import ops

            self._bits = ops.prepare_mask(mask)
        self._outline: Array = library.outline(mask)


def prepare_mask(mask: Array) -> PreparedMask[Array]:
    """Packs a boolean mask into bits, and finds its wholly hidden and wholly seen blocks, once for every layer.

    The result is a copy: later changes to `mask` do not reach it.
    """
    return PreparedMask(mask)
