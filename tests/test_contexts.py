"""Calls in a green context: in the order of its streams, and planned for its SMs."""

import contextlib

import pytest
import torch
import undivided
from support import int32, normal

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def partition(sms, how):
    green = pytest.importorskip("torch.cuda.green_contexts").GreenContext.create(sms, torch.cuda.current_device())
    torch.cuda.synchronize()
    if how == "stream":
        if not hasattr(green, "Stream"):
            pytest.skip("this torch gives a green context no stream")
        with torch.cuda.stream(green.Stream()):
            yield
            torch.cuda.current_stream().synchronize()
        return
    green.set_context()
    try:
        yield
        torch.cuda.current_stream().synchronize()
    finally:
        green.pop_context()


@pytest.mark.parametrize("how", ["current", "stream"])
def test_a_call_waits_for_earlier_work(how):
    q, k, v = normal("cuda", queries=300, keys=300)
    expected, late = undivided.attention(q, k, v), torch.zeros_like(q)
    with partition(16, how):
        undivided.attention(late, k, v)
        torch.cuda._sleep(200_000_000)
        late.copy_(q)
        torch.testing.assert_close(undivided.attention(late, k, v), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("how", ["current", "stream"])
@pytest.mark.parametrize("sms", [2, 8, 24])
def test_every_operation_fits_a_small_partition(sms, how):
    q, k, v = normal("cuda", batch=1, queries=1536, keys=1536, heads=5, key_heads=5, dim=128, value_dim=128)
    x, rows = torch.randn(2048, 2048, device="cuda").bfloat16() / 8, torch.randn(64, 200_000, device="cuda")
    lengths = int32([1500], "cuda")

    def results():
        out, lse = undivided.attention(q, k, v, causal=True, return_lse=True)
        return [
            undivided.attention(q, k, v),
            *undivided.attention_backward(v, q, k, v, out, lse, causal=True),
            *(undivided.attention_cached(q[:, :queries], k, v, lengths) for queries in (1, 200)),
            undivided.linear(x, x),
            *(undivided.softmax(rows.to(dtype)) * 200_000 for dtype in (torch.float32, torch.bfloat16)),
        ]

    expected = results()
    with partition(sms, how):
        torch.testing.assert_close(results(), expected, rtol=0.02, atol=0.02)
