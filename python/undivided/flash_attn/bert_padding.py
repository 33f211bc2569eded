"""Between padded batches and packed sequences. These are plain torch, which also gives their gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from ._einops import einops_function

__getattr__ = einops_function


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The listed rows."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The listed rows, and all of them."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in the listed ones."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """`(tokens, indices, cu_seqlens, max_seqlen, seqused)` of (batch, sequence, ...). It waits for the device.

    Tokens in `unused_mask` are kept too, but `seqused` does not count them.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` where each row of the mask lists the lengths of the sequences that lie end to end in that row."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _packed(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != hidden_states.shape[:2]:
        raise ValueError(f"expected a mask of shape {list(hidden_states.shape[:2])}, got {list(kept.shape)}")
    indices, lengths = kept.flatten().nonzero()[:, 0], torch.nn.functional.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])
