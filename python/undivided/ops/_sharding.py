"""Sharding rules for DTensor.

A rule names each tensor's axes with letters, as `einsum` does, and lists the letters that a mesh axis may split. An
input without the letter is replicated, and an output without it is a partial sum.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

# An operation's arguments by name.
Arguments = dict[str, Any]
# Letters for any number of axes that mean nothing special.
AXES = "ABCDEFGHIJKLMNOP"


@dataclass
class Rule:
    # By the argument's name. The letters end at the last axis, and "." is an axis that is never split.
    inputs: dict[str, str]
    # None where the operation gives None.
    outputs: list[str | None]
    letters: str
    # Inputs that are partial sums where these letters are split.
    partial: dict[str, str] = field(default_factory=dict)
    # Inputs that cannot be redistributed, and what is expected of them.
    pinned: dict[str, str] = field(default_factory=dict)
    # For a letter, a size that its number of shards must divide.
    divides: dict[str, int] = field(default_factory=dict)


def own_axes(letters: str, shape: Iterable[int]) -> str:
    """An axis of size 1 broadcasts, so it is not split."""
    sizes = list(shape)
    letters = letters.rjust(len(sizes), ".")[len(letters) - len(sizes) if len(letters) > len(sizes) else 0 :]
    return "".join("." if size == 1 else letter for letter, size in zip(letters, sizes, strict=True))


def elementwise(call: Arguments) -> Rule:
    """For softmax too, whose `dim` stays whole."""
    tensors = {name: x for name, x in call.items() if hasattr(x, "placements")}
    axes = AXES[: max(x.ndim for x in tensors.values())]
    letters = axes.replace(axes[call["dim"]], "") if "dim" in call and axes else axes
    return Rule(dict.fromkeys(tensors, axes), [axes], letters)


def replicated(*has_outputs: object) -> Rule:
    """Every rank computes all of each output that there is."""
    return Rule({}, ["" if has_output else None for has_output in has_outputs], "")


def whole_groups(q: Any, k: Any, axes: str) -> dict[str, int]:
    """Under GQA, each shard needs whole groups of heads."""
    heads, kv_heads = (x.shape[axes.index("h") - len(axes)] for x in (q, k))
    return {} if kv_heads in (1, heads) else {"h": kv_heads}


def refuse_functions(call: Arguments) -> Rule:
    """A shard would count its batch and its heads from 0."""
    raise NotImplementedError("expected plain tensors with score_mod, mask_mod or block_mask, got a DTensor")
