"""FlexAttention's interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._torch import ensure_tensor
from ._types import MaskMod, ScoreMod
from .ops import attention_with_functions

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

    from ._native import Options

# The block size with which torch says that there is no mask.
ONE_BLOCK = 1 << 30
# A row's log-sum-exp exceeds its largest score by under 2⁵, so for scores times this it is that score.
_SHARPNESS = 2.0**40


class BlockMaskError(ValueError, RuntimeError):
    """torch raises one or the other, by its version."""


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention` on our kernels. It needs no `torch.compile`.

    What the functions capture, tensor or number, is read at each call. Captured tensors get gradients. Under
    `torch.use_deterministic_algorithms` all gradients have the same bits on every run.

    Args:
        query, key, value: (batch, heads, sequence, dim). `key` and `value` may have a batch of 1.
        score_mod: `score_mod(score, batch, head, query, key)` gives each new score, from the scaled one.
        block_mask: torch's, with blocks of any size. Unlisted blocks are hidden, full ones are seen, and in partial
            ones its `mask_mod` decides.
        scale: By default 1/√dim.
        enable_gqa: Whether `key` and `value` may have fewer heads than `query`.
        return_lse: Also return each row's natural log-sum-exp, float32 (batch, heads, queries).
        kernel_options: Hints for torch's kernels. They are ignored.
        return_aux: torch's `AuxRequest`, for `(out, AuxOutput)`. `max_scores` takes a second pass.

    Raises:
        NotImplementedError: A function does what no kernel can. The message names the operation and its line.
        ValueError, TypeError: An argument has a wrong shape, value, type or device.
    """
    return attend(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux, True)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: Any,
    reads_lists: bool,
) -> Any:
    """Unless it `reads_lists`, the mask function decides everywhere, as in eager torch."""
    for name, tensor in ("query", query), ("key", key), ("value", value):
        ensure_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ValueError(f"expected {name} of (batch, heads, sequence, dim), got shape {list(tensor.shape)}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"expected key to have query's {query.shape[1]} heads or enable_gqa=True, got {key.shape[1]}")
    if return_lse and return_aux is not None:
        raise ValueError("expected return_lse or return_aux, got both")
    if query.shape[0] != 1 and key.shape[0] == value.shape[0] == 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    options: Options = {"layout": "bhsd", "scale": scale, "causal": False}
    mask_mod = None
    if block_mask is not None:
        lists = _lists(block_mask, query.shape[2], key.shape[2])
        mask_mod = block_mask.mask_mod
        if reads_lists and lists is not None:
            options["block_mask"] = lists
    wants_max = return_aux is not None and bool(return_aux.max_scores)
    wants_lse = bool(return_lse) or wants_max or (return_aux is not None and bool(return_aux.lse))
    out, lse = attention_with_functions(query, key, value, options, (score_mod, mask_mod), wants_lse, False)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    maxima = _max_scores(query, key, options, score_mod, mask_mod, lse) if wants_max else None
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=maxima)


def _lists(mask: Any, queries: int, keys: int) -> Any:
    if not hasattr(mask, "kv_num_blocks"):
        raise TypeError(f"expected block_mask to be torch's BlockMask, got {type(mask).__name__}")
    size = list(mask.BLOCK_SIZE)
    if size == [ONE_BLOCK, ONE_BLOCK]:
        return None
    if mask.seq_lengths[0] != queries or mask.seq_lengths[1] != keys:
        lengths = mask.seq_lengths
        raise BlockMaskError(
            f"expected block_mask for {queries} by {keys} scores, got one for {lengths[0]} by {lengths[1]}"
        )
    partial = [with_axes(mask.kv_num_blocks, 3), with_axes(mask.kv_indices, 4)]
    full = [with_axes(mask.full_kv_num_blocks, 3), with_axes(mask.full_kv_indices, 4)]
    return size, [*partial, *full, with_axes(mask.q_num_blocks, 3), with_axes(mask.full_q_num_blocks, 3)]


def with_axes(tensor: Tensor | None, rank: int) -> Tensor | None:
    """Lists that were made by hand may lack the batch and the heads, or be of another integer type."""
    if tensor is None or (tensor.dim() >= rank and tensor.dtype == torch.int32):
        return tensor
    return tensor[(None,) * (rank - tensor.dim())].to(torch.int32)


def _max_scores(
    query: Tensor, key: Tensor, options: Options, score_mod: ScoreMod | None, mask_mod: MaskMod | None, lse: Tensor
) -> Tensor:
    """The kernels keep no true maximum, only a score that is near enough to it."""

    def sharpened(score: Any, *indices: Any) -> Any:
        return (score if score_mod is None else score_mod(score, *indices)) * _SHARPNESS

    with torch.no_grad():
        _, sharp = attention_with_functions(query, key, key[..., :16], options, (sharpened, mask_mod), True, False)
        # Scores that overflow are so large that the log-sum-exp rounds to them.
        return torch.where(lse.abs() < 1e20, sharp / _SHARPNESS, lse)
