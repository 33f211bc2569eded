"""`flex_attention`, and users' functions in the other kinds of attention."""

import functools
import gc
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import undivided
from backend import Backend
from flex_support import assert_same_passes, grid, inputs, mask_mods, plain_flex, score_mods
from support import INF, assert_means, assert_near, counting, int32, rows
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from tracing import assert_passes_opcheck
from undivided._backend import compile_graph
from undivided._dropin import fallback

SCORE_MODS, MASK_MODS = list(score_mods("cpu")), list(mask_mods("cpu"))


def flex(q, k, v, score_mod=None, block_mask=None):
    return undivided.flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_lse=True)


def means(device, queries=4, keys=4, batch=1, **options):
    q, k, v = (x.transpose(1, 2) for x in counting(device, queries, keys, batch=batch))
    return undivided.flex_attention(q, k, v, **options)


@pytest.mark.parametrize("name", SCORE_MODS)
def test_a_score_function_and_its_tensors_have_eager_torchs_meaning(device, dtype, name):
    (score_mod, learned), qkv = score_mods(device)[name], inputs(device, dtype)
    assert_same_passes(lambda: flex(*qkv, score_mod), lambda: plain_flex(*qkv, score_mod), [*qkv, *learned])


@pytest.mark.parametrize("size", [128, 16, (48, 200)])
@pytest.mark.parametrize("name", MASK_MODS)
def test_a_block_mask_of_any_size_means_its_function(device, dtype, name, size):
    mask_mod, qkv = mask_mods(device)[name], inputs(device, dtype)
    mask = create_block_mask(mask_mod, 2, 4, 150, 150, device, size)
    assert_same_passes(lambda: flex(*qkv, None, mask), lambda: plain_flex(*qkv, None, mask_mod), qkv)


