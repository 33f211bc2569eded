"""Compiling kernels ahead of their use."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from . import _native


def warm_up(function: Callable[[], object]) -> None:
    """Calls `function()`, in which undivided's operations compile their kernels and run none.

    They check their arguments as always. Their new tensors hold zeros, and `out` and caches stay as they were. The CPU
    has nothing to compile, and skips its work in the same way. All else in `function` does run, torch's operations too.
    This holds for the calling thread, and for the backward passes that it starts.

    Raises:
        ValueError: An operation is called while its stream is captured, so that the graph would lack it.
    """
    if not callable(function):
        raise TypeError(f"expected function to be callable, got {type(function).__name__}")
    torch = sys.modules.get("torch")
    # Autograd would run a GPU's backward pass on a thread of its own.
    with contextlib.nullcontext() if torch is None else torch.autograd.set_multithreading_enabled(False):
        _native.warm_up(function)
