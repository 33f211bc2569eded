"""From transformers' description of a mask to a `Geometry`, once for all the layers of a forward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ._geometry import Geometry
from ._pattern import Pattern, pattern_of


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | Geometry | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    config: object = None,
    **others: Any,
) -> Geometry:
    """Query i is token `q_offset + i` and key j token `kv_offset + j`. `attention_mask` is false for padding.

    A mask that hides nothing is kept too: it tells the layers that the model asked for one, and for no causal one.
    """
    # With a static cache, `generate` makes the mask and the model asks for it again.
    if isinstance(attention_mask, Geometry):
        return attention_mask
    geometry = Geometry((batch_size, 1, q_length, kv_length), dtype, torch.device(device))
    geometry.model_type = getattr(config, "model_type", geometry.model_type)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    geometry.used = None if padding is None else padding[:, kv_offset : kv_offset + kv_length].bool()
    # `use_vmap` marks a function of the model's own, which may do anything with its indices.
    pattern, diagonal = None if use_vmap else pattern_of(mask_function), q_offset - kv_offset
    if pattern is None or not _fits(pattern, geometry, diagonal, attention_mask):
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        geometry.dense = masking_utils.sdpa_mask(
            *sizes, mask_function, attention_mask, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )
        geometry.prepare_mask()
        return geometry

    geometry.causal, geometry.window = pattern.causal, pattern.window
    if pattern.sequences is not None:
        geometry.offsets = _offsets(pattern.sequences.expand(batch_size, -1))
    else:
        _find_keys(geometry, diagonal)
    return geometry


def _fits(pattern: Pattern, geometry: Geometry, diagonal: int | Tensor, padding: Tensor | None) -> bool:
    """Whether `attention`'s options can say it."""
    if pattern.sequences is not None:
        is_square = geometry.shape[2] == geometry.shape[3] == pattern.sequences.shape[1]
        return padding is None and is_square and not isinstance(diagonal, Tensor) and diagonal == 0
    return pattern.causal or pattern.window is None or not isinstance(diagonal, Tensor)


def _offsets(sequences: Tensor) -> Tensor:
    starts = torch.nn.functional.pad(sequences.diff() != 0, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()


def _find_keys(geometry: Geometry, diagonal: int | Tensor) -> None:
    """Sets the range of keys and the diagonal."""
    (batch, _, queries, keys), device, used = geometry.shape, geometry.device, geometry.used
    # A static cache keeps its length on the device, where only the end of a range can tell the kernel of it.
    ends_at_diagonal = geometry.causal and (isinstance(diagonal, Tensor) or diagonal + queries <= keys)
    end = diagonal + queries if ends_at_diagonal else keys
    if not ends_at_diagonal and (geometry.causal or geometry.window is not None):
        geometry.diagonal = int(diagonal)
    is_whole = not isinstance(end, Tensor) and end == keys
    starts = torch.zeros(batch, dtype=torch.int32, device=device)
    ends = (starts + end).int()

    if used is not None and is_tracing(used):
        geometry.prepare_mask()
    elif used is not None:
        key = torch.arange(keys, device=device)
        used = used & (key < ends[:, None])
        first = (used.cumsum(1) == 0).sum(1, dtype=torch.int32).minimum(ends)
        stop = first + used.sum(1, dtype=torch.int32)
        facts = (used & (key >= stop[:, None])).any(), (first != 0).any(), (stop != ends).any()
        has_holes, has_left, has_right = torch.stack(facts).tolist()
        if not (has_holes or has_left or has_right):
            geometry.used = None
        elif has_holes:
            geometry.prepare_mask()
        else:
            starts, ends, is_whole = first, stop, is_whole and not has_left and not has_right
            if has_right and ends_at_diagonal:
                geometry.diagonal = int(diagonal)

    if not is_whole:
        geometry.key_range = starts, ends
