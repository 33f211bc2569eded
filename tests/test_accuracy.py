"""Each option reaches the kernels with its documented meaning, forward and backward."""

import contextlib
import copy
import itertools
import pickle

import pytest
import torch
import undivided
from support import assert_matches_plain, assert_means, int32, learning, normal, plain_attention, under_the_rule
from undivided import _native

BATCH, QUERIES, KEYS, HEADS = 2, 150, 201, 4
SIZES = {"batch": BATCH, "queries": QUERIES, "keys": KEYS, "heads": HEADS, "key_heads": 2}


def everything(device):
    return {
        "scale": -0.2,
        "window": (90, 7),
        "softcap": 5.0,
        "key_range": (int32([0, 30], device), int32([KEYS, 140], device)),
        "alibi": torch.rand(BATCH, HEADS, device=device) / 8,
        "sinks": torch.randn(HEADS, device=device),
        "bias": torch.randn(HEADS, QUERIES, KEYS, device=device, dtype=torch.bfloat16),
        "mask": torch.rand(BATCH, 1, QUERIES, KEYS, device=device) > 0.3,
    }


def check(q, k, v, **options):
    leaves = {"q": q, "k": k, "v": v} | {name: options.pop(name) for name in ("bias", "sinks") if name in options}
    assert_matches_plain(
        lambda **inputs: undivided.attention(**inputs, **options, return_lse=True),
        lambda **inputs: plain_attention(**inputs, **options),
        leaves,
    )


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)
def test_plain(device, kind):
    check(*normal(device, kind, **SIZES))


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)
def test_asking_for_the_lse_changes_no_bit_of_the_output(device, kind):
    q, k, v = normal(device, kind, **SIZES | {"keys": 900})
    q, k = 4 * q, 4 * k
    assert torch.equal(undivided.attention(q, k, v), undivided.attention(q, k, v, return_lse=True)[0])


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"causal": "top_left"}, {"causal": True, "diagonal": -20}], ids=str
)
def test_alignments(device, options):
    check(*normal(device, **SIZES), **options)


@pytest.mark.parametrize("name", everything("cpu"))
def test_each_option_in_float32(name):
    check(*normal("cpu", torch.float32, **SIZES), **{name: everything("cpu")[name]})


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("keys", "scale", "mean"), [(2, 0.5, 0), (3, 1.0, 0), (65, 1.0, 0), (65, 0.125, 10), (300, 0.125, 10)]
)
def test_the_rule_holds_for_every_seed_where_gradients_cancel(device, kind, keys, scale, mean):
    """One key has nearly all the weight, or k and v have a large mean."""
    for seed in range(100):
        torch.manual_seed(seed)
        q, k, v = normal(device, kind, batch=1, heads=2, key_heads=2, queries=1 + seed % 2, keys=keys)
        leaves = learning(q, k + mean, v + mean)
        with under_the_rule() as passes:
            undivided.attention(*leaves, scale=scale).backward(torch.randn_like(q))
        assert len(passes) == 2


