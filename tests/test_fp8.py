"""Quantized tensors, and the layers in FP8."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import undivided
from tracing import assert_compiles
from undivided import Quantized, quantize

FP8 = torch.float8_e4m3fn
BLOCKS = [(None, None), (1, None), (1, 128), (128, 128), (None, 1), (128, 1)]


def exact(x):
    """Its values in float64, without our kernels."""
    if not isinstance(x, Quantized):
        return x.double()
    scale = x.scale.double()[(..., *[None] * (x.data.dim() - x.scale.dim()))]
    for axis in (-2, -1):
        if 1 < scale.shape[axis] < x.shape[axis]:
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, x.shape[axis])
    return x.data.double() * scale


def error(found, right):
    return ((found.double() - right.double()).norm() / right.double().norm()).item()


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("shape", [(300, 264), (2, 1, 2, 131, 70)])
def test_quantize_rounds_each_block_as_torch_does(device, block, shape):
    x = normal(device, *shape) * torch.logspace(-20, 20, shape[-2], device=device)[:, None].bfloat16()
    found, sides = quantize(x, block=block), [side or extent for side, extent in zip(block, shape[-2:], strict=True)]
    largest = F.max_pool2d(x.cpu().float().abs().reshape(-1, *shape[-2:]), sides, ceil_mode=True)
    assert (found.data.dtype, found.shape) == (FP8, x.shape)
    assert torch.equal(found.scale.cpu(), largest.reshape(*shape[:-2], *largest.shape[-2:]) / 448)
    scales = exact(Quantized(torch.ones(shape).to(FP8), found.scale.cpu())).float()
    assert torch.equal(found.data.cpu().float(), (x.cpu() / scales).clamp(-448, 448).to(FP8).float())
    assert torch.equal(found.dequantize(), exact(found).float())
    assert torch.equal(found.mT.dequantize(torch.bfloat16), exact(found).float().bfloat16().mT)


@pytest.mark.parametrize("block", [(1, None), (1, 128)])
def test_zeros_stay_zero_and_nan_comes_out(device, block):
    x = torch.arange(2.0, device=device)[:, None].repeat(1, 128)
    weight, rows = quantize(torch.ones(16, 128, device=device), block=block), quantize(x, block=block)
    assert rows.scale.isfinite().all() and rows.data.float().isfinite().all()
    assert undivided.linear(rows, weight).tolist() == [[0.0] * 16, [128.0] * 16]
    for bad in math.nan, math.inf:
        x[0, 5] = bad
        out = undivided.linear(quantize(x, block=block), weight)
        assert out[0].isnan().all() and (out[1] == 128).all()


def test_depth_costs_no_accuracy(device):
    ones = torch.ones(16, 65536, device=device, dtype=torch.bfloat16)
    assert (undivided.linear(quantize(ones), quantize(ones)) == 65536).all()
    assert (undivided.linear(ones, ones, precision="fp8") == 65536).all()


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize(
    "blocks",
    [((1, None), (1, None)), ((1, 128), (128, 128)), (None, (128, 128)), (None, (None, None)), ((1, 128), None)],
)
def test_layers_are_exact_on_quantized_operands(device, rows, blocks):
    x, weight, gate = normal(device, 2, rows, 272), normal(device, 264, 272) / 16, normal(device, 264, 272) / 16
    x, weight, gate = (
        quantize(t, block=b) if b else t for t, b in zip((x, weight, gate), (*blocks, blocks[1]), strict=True)
    )
    bias, residual, sums = normal(device, 264), normal(device, 2, rows, 264), exact(x) @ exact(weight).T
    out = undivided.linear(x, weight, bias, activation="gelu", residual=residual)
    assert out.dtype == torch.bfloat16 and error(out, F.gelu(sums + bias) + residual) < 2.5e-3
    assert torch.equal(undivided.linear(x, weight, bias, activation="gelu", residual=residual, out=out * 0), out)
    assert error(undivided.gated_linear(x, gate, weight), F.silu(exact(x) @ exact(gate).T) * sums) < 4e-3


@pytest.mark.parametrize("shape", [(), (1,), (200,), (200, 1), (2, 3)])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_checkpoints_are_taken_as_they_are(device, shape, kind):
    weight = Quantized(normal(device, 200, 300).to(FP8), (2.0 ** torch.randint(-9, 0, shape)).to(kind).to(device))
    x = normal(device, 5, 300, dtype=torch.float16)
    out = undivided.linear(x, weight)
    assert out.dtype == torch.float16 and error(out, x.double() @ exact(weight).T) < 4e-4
    assert torch.equal(copy.deepcopy(weight).dequantize(), weight.dequantize())


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("size", [1.0, 1e-25])
def test_training_gives_all_gradients_however_small(device, is_gated, size):
    shapes = [(2, 100, 272), (136, 272), (136, 272)] if is_gated else [(2, 100, 272), (136, 272), (136,), (100, 136)]
    inputs = [(normal(device, *shape) / (16 if shape[0] == 136 else 1)).requires_grad_() for shape in shapes]
    # Its columns differ by far more than FP8's range.
    grad = normal(device, 2, 100, 136) * size * torch.logspace(0, -8, 136, device=device).bfloat16()
    wide = [x.detach().double().requires_grad_() for x in inputs]
    if is_gated:
        out, right = (
            undivided.gated_linear(*inputs, precision="fp8"),
            F.silu(wide[0] @ wide[1].T) * (wide[0] @ wide[2].T),
        )
    else:
        out = undivided.linear(*inputs[:3], activation="silu", residual=inputs[3], precision="fp8")
        right = F.silu(F.linear(*wide[:3])) + wide[3]
    found, expected = torch.autograd.grad(out, inputs, grad), torch.autograd.grad(right, wide, grad.double())
    assert 0.005 < error(out, right) < 0.07
    assert all(error(*pair) < 0.07 for pair in zip(found, expected, strict=True))
    assert error(found[1][-8:], expected[1][-8:]) < 0.08


def test_inference_gives_what_training_gives(device):
    x, weight = normal(device, 1, 1, 2, 70, 136, dtype=torch.float32), normal(device, 40, 136, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = undivided.linear(x, weight, precision="fp8")
        assert out.dtype == torch.bfloat16
        assert torch.equal(out, undivided.linear(x, weight.requires_grad_(), precision="fp8"))


@pytest.mark.parametrize("blocks", [((1, None), (None, 1)), ((1, 128), (128, 128)), (None, (128, 128))])
def test_grouped_matmul(device, blocks):
    a, b = (
        quantize(x, block=own) if own else x
        for x, own in zip((normal(device, 200, 144), normal(device, 3, 144, 136)), blocks, strict=True)
    )
    out = undivided.grouped_matmul(a, b, torch.tensor([1, 1, 190], dtype=torch.int32, device=device))
    assert error(out[:190], torch.cat([exact(a)[:1] @ exact(b)[0], exact(a)[1:190] @ exact(b)[2]])) < 2.5e-3
    assert (out[190:] == 0).all()


@pytest.mark.parametrize("intermediate", [128, 72])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 6e-3), ("fp8", 0.06)])
def test_experts(device, intermediate, precision, tolerance):
    shapes = (4, 2 * intermediate, 144), (4, 144, intermediate)
    weights = [quantize(normal(device, *shape) / 12, block=(128, 128)) for shape in shapes]
    x, ids, shares = normal(device, 150, 144), torch.randint(5, (150, 2), device=device), normal(device, 150, 2)
    right = undivided.experts(x.float(), *(weight.dequantize() for weight in weights), ids, shares)
    assert error(undivided.experts(x, *weights, ids, shares, precision=precision), right) < tolerance


def test_they_compile(device):
    def infer(x, weight):
        rows = quantize(x, block=(1, 128))
        return undivided.linear(rows, quantize(weight)), rows.dequantize(), undivided.linear(x, quantize(weight))

    def train(x, weight):
        return undivided.gated_linear(x, weight, weight * 2, precision="fp8"), undivided.linear(
            x, weight, precision="fp8"
        )

    samples = [(normal(device, rows, 272), normal(device, 136, 272)) for rows in (300, 400)]
    assert_compiles(infer, *samples, trains=False)
    assert_compiles(train, *samples)
    weight = quantize(samples[0][1])
    compiled = torch.compile(undivided.linear, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(samples[0][0], weight), undivided.linear(samples[0][0], weight))


def test_bad_input_is_named(device):
    x = normal(device, 4, 256)
    weight, leaf = quantize(x), x.clone().requires_grad_()
    for kind, words, call in [
        (ValueError, "1, 128 and None", lambda: quantize(x, block=(1, 32))),
        (ValueError, "two axes", lambda: quantize(x[0])),
        (TypeError, "float16, bfloat16 or float32", lambda: quantize(x.double())),
        (TypeError, "torch tensor", lambda: quantize(x.float().cpu().numpy())),
        (TypeError, "float8_e4m3fn", lambda: Quantized(x, weight.scale)),
        (ValueError, r"\[4, 8\]", lambda: Quantized(weight.data, x[:, :8])),
        (TypeError, "Quantized", lambda: undivided.linear(x, weight.data)),
        (ValueError, "inner elements", lambda: undivided.linear(x, quantize(x, block=(None, 1)))),
        (ValueError, "precision", lambda: undivided.linear(x, x, precision="fp4")),
        (ValueError, "overlap", lambda: undivided.linear(x, x, precision="fp8", out=x[:, :4])),
        (ValueError, "no_grad", lambda: undivided.linear(leaf, weight, precision="fp8")),
        (RuntimeError, "no derivative", lambda: undivided.linear(leaf, weight).sum().backward()),
    ]:
        with pytest.raises(kind, match=words):
            call()


def test_higher_and_forward_derivatives_are_refused(device):
    x, weight = torch.randn(2, 8, 8, device=device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises((RuntimeError, NotImplementedError)):
        undivided.linear(torch.autograd.forward_ad.make_dual(x, x), weight, precision="fp8")
    out = undivided.linear(x.requires_grad_(), weight.requires_grad_(), precision="fp8")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), weight, create_graph=True)


def test_a_vector_is_one_row(device):
    x, weight, out = torch.randn(40, device=device), torch.randn(8, 40, device=device), torch.empty(8, device=device)
    expected = undivided.linear(x[None], weight, precision="fp8")[0]
    assert undivided.linear(x, weight, precision="fp8", out=out) is out
    assert torch.equal(out, expected)
    assert torch.equal(undivided.linear(x.requires_grad_(), weight, precision="fp8"), expected)


def test_autocast_leaves_the_bias_of_two_quantized_operands(device):
    x, bias = undivided.quantize(torch.randn(8, 32, device=device)), torch.randn(8, device=device)
    with torch.autocast(device, torch.float16):
        found = undivided.linear(x, x, bias)
    assert torch.equal(found, undivided.linear(x, x, bias))
