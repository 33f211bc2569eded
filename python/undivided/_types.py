"""The types in the public signatures."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

# A torch tensor or a NumPy array.
Array = TypeVar("Array")
Layout = Literal["bshd", "bhsd"]
Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]
# Of (score, batch, head, query, key), and of the last four. Each is a tensor of no axes.
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod = Callable[[Any, Any, Any, Any], Any]
