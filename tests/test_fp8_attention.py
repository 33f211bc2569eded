"""`attention(precision="fp8")`. Only Hopper runs it in 8 bits; all else must give the bits of 16."""

import pytest
import torch
from support import int32, learning, normal, plain_attention
from tracing import assert_compiles, assert_passes_opcheck
from undivided import attention, attention_varlen


def relative_error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("skipped without Hopper")


def test_short_sequences_keep_their_bits(device):
    (q, k, v), offsets = normal(device, dim=128, value_dim=128), int32([0, 30, 70], device)
    assert torch.equal(attention(q, k, v, precision="fp8"), attention(q, k, v))
    packed = q[0], k[0], v[0], offsets, offsets
    assert torch.equal(attention_varlen(*packed, precision="fp8"), attention_varlen(*packed))


def test_another_precision_is_an_error():
    with pytest.raises(ValueError, match='precision to be None or "fp8"'):
        attention(*normal("cpu"), precision="int8")


def test_it_compiles(device, fresh_compiler):
    def call(q, k, v):
        return attention(q, k, v, precision="fp8", causal=True)

    assert_compiles(call, normal(device))
    assert_passes_opcheck(call, *normal(device), trains=False)


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [0, 10])
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_are_near(hopper, mean, causal):
    q, k, v = normal("cuda", batch=1, queries=16384, keys=16384, heads=8, key_heads=2, dim=128, value_dim=128)
    k += mean * torch.randn_like(k[:, :1]).sign()
    out, lse = attention(q, k, v, causal=causal, precision="fp8", return_lse=True)
    exact = plain_attention(q[:, -128:], k, v, causal=causal)
    # 16 bits would be off by 0.3%.
    assert 0.02 < relative_error(out[:, -128:], exact[0]) < 0.045
    assert (lse[..., -128:] - exact[1]).abs().max() < 0.01
    offsets = int32([0, 16384], "cuda")
    assert torch.equal(attention_varlen(q[0], k[0], v[0], offsets, offsets, causal=causal, precision="fp8"), out[0])


@pytest.mark.gpu
def test_a_long_sum_does_not_sink(hopper):
    q, k, v = normal("cuda", batch=1, queries=4096, keys=2**17, heads=8, key_heads=1, dim=128, value_dim=128)
    assert (attention(q, k, torch.ones_like(v), precision="fp8") == 1).all()
    v[:, : 2**16], v[:, 2**16 :] = 1, 2
    assert (attention(0 * q, k, v, precision="fp8") == 1.5).all()


@pytest.mark.gpu
def test_graphs_and_the_compiler_take_8_bits_and_training_does_not(hopper, fresh_compiler):
    inputs = normal("cuda", batch=1, queries=16384, keys=16384, heads=8, key_heads=8, dim=128, value_dim=128)

    def call(q, k, v):
        return attention(q, k, v, precision="fp8")

    narrow, wide = call(*inputs), attention(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = call(*inputs)
    graph.replay()
    assert torch.equal(replayed, narrow) and not torch.equal(narrow, wide)
    assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs), narrow)
    assert torch.equal(call(*learning(*inputs)), wide)
