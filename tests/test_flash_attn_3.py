"""What FlashAttention-3's interface has beyond version 2's."""

import pytest
import torch
from support import assert_near, counting, int32, normal, plain_attention, rows
from tracing import step
from undivided import Rotary, apply_rotary
from undivided.flash_attn import hopper


def test_packed_heads_and_combining():
    q, k, v = normal("cpu", torch.float32, key_heads=2)
    out, lse = hopper.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), 0.2, num_heads_q=4, return_attn_probs=True)
    assert_near(out, plain_attention(q, k, v, scale=0.2)[0])
    halves = [
        hopper.flash_attn_func(q, k[:, s], v[:, s], 0.2, return_attn_probs=True) for s in (slice(9), slice(9, 70))
    ]
    outs, lses = map(torch.stack, zip(*halves, strict=True))
    torch.testing.assert_close(hopper.flash_attn_combine(outs, lses.transpose(2, 3)), (out, lse.transpose(1, 2)))


def test_hints_about_speed_and_descales_of_16_bits_change_nothing(device):
    inputs, lengths = counting(device), int32([4], device)
    hints = {"num_splits": 2, "pack_gqa": False, "sm_margin": 8, "v_descale": torch.full((1, 1), 2.0, device=device)}
    schedule = hopper.get_scheduler_metadata(1, 4, 4, 1, 1, 64, lengths, page_size=None, causal=False)
    assert rows(hopper.flash_attn_func(*inputs, **hints)) == [1.5] * 4
    assert rows(hopper.flash_attn_varlen_func(*inputs, None, None, 4, 4, **hints)) == [1.5] * 4
    assert rows(hopper.flash_attn_with_kvcache(*inputs, scheduler_metadata=schedule, **hints)) == [1.5] * 4
    assert rows(hopper.flash_attn_func(*(x.to(torch.float8_e4m3fn) for x in inputs), **hints)) == [3.0] * 4


def test_outputs_are_contiguous():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in normal("cpu"))
    offsets = int32([0, 70], "cpu")
    outs = [
        hopper.flash_attn_func(q, k, v),
        hopper.flash_attn_func(q, k, v, return_attn_probs=True)[0],
        hopper.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 70, 70),
        hopper.flash_attn_with_kvcache(q, k, v),
        hopper._flash_attn_forward(q, k, v)[0],
    ]
    assert all(out.is_contiguous() for out in outs)


