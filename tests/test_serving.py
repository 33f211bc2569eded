"""What a server needs around attention: writing by slots, drafts, masked steps and warming up."""

import importlib.util
import math
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import undivided
from models import DECODER
from support import assert_means, counting, int32, normal, plain_attention, rows, under_the_rule
from undivided import attention, attention_cached, warm_up, write_cache


def sevens(device, dim=64):
    """Two caches, each of two pages of 4 slots."""
    return [torch.full((2, 4, 1, dim), 7.0, device=device) for _ in range(2)]


def test_a_negative_slot_is_skipped(device):
    caches, new = sevens(device), torch.tensor([1, math.nan], device=device).view(2, 1, 1).expand(2, 1, 64)
    write_cache(*caches, new, new, torch.tensor([2, -1], device=device))
    assert [rows(cache) for cache in caches] == [[7, 7, 1, 7, 7, 7, 7, 7]] * 2


def test_an_empty_sequence_overwrites_nan_in_out(device):
    q, k, v = counting(device, 1, 8)
    k, v, q = k.view(2, 4, 1, 64), v.view(2, 4, 1, 64), q.expand(2, 1, 1, 64)
    out = torch.full((2, 1, 1, 64), math.nan).to(q)
    attention_cached(q, k, v, int32([4, 0], device), pages=int32([[0], [1]], device), out=out)
    assert rows(out) == [1.5, 0]


@pytest.mark.parametrize("mode", ["eager", "gradients", "autocast", "compiled"])
def test_tokens_reach_their_slots(device, fresh_compiler, mode):
    # As vLLM stores them: both in one tensor, and the heads before the slots.
    both = torch.randn(5, 2, 3, 4, 16, device=device).bfloat16()
    new = torch.randn(2, 6, 3, 16, device=device).to(torch.float32 if mode == "autocast" else torch.bfloat16)
    slots, expected = torch.tensor([19, 0, -1, 6], device=device), both.clone()
    expected[[4, 0, 1], :, :, [3, 0, 2]] = new[:, [0, 1, 3]].transpose(0, 1).bfloat16()

    def write(both, new):
        write_cache(*both.transpose(2, 3).unbind(1), *new, slots)

    if mode == "compiled":
        torch.compile(write, fullgraph=True, backend="aot_eager")(both, new)
    else:
        with torch.autocast(device, enabled=mode == "autocast"):
            write(both, new.requires_grad_(mode == "gradients"))
    assert torch.equal(both, expected) and not both.requires_grad


def test_keys_and_values_may_be_pages_of_one_pool(device):
    pool, new = torch.zeros(4, 2, 1, 64, device=device), torch.ones(1, 1, 1, 64, device=device)
    caches, length, table = (pool[:-1], pool[1:]), int32([1], device), int32([[2]], device)
    write_cache(*caches, new[0], 2 * new[0], int32([4], device))
    out = attention_cached(0 * new, *caches, length, pages=table, new_k=3 * new, new_v=4 * new)
    assert rows(pool) == [0, 0, 0, 0, 1, 3, 2, 4] and rows(out) == [3]
    within_a_page = pool.flatten(0, 1)[1:-1].view(3, 2, 1, 64)
    for shared, pages in (caches, None), ((pool[:-1], within_a_page), table):
        with pytest.raises(ValueError, match="share memory"):
            attention_cached(new, *shared, length, pages=pages, new_k=new, new_v=new)


def test_a_latent_cache_takes_its_own_rows_as_arrays():
    cache = np.arange(8, dtype=np.float32).reshape(2, 4, 1, 1).repeat(6, 3)
    write_cache(cache, cache[..., :4], cache[0], None, np.array([1, 2, 3, 4], np.int32))
    assert rows(torch.from_numpy(cache)) == [0, 0, 1, 2, 3, 5, 6, 7]


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"slots": torch.tensor([1, 8])}, ValueError, r"slots\[1\] to be below the cache's 8 slots, got 8"),
        ({"slots": torch.tensor([0, 1, 2])}, ValueError, "new_k to have a row for each of 3 slots, got 2"),
        ({"slots": torch.ones(2)}, TypeError, "slots to be int32 or int64"),
        ({"slots": None}, TypeError, "slots to be a tensor"),
        ({"new_v": None}, ValueError, "new_k and new_v together"),
        ({"new_v": torch.ones(2, 1, 32)}, ValueError, r"new_v of shape \[2, 1, 64\]"),
        ({"new_k": torch.ones(2, 1, 64).half()}, TypeError, "new_k to be float32 like k_cache"),
        ({"v_cache": torch.ones(4, 2, 1, 64)}, ValueError, "v_cache of k_cache's shape"),
    ],
)
def test_a_bad_write_is_named_and_writes_nothing(device, monkeypatch, changes, kind, words):
    monkeypatch.setenv("UNDIVIDED_CHECK", "1")
    (k_cache, v_cache), new = sevens(device), torch.ones(2, 1, 64)
    arguments = {"v_cache": v_cache, "new_k": new, "new_v": new, "slots": torch.tensor([1, 2])} | changes
    with pytest.raises(kind, match=words):
        write_cache(k_cache, **{name: None if x is None else x.to(device) for name, x in arguments.items()})
    assert rows(k_cache) == [7] * 8


