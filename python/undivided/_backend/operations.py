"""Operators that only compiled code calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..ops._operation import Operation
from ..ops._sharding import Rule
from .nodes import inverse


def writer(signature: str, kernel: Callable[..., Any]) -> Callable[..., None]:
    """An operator that writes its result into `out`, its first argument. Inductor keeps that write in place."""

    def run(*arguments: Any) -> None:
        kernel(*arguments)

    return Operation(
        f"{signature} -> ()", kernel=run, fake=lambda _: None, flops=None, sharding=lambda _: Rule({}, [], "")
    )


def viewed(buffer: Tensor, axis: int, start: int, length: int, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A slice of `buffer` as a result of this shape, whose axes lie in this order."""
    return buffer.narrow(axis, start, length).view([shape[at] for at in order]).permute(*inverse(order))