def test_the_rule_notices_a_wrong_pass(monkeypatch):
    forward = _native.attention
    monkeypatch.setattr(_native, "attention", lambda *arguments: (1.05 * forward(*arguments)[0], None, None))
    with pytest.raises(AssertionError, match="is allowed"), under_the_rule():
        undivided.attention(*normal("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["", "mma"])
@pytest.mark.parametrize("length", [1152, 1536, 4608])
def test_peaked_rows_meet_the_tolerance_of_kernels_benchmarks(monkeypatch, path, length):
    monkeypatch.setenv("UNDIVIDED_PATH", path)
    shape, failures = (3, 1, 24, length, 128), 0
    for _ in range(100):
        q, k, v = (torch.randn(shape, device="cuda") * torch.randint(1, 5, shape, device="cuda")).bfloat16()
        exact = ((q.float() @ k.float().mT * 128**-0.5).softmax(-1) @ v.float()).bfloat16()
        failures += not torch.allclose(undivided.attention(q, k, v, layout="bhsd").float(), exact.float(), 0.02, 0.02)
    assert failures <= 1


@pytest.mark.parametrize("dim", [64, 128])
def test_a_row_does_not_feel_whether_its_neighbours_are_peaked(device, dim):
    q, k, v = normal(device, queries=128, keys=2000, dim=dim, value_dim=dim)
    sharp = q.clone()
    sharp[:, 1::2] *= 8
    assert torch.equal(undivided.attention(q, k, v)[:, ::2], undivided.attention(sharp, k, v)[:, ::2])


def test_float32(device):
    check(*normal(device, torch.float32, **SIZES), causal=True)


@pytest.mark.gpu
def test_the_mma_path(monkeypatch):
    monkeypatch.setenv("UNDIVIDED_PATH", "mma")
    check(*normal("cuda", **SIZES), causal=True)


def test_all_options_together(device):
    check(*normal(device, **SIZES), **everything(device))


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (46, 7), (512, 320)])
def test_head_dims(device, dim, value_dim):
    check(*normal(device, **SIZES, dim=dim, value_dim=value_dim), causal=True)


def test_packed_sequences(device):
    offsets = [0, 70, 70, 71, QUERIES], [0, 130, 135, 136, KEYS]

    def plain(q, k, v):
        spans = zip(*map(itertools.pairwise, offsets), strict=True)
        parts = [(q[None, a:b], k[None, c:d], v[None, c:d]) for (a, b), (c, d) in spans]
        outs, lses = zip(*(plain_attention(*part, causal=True) for part in parts), strict=True)
        return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]

    tensors = [int32(x, device) for x in offsets]
    assert_matches_plain(
        lambda q, k, v: undivided.attention_varlen(q, k, v, *tensors, causal=True, return_lse=True),
        plain,
        {name: x[0] for name, x in zip("qkv", normal(device, **SIZES), strict=True)},
    )


def test_dropout_drops_the_same_weights_in_both_passes(device):
    q, k, v = normal(device, keys=64)
    identity = torch.eye(64, device=device, dtype=q.dtype).view(1, 64, 1, 64).expand_as(v).contiguous()
    kept = undivided.attention(q * 0, k, identity, dropout=0.25, seed=7).transpose(1, 2) != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert_matches_plain(
        lambda **inputs: undivided.attention(**inputs, dropout=0.25, seed=7, return_lse=True),
        lambda **inputs: plain_attention(**inputs, kept=kept / 0.75),
        {"q": q, "k": k, "v": v},
    )


def test_a_prepared_mask_gives_the_same_bits(device):
    q, k, v = normal(device, **SIZES)
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool, device=device).tril()
    prepared = undivided.prepare_mask(mask)
    out = undivided.attention(q, k, v, mask=prepared)
    assert torch.equal(out, undivided.attention(q, k, v, mask=mask))
    assert_means("out", out, plain_attention(q, k, v, mask=mask)[0])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("library", ["torch", "numpy", "compiled"])
def test_a_prepared_mask_keeps_its_bits_when_the_mask_changes(device, mode, library):
    if library == "numpy" and device != "cpu":
        pytest.skip("NumPy has no GPU")
    attend = undivided.attention
    with mode():
        inputs, mask = normal(device, **SIZES), torch.rand(QUERIES, KEYS, device=device) > 0.5
        if library == "numpy":
            inputs, mask = [x.float().numpy() for x in inputs], mask.numpy()
        elif library == "compiled":
            attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
        prepared, expected = undivided.prepare_mask(mask), undivided.attention(*inputs, mask=mask)
        mask[:] = ~mask
        assert (attend(*inputs, mask=prepared) == expected).all()


