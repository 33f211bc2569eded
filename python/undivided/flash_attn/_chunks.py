"""FlashAttention-3's `attention_chunk`: a query sees only the keys in the chunk of its own key."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from ._conventions import Options


def add_chunks(options: Options, chunk: Any) -> None:
    """The window bounds the kernels' loops. `with_chunk_mask` must follow, which hides the rest."""
    if (chunk := operator.index(chunk)) < 0:
        raise ValueError(f"expected attention_chunk to be 0 or more, got {chunk}")
    left, right = (chunk - 1 if side < 0 else min(side, chunk - 1) for side in options.get("window", (-1, -1)))
    options.update(chunk=chunk, window=(left, right))


def with_chunk_mask(options: Options, diagonal: int | Tensor) -> Options:
    """Query i's own key is `i + diagonal`. A tensor has a diagonal for each sequence."""
    chunk = options["chunk"]

    def in_chunk(batch: Any, head: Any, query: Any, key: Any) -> Any:
        # Kernels compute what depends on the query alone once for each row, so the key is not divided.
        first = (query + (diagonal[batch] if isinstance(diagonal, Tensor) else diagonal)) // chunk * chunk
        return (first <= key) & (key < first + chunk)

    return {**{name: value for name, value in options.items() if name != "chunk"}, "mask_mod": in_chunk}
