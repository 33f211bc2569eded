"""Puts our `scaled_dot_product_attention` in the place of torch's."""

from __future__ import annotations

import threading
from typing import Any

import torch

from ._sdpa import scaled_dot_product_attention


class Patch:
    """What `patch` returns. torch's own function comes back once every patch has been removed."""

    _lock = threading.Lock()
    _live: set[Patch] = set()  # noqa: RUF012
    _replaced: Any = None

    def __init__(self) -> None:
        with Patch._lock:
            if not Patch._live:
                Patch._replaced = torch.nn.functional.scaled_dot_product_attention
            Patch._live.add(self)
            torch.nn.functional.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]

    def remove(self) -> None:
        """Ends this patch. A second call does nothing."""
        with Patch._lock:
            if Patch._live == {self}:
                torch.nn.functional.scaled_dot_product_attention = Patch._replaced
            Patch._live.discard(self)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def patch() -> Patch:
    """Sends calls of `torch.nn.functional.scaled_dot_product_attention` here, from now on and in every thread.

    Use the result in a `with` statement, or call its `remove()`, to end that.
    """
    return Patch()
