"""A million tokens, tensors beyond 2³² elements, and a hundred thousand calls."""

import gc
import os
import random
from pathlib import Path

import pytest
import torch
import undivided
from support import assert_means, int32, learning, normal, plain_attention

MILLION = 1_000_003
SAMPLE = 48


def assert_rows_match(q, k, v, grad, out, dq, end, **options):
    """Checks the queries before `end` of a causal pass, and gives the reference's dk and dv from those alone."""
    rows = slice(end - SAMPLE, end)
    first_key = max(0, rows.start - options.get("window", (end,))[0])

    inputs = learning(*(x.double() for x in (q[:, rows], k[:, first_key:end], v[:, first_key:end])))
    exact = plain_attention(*inputs, causal=True, **options)[0]
    exact_dq, *of_keys = torch.autograd.grad(exact, inputs, grad[:, rows].double())
    assert_means(f"out before {end}", out[:, rows], exact)
    assert_means(f"dq before {end}", dq[:, rows], exact_dq)
    return of_keys


@pytest.mark.slow
def test_a_million_tokens(device):
    # In full, that is hours on a CPU.
    options = {"window": (100, 0)} if device == "cpu" else {}
    sizes = {"batch": 1, "queries": MILLION, "keys": MILLION, "heads": 1, "key_heads": 1}
    (q, k, v), grad = learning(*normal(device, **sizes)), normal(device, **sizes)[0]
    out = undivided.attention(q, k, v, causal=True, **options)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad)
    assert all(x.isfinite().all() for x in (out, dq, dk, dv))
    for end in (SAMPLE, 65536 + 20, 777_777, MILLION):
        of_keys = assert_rows_match(q, k, v, grad, out, dq, end, **options)
    # Only the last queries see the last keys.
    for name, ours, exact in zip(("dk", "dv"), (dk, dv), of_keys, strict=True):
        assert_means(name, ours[:, -SAMPLE:], exact[:, -SAMPLE:])


@pytest.mark.slow
def test_a_cache_of_a_million_tokens(device):
    q, k, v = normal(device, batch=1, queries=1, keys=MILLION, heads=2, key_heads=1)
    exact = plain_attention(4 * q, k, v)[0]
    assert_means("out", undivided.attention_cached(4 * q, k, v, int32([MILLION], device)), exact)


def huge(*shape):
    """Beyond 2³² elements."""
    tensor = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    assert tensor.numel() > 2**32
    return tensor


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("path", ["hopper", "mma"])
def test_attention_beyond_32_bit_offsets(path, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_PATH", path)
    v = huge(1, 132_000, 256, 128)
    q = v[:, :1].expand_as(v)
    out, lse = undivided.attention(q, q, v, window=(0, 0), return_lse=True)
    assert torch.equal(out, v)
    dv = undivided.attention_backward(v, q, q, v, out, lse, window=(0, 0), deterministic=True)[2]
    for rows in (slice(0, 100), slice(65_500, 65_600), slice(-1000, None)):
        torch.testing.assert_close(dv[:, rows], v[:, rows])


@pytest.mark.gpu
@pytest.mark.huge
def test_a_cache_beyond_32_bit_offsets():
    cache = huge(263_000, 16, 8, 128)
    q, pages = normal("cuda", batch=1, queries=1, heads=32)[0].repeat(1, 1, 1, 2), [262_999, 0, 131_072, 262_144]
    out = undivided.attention_cached(q, cache, cache, int32([60], "cuda"), pages=int32([pages], "cuda"))
    used = cache[pages].flatten(0, 1)[None, :60]
    assert_means("out", out, plain_attention(q, used, used)[0])


@pytest.mark.gpu
@pytest.mark.huge
def test_products_and_rows_beyond_32_bit_offsets():
    x, rows = huge(66_000, 65_536), [0, 32_767, 32_768, 65_535, 65_536, 65_999]
    narrow, sample = x[:128], x[rows].double()

    def assert_close(ours, exact):
        assert (ours[rows] - exact).abs().max() <= 2**-7 * exact.abs().max()

    assert_close(undivided.linear(x, narrow), sample @ narrow.double().T)
    assert_close(undivided.matmul(x[:, :128], narrow), sample[:, :128] @ narrow.double())
    assert_close(undivided.softmax(x), sample.softmax(-1))
    assert_close(undivided.add(x, x), 2 * sample)


def bytes_in_use(device):
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident + (torch.cuda.memory_allocated() if device == "cuda" else 0)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="skipped without /proc")
def test_changing_shapes_leak_nothing(device):
    dice, x = random.Random(0), torch.randn(3, 40, 2, 64, device=device, dtype=torch.bfloat16)
    ones = int32([1, 1, 1], device)

    def ten_calls():
        batch, queries, keys = dice.randint(1, 3), dice.randint(1, 40), dice.randint(1, 40)
        q, k = x[:batch, :queries], x[:batch, :keys]
        out, lse = undivided.attention(q, k, k, return_lse=True)
        undivided.attention_backward(q, q, k, k, out, lse)
        undivided.attention_cached(q[:, :1], k, k, ones[:batch])
        undivided.linear(q, k[0, :, 0])
        undivided.add(undivided.softmax(q), q)
        undivided.merge([out, out], [lse, lse])
        undivided.attention(*learning(q, k, k)).backward(q)
        with pytest.raises(ValueError, match="head dim"):
            undivided.attention(q, k[..., :8], k)

    # Kernels are compiled, and allocators fill their pools.
    for _ in range(2000):
        ten_calls()
    before = bytes_in_use(device)
    for _ in range(10_000):
        ten_calls()
    # That is 20 bytes a call, less than any allocation.
    assert bytes_in_use(device) - before < 2 << 20
