"""FlexAttention's meaning in plain torch, and the functions that people write for it."""

import math

import torch
from support import INF, assert_means
from torch.nn.attention.flex_attention import and_masks, or_masks


def grid(batch, heads, queries, keys, device, first_query=0):
    """The four indices, which broadcast to the scores' shape."""
    b, h, i, j = (torch.arange(size, device=device) for size in (batch, heads, queries, keys))
    return b.view(-1, 1, 1, 1), h.view(-1, 1, 1), i.view(-1, 1) + first_query, j


def plain_flex(q, k, v, score_mod=None, mask_mod=None, scale=None, first_query=0):
    """(out, lse) in float64, with each function applied to whole tensors."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    indices = grid(*scores.shape, q.device, first_query)
    seen = torch.ones_like(scores, dtype=torch.bool) & (True if mask_mod is None else mask_mod(*indices))
    if score_mod is not None:
        scores = torch.as_tensor(score_mod(scores, *indices)).double().expand(scores.shape)
    scores = scores.masked_fill(~seen, -INF)
    empty = (scores == -INF).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    return scores.softmax(-1).masked_fill(empty, 0) @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], -INF)


def inputs(device, dtype=torch.float32, batch=2, heads=4, kv_heads=2, queries=150, keys=150, dim=32):
    shapes = (batch, heads, queries, dim), (batch, kv_heads, keys, dim), (batch, kv_heads, keys, dim)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_passes(ours, plain, leaves):
    """Both give (out, lse). Those and the gradients of `leaves` must agree."""
    found, exact = ours(), plain()
    grads = [torch.randn_like(x) for x in found]
    of_found, of_exact = (
        torch.autograd.grad(
            results, leaves, [g.to(x.dtype) for g, x in zip(grads, results, strict=True)], allow_unused=True
        )
        for results in (found, exact)
    )
    for at, (x, y) in enumerate(zip((*found, *of_found), (*exact, *of_exact), strict=True)):
        assert_means(f"result {at}", x, torch.zeros_like(x) if y is None else y, leaves[0].dtype)


def t5_bucket(distance, buckets=32, farthest=128):
    half, exact = buckets // 2, buckets // 4
    size = distance.abs()
    large = exact + (torch.log(size.float() / exact) / math.log(farthest / exact) * (half - exact)).to(torch.long)
    large = torch.min(large, torch.full_like(large, half - 1))
    return (distance > 0).to(torch.long) * half + torch.where(size < exact, size, large)


def score_mods(device, length=150, heads=4):
    """By name: a function, and the tensors that it learns."""

    def learned(*shape):
        return torch.randn(shape, device=device).requires_grad_()

    slopes, positions = torch.rand(heads, device=device), torch.randint(-(2**40), 2**40, (length,), device=device)
    table, buckets, dense = learned(heads, 2 * length - 1), learned(32, heads), learned(length + 3, heads, length)
    temperature, gates, wrapped = learned(heads), learned(2, length), learned(2 * length)
    return {
        "softcap": (lambda s, b, h, i, j: 3.0 * torch.tanh(s / 3.0), []),
        "alibi": (lambda s, b, h, i, j: s + torch.exp2(-((h + 1) * 8.0 / heads)) * (j - i), []),
        "distance": (lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(), []),
        "table": (lambda s, b, h, i, j: s + table[h, i - j + length - 1], [table]),
        "negative indices": (lambda s, b, h, i, j: s + wrapped[i - j] - wrapped[j], [wrapped]),
        "t5": (lambda s, b, h, i, j: s + buckets[t5_bucket(j - i), h], [buckets]),
        "bias": (lambda s, b, h, i, j: dense[j, h, i] + s * 0.5, [dense]),
        "temperature": (lambda s, b, h, i, j: s * temperature[h].sigmoid() + gates[b, j], [temperature, gates]),
        "hiding": (lambda s, b, h, i, j: torch.where((i + j) % 3 == 0, -INF, s), []),
        "long": (lambda s, b, h, i, j: s + (positions[i] - positions[j]) // 1_000_003 % 5 + (i << 33) // 3 % 2, []),
    }


def mask_mods(device, length=150):
    documents = torch.randint(4, (2, length), device=device).sort().values
    prefixes, width = torch.tensor([17, 90], device=device, dtype=torch.int32), 13

    def causal(b, h, i, j):
        return i >= j

    def neighbourhood(b, h, i, j):
        x, y = (i // width).clamp(2, 9), (i % width).clamp(2, width - 3)
        return ((x - j // width).abs() <= 2) & ((y - j % width).abs() <= 2)

    return {
        "causal": causal,
        "prefix": lambda b, h, i, j: (j < prefixes[b]) | (i >= j),
        "window": lambda b, h, i, j: (i >= j) & (i - j <= 20 + 30 * h),
        "documents": lambda b, h, i, j: documents[b, i] == documents[b, j],
        "neighbourhood": neighbourhood,
        "combined": or_masks(and_masks(causal, lambda b, h, i, j: j % 7 != 3), lambda b, h, i, j: j == 149 - i),
        "empty rows": lambda b, h, i, j: (i > 70) & (j < i - 100),
    }