@pytest.mark.gpu
def test_a_graph_writes_to_each_replays_slots_and_records_a_bad_one():
    caches, new, slots = sevens("cuda"), torch.ones(2, 1, 64, device="cuda"), torch.tensor([-1, -1], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_cache(*caches, new, new, slots)
    for replayed in [0, -1], [8, 5]:
        slots.copy_(torch.tensor(replayed))
        graph.replay()
    assert rows(caches[1]) == [1, 7, 7, 7, 7, 1, 7, 7]
    with pytest.raises(ValueError, match=r"slots\[0\] was 8.*not written"):
        write_cache(*caches, new, new, slots)


@pytest.mark.parametrize("form", ["plain", "shared", "functions", "compiled"])
def test_a_draft_sees_the_cache_and_what_its_tree_says(device, fresh_compiler, form):
    q, k, v = normal(device, batch=3, queries=5, keys=200, heads=8, key_heads=2)
    starts, lengths = int32([0, 17, 4], device), int32([195, 60, 4], device)
    tree = torch.rand(1 if form == "shared" else 3, 1, 5, 5, device=device) < 0.5
    mask = torch.ones(3, 1, 5, 200, dtype=torch.bool, device=device)
    for row, length in enumerate(lengths.tolist()):
        mask[row, ..., length : length + 5] = tree[row % len(tree)]
    options, plain = {"starts": starts, "tree_mask": tree, "return_lse": True}, {"mask": mask}
    if form == "functions":
        keeps, terms = torch.rand(200, device=device) < 0.7, torch.randn(8, device=device)
        options |= {"mask_mod": lambda b, h, i, j: keeps[j], "score_mod": lambda s, b, h, i, j: s + 0.5 * terms[h]}
        index = torch.arange(200, device=device) - starts.view(3, 1, 1, 1)
        plain = {"mask": mask & keeps[index], "bias": 0.5 * terms.view(8, 1, 1)}
    draft = torch.arange(3, device=device)[:, None], lengths[:, None] + torch.arange(5, device=device)
    caches = k.clone(), v.clone()
    caches[0][draft] = caches[1][draft] = math.nan
    run = torch.compile(attention_cached, fullgraph=True, backend="aot_eager") if form == "compiled" else None
    found = (run or attention_cached)(q, *caches, lengths, new_k=k[draft], new_v=v[draft], **options)
    expected = plain_attention(q, k, v, key_range=(starts, lengths + 5), **plain)
    for name, *results in zip(("out", "lse"), found, expected, strict=True):
        assert_means(name, *results)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"tree_mask": torch.ones(1, 1, 4, 4)}, TypeError, "tree_mask to be bool"),
        ({"tree_mask": torch.ones(4, 4).bool()}, ValueError, r"tree_mask of shape .*\[1, 1, 4, 4\], got \[4, 4\]"),
        ({"causal": "top_left"}, ValueError, "last tokens with tree_mask"),
        ({"q": torch.ones(4, 1, 64), "cu_seqlens_q": int32([0, 4], "cpu")}, ValueError, "dense batch of queries"),
    ],
)
def test_a_bad_tree_is_named(changes, kind, words):
    q, k, v = counting("cpu", dtype=torch.float32)
    arguments = {"q": q, "tree_mask": torch.ones(1, 1, 4, 4).bool()} | changes
    with pytest.raises(kind, match=words):
        attention_cached(k_cache=k, v_cache=v, lengths=int32([4], "cpu"), **arguments)


