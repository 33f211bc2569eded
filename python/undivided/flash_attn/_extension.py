"""`flash_attn_2_cuda`, flash-attn 2's compiled module. xformers and some servers call it directly, by position."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._cache import flash_attn_with_kvcache
from ._conventions import fill, refuse
from ._errors import runtime_errors
from ._passes import _flash_attn_forward, _flash_attn_varlen_forward, dense_gradients, packed_gradients


@runtime_errors
def fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi_slopes: Tensor | None, *rest: Any) -> list[Tensor]:
    """`[out, lse, S_dmask, rng_state]`."""
    dropout_p, scale, causal, left, right, softcap, return_softmax, generator = rest
    refuse(generator=(generator, None))
    settings = dropout_p, scale, causal, left, right, softcap, alibi_slopes
    return _into(out, _flash_attn_forward(q, k, v, *settings, return_softmax))


@runtime_errors
def varlen_fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *rest: Any) -> list[Tensor]:
    """`fwd` for packed sequences."""
    cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes, max_q, max_k = rest[:8]
    dropout_p, scale, zero_tensors, causal, left, right, softcap, return_softmax, generator, *num_splits = rest[8:]
    refuse(generator=(generator, None))
    lengths = cu_seqlens_q, cu_seqlens_k, max_q, max_k
    settings = dropout_p, scale, causal, left, right, softcap, alibi_slopes, return_softmax
    keys = block_table, leftpad_k, seqused_k
    return _into(out, _flash_attn_varlen_forward(q, k, v, *lengths, *settings, *keys, zero_tensors, *num_splits))


@runtime_errors
def bwd(*arguments: Any) -> list[Tensor]:
    """From dout, q, k, v, out, the LSE and the places for dq, dk and dv: those three, and an empty scratch."""
    alibi_slopes, dropout_p, scale, causal, left, right, softcap, deterministic, _, rng_state = arguments[9:]
    settings = dropout_p, scale, causal, (left, right), softcap, alibi_slopes, deterministic
    return dense_gradients(arguments[:6], arguments[6:9], settings, rng_state)


@runtime_errors
def varlen_bwd(*arguments: Any) -> list[Tensor]:
    """`bwd` for packed sequences."""
    alibi_slopes, _, max_k, dropout_p, scale, _, causal, left, right, softcap, deterministic, _, state = arguments[11:]
    settings = dropout_p, scale, causal, (left, right), softcap, alibi_slopes, deterministic
    return packed_gradients(arguments[:6], arguments[6:9], (*arguments[9:11], max_k), settings, state)


@runtime_errors
def fwd_kvcache(*arguments: Any) -> list[Tensor]:
    """From q, the caches, k and v: `[out, lse]`."""
    lengths, cos, sin, rows, leftpad, block_table, alibi_slopes, out = arguments[5:13]
    scale, causal, left, right, softcap, interleaved, num_splits = arguments[13:]
    tensors: Any = *arguments[:5], cos, sin, lengths, rows, leftpad, block_table
    settings: Any = scale, causal, (left, right), softcap, interleaved, alibi_slopes, num_splits, True
    return _into(out, flash_attn_with_kvcache(*tensors, *settings))


def _into(out: Tensor | None, results: tuple[Tensor, ...]) -> list[Tensor]:
    return [results[0] if out is None else fill("out", out, results[0]), *results[1:]]
