"""Attention over a cache, and merging."""

import math

import numpy as np
import pytest
import torch
import undivided
from support import INF, assert_means, counting, int32, normal, plain_attention, rows, under_the_rule
from undivided import Rotary, attention_cached, merge


def assert_like_plain(found, q, k, v, **options):
    for name, *results in zip(("out", "lse"), found, plain_attention(q, k, v, **options), strict=True):
        assert_means(name, *results)


def in_pages(caches, size):
    """Contiguous caches as shuffled pages, and their table."""
    batch, capacity = caches[0].shape[:2]
    table = torch.randperm(batch * capacity // size, device=caches[0].device)
    return [x.reshape(-1, size, *x.shape[2:])[table.argsort()] for x in caches], table.view(batch, -1).int()


def rotated(x, positions, rotary):
    """As a product of complex numbers."""
    turns = torch.complex(rotary.cos[positions].double(), rotary.sin[positions].double())[:, :, None]
    pairs, x = turns.shape[-1], x.clone()
    first, second = (slice(0, pairs), slice(pairs, 2 * pairs))
    if rotary.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    turned = torch.complex(x[..., first].double(), x[..., second].double()) * turns
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("page_size", [None, 1, 16])
@pytest.mark.parametrize("feature", ["causal", "window", "softcap", "alibi", "sinks"])
def test_it_is_attention_over_the_keys_in_use(device, page_size, feature):
    q, k, v = normal(device, batch=3, queries=3, keys=1280, heads=8, key_heads=2)
    starts, lengths = int32([0, 17, 4], device), int32([1280, 300, 6], device)
    of_heads = torch.rand(8, device=device) / 8
    options = {"causal": True, feature: {"causal": True, "window": (90, 0), "softcap": 2.0}.get(feature, of_heads)}
    slot = torch.arange(1280, device=device)
    unused = ((slot < starts[:, None]) | (slot >= lengths[:, None]))[..., None, None]
    caches, pages = [x.masked_fill(unused, math.nan) for x in (k, v)], None
    if page_size:
        caches, pages = in_pages(caches, page_size)
    found = attention_cached(q, *caches, lengths, pages=pages, starts=starts, return_lse=True, **options)
    assert_like_plain(found, q, k, v, key_range=(starts, lengths), **options)


@pytest.mark.parametrize(("dim", "pairs", "interleaved"), [(64, 32, False), (64, 16, True), (46, 9, False)])
def test_new_keys_are_rotated_and_appended_in_place(device, dim, pairs, interleaved):
    q, new_k, new_v = normal(device, queries=3, keys=3, key_heads=2, dim=dim, value_dim=dim)
    _, k, v = normal(device, batch=3, keys=40, key_heads=2, dim=dim, value_dim=dim)
    lengths, picked, angles = int32([37, 5], device), int32([2, 0], device), torch.randn(40, pairs, device=device)
    rotary = Rotary(angles.cos().bfloat16(), angles.sin().bfloat16(), interleaved)
    slots = lengths[:, None] + torch.arange(3, device=device)
    right_k, right_v = k.clone(), v.clone()
    right_k[picked[:, None], slots], right_v[picked[:, None], slots] = rotated(new_k, slots, rotary), new_v
    options = {"rows": picked, "new_k": new_k, "new_v": new_v, "rotary": rotary}
    found = attention_cached(q, k, v, lengths, causal=True, return_lse=True, **options)
    assert torch.equal(k, right_k) and torch.equal(v, right_v) and lengths.tolist() == [37, 5]
    in_use = (torch.zeros_like(lengths), lengths + 3)
    assert_like_plain(found, rotated(q, slots, rotary), k[picked], v[picked], key_range=in_use, causal=True)


def test_a_ragged_batch_equals_its_sequences_alone_bit_for_bit(device):
    _, k, v = normal(device, batch=64, keys=5000, key_heads=1)
    counts = [1, 70, 0, 4] + [1] * 60
    lengths, offsets = int32([5000, *range(70, 4480, 70)], device), [0, *np.cumsum(counts)]
    q, options = torch.randn(offsets[-1], 4, 64, device=device).bfloat16(), {"causal": True, "batch_invariant": True}
    together = attention_cached(q, k, v, lengths, cu_seqlens_q=int32(offsets, device), **options)
    for at in (0, 1, 3, 63):
        own, tokens = slice(at, at + 1), slice(offsets[at], offsets[at + 1])
        assert torch.equal(
            attention_cached(q[None, tokens], k[own], v[own], lengths[own], **options)[0], together[tokens]
        )


def test_latent_values_are_a_view_of_the_keys(device):
    q, cache, _ = normal(device, queries=1, keys=200, heads=16, key_heads=1, dim=576)
    lengths, new = int32([199, 64], device), torch.randn_like(cache[:, :1])
    found = attention_cached(q, cache, cache[..., :512], lengths, new_k=new, return_lse=True)
    assert torch.equal(cache[[0, 1], [199, 64]], new[:, 0])
    assert_like_plain(found, q, cache, cache[..., :512], key_range=(torch.zeros_like(lengths), lengths + 1))


def test_an_empty_cache_and_the_tail_of_a_table(device):
    q, k, v = counting(device, 1, 32)
    out, lse = attention_cached(q, k, v, int32([0], device), return_lse=True)
    assert rows(out) == [0] and lse.item() == -INF
    k, v, pages = k.view(2, 16, 1, 64), v.view(2, 16, 1, 64), int32([[0, 1, -1, 9999]], device)
    assert rows(attention_cached(q, k, v, int32([17], device), pages=pages)) == [8]


@pytest.mark.parametrize(
    ("length", "integers", "words"),
    [
        (32, {}, "capacity of 32"),
        (-1, {}, r"lengths\[0\] .* got -1"),
        (16, {"pages": [[0, 2]]}, r"pages\[0, 1\] .* 2 pages, got 2"),
        (5, {"rows": [1]}, r"rows\[0\] .* got 1"),
        (5, {"starts": [7]}, r"starts\[0\] .* got 7"),
        (20, {}, "rotary .* got 20 positions"),
    ],
)
def test_bad_integers_are_named_before_anything_is_written(device, monkeypatch, length, integers, words):
    monkeypatch.setenv("UNDIVIDED_CHECK", "1")
    (k, v), new = torch.zeros(2, 2, 16, 1, 64, device=device), torch.ones(1, 1, 1, 64, device=device)
    integers = {name: int32(values, device) for name, values in {"pages": [[0, 1]], **integers}.items()}
    rotary = Rotary(*torch.ones(2, 20, 8, device=device))
    with pytest.raises(ValueError, match=words):
        attention_cached(new, k, v, int32([length], device), new_k=new, new_v=new, rotary=rotary, **integers)
    assert not k.any() and not v.any()


def test_bad_arguments_are_named():
    q, k, v = normal("cpu", queries=1)
    good = {"q": q, "k_cache": k, "v_cache": v, "lengths": int32([3, 4], "cpu")}
    appending, table = {"new_k": q, "new_v": q}, torch.ones(70, 8)
    for changes, error, words in [
        ({"lengths": torch.tensor([3, 4])}, TypeError, "lengths to be int32, got int64"),
        ({"lengths": 3}, TypeError, "expected lengths .* got int"),
        ({"lengths": int32([3], "cpu")}, ValueError, r"lengths of shape \[2\], got \[1\]"),
        ({"k_cache": k.float()}, TypeError, "k_cache to be bfloat16 like q, got float32"),
        ({"v_cache": v[:, :9]}, ValueError, "v_cache of k_cache's shape"),
        ({"k_cache": k[:1], "v_cache": v[:1]}, ValueError, "k_cache to have a row .* got 1 rows"),
        ({"pages": int32([0, 1], "cpu")}, ValueError, r"pages .* got shape \[2\]"),
        ({"new_k": q}, ValueError, "without new_v"),
        ({"new_k": q[:, :, :2], "new_v": q}, ValueError, r"new_k of shape \[2, 1, 4, 64\], got"),
        ({**appending, "k_cache": k[:1].expand_as(k)}, ValueError, "share memory"),
        ({**appending, "k_cache": k[:, 1:], "v_cache": k[:, :-1]}, ValueError, "share memory"),
        ({"rotary": (table, table)}, TypeError, "Rotary"),
        ({"rotary": Rotary(torch.ones(70, 64), torch.ones(70, 64))}, ValueError, "1 to 32 pairs"),
        ({"cu_seqlens_q": int32([0, 1, 2], "cpu")}, ValueError, r"\(tokens, heads, dim\)"),
    ]:
        with pytest.raises(error, match=words):
            attention_cached(**good | changes)


def test_numpy_caches_are_written_where_they_lie():
    (k, v), new, lengths = np.zeros((2, 1, 4, 1, 8), "f2"), np.ones((1, 1, 1, 8), "f2"), np.array([1], "i4")
    out = attention_cached(0 * new, k, v, lengths, new_k=new, new_v=3 * new)
    assert isinstance(out, np.ndarray) and (out == 1.5).all() and v[0, :, 0, 0].tolist() == [0, 3, 0, 0]
    with pytest.raises(ValueError, match=r"expected k_cache to be writable in place"):
        attention_cached(new, k.astype(">f2"), v, lengths, new_k=new, new_v=new)
    v.flags.writeable = False
    with pytest.raises(ValueError, match="expected v_cache to be writable"):
        attention_cached(new, k, v, lengths, new_k=new, new_v=new)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("trained", ["q", "new_k", "new_v"])
def test_a_compiled_append_refuses_gradients_only_when_they_are_asked_for(backend, trained):
    q, k, v = normal("cpu", torch.float32, queries=1)
    weight, lengths = torch.ones((), requires_grad=True), int32([3, 4], "cpu")

    def step():
        tokens = {"q": q, "new_k": q, "new_v": q, trained: weight * q}
        return attention_cached(k_cache=k, v_cache=v, lengths=lengths, **tokens) + weight

    torch.compiler.reset()
    out = torch.compile(step, fullgraph=True, backend=backend)()
    torch.testing.assert_close(out, step())
    with pytest.raises(RuntimeError, match="has no derivative"):
        out.sum().backward()


def test_autograd_is_told_of_the_write_and_of_the_missing_derivative():
    q, k, v = normal("cpu", torch.float32, queries=1)
    weight, lengths = torch.ones((), requires_grad=True), int32([3, 4], "cpu")
    used_before = (weight * k).sum()
    attention_cached(q, k, v, lengths, new_k=q, new_v=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        used_before.backward()
    for new in (None, q):
        with pytest.raises(RuntimeError, match="has no derivative"):
            attention_cached(weight * q, k, v, lengths, new_k=new, new_v=new).sum().backward()


@pytest.mark.parametrize("latent", [False, True])
def test_a_compiled_step_appends_and_merges(fresh_compiler, latent):
    def step(q, k, v, lengths):
        options = {"new_k": 2 * q, "new_v": None if latent else q, "causal": True, "window": (9, None)}
        first = attention_cached(q, k, k[..., :32] if latent else v, lengths, return_lse=True, **options)
        second = attention_cached(q, k, k[..., :32], lengths, return_lse=True) if latent else first
        return merge(*zip(first, second, strict=True))

    inputs = [*normal("cpu", torch.float32, queries=1), int32([30, 4], "cpu")]
    copies = [x.clone() for x in inputs]
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close([*compiled(*inputs), *inputs], [*step(*copies), *copies], rtol=0, atol=0)


@pytest.mark.gpu
def test_one_graph_serves_every_step_whatever_is_captured_later():
    q, k, v = normal("cuda", batch=64, queries=1, keys=3000, key_heads=2)
    new, lengths, graphs = torch.randn_like(k[:, :1]), int32([0] * 64, "cuda"), []

    def step(batch):
        return attention_cached(q[:batch], k[:batch], v[:batch], lengths[:batch], new_k=new[:batch], new_v=new[:batch])

    for batch in (1, 64):
        step(batch)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            graphs.append((graph, batch, step(batch)))
    for length in (0, 2999, 77):
        lengths.fill_(length)
        for graph, batch, out in graphs:
            graph.replay()
            assert torch.equal(out, step(batch))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_merging_parts_of_the_keys_gives_the_whole_and_its_gradients(device, layout):
    leaves = [x.requires_grad_() for x in normal(device, torch.float32, keys=100)]
    axis = layout.index("s")
    q, k, v = (x.transpose(1, axis) for x in leaves)
    sinks, options = torch.randn(4, device=device), {"layout": layout, "return_lse": True}
    pieces = zip(*(x.split([60, 0, 40], axis) for x in (k, v)), (sinks, None, None), strict=True)
    parts = [undivided.attention(q, keys, values, sinks=own, **options) for keys, values, own in pieces]
    merged, whole = (
        merge(*zip(*parts, strict=True), layout=layout),
        undivided.attention(q, k, v, sinks=sinks, **options),
    )
    grads = [torch.randn_like(x) for x in whole]
    found, right = ([*results, *torch.autograd.grad(results, leaves, grads, True)] for results in (merged, whole))
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-5)


def test_merging_takes_stacks_and_ignores_empty_parts():
    outs = np.array([[1, math.nan], [math.nan, math.nan], [4, math.nan]], "f4").reshape(3, 2, 1, 1)
    lses = np.array([[0, -INF], [-INF, -INF], [math.log(2), -INF]], "f4").reshape(3, 1, 2)
    out, lse = merge(outs, lses)
    np.testing.assert_allclose([out.ravel(), lse.ravel()], [[3, 0], [math.log(3), -INF]], rtol=1e-6)
    for arguments, words in [
        (([], []), "at least one"),
        ((outs, lses[:2]), "3 outs and 2 lses"),
        ((outs, outs), "lses"),
    ]:
        with pytest.raises(ValueError, match=words):
            merge(*arguments)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_new_keys_may_be_views_of_the_caches(convert):
    q, k, v = torch.randn(3, 1, 8, 2, 16)
    k_cache, v_cache = convert(k.clone()), convert(v.clone())
    attention_cached(
        convert(q), k_cache, v_cache, convert(int32([1], "cpu")), new_k=k_cache[:, :5], new_v=k_cache[:, 2:7]
    )
    assert k_cache[:, 1:6].tolist() == k[:, :5].tolist()
    assert v_cache[:, 1:6].tolist() == k[:, 2:7].tolist()


@pytest.mark.parametrize("queries", [1, 8])
@pytest.mark.parametrize("name", ["dense", "padded", "top left", "every option"])
def test_attention_with_few_queries_is_a_decoding_step(device, dtype, queries, name):
    q, k, v = normal(device, dtype, queries=queries, keys=2100, key_heads=2)
    start, end, slopes = int32([0, 700], device), int32([2100, 701], device), torch.rand(4, device=device) / 99
    scores = {"causal": True, "window": (900, 0), "softcap": 3.0, "alibi": slopes, "sinks": slopes}
    options = {
        "dense": {},
        "padded": {"key_range": (start, end), "causal": True},
        "top left": {"causal": "top_left"},
        "every option": {"key_range": (start, end), "diagonal": 1000, **scores},
    }[name]
    with under_the_rule() as passes:
        out, _ = undivided.attention(q, k, v, return_lse=True, **options)
    assert len(passes) == 1
    # The forward kernel sums in another order.
    if device == "cpu" and name == "padded":
        assert torch.equal(out, attention_cached(q, k, v, end, starts=start, causal=True))
        with pytest.raises(ValueError, match="key_range"):
            undivided.attention(q, k, v, key_range=(start, end + 1))
