"""FlashAttention's forward pass in Triton, as a kernel for the lab.

    undivided bench regression hub --kernel examples/triton_attention.py:attention

The lab calls it as it calls `undivided.attention`, and skips the workloads that it does not take: packed ones, since
it has no `cu_seqlens_q`, and backward passes. Without a GPU, Triton's interpreter runs it: the verdict holds, but the
time says nothing, and only small workloads are practical.
"""

import math
import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Triton reads that variable when it is imported.
import triton
import triton.language as tl

QUERY_TILE, KEY_TILE = 128, 64


@triton.jit
def places(start, strides, batch, head, tokens, DIM: tl.constexpr):
    """Of some tokens of one head."""
    start += batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    return start + tokens[:, None].to(tl.int64) * strides[1] + tl.arange(0, DIM)[None, :] * strides[3]


@triton.jit
def attend(
    q, k, v, out, q_strides, k_strides, v_strides, out_strides, group, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    tile, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    queries = tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
    own_q = tl.load(places(q, q_strides, batch, head, queries, DIM), queries[:, None] < QUERIES, 0.0)
    # The last query lies at the last key.
    diagonal = queries[:, None] + KEYS - QUERIES

    largest = tl.full((QUERY_TILE,), float("-inf"), tl.float32)
    total = tl.zeros((QUERY_TILE,), tl.float32)
    accumulator = tl.zeros((QUERY_TILE, DIM), tl.float32)
    for start in range(0, KEYS, KEY_TILE):
        # A test in place of a shorter loop, whose bound Triton's interpreter does not take with NumPy 2.4.
        if not CAUSAL or start < (tile + 1) * QUERY_TILE + KEYS - QUERIES:
            keys = start + tl.arange(0, KEY_TILE)
            own_k = tl.load(places(k, k_strides, batch, head // group, keys, DIM), keys[:, None] < KEYS, 0.0)
            own_v = tl.load(places(v, v_strides, batch, head // group, keys, DIM), keys[:, None] < KEYS, 0.0)
            seen = keys[None, :] < KEYS
            if CAUSAL:
                seen = seen & (keys[None, :] <= diagonal)
            scores = tl.where(seen, tl.dot(own_q, tl.trans(own_k)) * scale, float("-inf"))

            new_largest = tl.maximum(largest, tl.max(scores, 1))
            probabilities = tl.exp2(scores - new_largest[:, None])
            rescale = tl.exp2(largest - new_largest)
            total = total * rescale + tl.sum(probabilities, 1)
            accumulator = accumulator * rescale[:, None] + tl.dot(probabilities.to(own_v.dtype), own_v)
            largest = new_largest
    result = (accumulator / total[:, None]).to(own_q.dtype)
    tl.store(places(out, out_strides, batch, head, queries, DIM), result, queries[:, None] < QUERIES)


def attention(q, k, v, *, causal=False, layout="bshd"):
    dim = q.shape[-1]
    if q.dtype == torch.float32 or dim not in (16, 32, 64, 128) or v.shape[-1] != dim:
        raise NotImplementedError("it takes 16-bit heads of one dim, a power of two up to 128")
    out = torch.empty_like(q)
    tensors = [x if layout == "bshd" else x.transpose(1, 2) for x in (q, k, v, out)]
    (batch, queries, heads, _), (_, keys, kv_heads, _) = tensors[0].shape, tensors[1].shape
    if causal and queries > keys:
        raise NotImplementedError("every query must see a key")
    grid, scale = (triton.cdiv(queries, QUERY_TILE), heads, batch), math.log2(math.e) / math.sqrt(dim)
    strides, sizes = [x.stride() for x in tensors], (queries, keys, dim, causal, QUERY_TILE, KEY_TILE)
    attend[grid](*tensors, *strides, heads // kv_heads, scale, *sizes, num_warps=8)
    return out
