"""FP8 tensors with scales."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

from . import _hooks
from ._libraries import torch_ops
from ._shapes import MAX_RANK

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Quantized:
    """FP8 values with a float32 scale for each block. An element stands for its value times its block's scale.

    `linear`, `gated_linear`, `grouped_matmul` and `experts` take it in place of a tensor. It has no gradient.

    Args:
        data: Of float8_e4m3fn, with at least two axes and any strides.
        scale: Along each of the last two axes it has one value, one for each index, or one for each 128, as a
            checkpoint's `weight_scale_inv` does. Axes that it lacks are its last. Another float type becomes float32.
    """

    def __init__(self, data: Tensor, scale: Tensor) -> None:
        _ensure_tensor("data", data)
        _ensure_tensor("scale", scale)
        if str(data.dtype) != "torch.float8_e4m3fn" or not scale.is_floating_point():
            raise TypeError(f"expected data of float8_e4m3fn and a float scale, got {data.dtype} and {scale.dtype}")
        if scale.device != data.device:
            raise ValueError(f"expected scale on {data.device} like data, got {scale.device}")
        shape, counts = data.shape, [*scale.shape, *[1] * (data.dim() - scale.dim())]
        fits = len(counts) == len(shape) >= 2
        for axis in range(-len(shape), 0) if fits else ():
            count, extent = counts[axis], shape[axis]
            fits = fits and (count == extent or count == 1 or (axis >= -2 and count == (extent + 127) // 128))
        if not fits:
            raise ValueError(
                "expected data of at least two axes, and a scale for each block of 1, 128 or all of its rows and"
                f" columns, got shapes {list(shape)} and {list(scale.shape)}"
            )
        self.data, self.scale = data.detach(), scale.detach().float()

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def mT(self) -> Quantized:
        """With the last two axes swapped, in the same memory."""
        return Quantized(self.data.mT, self._full_scale().mT)

    def to(self, device: torch.device | str | int) -> Quantized:
        """On that device."""
        return Quantized(self.data.to(device=device), self.scale.to(device=device))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values that it stands for, in float32 or in `dtype`."""
        data, scale = self.data, self.scale
        if data.dim() > MAX_RANK:
            scale = self._full_scale()
            data, scale = _as_matrices(data), _as_matrices(scale.expand(*data.shape[:-2], -1, -1))
        values: Tensor = torch_ops().dequantize(data, scale, dtype or scale.dtype)
        return values.reshape(self.shape)

    def _full_scale(self) -> Tensor:
        return self.scale[(..., *[None] * (self.data.dim() - self.scale.dim()))]

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, scales={list(self.scale.shape)}, device={self.data.device})"


def quantize(x: Tensor, *, block: tuple[int | None, int | None] = (1, None)) -> Quantized:
    """`x` in FP8. Each block's scale is its largest magnitude over 448, or 1 if it is all zeros.

    An element that is not finite becomes NaN, and changes no other.

    Args:
        x: Of float16, bfloat16 or float32, with at least two axes and any strides.
        block: The rows and columns of the last two axes that share a scale: 1, 128, or None for all.
    """
    _ensure_tensor("x", x)
    if not isinstance(block, (tuple, list)) or len(block) != 2 or any(side not in (1, 128, None) for side in block):
        raise ValueError(f"expected block to be two of 1, 128 and None, got {block!r}")
    sides = [side or 0 for side in block]
    if x.dim() < 2 or sides == [1, 1]:
        raise ValueError(
            f"expected x of at least two axes and blocks of several elements, got {list(x.shape)}, {block}"
        )
    # A GEMM sums along a block, and needs that axis contiguous. Square blocks leave the axes as they lie.
    by_columns = sides[1] == 1 or (sides[0] != 1 and x.stride(-2) == 1 and x.stride(-1) != 1)
    folded = (_as_matrices(x) if x.dim() > MAX_RANK else x).detach()
    data, scale = torch_ops().quantize(folded, *((None, sides) if by_columns else (sides, None)))[int(by_columns)]
    return Quantized(data.reshape(x.shape), scale.reshape(*x.shape[:-2], *scale.shape[-2:]))


def scaled(name: str, operand: object) -> Any:
    """A tensor or a `Quantized`, as `ops` takes either."""
    if isinstance(operand, Quantized):
        return torch_ops().Scaled(operand.data, operand.scale)
    _ensure_tensor(name, operand)
    return torch_ops().Scaled(operand, None)


def is_fp8(precision: object) -> bool:
    if precision is not None and precision != "fp8":
        raise ValueError(f'expected precision to be None or "fp8", got {precision!r}')
    return precision is not None


def _as_matrices(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _ensure_tensor(name: str, value: object) -> None:
    if not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        raise TypeError(f"expected {name} to be a torch tensor for FP8, got {type(value).__name__}")


def _unchecked(parts: Any, _: object) -> Quantized:
    quantized = Quantized.__new__(Quantized)
    quantized.data, quantized.scale = parts
    return quantized


def _register_pytree() -> None:
    """So that it can be an input or an output of an exported program."""
    from torch.utils import _pytree

    keys = [_pytree.GetAttrKey(name) for name in ("data", "scale")]
    _pytree.register_pytree_node(
        Quantized,
        lambda own: ([own.data, own.scale], None),
        _unchecked,
        serialized_type_name=f"{__name__}.Quantized",
        flatten_with_keys_fn=lambda own: ([(keys[0], own.data), (keys[1], own.scale)], None),
    )


_hooks.ON_TORCH.append(_register_pytree)
