"""Boolean masks that are analysed once for many calls."""

from __future__ import annotations

from typing import Generic, TypeVar

from . import _native
from ._libraries import library_of

Array = TypeVar("Array")


class PreparedMask(Generic[Array]):
    """What `prepare_mask` returns. Give it as `mask`."""

    __slots__ = ("_blocks", "_values", "_version")

    def __init__(self, mask: Array) -> None:
        library = library_of("mask", mask)
        self._values = mask
        if library.is_direct(mask):
            self._blocks: Array = _native.prepare_mask(library.FRAMEWORK, mask)
        else:
            from . import ops

            self._blocks = ops.prepare_mask(mask)
        self._version = library.version(mask)

    def __getstate__(self) -> tuple[Array, Array]:
        return self._tensors()

    def __setstate__(self, tensors: tuple[Array, Array]) -> None:
        # A copy of a tensor counts its versions anew.
        self._values, self._blocks = tensors
        self._version = library_of("mask", self._values).version(self._values)

    def _tensors(self) -> tuple[Array, Array]:
        now = library_of("mask", self._values).version(self._values)
        if now is not None and self._version is not None and now != self._version:
            raise ValueError("mask was changed after prepare_mask; prepare it again")
        return self._values, self._blocks


def prepare_mask(mask: Array) -> PreparedMask[Array]:
    """Finds the wholly hidden and the wholly seen blocks of a boolean mask once, for every layer that uses it.

    The result refers to `mask`, which must not change afterwards.
    """
    return PreparedMask(mask)
