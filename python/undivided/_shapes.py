"""The shapes of results, for fake tensors and for tensors with more axes than `_native` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

# `MAX_RANK` in Rust.
MAX_RANK = 4


def padded(shape: Sequence[int], rank: int) -> list[int]:
    return [1] * (rank - len(shape)) + list(shape)


def broadcast(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    """None if they do not broadcast."""
    pairs = list(zip(padded(first, len(second)), padded(second, len(first)), strict=True))
    if any(one != other and one != 1 and other != 1 for one, other in pairs):
        return None
    return [other if one == 1 else one for one, other in pairs]


def add_shape(x: Sequence[int], y: Sequence[int]) -> list[int]:
    if (shape := broadcast(x, y)) is None:
        raise ValueError(f"expected shapes that broadcast, got x {list(x)} and y {list(y)}")
    return shape


def matmul_shape(a: Sequence[int], b: Sequence[int], a_name: str = "a", b_name: str = "b") -> list[int]:
    shapes = f"{a_name} {list(a)} and {b_name} {list(b)}"
    if not (a and b):
        raise ValueError(f"expected at least one axis each, got {shapes}")
    if a[-1] != b[-min(len(b), 2)]:
        raise ValueError(f"expected equal inner sizes, got {shapes}")
    if (batch := broadcast(a[:-2], b[:-2])) is None:
        raise ValueError(f"expected batch axes that broadcast, got {shapes}")
    return [*batch, *a[-2:-1], *b[1:][-1:]]


def check_norm_shapes(x: Any, residual: Any, weight: Any, bias: Any) -> None:
    shape = list(x.shape)
    if not shape:
        raise ValueError("expected x to have at least one axis, got none")
    if residual is not None and list(residual.shape) != shape:
        raise ValueError(f"expected residual of shape {shape}, got {list(residual.shape)}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and (list(tensor.shape[-1:]) != shape[-1:] or broadcast(shape, tensor.shape) != shape):
            wanted = f"of shape {shape[-1:]}, or with more axes that broadcast to x's {shape}"
            raise ValueError(f"expected {name} {wanted}, got {list(tensor.shape)}")


def check_out(out: Any, result: Any) -> None:
    if out.dtype != result.dtype:
        raise TypeError(f"expected out to be {result.dtype}, got {out.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"expected out of shape {list(result.shape)}, got {list(out.shape)}")