@pytest.mark.parametrize("queries", [1, 96])
def test_unlisted_blocks_are_hidden_and_full_ones_skip_the_function(device, dtype, queries):
    q, k, v = (x.detach() for x in inputs(device, dtype, queries=queries, keys=4096))
    k[:, :, 1024:2048] = v[:, :, 1024:2048] = torch.nan
    # Entries beyond the counts mean nothing.
    lists = [int32(x, device)[None, None] for x in ([2], [[3, 0, 1, 1]], [1], [[2, 1, 1, 1]])]
    mask = BlockMask.from_kv_blocks(*lists, (128, 1024), lambda b, h, i, j: j % 2 == 0, (queries, 4096))
    seen = plain_flex(
        q, k.nan_to_num(), v.nan_to_num(), None, lambda b, h, i, j: (j // 1024 == 2) | (j // 1024 != 1) & (j % 2 == 0)
    )
    for found, exact in zip(flex(q, k, v, None, mask), seen, strict=True):
        assert_means("result", found, exact, dtype)


def test_a_learned_scalar_gets_its_gradient(device):
    t = torch.zeros((), device=device, requires_grad=True)
    for score_mod, expected in (lambda s, b, h, i, j: s + t * j, 320), (lambda s, b, h, i, j: s + t, 0):
        out = means(device, score_mod=score_mod)
        assert rows(out) == [1.5] * 4
        assert torch.autograd.grad(out.sum(), t)[0].item() == expected


def test_a_block_mask_must_fit_and_may_broadcast(device):
    def causal(*sizes):
        return create_block_mask(lambda b, h, i, j: i >= j, *sizes, device=device)

    for error in ValueError, RuntimeError:
        with pytest.raises(error, match="for 4 by 4 scores, got one for 128 by 256"):
            means(device, batch=2, block_mask=causal(2, 1, 128, 256))
    assert rows(means(device, batch=2, block_mask=causal(1, 1, 4, 4))) == [0, 0.5, 1, 1.5] * 2
    with pytest.raises(ValueError, match=r"kv_num_blocks of 3 axes that start with .2 or 1"):
        means(device, batch=2, block_mask=causal(3, 1, 4, 4))


def test_captures_are_read_at_each_call(device):
    limit = torch.zeros((), dtype=torch.int64, device=device)
    for n in range(1, 21):
        mask = create_block_mask(lambda b, h, i, j, n=n: j < n, 1, 1, n, 32, device)
        assert rows(means(device, n, 32, block_mask=mask)) == [(n - 1) / 2] * n
        limit.fill_(n)
        assert rows(means(device, 1, 32, score_mod=lambda s, b, h, i, j: s.masked_fill(j >= limit, -INF))) == [
            (n - 1) / 2
        ]


def test_an_index_out_of_range_reads_only_its_tensor(device):
    table = torch.tensor([torch.nan] * 64 + [0.0] * 2 + [torch.nan] * 64, device=device)[64:66]
    assert rows(means(device, score_mod=lambda s, b, h, i, j: s + table[(j - 2) * 2**40 + 9 * i])) == [1.5] * 4


def test_a_hidden_score_needs_no_derivative(device, dtype):
    qkv, causal = inputs(device, dtype), mask_mods(device)["causal"]
    found = flex(*qkv, lambda s, b, h, i, j: s / (i - j + 1), create_block_mask(causal, 1, 1, 150, 150, device))
    exact = plain_flex(*qkv, lambda s, b, h, i, j: s / (i - j + 1).clamp(min=1), causal)
    assert_same_passes(lambda: found, lambda: exact, qkv)


def test_aux_outputs_and_a_shared_batch_of_keys(device, dtype):
    (q, k, v), (score_mod, _) = inputs(device, dtype, kv_heads=4), score_mods(device)["alibi"]
    mask_mod = mask_mods(device)["empty rows"]
    arguments = q, k[:1], v[:1], score_mod, create_block_mask(mask_mod, 2, 1, 150, 150, device)
    out, aux = undivided.flex_attention(*arguments, return_aux=AuxRequest(lse=True, max_scores=True))
    assert_same_passes(lambda: (out, aux.lse), lambda: plain_flex(q, k[:1], v[:1], score_mod, mask_mod), [q, k, v])
    indices = grid(2, 4, 150, 150, device)
    scores = score_mod(q.double() @ k[:1].double().mT * 32**-0.5, *indices).masked_fill(~mask_mod(*indices), -INF)
    assert_means("max_scores", aux.max_scores, scores.amax(-1))
    assert undivided.flex_attention(*arguments, return_aux=AuxRequest())[1] == (None, None)
    with pytest.raises(ValueError, match="return_lse or return_aux"):
        undivided.flex_attention(*arguments, return_lse=True, return_aux=AuxRequest())
    with pytest.raises(ValueError, match="enable_gqa"):
        undivided.flex_attention(q, k[:, :2], v[:, :2])


def test_deterministic_gradients_of_captured_tensors_keep_their_bits(device, dtype):
    (score_mod, (table,)), qkv = score_mods(device)["t5"], inputs(device, dtype)

    def attend():
        out, lse = undivided.attention(*qkv, layout="bhsd", score_mod=score_mod, deterministic=True, return_lse=True)
        return out, lse

    assert_same_passes(attend, lambda: plain_flex(*qkv, score_mod), [*qkv, table])
    first, *others = (torch.autograd.grad(attend()[0].sum(), table)[0] for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


def test_a_trained_variant_is_served_from_packed_sequences_and_a_paged_cache(device, dtype):
    (score_mod, _), mask_mod = score_mods(device)["table"], mask_mods(device)["window"]
    q, k, v = (x.detach() for x in inputs(device, dtype))
    functions, lengths = {"score_mod": score_mod, "mask_mod": mask_mod}, [150, 83]
    whole = plain_flex(q, k, v, score_mod, mask_mod)[0].transpose(1, 2).detach()
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with torch.no_grad():
        packed, offsets = [torch.cat([x[0], x[1, :83]]) for x in (q, k, v, whole)], int32([0, 150, 233], device)
        assert_means("packed", undivided.attention_varlen(*packed[:3], offsets, offsets, **functions), packed[3])

        pages = torch.randperm(20, device=device).view(2, 10)
        caches = [x.new_empty(20, 15, 2, 32).index_put_((pages,), x.unflatten(1, (10, 15))) for x in (k, v)]
        for count in 1, 3, 80:
            last, expected = (torch.stack([x[at, n - count : n] for at, n in enumerate(lengths)]) for x in (q, whole))
            found = undivided.attention_cached(last, *caches, int32(lengths, device), pages=pages.int(), **functions)
            assert_means("cached", found, expected)


def test_functions_go_with_the_other_options(device, dtype):
    (score_mod, (table,)), mask_mod = score_mods(device)["table"], mask_mods(device)["prefix"]
    qkv, bias = inputs(device, dtype), torch.randn(150, 150, device=device, requires_grad=True)
    mask = torch.rand(150, 150, device=device) < 0.8
    options = {"layout": "bhsd", "softcap": 2.0, "bias": bias, "mask": mask, "window": (60, 9), "return_lse": True}
    assert_same_passes(
        lambda: undivided.attention(*qkv, score_mod=score_mod, mask_mod=mask_mod, **options),
        lambda: plain_flex(
            *qkv,
            lambda s, b, h, i, j: score_mod(2 * torch.tanh(s / 2), b, h, i, j) + bias,
            lambda b, h, i, j: mask_mod(b, h, i, j) & mask & (i - j <= 60) & (j - i <= 9),
        ),
        [*qkv, table, bias],
    )


def test_the_explicit_backward_pass_takes_functions(device, dtype):
    qkv, options = inputs(device, dtype), {"layout": "bhsd", "score_mod": score_mods(device)["softcap"][0]}
    out, lse = undivided.attention(*qkv, return_lse=True, **options)
    found = undivided.attention_backward(torch.ones_like(out), *qkv, out, lse, **options)
    assert_near(found[0], torch.autograd.grad(out.sum(), qkv[0])[0])


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


@pytest.mark.parametrize(
    ("score_mod", "named"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), "cumsum"),
        (lambda s, b, h, i, j: s if i > j else -s, "if, and"),
        (lambda s, b, h, i, j: s * [1, 2][h], "Python number"),
        (lambda s, b, h, i, j: s + torch.ones(3), r"shape \[3\]"),
        (lambda s, b, h, i, j: s + torch.ones(4, 3)[h].sum(), "sum of a tensor that has axes left"),
        (lambda s, b, h, i, j: s * (2 if s.is_cuda else 1), "is_cuda"),
        (lambda s, b, h, i, j: s.type("torch.LongTensor"), "LongTensor"),
    ],
)
def test_what_cannot_be_translated_is_named_with_its_line(score_mod, named):
    with pytest.raises(
        NotImplementedError, match=f"{named}.*test_flex.py:{score_mod.__code__.co_firstlineno}: .lambda"
    ):
        means("cpu", score_mod=score_mod)