@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.bfloat16).min])
def test_a_decoding_step_with_padding(device, hidden):
    q, k, v = normal(device, batch=3, queries=1, keys=4097, heads=8, key_heads=2)
    mask = torch.arange(4097, device=device) >= int32([0, 3000, 4097], device).view(3, 1, 1, 1)
    if hidden is not False:
        mask = torch.where(mask, 0, hidden).bfloat16()
    if hidden in (False, -math.inf):
        k[1, :3000] = math.nan
    with under_the_rule() as passes:
        out = undivided.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, enable_gqa=True)
    assert len(passes) == 1 and out.isfinite().all()
    # Only −∞ hides a key.
    assert bool(out[2].any()) == (hidden not in (False, -math.inf))


def test_warming_up_runs_no_kernel(device):
    (q, k, v), caches, seen = normal(device), sevens(device), {}
    out, new = torch.full_like(q, 3), torch.ones(1, 1, 64, device=device)

    def step():
        write_cache(*caches, new, new, int32([2], device))
        attention(q, k, v, out=out)
        leaf = q.detach().requires_grad_()
        seen["out"] = attention(leaf, k, v)
        (seen["grad"],) = torch.autograd.grad(seen["out"], leaf, torch.ones_like(q))
        seen["linear"] = undivided.linear(q[0, 0], k[0, 0])

    step()
    assert all(x.any() for x in seen.values())
    caches, out = sevens(device), out.fill_(3)
    warm_up(step)
    assert not any(x.any() for x in seen.values()) and rows(caches[0]) == [7] * 8 and (out == 3).all()


def test_warming_up_checks_arguments_and_holds_for_one_thread_and_call(device):
    (q, k, v), found = counting(device), []
    with pytest.raises(ValueError, match="head dim"):
        warm_up(lambda: attention(q, k[..., :8], v))
    other = threading.Thread(target=lambda: found.append(attention(q, k, v)))
    warm_up(lambda: (other.start(), other.join(), warm_up(lambda: None), found.append(attention(q, k, v))))
    assert [rows(out) for out in (*found, attention(q, k, v))] == [[1.5] * 4, [0] * 4, [1.5] * 4]
    with pytest.raises(TypeError, match="callable, got Tensor"):
        warm_up(q)


@pytest.mark.gpu
def test_after_warming_up_nothing_is_compiled(monkeypatch, capfd):
    monkeypatch.setenv("UNDIVIDED_LOG_COMPILES", "1")
    q, k, v = (x.requires_grad_() for x in normal("cuda"))

    def step():
        # No other test has this function, so its kernels are new.
        attention(q, k, v, score_mod=lambda s, b, h, i, j: s.sin() * s.cos().abs() - s.erf()).sum().backward()

    warm_up(step)
    assert capfd.readouterr().err.count("undivided: compiled ") >= 2
    step()
    assert "undivided: compiled " not in capfd.readouterr().err and q.grad.any()


@pytest.fixture
def example(monkeypatch):
    spec = importlib.util.spec_from_file_location("generate", Path(__file__).parents[1] / "examples/generate.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_example_gives_the_tokens_of_generate(device, example, kernel_calls, kind):
    config = transformers.AutoConfig.for_model(kind, **DECODER, **({"sliding_window": 8} if kind == "mistral" else {}))
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    sizes = (3, 20), (30, 4), (1, 1), (17, 18), (1, 9), (2, 3)
    requests = [example.Request(torch.randint(3, 64, (prompt,)).tolist(), new) for prompt, new in sizes]
    expected = example.with_generate(model, requests, 3)
    server = example.Server(model, 3, 35)
    server.caches.fill_(math.nan)
    server.run(requests)
    assert [request.generated for request in requests] == expected and kernel_calls["cached"] > 0
    assert sorted(server.free_pages) == list(range(9))


@pytest.mark.slow
def test_the_example_serves_a_pretrained_model(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", "--tokens", "7", "--rows", "2"])
    monkeypatch.setattr(example, "PROMPTS", [example.PROMPTS[0], example.PROMPTS[6]])
    monkeypatch.setattr(example, "timed", lambda run: (run(), 0.0))
    try:
        example.main()
    except OSError as error:
        pytest.skip(f"skipped without the model: {error}")
    printed = capsys.readouterr().out
    assert "Paris" in printed and ("On cuda" in printed or "2 of 2 requests" in printed)
