"""What a mask function of transformers means, found by calling it on symbolic indices.

Reading its closures would be shorter, but torch.compile cannot do that before torch 2.16.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils


class Pattern:
    """A conjunction of conditions on a query and a key. It stands in for the boolean tensor of a mask function."""

    device = None

    def __init__(
        self,
        causal: bool = False,
        window: tuple[int, int] | None = None,
        sequences: Tensor | None = None,
        by_position: bool = False,
    ) -> None:
        self.causal = causal
        # As in `attention`: −1 is unbounded.
        self.window = window
        # (batch, tokens): equal within each packed sequence.
        self.sequences = sequences
        # Whether it compares `position_ids`, which lie as far apart as their tokens only within a sequence.
        self.by_position = by_position

    def to(self, device: object) -> Pattern:
        return self

    def __and__(self, other: Any) -> Any:
        if not isinstance(other, Pattern):
            return _Unknown()
        if (self.window and other.window) or (self.sequences is not None and other.sequences is not None):
            return _Unknown()
        sequences = other.sequences if self.sequences is None else self.sequences
        by_position = self.by_position or other.by_position
        return Pattern(self.causal or other.causal, self.window or other.window, sequences, by_position)


def pattern_of(function: Callable[..., Any]) -> Pattern | None:
    """For a function made of transformers' own parts. None if it is more than causal, windowed and packed."""
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if getattr(function, "__name__", None) != "and_mask":
        return None
    with _Indexing():
        found = function(_Index("batch"), _Unknown(), _Index("query"), _Index("key"))
    if not isinstance(found, Pattern) or (found.by_position and found.sequences is None):
        return None
    if found.window is not None and found.window[1] < 0:
        return Pattern(True, (found.window[0], 0), found.sequences) if found.causal else None
    return found


class _Unknown:
    """A value that no pattern describes, as is all that is computed from it."""

    device = None

    def _absorb(self, *others: Any, **keywords: Any) -> Any:
        return _Unknown()

    to = new_zeros = __abs__ = __invert__ = __add__ = __sub__ = __floordiv__ = __mod__ = _absorb
    __and__ = __or__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _absorb


class _Index(_Unknown):
    """The batch's, the query's or the key's index, looked up in `table` if there is one, minus `back`."""

    def __init__(self, axis: str, table: Tensor | None = None, back: int = 0) -> None:
        self.axis, self.table, self.back = axis, table, back

    def _pairs_with(self, other: object, axis: str, other_axis: str) -> bool:
        return (
            isinstance(other, _Index)
            and (self.axis, other.axis, self.back) == (axis, other_axis, 0)
            and self.table is other.table
        )

    def new_ones(self, *shape: Any, **options: Any) -> Pattern:
        return Pattern()

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, int):
            return _Index(self.axis, self.table, self.back + other)
        is_distance = self._pairs_with(other, "query", "key") and other.back == 0
        return _Distance(self.table is not None, False) if is_distance else _Unknown()

    def __le__(self, other: Any) -> Any:
        is_causal = self._pairs_with(other, "key", "query") and other.back == 0
        return Pattern(causal=True, by_position=self.table is not None) if is_causal else _Unknown()

    def __gt__(self, other: Any) -> Any:
        is_window = self._pairs_with(other, "key", "query") and other.back > 0
        return Pattern(window=(other.back - 1, -1), by_position=self.table is not None) if is_window else _Unknown()

    def __ge__(self, other: Any) -> Any:
        # How `bidirectional_mask_function` says "always".
        is_always = self.axis == "query" and self.back == 0 and isinstance(other, int) and other == 0
        return Pattern(by_position=self.table is not None) if is_always else _Unknown()

    def __eq__(self, other: Any) -> Any:
        is_packed = self._pairs_with(other, "query", "key") and other.back == 0 and self.table is not None
        return Pattern(sequences=self.table) if is_packed else _Unknown()


class _Distance(_Unknown):
    """The query's index minus the key's."""

    def __init__(self, by_position: bool, is_absolute: bool) -> None:
        self.by_position, self.is_absolute = by_position, is_absolute

    def __abs__(self) -> Any:
        return _Distance(self.by_position, True)

    def __le__(self, other: Any) -> Any:
        is_window = self.is_absolute and isinstance(other, int) and other >= 0
        return Pattern(window=(other, other), by_position=self.by_position) if is_window else _Unknown()


class _Indexing(TorchFunctionMode):
    """Lets a tensor be indexed by symbols."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        index = arguments[1] if len(arguments) == 2 else None
        parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, _Unknown) for part in parts):
            return function(*arguments, **keywords or {})
        is_plain = all(isinstance(part, _Index) and part.table is None and part.back == 0 for part in parts)
        if is_plain and len(parts) == 2 and parts[0].axis == "batch":
            return _Index(parts[1].axis, arguments[0])
        return _Unknown()