def test_bad_functions_are_refused():
    q, table = torch.zeros(1, 4, 1, 8), torch.zeros(4)
    with pytest.raises(NotImplementedError, match=r"round inside an autograd\.Function"):
        undivided.attention(q, q, q, score_mod=lambda s, b, h, i, j: StraightThrough.apply(s))
    with pytest.raises(TypeError, match="mask_mod to give a bool"):
        undivided.attention(q, q, q, mask_mod=lambda b, h, i, j: i - j)
    with pytest.raises(TypeError, match="integer indices"):
        undivided.attention(q, q, q, score_mod=lambda s, b, h, i, j: table[j / 2])
    with pytest.raises(TypeError, match="score_mod to be a function"):
        undivided.attention(q, q, q, score_mod=table)
    with pytest.raises(TypeError, match="expected torch tensors"):
        undivided.attention(*[np.zeros((1, 4, 1, 8), np.float32)] * 3, mask_mod=lambda b, h, i, j: i > j)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["t5", "bias", "temperature", "long"])
def test_it_compiles_whole(device, dtype, name):
    (score_mod, learned), qkv = score_mods(device)[name], inputs(device, dtype)
    mask_mod = mask_mods(device)["combined" if name == "t5" else "documents"]
    mask = create_block_mask(mask_mod, 2, 1, 150, 150, device)
    compiled = torch.compile(flex, fullgraph=True, backend="aot_eager")
    assert_same_passes(lambda: compiled(*qkv, score_mod, mask), lambda: flex(*qkv, score_mod, mask), [*qkv, *learned])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_numbers_that_keep_changing_compile_twice(device, backend):
    def step(q, k, v, n, slope):
        return undivided.attention(
            q, k, v, mask_mod=lambda b, h, i, j: j < n, score_mod=lambda s, b, h, i, j: s + slope * j
        )

    compiled, qkv = torch.compile(step, fullgraph=True, backend=backend), counting(device, 4, 32, torch.float32)
    for n in range(2, 14):
        with torch._dynamo.config.patch(error_on_recompile=n > 3):
            assert_near(compiled(*qkv, n, n / 32), step(*qkv, n, n / 32))


