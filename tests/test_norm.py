"""The norms and RoPE, against plain torch in float64. The Rust tests judge each element by the accuracy rule."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import undivided
from tracing import assert_compiles, assert_passes_opcheck, step
from undivided import Rotary, apply_rotary, layer_norm, rms_norm
from undivided.flash_attn.ops.triton.rotary import apply_rotary_emb_torch

TYPES = [torch.float32, torch.bfloat16, torch.float16]


def plain_norm(kind, x, weight=1, bias=0, eps=1e-5):
    return getattr(F, kind)(x, x.shape[-1:], eps=eps) * weight + bias


def tables(positions, pairs, device):
    angles = torch.rand(positions, pairs, device=device) * 2 * math.pi
    return angles.cos(), angles.sin()


def assert_like_float64(ours, plain, inputs):
    """Results and gradients are within a rounding of their RMS."""
    results, upstream = [], None
    for call, wide in ((ours, False), (plain, True)):
        leaves = [(x.double() if wide else x).detach().requires_grad_() for x in inputs]
        outs = call(*leaves)
        outs = outs if isinstance(outs, tuple) else (outs,)
        upstream = upstream or [torch.randn_like(out) for out in outs]
        grads = [grad.to(out.dtype) for grad, out in zip(upstream, outs, strict=True)]
        results.append([*outs, *torch.autograd.grad(outs, leaves, grads)])
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).norm() <= max(torch.finfo(inputs[0].dtype).eps, 1e-6) * expected.norm()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 50, 256), (256,), (256,)],
        [(7, 33), (33,), (33,)],
        [(2, 40, 64), (2, 1, 64), (2, 1, 64)],
        [(2, 40, 64), (64,), (2, 1, 64)],
        [(2, 3, 2, 4, 24), (2, 1, 1, 1, 24), (4, 24)],
    ],
)
def test_norms_and_their_gradients(device, dtype, shapes):
    x, weight, bias, residual = (torch.randn(shape, device=device).to(dtype) for shape in [*shapes, shapes[0]])
    assert_like_float64(layer_norm, lambda *inputs: plain_norm("layer_norm", *inputs), [x, weight, bias])
    assert_like_float64(rms_norm, lambda x: plain_norm("rms_norm", x, eps=1e-6), [x])
    assert_like_float64(
        lambda x, residual, weight: rms_norm(x, weight, eps=0.1, residual=residual),
        lambda x, residual, weight: (plain_norm("rms_norm", x + residual, weight, eps=0.1), x + residual),
        [x, residual, weight.float()],
    )


@pytest.mark.parametrize("used", [0, 1])
def test_one_of_two_results_may_go_unused(device, used):
    assert_like_float64(
        lambda x, residual: layer_norm(x, residual=residual)[used],
        lambda x, residual: (plain_norm("layer_norm", x + residual), x + residual)[used],
        torch.randn(2, 5, 64, device=device).unbind(),
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "pairs", "dtype"), [(64, 32, TYPES[1]), (64, 16, TYPES[2]), (46, 20, TYPES[0])])
def test_rotary_and_its_gradient(device, dtype, dim, pairs, interleaved):
    x, rotary = torch.randn(2, 9, 3, dim, device=device).to(dtype), Rotary(*tables(20, pairs, device), interleaved)
    given = torch.randint(20, (2, 9), device=device)
    for positions in (None, given, given[0].int()):
        rows = slice(9) if positions is None else positions

        def plain(x, rows=rows):
            return apply_rotary_emb_torch(x, rotary.cos[rows], rotary.sin[rows], interleaved)

        def heads_first(x, positions=positions):
            return apply_rotary(x.transpose(1, 2), rotary, positions=positions, layout="bhsd").transpose(1, 2)

        assert_like_float64(lambda x, positions=positions: apply_rotary(x, rotary, positions=positions), plain, [x])
        assert_like_float64(heads_first, plain, [x])
        assert heads_first(x).is_contiguous()
    packed = apply_rotary(x.flatten(0, 1), rotary, positions=given.flatten())
    assert torch.equal(packed, apply_rotary(x, rotary, positions=given).flatten(0, 1))


def test_a_large_mean_costs_no_accuracy(device):
    out = layer_norm(40_000 + torch.arange(4.0, device=device))
    assert out.tolist() == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416], abs=1e-4)
    assert not layer_norm(torch.full((2, 3072), 1000.1, device=device)).any()


def test_no_rows_give_zero_gradients(device):
    out, dx, dweight = step(rms_norm, [torch.ones(0, 8, device=device), torch.ones(8, device=device)])
    assert out.shape == dx.shape == (0, 8) and dweight.tolist() == [0] * 8


def test_numpy_and_out(device):
    x, rotary = torch.randn(2, 4, 3, 16, device=device), Rotary(*tables(4, 8, device))
    for call in (rms_norm, layer_norm, lambda x, **out: apply_rotary(x, rotary, **out)):
        out = torch.full((2, 3, 4, 20), math.nan, device=device).transpose(1, 2)
        assert call(x, out=out[..., :16]).data_ptr() == out.data_ptr()
        assert torch.equal(out[..., :16], call(x)) and out[..., 16:].isnan().all()
        with pytest.raises(ValueError, match="overlaps x"):
            call(x, out=x)
    np.testing.assert_allclose(layer_norm(x.cpu().numpy()), layer_norm(x).cpu().numpy(), atol=1e-6)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, _: rms_norm(x, x[0, 0, 0, :5]), ValueError, r"weight of shape \[8\].*got \[5\]"),
        (lambda x, _: layer_norm(x, None, x.new_ones(7, 8)), ValueError, "bias of shape"),
        (lambda x, _: rms_norm(x[None], x.new_ones(5)), ValueError, "weight of shape"),
        (lambda x, _: rms_norm(x, 1.0), TypeError, "weight to be a torch tensor"),
        (lambda x, _: rms_norm(x, residual=x[0]), ValueError, "residual of shape"),
        (lambda x, _: rms_norm(x, residual=x.half()), TypeError, "residual to be float32"),
        (lambda x, _: rms_norm(x, residual=x, out=x), ValueError, "out=None with a residual"),
        (lambda x, _: rms_norm(x, eps=-1), ValueError, "eps of at least 0"),
        (lambda x, _: rms_norm(x, eps=None), TypeError, "eps to be a float"),
        (lambda x, _: rms_norm(x.sum()), ValueError, "at least one axis"),
        (lambda x, _: rms_norm(x.double()), TypeError, "float64"),
        (lambda x, table: apply_rotary(x, (table, table)), TypeError, "undivided.Rotary"),
        (lambda x, table: apply_rotary(x, Rotary(table[:2], table[:2])), ValueError, "cover 4 tokens, got 2"),
        (lambda x, table: apply_rotary(x[..., :6], Rotary(table, table)), ValueError, "1 to 3 pairs"),
        (lambda x, table: apply_rotary(x[0, 0], Rotary(table, table)), ValueError, "4 axes"),
        (lambda x, table: apply_rotary(x, Rotary(table, table), layout="sbhd"), ValueError, "layout"),
        (lambda x, table: apply_rotary(x, Rotary(table, table), positions=table[0]), TypeError, "int32 or int64"),
        (lambda x, table: apply_rotary(x, Rotary(table, table), positions=table.int()), ValueError, "positions of"),
        (lambda x, table: apply_rotary(x, Rotary(table.requires_grad_(), table)), ValueError, "detached tables"),
    ],
)
def test_errors_name_the_cause(call, error, message, trains):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 4, 3, 8, requires_grad=trains), torch.ones(5, 4))


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_position_beyond_the_tables_is_an_error(device, bad):
    x, rotary = torch.ones(3, 2, 16, device=device), Rotary(*tables(5, 8, device))
    with pytest.raises(ValueError, match=f"positions.*{bad}"):
        out = apply_rotary(x, rotary, positions=torch.tensor([0, bad, 4], device=device))
        assert out.isnan().flatten(1).float().mean(1).tolist() == [0, 1, 0]
        undivided.add(x, x)


def test_autocast_promotes_as_torch_does(device):
    x, weight = torch.randn(4, 32, device=device), torch.ones(32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert layer_norm(x.bfloat16(), weight).dtype == F.layer_norm(x.bfloat16(), [32], weight).dtype
        assert [result.dtype for result in rms_norm(x.bfloat16(), weight, residual=x)] == [torch.float32] * 2


def block(x, residual, weight, positions, rotary):
    normalized, total = layer_norm(x, weight, weight, residual=residual)
    return apply_rotary(rms_norm(normalized.transpose(1, 2), weight), rotary, positions=positions, layout="bhsd"), total


def block_inputs(tokens, device):
    x, residual = torch.randn(2, 2, tokens, 3, 16, device=device)
    return x, residual, torch.randn(16, device=device), torch.randint(11, (tokens,), device=device)


@pytest.mark.parametrize("trains", [pytest.param(False, marks=pytest.mark.slow), True])
def test_they_compile(device, fresh_compiler, trains):
    rotary = Rotary(*tables(11, 8, device))
    samples = [block_inputs(tokens, device) for tokens in (5, 7)]
    assert_compiles(lambda *inputs: block(*inputs, rotary), *samples, trains=trains)


@pytest.mark.slow
def test_they_pass_opcheck(device):
    rotary = Rotary(*tables(11, 8, device))
    found = assert_passes_opcheck(lambda *inputs: block(*inputs, rotary), *block_inputs(5, device))
    assert found == {"undivided::norm", "undivided::norm_backward"}


@pytest.mark.gpu
def test_they_replay_in_a_cuda_graph():
    inputs, rotary, graph = block_inputs(9, "cuda"), Rotary(*tables(11, 8, "cuda")), torch.cuda.CUDAGraph()
    block(*inputs, rotary)
    with torch.cuda.graph(graph):
        results = block(*inputs, rotary)
    torch._foreach_copy_(inputs, block_inputs(9, "cuda"))
    graph.replay()
    assert all(map(torch.equal, results, block(*inputs, rotary)))


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_beyond_32_bits():
    x = torch.zeros(2**23 + 16, 1, 1, 256, dtype=torch.bfloat16, device="cuda")
    x[-1], table = 2, torch.zeros(1, 128, device="cuda")
    for out, last in ((rms_norm(x), [1] * 256), (apply_rotary(x, Rotary(table, table + 1)), [-2] * 128 + [2] * 128)):
        assert out[-1].flatten().tolist() == last and not out[:-1].any()


def test_a_bad_position_on_the_cpu_writes_nothing():
    x, positions = torch.ones(1, 4096, 1, 8), torch.zeros(4096, dtype=torch.int64)
    out, positions[-1] = torch.zeros_like(x), 99
    with pytest.raises(ValueError, match="positions from 0 to 9, got 99"):
        apply_rotary(x, Rotary(*tables(10, 4, "cpu")), positions=positions, out=out)
    assert not out.any()