@pytest.mark.parametrize("packed", ["neither", "queries", "keys", "both"])
def test_each_side_may_be_packed_or_padded(device, dtype, packed):
    q, k, v = normal(device, dtype, queries=6, keys=9, key_heads=2)
    used, offsets = int32([9, 7], device), [None, None]
    key_range = torch.zeros_like(used), used
    expected = step(lambda *x: plain_attention(*x, causal=True, key_range=key_range)[0], [q.double(), k, v])
    lse = plain_attention(q, k, v, causal=True, key_range=key_range)[1]
    if packed in ("queries", "both"):
        q, offsets[0], lse = q.flatten(0, 1), int32([0, 6, 12], device), lse.transpose(0, 1).flatten(1)
    if packed in ("keys", "both"):
        k, v, offsets[1] = k.flatten(0, 1), v.flatten(0, 1), int32([0, 9, 18], device)
    found = step(lambda *x: hopper.flash_attn_varlen_func(*x, *offsets, 6, 9, seqused_k=used, causal=True), [q, k, v])
    assert found[0].shape == q.shape

    named = {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    out, own_lse, *_ = hopper._flash_attn_forward(q, k, v, seqused_k=used, causal=True, **named)
    filled = {f"d{name}": torch.full_like(x, torch.nan) for name, x in zip("qkv", (q, k, v), strict=True)}
    hopper._flash_attn_backward(out.cos(), q, k, v, out, own_lse, sequed_k=used, is_causal=True, **named, **filled)
    assert_near(own_lse.to(dtype), lse)
    for ours, exact in zip([*found, out, *filled.values()], expected * 2, strict=True):
        assert_near(ours.view(exact.shape), exact)


def test_qv_adds_its_product_with_the_values(device, dtype):
    q, k, v = normal(device, dtype, queries=2, keys=40, key_heads=1, value_dim=256)
    qv = torch.randn(2, 2, 4, 256).to(q)
    scale = (64 + 256) ** -0.5
    bias = torch.einsum("bqhd,bkd->bhqk", qv.double(), v[:, :, 0].double()) * scale
    expected = plain_attention(q, k, v, bias=bias, scale=scale, causal=True)[0]
    assert_near(hopper.flash_attn_func(q, k, v, qv=qv, causal=True), expected)
    cache = torch.cat([v, k], -1)
    cache[:, 38:] = torch.nan
    caches, new = (cache[..., 256:], cache[..., :256]), (k[:, 38:], v[:, 38:])
    assert_near(hopper.flash_attn_with_kvcache(q, *caches, *new, qv, cache_seqlens=38, causal=True), expected)
    pages = int32([[0], [1]], device)
    assert_near(hopper._flash_attn_forward(q, *caches, qv=qv, page_table=pages, causal=True)[0], expected)


@pytest.mark.parametrize("layout", ["one cache", "two caches"])
@pytest.mark.parametrize(("causal", "is_packed"), [(True, False), (False, False), (True, True)])
def test_qv_over_a_cache_with_rope(device, dtype, unwarned, recwarn, layout, causal, is_packed):
    q, k, v = normal(device, dtype, queries=2, keys=40, key_heads=1, value_dim=256)
    qv, lengths, angles = torch.randn(2, 2, 4, 256).to(q), int32([38, 11], device), torch.randn(40, 16, device=device)
    rotary, rows = Rotary(angles.cos(), angles.sin(), True), torch.arange(2, device=device)[:, None]
    slots = lengths[:, None] + torch.arange(2, device=device)
    new = k[rows, slots], v[rows, slots]
    k[rows, slots] = apply_rotary(new[0], rotary, positions=slots)
    turned = apply_rotary(q, rotary, positions=slots if causal else slots[:, :1].expand(2, 2))
    in_use = torch.zeros_like(lengths), lengths + 2
    expected = plain_attention(torch.cat([turned, qv], -1), torch.cat([k, v], -1), v, causal=causal, key_range=in_use)

    cache = torch.cat([v, k], -1)
    cache[rows, slots] = torch.nan
    caches = [x.clone() if layout == "two caches" else x for x in (cache[..., 256:], cache[..., :256])]
    tokens, offsets = [x.flatten(0, 1) if is_packed else x for x in (q, *new, qv)], int32([0, 2, 4], device)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets} if is_packed else {}
    found = hopper.flash_attn_with_kvcache(
        tokens[0], *caches, *tokens[1:], rotary.cos, rotary.sin, lengths, causal=causal, **options
    )
    assert_near(found.view(expected[0].shape), expected[0])
    assert torch.equal(caches[0], k) and torch.equal(caches[1], v)
    assert ["copy" in str(warning.message) for warning in recwarn] == [True] * (layout == "two caches")


@pytest.mark.parametrize(("causal", "window"), [(True, (-1, -1)), (False, (-1, -1)), (False, (3, 1))])
def test_a_query_sees_only_its_chunk(device, dtype, causal, window):
    q, k, v = normal(device, dtype, queries=20, keys=45, key_heads=2)
    options = {"attention_chunk": 8, "causal": causal, "window_size": window}

    def plain(q, k, v, lengths):
        own = lengths.view(2, 1, 1, 1) - 20 + torch.arange(20, device=device)[:, None]
        mask, key_range = own // 8 == torch.arange(45, device=device) // 8, (torch.zeros_like(lengths), lengths)
        return plain_attention(q, k, v, mask=mask, key_range=key_range, causal=causal, window=window)[0]

    def varlen(q, k, v, lengths):
        return hopper.flash_attn_varlen_func(q, k, v, None, None, 20, 45, seqused_k=lengths, **options)

    # The second sequence has fewer keys than queries.
    whole, ragged = int32([45, 45], device), int32([42, 17], device)
    for ours, lengths in (lambda *x: hopper.flash_attn_func(*x[:3], **options), whole), (varlen, ragged):
        found = step(lambda *x, ours=ours, lengths=lengths: ours(*x, lengths), [q, k, v])
        expected = step(lambda *x, lengths=lengths: plain(*x, lengths), [q.double(), k, v])
        for pair in zip(found, expected, strict=True):
            assert_near(*pair)
    assert_near(hopper.flash_attn_with_kvcache(q, k, v, cache_seqlens=ragged, **options), expected[0])
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    found = hopper._flash_attn_forward(q, k, v, attention_chunk=8, causal=causal, **sides)[0]
    assert_near(found, plain(q, k, v, whole))