def test_its_operators_pass_opcheck():
    mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 20, 20, "cpu")

    def call(q, k, v, table):
        return flex(q, k, v, lambda s, b, h, i, j: s * 1.5 + table[i - j], mask)

    found = assert_passes_opcheck(call, *inputs("cpu", queries=20, keys=20), torch.randn(40))
    assert found == {"undivided::flex_attention", "undivided::flex_attention_backward"}


@pytest.mark.usefixtures("fresh_compiler")
def test_a_cached_step_with_functions_compiles(device, dtype):
    (score_mod, _), (q, k, v) = score_mods(device)["distance"], (x.detach() for x in inputs(device, dtype))

    def step(q, k, v):
        new = {"new_k": k[:, :1] * 2, "new_v": v[:, :1] * 2}
        return undivided.attention_cached(q, k, v, int32([9, 99], device), score_mod=score_mod, **new)

    arguments = q[:, :, :1].transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    assert_near(torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments), step(*arguments))


@pytest.mark.usefixtures("fresh_compiler", "unwarned")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_patch_takes_torchs_flex_attention(device, dtype, kernel_calls):
    q, k, v = (x.detach() for x in inputs(device, dtype, kv_heads=4))
    score_mod, causal = score_mods(device)["alibi"][0], mask_mods(device)["causal"]
    # Eager torch ignores the lists, which hide the last keys.
    lists = int32([1, 1], device)[None, None], int32([[0, 1], [0, 1]], device)[None, None]
    mask = BlockMask.from_kv_blocks(*lists, mask_mod=causal, seq_lengths=(150, 150))
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    with undivided.patch():
        assert_near(flex_attention(q, k, v, score_mod, mask), plain_flex(q, k, v, score_mod, causal)[0])
        listed = plain_flex(q, k, v, score_mod, lambda b, h, i, j: (i >= j) & (j < 128))[0]
        assert_near(compiled(q, k, v, score_mod, block_mask=mask), listed)
        assert kernel_calls["forward"] == 2
        with pytest.warns(UserWarning, match="flex_attention.*atan"):
            found = flex_attention(q, k, v, lambda s, b, h, i, j: s.atan())
        assert_near(found, plain_flex(q, k, v, lambda s, b, h, i, j: s.atan())[0])
        with pytest.raises(NotImplementedError, match="4D"):
            flex_attention(q[0], k[0], v[0])
    flex_attention(q, k, v)
    assert kernel_calls["forward"] == 2


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_names_what_cannot_be_translated_or_leaves_it_to_torch():
    qkv = [x.detach() for x in inputs("cpu", kv_heads=4, queries=20, keys=20)]

    def score_mod(s, b, h, i, j):
        return s.atan()

    with pytest.raises(Exception, match=r"got atan, at .*test_flex\.py:\d+: return s\.atan"):
        torch.compile(undivided.flex_attention, fullgraph=True, backend="aot_eager")(*qkv, score_mod)
    with undivided.patch(), pytest.warns(UserWarning, match="flex_attention.*atan"):
        found = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")(*qkv, score_mod)
    assert_near(found, plain_flex(*qkv, score_mod)[0])


