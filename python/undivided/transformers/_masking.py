"""From transformers' description of a mask to a `Geometry`, once for all the layers of a forward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._mask import prepare_mask
from .._steps import MOST_QUERIES
from ._geometry import Geometry

_COMPILER_READS_CLOSURES = torch.__version__ >= "2.16"


@dataclass
class _Pattern:
    causal: bool = False
    window: tuple[int, int] | None = None
    # (batch, tokens): equal within each packed sequence.
    sequences: Tensor | None = None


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
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    **others: Any,
) -> Geometry | None:
    """Query i is token `q_offset + i` and key j token `kv_offset + j`. `attention_mask` is false for padding."""
    # With a static cache, `generate` makes the mask and the model asks for it again.
    if isinstance(attention_mask, Geometry):
        return attention_mask
    geometry = Geometry((batch_size, 1, q_length, kv_length), dtype, torch.device(device))
    pattern, diagonal = _pattern_of(mask_function), q_offset - kv_offset
    if pattern is None or not _fits(pattern, geometry, diagonal, attention_mask):
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        dense = masking_utils.sdpa_mask(
            *sizes, mask_function, attention_mask, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )
        geometry.mask = prepare_mask(dense)
        return geometry

    geometry.causal, geometry.window = pattern.causal, pattern.window
    if pattern.sequences is not None:
        geometry.offsets = _offsets(pattern.sequences.expand(batch_size, -1))
        return geometry
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    _find_keys(geometry, diagonal, None if padding is None else padding[:, kv_offset : kv_offset + kv_length].bool())
    sees_all = not geometry.causal and geometry.window is None and geometry.key_range is None and geometry.mask is None
    return None if sees_all and allow_is_bidirectional_skip else geometry


def _fits(pattern: _Pattern, geometry: Geometry, diagonal: int | Tensor, padding: Tensor | None) -> bool:
    """Whether `attention`'s options can say it."""
    if pattern.sequences is not None:
        is_square = geometry.shape[2] == geometry.shape[3] == pattern.sequences.shape[1]
        return padding is None and is_square and not isinstance(diagonal, Tensor) and diagonal == 0
    return pattern.causal or pattern.window is None or not isinstance(diagonal, Tensor)


def _offsets(sequences: Tensor) -> Tensor:
    starts = torch.nn.functional.pad(sequences.diff() != 0, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()


def _find_keys(geometry: Geometry, diagonal: int | Tensor, used: Tensor | None) -> None:
    """Sets the range of keys and the diagonal. `used` is (batch, keys), and false for padding."""
    (batch, _, queries, keys), device = geometry.shape, geometry.device
    # A static cache keeps its length on the device, where only the end of a range can tell the kernel of it.
    ends_at_diagonal = geometry.causal and (isinstance(diagonal, Tensor) or diagonal + queries <= keys)
    end = diagonal + queries if ends_at_diagonal else keys
    if not ends_at_diagonal and (geometry.causal or geometry.window is not None):
        geometry.diagonal = int(diagonal)
    is_whole = not isinstance(end, Tensor) and end == keys
    starts = torch.zeros(batch, dtype=torch.int32, device=device)
    ends = starts + end

    if used is not None and is_tracing(used):
        geometry.mask = prepare_mask(used[:, None, None])
    elif used is not None:
        key = torch.arange(keys, device=device)
        used = used & (key < ends[:, None])
        first = (used.cumsum(1) == 0).sum(1, dtype=torch.int32).minimum(ends)
        stop = first + used.sum(1, dtype=torch.int32)
        facts = (used & (key >= stop[:, None])).any(), (first != 0).any(), (stop != ends).any()
        has_holes, has_left, has_right = torch.stack(facts).tolist()
        if has_holes:
            geometry.mask = prepare_mask(used[:, None, None])
        else:
            starts, ends, is_whole = first, stop, is_whole and not has_left and not has_right
            if has_right and ends_at_diagonal:
                geometry.diagonal = int(diagonal)

    if not is_whole:
        geometry.key_range = starts, ends
    is_plain = geometry.causal and geometry.diagonal is None and geometry.mask is None
    if is_plain and queries <= MOST_QUERIES:
        geometry.lengths = ends


def _pattern_of(function: Any) -> _Pattern | None:
    """What a mask function means, if it is made only of the parts that we know. transformers joins them as closures."""
    if function is masking_utils.causal_mask_function:
        return _Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return _Pattern()
    if torch.compiler.is_dynamo_compiling() and not _COMPILER_READS_CLOSURES:
        return None
    pattern = _Pattern()
    return pattern if _add_part(pattern, function) else None


def _code(maker: str, *arguments: object) -> object:
    """Of the closures that a function of transformers makes, if this version has it."""
    return getattr(masking_utils, maker)(*arguments).__code__ if hasattr(masking_utils, maker) else object()


_BOTH = _code("and_masks")
_WINDOW_BEHIND = _code("sliding_window_overlay", 1)
_WINDOW_AROUND = _code("sliding_window_bidirectional_overlay", 1)
_SAME_SEQUENCE = _code("packed_sequence_mask_function", None)
_BY_POSITION = _code("remap_positions_for_packed_sequence", None, None)


def _add_part(pattern: _Pattern, function: Any) -> bool:
    if function is masking_utils.causal_mask_function:
        pattern.causal = True
        return True
    if function is masking_utils.bidirectional_mask_function:
        return True
    code = getattr(function, "__code__", None)
    if code is _BOTH:
        # Backwards, so that the sequences are known before a part that counts by position.
        return all(_add_part(pattern, part) for part in _held(function)[::-1])
    if code is _SAME_SEQUENCE and pattern.sequences is None:
        pattern.sequences = _held(function)
        return True
    # Positions rise by one within a sequence, so they lie as far apart as their tokens do.
    if code is _BY_POSITION and pattern.sequences is not None:
        return _add_part(pattern, _held(function))
    if code is _WINDOW_BEHIND and pattern.causal and pattern.window is None:
        pattern.window = _held(function) - 1, 0
        return pattern.window[0] >= 0
    if code is _WINDOW_AROUND and pattern.window is None:
        pattern.window = _held(function), _held(function)
        return pattern.window[0] >= 0
    return False


def _held(closure: Any) -> Any:
    """The first by name of the variables that it closes over."""
    return closure.__closure__[0].cell_contents
