"""Sums of millions of terms of one sign, which sink in the tensor cores' accumulators unless they are flushed."""

import pytest
import torch
import undivided
from support import int32

pytestmark = pytest.mark.gpu
TERMS, MOST_DRIFT = 1 << 22, 0.0015


@pytest.fixture(params=["", "mma"], autouse=True)
def path(request, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_PATH", request.param)


def of_mean_two(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) + 2


def assert_no_drift(found, exact):
    """The mean over many elements, so that their own roundings cancel."""
    assert (found.double() / exact).mean().item() == pytest.approx(1, abs=MOST_DRIFT)


@pytest.mark.parametrize("how", ["inference", "training", "decode", "prefill", "batch_invariant"])
def test_the_output(how):
    # The columns' means differ, or they would all round the same way.
    v = of_mean_two(1, TERMS, 1, 64) * torch.linspace(1, 2, 64, device="cuda").bfloat16()
    q = v.new_zeros(1, 1 if how == "decode" else 16384, 1, 64).requires_grad_(how == "training")
    if how in ("inference", "training"):
        out = undivided.attention(q, v, v)
    else:
        out = undivided.attention_cached(q, v, v, int32([TERMS], "cuda"), batch_invariant=how == "batch_invariant")
    assert_no_drift(out, v.mean(1, keepdim=True, dtype=torch.float64))


@pytest.mark.parametrize(("queries", "window"), [(64, None), (24, None), (24, (70_000, 0))])
def test_flushes_keep_batch_invariance(queries, window):
    """Neither the cache's capacity nor a neighbour's queries may move them."""
    q, (k, v) = of_mean_two(queries + 300, 64, 64) / 16, of_mean_two(2, 1, 140_000, 64, 64)
    options = {"causal": True, "window": window, "batch_invariant": True}
    for length in 20_000, 100_000:
        alone = undivided.attention_cached(
            q[None, :queries], k[:, :length], v[:, :length], int32([length], "cuda"), **options
        )
        lengths, rows, offsets = (int32(x, "cuda") for x in ([length, 300], [0, 0], [0, queries, queries + 300]))
        together = undivided.attention_cached(q, k, v, lengths, rows=rows, cu_seqlens_q=offsets, **options)
        assert torch.equal(alone[0], together[:queries])


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_gradients_of_keys_and_values(deterministic):
    keys = 128 * 132
    q, grad = of_mean_two(2, 1, TERMS, 1, 64) * torch.linspace(1, 2, 64, device="cuda").bfloat16()
    k, v = q.new_zeros(2, 1, keys, 1, 64)
    v[:, ::2], v[:, 1::2] = 1, -1
    out, lse = undivided.attention(q, k, v, return_lse=True)
    _, dk, dv = undivided.attention_backward(grad, q, k, v, out, lse, deterministic=deterministic)
    # Every probability is 1 / keys, which the kernels round, and every output is 0.
    rounded = torch.tensor(1 / keys).bfloat16().item()
    assert_no_drift(dv, grad.sum(1, keepdim=True, dtype=torch.float64) * rounded)
    assert_no_drift(dk, (grad.double().sum(-1, keepdim=True) * q).sum(1, keepdim=True) * v / keys / 8)


@pytest.mark.parametrize(("size", "depth"), [(64, TERMS), (2048, 1 << 20)])
def test_a_deep_product(size, depth):
    x = of_mean_two(size, depth).mul_(torch.linspace(1, 2, size, device="cuda").bfloat16()[:, None])
    assert_no_drift(undivided.linear(x, x)[:64, :64], x[:64].double() @ x[:64].double().T)
