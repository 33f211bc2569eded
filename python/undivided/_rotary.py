"""RoPE's tables, as attention over a cache and `apply_rotary` take them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic

from ._types import Array


@dataclass(frozen=True, eq=False)
class Rotary(Generic[Array]):
    """A rotary position embedding (RoPE) of the queries and the new keys.

    A key's position is its slot in its sequence, padding included, and the last query's is the last key's.

    Args:
        cos, sin: (positions, pairs), of 16 or 32 bits. A head's columns from 2·pairs on are left as they are.
        interleaved: Whether columns 2i and 2i + 1 rotate together, in place of i and i + pairs.
    """

    cos: Array
    sin: Array
    interleaved: bool = False


def rotary_options(rotary: Rotary[Any]) -> tuple[Any, Any, bool]:
    if not isinstance(rotary, Rotary):
        raise TypeError(f"expected rotary to be undivided.Rotary(cos, sin), got {type(rotary).__name__}")
    if rotary.cos is None:
        raise TypeError("expected rotary's cos to be a tensor of shape (positions, pairs), got None")
    return rotary.cos, rotary.sin, bool(rotary.interleaved)
