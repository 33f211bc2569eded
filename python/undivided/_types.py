"""The types in the public signatures."""

from typing import Literal, TypeVar

# A torch tensor or a NumPy array.
Array = TypeVar("Array")
Layout = Literal["bshd", "bhsd"]
Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]
