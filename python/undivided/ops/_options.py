"""Attention's options as the arguments of a torch operator, whose schema has the same names but fewer types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

# The options that cannot be None, when they are off.
_OFF = {"layout": "bshd", "dropout": 0.0, "interleaved": False, "query_positions": "own", "batch_invariant": False}
# `_native.Functions`, in a schema.
FUNCTION_SCHEMA = "str? functions, Scalar[] numbers, Tensor[] captured"


def names_in(schema: str) -> list[str]:
    return [argument.split()[1] for argument in schema.split(", ")]


def to_arguments(names: Sequence[str], options: Mapping[str, Any]) -> list[Any]:
    typed = {**_OFF, **options}
    causal, window, seed = typed.get("causal"), typed.get("window"), typed.get("seed")
    typed["causal"] = causal if isinstance(causal, str) else "bottom_right" if causal else "no"
    if window is not None:
        typed["window"] = [-1 if side is None else side for side in window]
    if seed is not None and seed >= 2**63:
        typed["seed"] = seed - 2**64
    if "functions" in names:
        typed["functions"], typed["numbers"], typed["captured"], _ = typed.get("functions", (None, [], [], 0))
    return [typed.get(name) for name in names]


def from_arguments(names: Sequence[str], arguments: Sequence[Any]) -> Any:
    """The options, which `arguments` start with."""
    options = {name: value for name, value in zip(names, arguments, strict=False) if value is not None}
    if options["causal"] == "no":
        options["causal"] = False
    if "captured" in options:
        captures = options.pop("numbers"), options.pop("captured")
        if "functions" in options:
            options["functions"] = options["functions"], *captures, 0
    return options


def with_learned(options: Any, learned: int) -> Any:
    return options | {"functions": (*options["functions"][:3], learned)} if learned else options


def sequence_lengths(offsets: Tensor, tokens: int) -> list[int]:
    """For FLOP formulas. A fake tensor has no values, so its sequences count as equal."""
    return integers(offsets.diff(), tokens // max(offsets.shape[0] - 1, 1))


def integers(tensor: Tensor, guess: int) -> list[int]:
    if is_fake(tensor) or tensor.is_meta:
        return [guess] * tensor.shape[0]
    return tensor.full_tensor().tolist() if hasattr(tensor, "full_tensor") else tensor.tolist()
