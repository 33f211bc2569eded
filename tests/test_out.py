"""Every function that returns one tensor can write it into the caller's."""

import numpy as np
import pytest
import torch
import undivided
from tracing import assert_compiles


def integers(values, x):
    is_array = isinstance(x, np.ndarray)
    return np.array(values, np.int32) if is_array else torch.tensor(values, dtype=torch.int32, device=x.device)


def untracked(x):
    return x.detach() if isinstance(x, torch.Tensor) else x


# Each takes two tensors of shape (2, 8, 8, 8), and gives one with as many elements.
CALLS = {
    "attention": lambda x, y, **out: undivided.attention(x, y, y, causal=True, **out),
    "attention with a bias": lambda x, y, **out: undivided.attention(x, x, x, layout="bhsd", bias=y, **out),
    "attention_varlen": lambda x, y, **out: undivided.attention_varlen(
        x[0], y[0], y[1], integers([0, 3, 7], x), integers([0, 2, 8], x), **out
    ),
    "attention_cached": lambda x, y, **out: undivided.attention_cached(x, y, y, integers([3, 8], x), **out),
    "matmul": undivided.matmul,
    "linear": lambda x, y, **out: undivided.linear(x, y[0, 0], activation="gelu", **out),
    "softmax": lambda x, y, **out: undivided.softmax(y, 1, **out),
    "log_softmax": lambda x, y, **out: undivided.log_softmax(y, **out),
    "add": lambda x, y, **out: undivided.add(x, y[0], **out),
    "matmul of many axes": lambda x, y, **out: undivided.matmul(x[None], y, **out),
    "linear of many axes": lambda x, y, **out: undivided.linear(x[None], y[0, 0], **out),
    "softmax of many axes": lambda x, y, **out: undivided.softmax(y[None], 2, **out),
    "rms_norm": lambda x, y, **out: undivided.rms_norm(y, x[0, 0, 0], **out),
    "layer_norm of many axes": lambda x, y, **out: undivided.layer_norm(y[None], x[:, :1], x[0, 0], **out),
    "apply_rotary": lambda x, y, **out: undivided.apply_rotary(
        y, undivided.Rotary(*[untracked(x)[0, 0, :, :3]] * 2), **out
    ),
    "add of many axes": lambda x, y, **out: undivided.add(x[None, None], y[0], **out),
}
PLACES = {
    "contiguous": torch.empty_like,
    "transposed": lambda x: torch.empty_like(x).mT,
    "part of a wider tensor": lambda x: torch.cat([x, x, x], -1)[..., 1:9],
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


@pytest.fixture
def inputs(device, dtype):
    return torch.randn(2, 2, 8, 8, 8, device=device, dtype=dtype).unbind()


@pytest.mark.parametrize("place", PLACES)
def test_the_result_is_written_and_returned(call, inputs, place):
    expected = call(*inputs)
    out = PLACES[place](expected).fill_(torch.nan)
    version = out._version
    assert call(*inputs, out=out) is out
    torch.testing.assert_close(out, expected)
    assert out._version > version


def test_numpy(call):
    inputs = torch.randn(2, 2, 8, 8, 8).numpy()
    expected = call(*inputs)
    for out in np.full_like(expected, np.nan), np.full_like(expected, np.nan)[..., ::-1, ::-1]:
        assert call(*inputs, out=out) is out
        np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-6)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="expected out to be writable"):
        call(*inputs, out=out)
    with pytest.raises(TypeError, match=r"expected out .* got Tensor"):
        call(*inputs, out=torch.tensor(expected))


def test_a_wrong_out_is_named_and_left_alone(call, inputs):
    like = torch.zeros_like(call(*inputs))
    wrong = [
        (like[..., 1:], ValueError),
        (like.bfloat16(), TypeError),
        (like.to("meta" if like.is_cpu else "cpu"), ValueError),
        (like[..., :1].expand_as(like), ValueError),
        (like.cpu().numpy(), TypeError),
        (like.tolist(), TypeError),
    ]
    for out, error in wrong:
        with pytest.raises(error, match=r"\bout\b"):
            call(*inputs, out=out)
    assert not like.any()


def test_out_may_not_overlap_an_input(call, inputs):
    like, before = call(*inputs), inputs[1].clone()
    with pytest.raises(ValueError, match=r"out.* overlap|out.* apart"):
        call(*inputs, out=inputs[1].flatten()[: like.numel()].view(like.shape))
    assert torch.equal(inputs[1], before)


def test_out_takes_no_part_in_autograd_or_autocast(call, inputs, device):
    expected = call(*inputs)
    (x, y), out = inputs, torch.empty_like(expected)
    learnt = y.clone().requires_grad_()
    for arguments, target in ((x, learnt), out), (inputs, out.clone().requires_grad_()):
        with pytest.raises(ValueError, match="requires a gradient"):
            call(*arguments, out=target)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(call(x, learnt, out=out), expected)


def test_an_append_and_the_lse_go_with_out(inputs):
    (x, y), lengths = inputs, integers([0, 0], inputs[0])
    expected, out = undivided.attention(x, y, y, return_lse=True), torch.empty_like(x)
    k_cache, v_cache = torch.zeros_like(y), torch.zeros_like(y)
    found = undivided.attention_cached(x, k_cache, v_cache, lengths, new_k=y, new_v=y, return_lse=True, out=out)
    assert found[0] is out and torch.equal(v_cache, y)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)
    assert undivided.attention(x, y, y, return_lse=True, out=out)[0] is out


@pytest.mark.slow
def test_out_compiles(inputs, fresh_compiler):
    def calls(x, y, *outs):
        return [call(x, y, out=out) for call, out in zip(CALLS.values(), outs, strict=True)]

    assert_compiles(calls, [*inputs, *(torch.zeros_like(call(*inputs)) for call in CALLS.values())], trains=False)
