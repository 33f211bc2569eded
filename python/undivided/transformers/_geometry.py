"""What a model carries to its layers in place of a dense mask."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._mask import PreparedMask


@dataclass(eq=False)
class Geometry:
    """Which keys each query sees, as `attention`'s options.

    A few models compute with their mask. To them this acts as the additive mask of eager attention.
    """

    # (batch, 1, queries, keys).
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    causal: bool = False
    window: tuple[int, int] | None = None
    diagonal: int | None = None
    key_range: tuple[Tensor, Tensor] | None = None
    mask: PreparedMask[Tensor] | Tensor | None = None
    # `cu_seqlens`, if the batch's rows, end to end, hold packed sequences.
    offsets: Tensor | None = None
    # (batch, keys), false for padding, if there may be any. `key_range` or `mask` says the same to the kernels.
    used: Tensor | None = None
    # The whole pattern, if the options cannot say it. `mask` is prepared from this, or else from `used`.
    dense: Tensor | None = None
    model_type: str = "this model"

    ndim = 4

    @property
    def is_dense(self) -> bool:
        return self.dense is not None

    def prepare_mask(self) -> None:
        # A decoding step takes split-KV, which reads the booleans themselves.
        self.mask = self._booleans() if self.shape[2] == 1 else PreparedMask(self._booleans())

    def _booleans(self) -> Any:
        return self.dense if self.used is None or self.dense is not None else self.used[:, None, None]

    def hides_nothing(self) -> bool:
        parts = self.window, self.key_range, self.mask, self.offsets
        return not self.causal and all(part is None for part in parts)

    def seen(self) -> Tensor:
        """The dense boolean mask."""
        batch, _, queries, keys = self.shape
        query, key = torch.arange(queries, device=self.device)[:, None], torch.arange(keys, device=self.device)
        start, end = (0, keys) if self.key_range is None else (side.view(-1, 1, 1, 1) for side in self.key_range)
        ahead = key - query - (end - queries if self.diagonal is None else self.diagonal)
        seen = (key >= start) & (key < end)
        if self.causal:
            seen = seen & (ahead <= 0)
        if self.window is not None:
            seen = seen & (ahead >= -self.window[0]) & (ahead <= self.window[1])
        if self.mask is not None:
            seen = seen & self._booleans()
        if self.offsets is not None:
            tokens = torch.arange(batch * keys, device=self.device).view(batch, 1, 1, keys)
            sequences = torch.searchsorted(self.offsets, tokens, right=True)
            seen = seen & (sequences == sequences.mT)
        return seen.expand(self.shape)

    def _additive(self) -> Tensor:
        if self.hides_nothing():
            return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)
        if not torch.compiler.is_compiling():
            message = f"{self.model_type} computes with its attention mask, so undivided made a dense one"
            warnings.warn(message, stacklevel=1)
        return additive(self.seen(), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        """Some models keep only the last queries of a prompt, which needs no dense mask."""
        is_slices = isinstance(index, tuple) and len(index) == 4 and all(isinstance(x, slice) for x in index)
        if is_slices and not self.is_dense and self.offsets is None and not torch.compiler.is_compiling():
            (batch, _, queries, keys), kept = self.shape, [range(n)[x] for n, x in zip(self.shape, index, strict=True)]
            rows = len(kept[2])
            if kept == [range(batch), range(1), range(queries - rows, queries), range(keys)]:
                diagonal = None if self.diagonal is None else self.diagonal + queries - rows
                return replace(self, shape=(batch, 1, rows, keys), diagonal=diagonal)
        return self._additive()[index]

    def dim(self) -> int:
        return self.ndim

    def size(self, axis: int | None = None) -> Any:
        return torch.Size(self.shape) if axis is None else self.shape[axis]

    def contiguous(self) -> Geometry:
        return self

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A model that is spread over devices moves each layer's arguments."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if target.dtype != self.dtype:
            return self._additive().to(*arguments, **keywords)
        if target.device == self.device:
            return self
        tensors = tree_map_only(Tensor, lambda tensor: tensor.to(target.device), vars(self))
        moved = Geometry(**{**tensors, "device": target.device})
        if self.mask is not None:
            moved.prepare_mask()
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._additive(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(cls, cls._additive, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as eager attention takes it."""
    return torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill(seen, 0)


def _operator(name: str) -> Callable[..., Any]:
    return lambda geometry, *others: getattr(geometry._additive(), name)(*others)


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Geometry, f"__{_name}__", _operator(f"__{_name}__"))
