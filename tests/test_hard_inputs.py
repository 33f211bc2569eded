"""Inputs that attention libraries are known to get wrong, through Python."""

import math

import pytest
import torch
import undivided
from support import INF, counting, int32, learning, normal, rows


def test_a_wholly_masked_row(device):
    q, k, v = learning(*counting(device))
    mask = torch.ones(4, 4, dtype=torch.bool, device=device)
    mask[2] = False
    out, lse = undivided.attention(q, k + 1, v, mask=mask, return_lse=True)
    out.sum().backward()
    assert rows(out) == [1.5, 1.5, 0, 1.5]
    assert lse[0, 0, 2] == -INF
    assert not q.grad[0, 2].any()


def test_a_finite_bias_hides_nothing(device):
    q, k, v = learning(*counting(device))
    out = undivided.attention(q, k, v, bias=torch.full((4, 4), torch.finfo(torch.float32).min, device=device))
    out.sum().backward()
    assert (rows(out), rows(v.grad)) == ([1.5] * 4, [1] * 4)


def test_huge_scores_keep_their_row_sum(device):
    q, k, v = learning(*counting(device))
    out = undivided.attention(q + 2**17, k + 2**17, v)
    out.sum().backward()
    assert (rows(out), rows(v.grad)) == ([1.5] * 4, [1] * 4)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "expected"),
    [
        (5, 2, {"causal": True}, [0, 0, 0, 0, 0.5]),
        (2, 5, {"causal": True}, [1.5, 2]),
        (2, 5, {"causal": "top_left"}, [0, 0.5]),
        (4, 4, {"causal": True, "scale": 0}, [0, 0.5, 1, 1.5]),
        (4, 4, {"window": (1, 0)}, [0, 0.5, 1.5, 2.5]),
        (4, 4, {"window": [0, 0]}, [0, 1, 2, 3]),
        (4, 4, {"window": (None, -1)}, [1.5] * 4),
    ],
    ids=str,
)
def test_geometry(device, queries, keys, options, expected):
    assert rows(undivided.attention(*counting(device, queries, keys), **options)) == expected


def test_nan_outside_every_sequence_is_not_felt(device):
    q, k, v = (x[0] for x in counting(device, 8, 8))
    q[5:] = k[5:] = v[5:] = math.nan
    q, k, v = learning(q, k, v)
    offsets = int32([0, 5], device)
    out = undivided.attention_varlen(q, k, v, offsets, offsets, max_seqlen_q=torch.tensor(5), max_seqlen_k=5)
    out.sum().backward()
    assert rows(out) == [2] * 5 + [0] * 3
    assert rows(v.grad) == pytest.approx([1] * 5 + [0] * 3, abs=0.01)
    assert not q.grad.any() and not k.grad.any()


@pytest.mark.parametrize("offsets", [[0, 8, 16], [0, 6, 4, 8]], ids=str)
def test_bad_offsets_are_named(device, offsets, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_CHECK", "1")
    offsets = int32(offsets, device).repeat_interleave(2)[::2]
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[2\]"):
        undivided.attention_varlen(*(x[0] for x in counting(device, 8, 8)), offsets, offsets)


def test_the_lse_alone_is_differentiable(device):
    q, k, v = learning(*counting(device))
    undivided.attention(q, k + 1, v, return_lse=True)[1].sum().backward()
    assert rows(q.grad) == [0.125] * 4


def test_only_the_bias_needs_a_gradient(device):
    bias = torch.zeros(4, device=device, requires_grad=True)
    undivided.attention(*counting(device, 1, 4), bias=bias).sum().backward()
    assert bias.grad.tolist() == pytest.approx([-24, -8, 8, 24])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_empty_inputs(device, batch, queries, keys, causal):
    q, k, v = inputs = learning(*normal(device, batch=batch, queries=queries, keys=keys))
    out, lse = undivided.attention(q, k, v, causal=causal, return_lse=True)
    out.sum().backward()
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full((batch, 4, queries), -INF, device=device))
    assert all(torch.equal(x.grad, torch.zeros_like(x)) for x in inputs)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
@pytest.mark.gpu
def test_more_than_a_grid_axis_holds(batch, heads):
    q, k, v = learning(*counting("cuda", batch=batch, heads=heads))
    out = undivided.attention(q, k, v)
    out.sum().backward()
    assert (out == 1.5).all() and (v.grad == 1).all()


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("path", ["hopper", "mma"])
def test_a_bias_beyond_32_bit_offsets(path, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_PATH", path)
    q, k, v = normal("cuda", batch=1, queries=66000, keys=66000, heads=1, key_heads=1)
    bias = torch.full((66000, 66000), -INF, device="cuda", dtype=torch.bfloat16).fill_diagonal_(0)
    torch.testing.assert_close(undivided.attention(q, k, v, bias=bias), v)


@pytest.mark.gpu
@pytest.mark.huge
def test_inputs_beyond_32_bit_offsets():
    v = torch.randn(1, 66000, 256, 128, device="cuda", dtype=torch.bfloat16)
    q = torch.zeros_like(v)
    assert torch.equal(undivided.attention(q, q, v, window=(0, 0)), v)
