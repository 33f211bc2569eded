"""What runs on traced functions, by a name that a compiled graph can hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

CONTINUATIONS: dict[str, Callable[..., Any]] = {}


def continuation(function: Callable[..., Any]) -> str:
    """Names a function of a `Traced` and other arguments. It returns a tuple of tensors and Nones."""
    CONTINUATIONS[function.__name__] = function
    return function.__name__
