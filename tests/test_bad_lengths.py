"""Lengths out of range on a GPU: NaN in that sequence alone, and an error from a later call."""

import pytest
import torch
import undivided
from support import int32, normal
from torch.nn.attention.flex_attention import flex_attention

pytestmark = pytest.mark.gpu


def assert_reported(words):
    """The next call raises the error, and the one after it works."""
    torch.cuda.synchronize()
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(ValueError, match=words):
        undivided.softmax(x)
    assert (undivided.softmax(x) == 0.25).all()


def test_patch_does_not_take_the_report_for_a_refusal():
    q, k, v = normal("cuda", batch=1)
    undivided.attention(q, k, v, key_range=(int32([0], "cuda"), int32([9999], "cuda")))
    torch.cuda.synchronize()
    with undivided.patch(), pytest.raises(ValueError, match="in an earlier call"):
        flex_attention(q, q, q)


def serving(queries):
    """Three sequences with two pages of 16 slots each."""
    q, k, v = normal("cuda", batch=3, queries=queries, keys=queries, heads=8, key_heads=1)
    k_cache, v_cache = torch.randn(2, 6, 16, 1, 64, device="cuda").bfloat16()
    angles = torch.randn(30, 8, device="cuda")
    return {
        **{"q": q, "k_cache": k_cache, "v_cache": v_cache, "new_k": k, "new_v": v},
        "lengths": int32([3, 10, 17], "cuda"),
        "rows": int32([0, 1, 2], "cuda"),
        "starts": int32([0, 0, 0], "cuda"),
        "pages": int32([[0, 1], [2, 3], [4, 5]], "cuda"),
        "rotary": undivided.Rotary(angles.cos(), angles.sin()),
    }


@pytest.mark.parametrize("queries", [1, 12])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("lengths", 32, r"lengths\[1\] was 32.*capacity"),
        ("lengths", 2**31 - 1, r"lengths\[1\]"),
        ("rows", 3, r"rows\[1\] was 3"),
        ("starts", 31, r"starts\[1\] was 31"),
        ("pages", 6, "pages for sequence 1 was 6"),
        ("pages", -1, "pages for sequence 1 was -1"),
        ("position", 31, "sequence 1 was 30.*rotary"),
    ],
)
def test_a_bad_sequence_of_a_cache(queries, name, value, words):
    call = serving(queries)
    expected = undivided.attention_cached(**call)
    if name == "position":
        name, value = "lengths", value - queries
    call[name][1] = value
    out, lse = undivided.attention_cached(**call, return_lse=True)
    assert out[1].isnan().all() and lse[1].isnan().all()
    torch.testing.assert_close(out[::2], expected[::2], rtol=0.01, atol=0.01)
    assert_reported(words)


@pytest.mark.parametrize("name", ["lengths", "rows"])
def test_a_negative_length_or_row_is_padding(name):
    call = serving(1)
    call[name][1], before = -1, call["k_cache"][2:4].clone()
    assert (undivided.attention_cached(**call)[1] == 0).all() and torch.equal(call["k_cache"][2:4], before)
    assert undivided.attention_cached(**call).isfinite().all()


@pytest.mark.parametrize(
    ("offsets", "spoiled"),
    [([0, 4, 8, 99], (8, 12)), ([0, 4, 99, 8, 12], (4, 8)), ([0, 4, -3, 8, 12], (4, 8)), ([0, 2, 8, 6, 12], (2, 12))],
)
def test_bad_offsets(offsets, spoiled):
    q, k, v = (x[0] for x in normal("cuda", batch=1, queries=12, keys=12))
    expected = undivided.attention_varlen(q, k, v, *[int32(offsets[:2], "cuda")] * 2)[: offsets[1]]
    out = undivided.attention_varlen(q, k, v, *[int32(offsets, "cuda")] * 2)
    assert out.isnan().flatten(1).all(1).tolist() == [token in range(*spoiled) for token in range(12)]
    assert torch.equal(out[: offsets[1]], expected) and out[spoiled[1] :].isfinite().all()
    assert_reported("cu_seqlens_q")


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize(("start", "end"), [(0, 3001), (9, 8), (-1, 8)])
def test_a_bad_key_range(queries, start, end):
    key_range = int32([0, start], "cuda"), int32([50, end], "cuda")
    out = undivided.attention(*normal("cuda", queries=queries, keys=3000), key_range=key_range)
    assert out[0].isfinite().all() and out[1].isnan().all()
    assert_reported(r"key_range\[1\]")


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="needs torch 2.9")
def test_a_patched_operator_does_not_swallow_the_report():
    q, k, v = normal("cuda", queries=8, keys=8)
    undivided.attention(q, k, v, key_range=(int32([0, 9], "cuda"), int32([8, 8], "cuda")))
    torch.cuda.synchronize()
    with undivided.patch(), pytest.raises(ValueError, match=r"key_range\[1\]"):
        torch.ops.aten._scaled_dot_product_flash_attention(q, q, q)


def test_a_replayed_graph_reports_after_other_captures():
    call, graphs = serving(1), [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    with torch.cuda.graph(graphs[0]):
        out = undivided.attention_cached(**call)
    call["lengths"][2] = 32
    graphs[0].replay()
    assert out[2].isnan().all() and out[:2].isfinite().all()
    with torch.cuda.graph(graphs[1]):
        undivided.attention_cached(**call)
    assert_reported(r"lengths\[2\]")