@pytest.mark.parametrize("shape", [(), (KEYS,), (QUERIES, 1), (BATCH, 1, 1, KEYS), (HEADS, QUERIES, KEYS)], ids=str)
def test_a_prepared_mask_broadcasts_in_both_passes(device, shape):
    inputs, mask = learning(*normal(device, **SIZES)), torch.rand(shape, device=device) > 0.3

    def results(mask):
        out = undivided.attention(*inputs, mask=mask, deterministic=True)
        return out, *torch.autograd.grad(out, inputs, out)

    expanded = mask.expand(BATCH, HEADS, QUERIES, KEYS)
    for prepared in map(undivided.prepare_mask, (mask, expanded)):
        torch.testing.assert_close(results(prepared), results(mask), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_prepared_mask_can_be_copied(copied):
    inputs, mask = normal("cpu"), torch.rand(70, 70) > 0.5
    mask[0], mask[1], mask[2] = False, True, False
    prepared = undivided.prepare_mask(mask)
    twin, expected = copied(prepared), undivided.attention(*inputs, mask=mask)
    mask[3] = False
    assert torch.equal(undivided.attention(*inputs, mask=twin), expected)


def test_backward_from_a_given_output_is_autograds(device):
    options = everything(device)
    q, k, v, options["bias"], options["sinks"] = leaves = learning(
        *normal(device, **SIZES), options["bias"], options["sinks"]
    )
    out, lse = undivided.attention(q, k, v, **options, return_lse=True)
    grad, grad_lse = torch.randn_like(out), torch.randn_like(lse)
    found = undivided.attention_backward(grad, q, k, v, out, lse, grad_lse=grad_lse, bias_gradient=True, **options)
    expected = torch.autograd.grad((out, lse), leaves, (grad, grad_lse))
    torch.testing.assert_close((*found, found.dbias, found.dsinks), expected, atol=1e-2, rtol=2e-2)


def test_packed_backward_from_a_given_output_is_autograds(device):
    q, k, v = learning(*(x[0] for x in normal(device)))
    offsets = [int32([0, 9, 70], device)] * 2
    out, lse = undivided.attention_varlen(q, k, v, *offsets, causal=True, return_lse=True)
    grad = torch.randn_like(out)
    found = undivided.attention_varlen_backward(grad, q, k, v, out, lse, *offsets, causal=True)
    torch.testing.assert_close(tuple(found), torch.autograd.grad(out, (q, k, v), grad), atol=1e-2, rtol=2e-2)


@pytest.mark.parametrize(("gap", "value"), [(9.0, 2.0), (16.0, 1e6)], ids=["small_weight", "large_value"])
def test_a_part_of_a_ring_keeps_the_pull_of_a_faint_key_in_another_part(gap, value):
    q, k, v = (torch.zeros(1, length, 1, 64) for length in (1, 2, 2))
    q[..., 0], k[0, 0, 0, 0], v[0, 0, 0, 0], v[0, 1, 0, 0] = 1, gap, 1, -value
    v[..., 1:] = 4
    out, lse = undivided.attention(q, k, v, scale=1.0, return_lse=True)
    _, dk, _ = undivided.attention_backward(torch.ones_like(out), q, k[:, :1], v[:, :1], out, lse, scale=1.0)
    faint = torch.sigmoid(torch.tensor(-gap, dtype=torch.float64)).item()
    assert dk[0, 0, 0, 0].item() == pytest.approx(faint * (1 - faint) * (1 + value), rel=0.1)


def test_gradients_of_a_ring_add_up(device, dtype):
    q, k, v = learning(*normal(device, dtype))
    out, lse = undivided.attention(q, k, v, causal=True, return_lse=True)
    grad = torch.randn_like(out)
    blocks = [(k[:, start : start + 35], v[:, start : start + 35], -start) for start in (0, 35)]
    parts = [undivided.attention_backward(grad, q, *kv, out, lse, causal=True, diagonal=at) for *kv, at in blocks]
    dq, dk, dv = zip(*parts, strict=True)
    expected = torch.autograd.grad(out, (q, k, v), grad)
    torch.testing.assert_close((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), expected, atol=4e-3, rtol=4e-3)
