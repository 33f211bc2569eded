"""torch.compile, torch.export, opcheck and autocast."""

import io
import subprocess
import sys

import pytest
import torch
import undivided
import undivided.ops
from support import counting, int32, learning, normal, rows
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from tracing import assert_compiles, assert_passes_opcheck, step
from undivided.ops._norm import quantizing_norm

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def small(device, dtype, length=5, batch=2):
    return normal(device, dtype, batch=batch, queries=length, keys=length + 2, heads=6, key_heads=3)


def transposed(q, k, v):
    return undivided.attention(q.transpose(1, 2).contiguous().transpose(1, 2), k, v, causal=True, deterministic=True)


def everything(q, k, v):
    mask = undivided.prepare_mask((q[:, None, :, 0, :1] > k[:, None, None, :, 0, 0]).expand(-1, 6, -1, -1))
    options = {"window": (3, None), "softcap": 5.0, "diagonal": k.shape[1] - q.shape[1], "dropout": 0.2, "seed": 2**63}
    bias, sinks = k[:, None, None, :, 0, 1] * 2, q[0, 0, :, 0] * 2
    return undivided.attention(
        q, k, v, mask=mask, bias=bias, sinks=sinks, return_lse=True, deterministic=True, **options
    )


def packed(q, k, v):
    offsets = [torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1] for x in (q, k)]
    longest = offsets[0].diff().max()
    tokens = (x.flatten(0, 1) for x in (q, k, v))
    return undivided.attention_varlen(*tokens, *offsets, max_seqlen_q=longest, causal=True, deterministic=True)


