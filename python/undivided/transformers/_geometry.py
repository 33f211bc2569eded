"""What a model carries to its layers in place of a dense mask."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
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
    mask: PreparedMask[Tensor] | None = None
    # `cu_seqlens`, if the batch's rows, end to end, hold packed sequences.
    offsets: Tensor | None = None
    # For a step that `attention_cached` takes: the ends of the keys in use.
    lengths: Tensor | None = None

    ndim = 4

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
            seen = seen & self.mask._unpacked()
        if self.offsets is not None:
            tokens = torch.arange(batch * keys, device=self.device).view(batch, 1, 1, keys)
            sequences = torch.searchsorted(self.offsets, tokens, right=True)
            seen = seen & (sequences == sequences.mT)
        return seen.expand(self.shape)

    def _additive(self) -> Tensor:
        if not torch.compiler.is_compiling():
            warnings.warn("this model computes with its attention mask, so undivided made a dense one", stacklevel=1)
        hidden = torch.finfo(self.dtype).min
        return torch.full(self.shape, hidden, dtype=self.dtype, device=self.device).masked_fill(self.seen(), 0)

    def contiguous(self) -> Geometry:
        return self

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A model that is spread over devices moves each layer's arguments."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if target.dtype != self.dtype:
            return self._additive().to(*arguments, **keywords)
        if target.device == self.device:
            return self
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(target.device), vars(self))
        mask = None if self.mask is None else PreparedMask(self.mask._unpacked().to(target.device))
        return Geometry(**{**moved, "device": target.device, "mask": mask})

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


def _operator(name: str) -> Callable[..., Any]:
    return lambda geometry, *others: getattr(geometry._additive(), name)(*others)


for _name in ("getitem", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Geometry, f"__{_name}__", _operator(f"__{_name}__"))