def test_patch_leaves_to_torch_what_reads_a_traced_value(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    qkv = [x.detach() for x in inputs("cpu", kv_heads=4, queries=20, keys=20)]
    with undivided.patch(), pytest.warns(UserWarning, match="flex_attention"):
        found = flex_attention(*qkv, lambda s, b, h, i, j: s + torch.as_tensor(j) / 8)
    assert_near(found, plain_flex(*qkv, lambda s, b, h, i, j: s + j / 8)[0])


def test_a_call_keeps_no_tensor_alive():
    gc.disable()
    try:
        (q, k, v), table = inputs("cpu", queries=4, keys=4), torch.zeros(4)
        references = weakref.ref(q), weakref.ref(table)
        flex(q, k, v, functools.partial(lambda table, s, b, h, i, j: s + table[j], table))
        del q, table
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_the_example_learns_serves_and_draws_the_guides_picture():
    root = Path(__file__).parents[1]
    example = runpy.run_path(str(root / "examples/flex.py"))
    losses, difference = example["train_and_serve"]()
    assert losses[-1] < losses[0] / 20
    assert difference < 1e-5
    assert example["picture"]() == (root / "docs/guide/masks.svg").read_text(encoding="utf-8")


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["table", "t5", "bias", "alibi"])
def test_the_backend_takes_torchs_flex_attention(device, name, monkeypatch):
    # torch refuses gradients on a CPU.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    (score_mod, learned), qkv = score_mods(device)[name], inputs(device)
    mask_mod = mask_mods(device)["documents"]
    mask, backend = create_block_mask(mask_mod, 2, 1, 150, 150, device), Backend()

    def call(q, k, v):
        out, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    compiled = torch.compile(call, backend=backend, fullgraph=True)
    assert_same_passes(lambda: compiled(*qkv), lambda: plain_flex(*qkv, score_mod, mask_mod), [*qkv, *learned])
    assert backend.taken == ["flex attention"]


@pytest.mark.usefixtures("fresh_compiler")
def test_the_backend_follows_sizes_and_numbers_and_leaves_what_it_cannot_translate():
    def call(q, n, operation):
        return flex_attention(q, q, q, lambda s, b, h, i, j: torch.where(j < n, operation(s), -INF))

    backend = Backend()
    compiled = torch.compile(call, backend=backend, fullgraph=True)
    for length, operation in (20, torch.sin), (33, torch.sin), (47, torch.sin), (20, torch.atan):
        q, n = torch.randn(2, 2, length, 16), length // 2
        expected = plain_flex(q, q, q, lambda s, b, h, i, j, n=n, f=operation: f(s).masked_fill(j >= n, -INF))
        assert_near(compiled(q, n, operation), expected[0])
    assert (backend.taken, backend.reasons) == (["flex attention"] * 2, "its functions have atan")


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_the_backends_cache_tells_functions_apart(device):
    q = torch.randn(1, 2, 40, 16, device=device)
    for score_mod in lambda s, b, h, i, j: s.sin(), lambda s, b, h, i, j: s.cos():
        torch.compiler.reset()
        compiled = torch.compile(flex_attention, backend=compile_graph, fullgraph=True)
        assert_near(compiled(q, q, q, score_mod), plain_flex(q, q, q, score_mod)[0])
