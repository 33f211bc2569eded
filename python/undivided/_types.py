"""The types in the public signatures."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

# A torch tensor or a NumPy array.
Array = TypeVar("Array")
Layout = Literal["bshd", "bhsd"]
Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]
# Of (score, batch, head, query, key), and of the last four. Each is a tensor of no axes.
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod = Callable[[Any, Any, Any, Any], Any]


class ExpertsCall(NamedTuple):
    """A mixture of experts, as `experts::Problem` in Rust has it."""

    x: Any
    gate_up_weight: Any
    down_weight: Any
    expert_ids: Any
    expert_weights: Any
    gate_up_bias: Any
    down_bias: Any
    #: An activation's name, or the text of a traced function.
    gate: str
    #: "halves", "interleaved" or "ungated".
    arrangement: str