def explicit(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = undivided.attention(q, k, v, layout="bhsd", return_lse=True, deterministic=True)
    dq, dk, dv = undivided.attention_backward(q, q, k, v, out, lse, layout="bhsd", deterministic=True)
    return out, dq, dk, dv


CALLS = [transposed, everything, packed, explicit]


def layer(q, k, v):
    """The other operations that have gradients."""
    parts = [
        undivided.attention(q, k[:, s], v[:, s], return_lse=True, deterministic=True)
        for s in (slice(3), slice(3, None))
    ]
    out = undivided.merge([part[0] for part in parts], [part[1] for part in parts])[0]
    hidden = undivided.linear(undivided.add(out, v[0, 0, 0]), k[0, :, 0] / 8, v[0, :, 0, 0], activation="gelu")
    return undivided.log_softmax(undivided.matmul(undivided.softmax(hidden), v[0, :, 1]), 1)


def fused_layers(q, k, v):
    x, gate, up = q[:, :, 0], k[0, :, 0] / 8, k[0, :, 1] / 8
    x = undivided.ops.linear(undivided.gated_linear(x, gate, up), up.T, None, "gelu", None, x, v[:, :1, 0])
    x = undivided.ops.mlp(x, up, gate.T, "silu", gate_weight=gate, residual=x)
    return undivided.linear_cross_entropy(undivided.linear(x, gate), up.T, (q[:, :, 0, 0] > 0).long())


def other_layers(q, k, v):
    """Every token has an expert: the saved rows of others are not written, and opcheck would compare them."""
    table, ids = v[0, 0, 0], (q[0, :, :2, 0] > 0).long()
    out = undivided.attention(q, k, v, score_mod=lambda score, b, h, i, j: score * table[j], deterministic=True)
    x = undivided.rms_norm(out[0, :, 0], table)
    x = undivided.experts(x, k[:, :6, 0] / 8, v[:, :3, 0].mT / 8, ids, q[0, :, :2, 1])
    return undivided.grouped_matmul(x, k[:, :, 1].mT, int32([1, 4], q.device))


def fp8_training(q, k, v):
    return undivided.linear(q, k[0, :, 0], v[0, :, 0, 0], precision="fp8")


def fp8_inference(q, k, v):
    x, ids = q[0, :, 0], (q[0, :, :2, 0] > 0).long()
    gate_up, down = (undivided.quantize(weight, block=(128, 128)) for weight in (k[:, :6, 0] / 8, v[:, :3, 0].mT / 8))
    mixed = undivided.experts(x, gate_up, down, ids, q[0, :, :2, 1], precision="fp8")
    grouped = undivided.grouped_matmul(x, gate_up.mT, int32([1, 4], q.device))
    return mixed, grouped, undivided.Quantized(*quantizing_norm(x, {"kind": "rms_norm", "eps": 1e-6})[0]).dequantize()


def decoding(q, k_cache, v_cache):
    lengths = torch.arange(q.shape[0], dtype=torch.int32, device=q.device) + 1
    rotary = undivided.Rotary(k_cache[0, :, 0, :8].cos(), k_cache[0, :, 0, :8].sin())
    new = {"new_k": q[:, :1, :3] * 2, "new_v": q[:, :1, 3:], "rotary": rotary}
    appending = undivided.attention_cached(q[:, :1], k_cache, v_cache, lengths, causal=True, **new)
    return appending, *undivided.attention_cached(q, k_cache, v_cache, lengths + 1, window=(2, None), return_lse=True)


def drafting(q, k_cache, v_cache):
    lengths, new = torch.ones(q.shape[0], dtype=torch.int32, device=q.device), q[:, :2, :3]
    undivided.write_cache(k_cache, v_cache, new[0], new[1], torch.arange(2, device=q.device))
    results = []
    for draft in {"tree_mask": q[:1, :1, :2, :2] > 0}, {"mask_mod": lambda b, h, i, j: j <= i}:
        undivided.attention_cached(q[:, :2], k_cache, v_cache, lengths, new_k=new, new_v=new, **draft)
        results.append(undivided.attention_cached(q[:, :2], k_cache, v_cache, lengths + 2, **draft))
    return results


@pytest.mark.slow
def test_every_operation_passes_opcheck(device, dtype):
    checked = assert_passes_opcheck(decoding, *small(device, dtype), trains=False)
    checked |= assert_passes_opcheck(drafting, *small(device, dtype), trains=False)
    for call in *CALLS, layer:
        checked |= assert_passes_opcheck(call, *small(device, dtype))
    checked |= assert_passes_opcheck(fp8_inference, *small(device, dtype), trains=False)
    for call in fused_layers, other_layers, fp8_training:
        checked |= assert_passes_opcheck(call, *small(device, dtype))
    # The backward pass of these two only raises, which tests/test_cached.py shows.
    q, k, _ = small(device, dtype)
    torch.library.opcheck(torch.ops.undivided.attention_cached_tie.default, (q, [k]))
    checked |= {"undivided::attention_cached_tie", "undivided::attention_cached_backward"}
    # The backend's own operators are defined once a test has imported it, and only compiled code calls them.
    code = "import torch, undivided.ops; print(*torch._C._dispatch_get_all_op_names())"
    names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert checked == {name for name in names if name.startswith("undivided::")}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_one_graph_trains_at_every_size(device, dtype, call):
    assert_compiles(call, small(device, dtype), small(device, dtype, length=9, batch=4))


@pytest.mark.slow
def test_inductor_gives_eagers_values_and_strides(device, dtype):
    def calls(*inputs):
        return transposed(*inputs), *everything(*inputs), packed(*inputs), layer(*inputs)

    assert_compiles(calls, small(device, dtype), small(device, dtype, length=9, batch=4), backend="inductor")


@pytest.mark.slow
def test_inductor_appends_to_a_cache_where_it_lies(device, dtype, monkeypatch):
    samples = small(device, dtype), small(device, dtype, length=9, batch=4)
    assert_compiles(decoding, *samples, trains=False, backend="inductor")

    def latent(q, cache, lengths):
        return undivided.attention_cached(q, cache, cache[..., :32], lengths, new_k=q[:, :, :3])

    q, k_cache, v_cache = samples[0]
    lengths, places, run = int32([1, 2], device), [], undivided._native.attention_cached
    expected = step(latent, [q, k_cache, lengths], trains=False)
    monkeypatch.setattr(undivided._native, "attention_cached", lambda *x: places.append(x[2].data_ptr()) or run(*x))
    torch.testing.assert_close([torch.compile(latent, fullgraph=True)(q, k_cache, lengths), q, k_cache], expected[:3])
    torch.compile(decoding, fullgraph=True, dynamic=True)(q, k_cache, v_cache)
    assert places == [k_cache.data_ptr()] * 3


@pytest.mark.gpu
def test_a_compiled_cuda_graph_decodes():
    compiled, inputs = torch.compile(decoding, fullgraph=True, mode="reduce-overhead"), small("cuda", torch.float16)
    for cache in inputs[1:]:
        torch._dynamo.mark_static_address(cache)
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        inputs[0].normal_()
        expected = step(decoding, inputs, trains=False)
        torch.testing.assert_close([*compiled(*inputs), *inputs], expected, rtol=5e-3, atol=5e-3)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def dropped(q, k, v):
    return undivided.attention(q, k, v, dropout=0.5, deterministic=True)


@pytest.mark.slow
def test_two_calls_with_dropout_are_not_merged():
    first, second = torch.compile(lambda *x: (dropped(*x), dropped(*x)), fullgraph=True, backend="aot_eager")(
        *learning(*normal("cpu"))
    )
    assert not torch.equal(first, second)


@pytest.mark.slow
def test_a_compiled_checkpoint_keeps_dropouts_mask(device, dtype):
    compiled = torch.compile(lambda *x: checkpoint(dropped, *x, use_reentrant=False), fullgraph=True)
    q, k, v = learning(*normal(device, dtype, batch=1, queries=64, keys=64, heads=1, key_heads=1))
    # With v the identity the output is the kept weights, and with that gradient dv is their transpose.
    identity = torch.eye(64, device=device, dtype=dtype).view(v.shape).requires_grad_()
    out = compiled(q, k, identity)
    out.backward(identity.detach())
    assert 0.4 < (out == 0).float().mean() < 0.6
    assert torch.equal(out.squeeze() == 0, identity.grad.squeeze().T == 0)


@pytest.mark.gpu
def test_compiled_cuda_graphs_train_and_drop_anew():
    compiled = torch.compile(lambda *x: (transposed(*x), dropped(*x).detach()), fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    patterns = []
    for _ in range(4):
        inputs = normal("cuda", torch.float16, queries=64, keys=64)
        inputs[2] = torch.eye(64, device="cuda", dtype=torch.float16)[None, :, None].repeat(2, 1, 4, 1)
        out, weights, *gradients = step(compiled, inputs)
        torch.testing.assert_close([out, *gradients], step(transposed, inputs))
        patterns.append(weights == 0)
    assert not torch.equal(*patterns[-2:])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_mask_prepared_outside_a_graph_serves_inside():
    inputs, mask = normal("cpu"), undivided.prepare_mask(torch.rand(70, 70) > 0.5)
    compiled = torch.compile(undivided.attention, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*inputs, mask=mask), undivided.attention(*inputs, mask=mask))


@pytest.mark.slow
def test_a_program_exported_for_inference_is_saved_and_trained():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return transposed(q, k, v)

    inputs, saved = small("cpu", torch.float32), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), tuple(inputs)), saved)
    saved.seek(0)
    torch.testing.assert_close(step(torch.export.load(saved).module(), inputs), step(transposed, inputs))


def test_tracers_and_wrappers_see_the_operation():
    q, k, v = counting("cpu")
    assert rows(make_fx(lambda v: undivided.attention(q, k, v))(v)(2 * v)) == [3] * 4
    both = undivided.attention(q, k, TwoTensor(v, 2 * v))
    assert (rows(both.a), rows(both.b)) == ([1.5] * 4, [3] * 4)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert undivided.attention(q, k, v[..., :8]).shape == (1, 4, 1, 8)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast_casts_the_inputs(device, compiled):
    q, k, v = counting(device)
    q, k = learning(q.float(), k.float())
    attend = (
        torch.compile(undivided.attention, fullgraph=True, backend="aot_eager") if compiled else undivided.attention
    )
    with torch.autocast(device, torch.bfloat16):
        out = attend(q, k, v)
    out.sum().backward()
    assert (out.dtype, rows(out), q.grad.dtype) == (torch.bfloat16, [1.5] * 4, torch.float32)
    with pytest.raises(TypeError, match="v to be float32 like q, got bfloat16"):
        undivided.attention(q, k, v)
