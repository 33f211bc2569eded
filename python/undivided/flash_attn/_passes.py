"""flash-attn 2's private passes, which ring attention and diffusers import. They inspect the parameters' names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import attention_backward, attention_varlen_backward
from .._torch import ensure_tensor
from ._conventions import Options, dense_results, fill_gradients, options_of, packed_results
from ._errors import runtime_errors
from ._lse import as_ours, is_shifted


@runtime_errors
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """`(out, lse, S_dmask, rng_state)`."""
    window = window_size_left, window_size_right
    options = options_of(k, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    return dense_results(q, k, v, options, return_softmax)


@runtime_errors
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:
    """`(out, lse, S_dmask, rng_state)`. Tokens in no sequence get 0, with `zero_tensors` or without."""
    window = window_size_left, window_size_right
    options = options_of(max_seqlen_k, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    if leftpad_k is not None:
        if block_table is not None:
            raise ValueError("expected no leftpad_k with a block_table, as in flash-attn, got a tensor")
        ensure_tensor("leftpad_k", leftpad_k)
        seqused_k = (cu_seqlens_k.diff() if seqused_k is None else seqused_k) - leftpad_k
        cu_seqlens_k = cu_seqlens_k + torch.nn.functional.pad(leftpad_k, (0, 1))
    if block_table is not None and num_splits:
        options["batch_invariant"] = True
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return packed_results(q, k, v, offsets, longest, options, return_softmax, block_table, seqused_k)


@runtime_errors
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv. It returns an empty tensor where flash-attn returns its scratch."""
    window = window_size_left, window_size_right
    settings = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    return dense_gradients((dout, q, k, v, out, softmax_lse), (dq, dk, dv), settings, rng_state)[3]


@runtime_errors
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for packed sequences."""
    window = window_size_left, window_size_right
    settings = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_k
    return packed_gradients((dout, q, k, v, out, softmax_lse), (dq, dk, dv), lengths, settings, rng_state)[3]


def dense_gradients(tensors: Any, targets: Any, settings: Any, rng_state: Tensor | None) -> list[Tensor]:
    """`fill_gradients`, from dout, q, k, v, out and the LSE. `settings` are those of `options_of`."""
    dout, q, k, v, out, lse = tensors
    options = _seeded(options_of(k, *settings), rng_state)
    lse = as_ours(lse, options, k.shape[1])
    return fill_gradients(targets, attention_backward(dout, q, k, v, out, lse, **options))


def packed_gradients(tensors: Any, targets: Any, lengths: Any, settings: Any, rng_state: Tensor | None) -> list[Tensor]:
    (dout, q, k, v, out, lse), (offsets_q, offsets_k, max_seqlen_k) = tensors, lengths
    options = _seeded(options_of(max_seqlen_k, *settings), rng_state)
    lse = as_ours(lse, options, offsets_k.diff() if is_shifted(options) else 0, offsets_q)
    return fill_gradients(targets, attention_varlen_backward(dout, q, k, v, out, lse, offsets_q, offsets_k, **options))


def _seeded(options: Options, rng_state: Tensor | None) -> Options:
    if not options.get("dropout"):
        return options
    if rng_state is None:
        raise ValueError("expected the forward pass's rng_state with dropout, got None")
    return {**options, "seed": rng_state[:1]}
