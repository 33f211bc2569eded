"""Linear layers with fused epilogues, gated layers and MLPs against float64, with their gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import undivided
from test_matmul import ACTIVATIONS, assert_agrees
from torch.utils.flop_counter import FlopCounterMode
from tracing import assert_compiles
from undivided import ops

GATES = [name for name in ACTIVATIONS if name]


def draw(*shapes, **like):
    return [torch.randn(shape, **like) / 2 for shape in shapes]


@pytest.mark.parametrize("activation", [None, "gelu_tanh"])
@pytest.mark.parametrize(
    ("batch", "residual"),
    [((70,), (70, 72)), ((3, 7), (7, 72)), ((3, 7), (3, 1, 1)), ((2, 1, 2, 3), (2, 1, 72))],
    ids=str,
)
def test_a_residual_broadcasts(device, dtype, activation, batch, residual):
    assert_agrees(
        lambda *inputs: undivided.linear(*inputs[:3], activation=activation, residual=inputs[3]),
        lambda *inputs: ACTIVATIONS[activation](F.linear(*inputs[:3])) + inputs[3],
        draw((*batch, 24), (72, 24), (72,), residual, device=device, dtype=dtype),
        roundings=3,
    )


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("scale", [(2, 1, 72), (2, 40, 1), ()], ids=str)
def test_a_scale_comes_between_the_activation_and_the_residual(device, dtype, activation, scale):
    assert_agrees(
        lambda *inputs: ops.linear(*inputs[:3], activation, None, *inputs[3:]),
        lambda *inputs: ACTIVATIONS[activation](F.linear(*inputs[:3])) * inputs[4] + inputs[3],
        draw((2, 40, 24), (72, 24), (72,), (2, 40, 72), scale, device=device, dtype=dtype),
        roundings=3 if scale else 40,
    )


def test_a_float32_residual_stays_float32_under_autocast(device):
    x, weight, residual = (x.requires_grad_() for x in draw((40, 16), (72, 16), (40, 72), device=device))
    with torch.autocast(device, torch.bfloat16):
        found = undivided.linear(x, weight, residual=residual)
    torch.testing.assert_close(found, residual + F.linear(x.bfloat16().float(), weight.bfloat16().float()))
    found.sum().backward()
    assert residual.grad.eq(1).all()
    torch.testing.assert_close(x.grad, weight.bfloat16().float().sum(0).bfloat16().float().expand_as(x))


def test_a_residual_may_change_before_the_backward_pass():
    x, weight, residual = (x.requires_grad_() for x in draw((4, 8), (8, 8), (4, 8)))
    stream = residual * 2
    out = undivided.linear(x, weight, activation="relu", residual=stream)
    stream.zero_()
    out.sum().backward()
    assert residual.grad.eq(2).all()


@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("batch", [(), (0,), (3, 27), (2, 1, 2, 3)], ids=str)
def test_gated_linear_and_its_gradients(device, dtype, activation, batch):
    assert_agrees(
        lambda x, both: undivided.gated_linear(x, *both.chunk(2), activation=activation),
        lambda x, both: ACTIVATIONS[activation](F.linear(x, both[:72])) * F.linear(x, both[72:]),
        draw((*batch, 24), (144, 24), device=device, dtype=dtype),
        roundings=3,
    )


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize("activation", GATES)
def test_an_mlp_and_its_gradients(device, dtype, has_gate, activation):
    def ours(x, up, down, extra, bias):
        named = {"gate_weight" if has_gate else "up_bias": extra}
        return ops.mlp(x, up, down, activation, down_bias=bias, residual=x, **named)

    def theirs(x, up, down, extra, bias):
        act = ACTIVATIONS[activation]
        return x + F.linear(
            act(F.linear(x, extra)) * F.linear(x, up) if has_gate else act(F.linear(x, up, extra)), down, bias
        )

    shapes = [(2, 37, 24), (72, 24), (24, 72), (72, 24) if has_gate else (72,), (24,)]
    assert_agrees(ours, theirs, draw(*shapes, device=device, dtype=dtype), roundings=3)


def test_frozen_weights_cost_no_gemm():
    x, gate, up, down = draw((5, 8), (12, 8), (12, 8), (8, 12))
    with FlopCounterMode(display=False) as counter:
        ops.mlp(x.requires_grad_(), up, down, "silu", gate_weight=gate).sum().backward()
    assert counter.get_total_flops() == 2 * 3 * (2 * 5 * 8 * 12)


def test_out_and_numpy_arrays():
    x, gate, up, residual = draw((2, 5, 8), (12, 8), (12, 8), (5, 12))
    for convert in (torch.clone, torch.Tensor.numpy):
        out = convert(torch.full((2, 12, 5), torch.nan).mT)
        assert undivided.gated_linear(*map(convert, (x, gate, up)), out=out) is out
        np.testing.assert_allclose(out, F.silu(x @ gate.T) * (x @ up.T), atol=1e-5)
        assert undivided.linear(convert(x), convert(up), residual=convert(residual), out=out) is out
        np.testing.assert_allclose(out, x @ up.T + residual, atol=1e-5)


SQUARE = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: undivided.linear(SQUARE, SQUARE, residual=torch.ones(3)), ValueError, r"residual .* got \[3\]"),
        (lambda: undivided.linear(SQUARE, SQUARE, residual=torch.ones(2, 4, 4)), ValueError, "residual of a shape"),
        (lambda: undivided.linear(SQUARE, SQUARE, residual=SQUARE.half()), TypeError, "residual .* got float16"),
        (lambda: undivided.linear(SQUARE + 1, SQUARE + 1, residual=SQUARE, out=SQUARE), ValueError, "overlaps resid"),
        (lambda: undivided.gated_linear(SQUARE, SQUARE, SQUARE[:3]), ValueError, r"up_weight .* got \[3, 4\]"),
        (lambda: undivided.gated_linear(SQUARE, SQUARE, SQUARE.half()), TypeError, "up_weight to be float32 like x"),
        (lambda: undivided.gated_linear(SQUARE, SQUARE[0], SQUARE[0]), ValueError, r"gate_weight of shape \(out, in"),
        (lambda: undivided.gated_linear(SQUARE, SQUARE, SQUARE, activation=None), ValueError, "activation .* None"),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.slow
def test_compiles(device, fresh_compiler):
    def block(x, gate, up, down, bias):
        x = ops.linear(undivided.gated_linear(x, gate, up), down, None, "gelu", None, x, x[:, :1])
        return ops.mlp(ops.mlp(x, up, down, "silu", gate_weight=gate, residual=x), up, down, "gelu", up_bias=bias)

    def inputs(batch, rows, width, hidden):
        return draw((batch, rows, width), (hidden, width), (hidden, width), (width, hidden), (hidden,), device=device)

    assert_compiles(block, inputs(2, 5, 8, 12), inputs(3, 7, 16, 20))
    torch._dynamo.reset()
    assert_compiles(block, inputs(2, 5, 8, 12), backend="inductor")
