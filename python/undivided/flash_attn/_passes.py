"""flash-attn 2's private passes, which ring attention and diffusers import. They inspect the parameters' names."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._attention import attention_backward, attention_varlen_backward
from ._conventions import Options, dense_results, fill, flip_empty_rows, options_of, packed_results, refuse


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
) -> tuple[Tensor, ...]:
    """`(out, lse, S_dmask, rng_state)`. Tokens in no sequence get 0, with `zero_tensors` or without."""
    refuse(leftpad_k=(leftpad_k, None))
    window = window_size_left, window_size_right
    options = options_of(max_seqlen_k, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return packed_results(q, k, v, offsets, longest, options, return_softmax, block_table, seqused_k)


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
    options = options_of(k, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    lse = flip_empty_rows(softmax_lse, math.inf)
    return _fill((dq, dk, dv), attention_backward(dout, q, k, v, out, lse, **_seeded(options, rng_state)))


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
    options = options_of(max_seqlen_k, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    lse, options = flip_empty_rows(softmax_lse, math.inf), _seeded(options, rng_state)
    return _fill(
        (dq, dk, dv), attention_varlen_backward(dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, **options)
    )


def _seeded(options: Options, rng_state: Tensor | None) -> Options:
    if not options.get("dropout"):
        return options
    if rng_state is None:
        raise ValueError("rng_state is None, but dropout needs the one that the forward pass returned")
    return {**options, "seed": rng_state[:1]}


def _fill(targets: tuple[Tensor | None, ...], gradients: tuple[Tensor, ...]) -> Tensor:
    for name, target, gradient in zip(("dq", "dk", "dv"), targets, gradients, strict=True):
        if target is not None:
            with torch.no_grad():
                fill(name, target, gradient)
    return gradients[0].new_empty(0, dtype=torch.float32)
