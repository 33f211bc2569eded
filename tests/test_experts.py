"""grouped_matmul and experts against float64, with their gradients."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import undivided
from backend import assert_same_meaning
from test_matmul import ACTIVATIONS, assert_agrees
from torch.utils.flop_counter import FlopCounterMode
from tracing import assert_compiles


def ends(*offsets, device="cpu"):
    return torch.tensor(offsets, dtype=torch.int32, device=device)


def looped_groups(a, b, offsets):
    parts = [slice(*bounds) for bounds in itertools.pairwise([0, *offsets.tolist()])]
    if b.dim() == 2:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    rows = torch.cat([a[part] @ matrix for part, matrix in zip(parts, b, strict=True)])
    return F.pad(rows, (0, 0, 0, len(a) - len(rows)))


def looped_experts(x, gate_up, down, ids, weights, activation="silu"):
    gate, up = torch.einsum("th,eih->tei", x, gate_up).chunk(2, -1)
    shares = ((ids[..., None] == torch.arange(len(down), device=x.device)) * weights[..., None]).sum(1)
    return torch.einsum("tei,ehi,te->th", ACTIVATIONS[activation](gate) * up, down, shares)


def block(tokens, device, dtype, sizes=(5, 24, 40), top_k=3):
    """Some ids name no expert."""
    count, hidden, intermediate = sizes
    shapes = [(tokens, hidden), (count, 2 * intermediate, hidden), (count, hidden, intermediate), (tokens, top_k)]
    *tensors, weights = [torch.randn(shape, device=device, dtype=dtype) / 2 for shape in shapes]
    return [*tensors, torch.randint(-1, count + 1, (tokens, top_k), device=device), weights]


def leave_nan_in_freed_memory(device):
    for size in 64, 4096, 1 << 20:
        torch.full((size,), torch.nan, device=device)


@pytest.mark.parametrize(
    ("offsets", "rows", "counts"),
    [((0, 3, 3, 4), [16] * 3 + [32], [0, 3, 0, 1]), ((1, 8, 70), [8] + [16] * 7 + [24] * 62, [1, 7, 62])],
)
def test_groups_have_any_size(device, offsets, rows, counts):
    like = {"device": device, "dtype": torch.bfloat16}
    b = torch.arange(1, len(offsets) + 1, **like)[:, None, None].repeat(1, 8, 8).requires_grad_()
    leave_nan_in_freed_memory(device)
    out = undivided.grouped_matmul(torch.ones(len(rows), 8, **like), b, ends(*offsets, device=device))
    out.sum().backward()
    assert out.tolist() == [[value] * 8 for value in rows]
    assert b.grad.flatten(1).tolist() == [[count] * 64 for count in counts]


@pytest.mark.parametrize("shapes", [((150, 24), (4, 24, 72)), ((150, 17), (4, 17, 9)), ((72, 150), (150, 24))], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_matmul_and_its_gradients(device, dtype, shapes, transposed):
    a, b = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    offsets, b = ends(70, 70, 73, 141, device=device), b.mT.contiguous().mT if transposed else b
    assert_agrees(
        lambda a, b: undivided.grouped_matmul(a, b, offsets), lambda a, b: looped_groups(a, b, offsets), [a, b]
    )


@pytest.mark.parametrize("offsets", [(3, 2), (-1, 2), (2, 5)])
def test_bad_offsets_are_an_error(device, offsets):
    a, b = torch.ones(4, 8, device=device), torch.ones(2, 8, 8, device=device)
    with pytest.raises(ValueError, match=r"offsets\[[01]\]"):
        assert undivided.grouped_matmul(a, b, ends(*offsets, device=device)).isnan().all()
        # A GPU raises it in a later call.
        undivided.grouped_matmul(a, b, ends(1, 2, device=device))


def test_a_check_raises_bad_offsets_at_once(device, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_CHECK", "1")
    with pytest.raises(ValueError, match=r"offsets\[1\]"):
        undivided.grouped_matmul(
            torch.ones(4, 8, device=device), torch.ones(2, 8, 8, device=device), ends(3, 2, device=device)
        )


def two_experts(device):
    """Expert e gives e + 1 for a token of ones."""
    like = {"device": device, "dtype": torch.bfloat16}
    down = torch.tensor([1 / 8, 2 / 8], **like)[:, None, None].repeat(1, 8, 8)
    return torch.full((2, 16, 8), 1 / 8, **like).requires_grad_(), down.requires_grad_()


def test_an_id_out_of_range_adds_nothing(device):
    x = torch.ones(1, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    weights, layers = torch.tensor([[0.5, 0, 1]], device=device, requires_grad=True), two_experts(device)
    leave_nan_in_freed_memory(device)
    out = undivided.experts(x, *layers, torch.tensor([[0, 1, 2]], device=device), weights, activation="relu")
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist(), weights.grad.tolist()) == ([[0.5] * 8], [[1] * 8], [[8, 16, 0]])
    assert all(layer.grad[0].ne(0).all() and layer.grad[1].eq(0).all() for layer in layers)


def test_a_scaled_float16_gradient_overflows_only_if_its_weighted_one_does(device):
    like = {"device": device, "dtype": torch.float16}
    x, ids = torch.full((2, 8), 0.01, **like, requires_grad=True), torch.zeros(2, 1, dtype=torch.int64, device=device)
    layers, weights = (torch.full((1, 16, 8), 1 / 8, **like), torch.ones(1, 8, 8, **like)), x.new_tensor([[0.1], [0]])
    found, expected = (
        torch.autograd.grad(out, x, torch.full_like(out, 16384))[0]
        for out in (
            undivided.experts(x, *layers, ids, weights),
            looped_experts(x.double(), *(layer.double() for layer in layers), ids, weights.double()),
        )
    )
    torch.testing.assert_close(found, expected, rtol=4e-3, atol=0)


def test_padding_spoils_only_its_own_token(device):
    x = torch.tensor([1, 1, torch.nan], device=device, dtype=torch.bfloat16)[:, None].repeat(1, 8)
    ids, weights = torch.tensor([[0, 1], [1, 1], [0, 0]], device=device), torch.full((3, 2), 0.5, device=device)
    out = undivided.experts(x, *two_experts(device), ids, weights, activation="relu")
    assert out[:2].tolist() == [[1.5] * 8, [2] * 8] and out[2].isnan().all()


@pytest.mark.parametrize(("activation", "tokens"), [("silu", 90), ("gelu", 1), ("gelu_tanh", 7), ("silu", 0)])
def test_experts_and_their_gradients(device, dtype, activation, tokens):
    *tensors, ids, weights = block(tokens, device, dtype)
    assert_agrees(
        lambda *inputs: undivided.experts(*inputs[:3], ids, inputs[3], activation=activation),
        lambda *inputs: looped_experts(*inputs[:3], ids, inputs[3], activation),
        [*tensors, weights],
        roundings=4,
    )


def test_only_the_pre_activations_are_saved_and_frozen_weights_cost_no_gemm():
    x, *others = block(10, "cpu", torch.float32)
    given, saved = {tensor.data_ptr() for tensor in (x, *others)}, []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda it: it)
    with FlopCounterMode(display=False) as counter, hooks:
        undivided.experts(x.requires_grad_(), *others).sum().backward()
    assert [tensor.shape for tensor in saved if tensor.data_ptr() not in given] == [(30, 80)]
    assert counter.get_total_flops() == 2 * 2 * 30 * 3 * 24 * 40


def test_out_numpy_and_autocast():
    inputs, a, b = block(6, "cpu", torch.float32), torch.randn(6, 8), torch.randn(2, 8, 24)
    for convert in (torch.clone, torch.Tensor.numpy):
        out = convert(torch.full((24, 6), torch.nan).mT)
        assert undivided.experts(*map(convert, inputs), out=out) is out
        np.testing.assert_allclose(out, looped_experts(*inputs), atol=1e-4)
        assert undivided.grouped_matmul(*map(convert, (a, b, ends(2, 5))), out=out) is out
        np.testing.assert_allclose(out, looped_groups(a, b, ends(2, 5)), atol=1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        found = undivided.experts(*inputs), undivided.grouped_matmul(a, b, ends(2, 5))
    assert found[0].equal(undivided.experts(*(x.bfloat16() for x in inputs[:3]), *inputs[3:]))
    assert found[1].equal(undivided.grouped_matmul(a.bfloat16(), b.bfloat16(), ends(2, 5)))


@pytest.mark.parametrize(
    ("at", "change", "error", "words"),
    [
        (0, lambda x: x[None], ValueError, r"x of shape \(tokens, hidden\)"),
        (1, lambda x: x[:, :40], ValueError, r"gate_up_weight of shape \[5, 80, 24\]"),
        (2, lambda x: x.mT, ValueError, r"down_weight of shape \(experts, 24, intermediate\)"),
        (2, lambda x: x.half(), TypeError, "down_weight to be float32 like x"),
        (3, lambda x: x.float(), TypeError, "expert_ids to be int32 or int64"),
        (3, lambda x: x[1:], ValueError, r"expert_ids of shape \(6, top_k\)"),
        (4, lambda x: x[:, 1:], ValueError, r"expert_weights of shape \[6, 3\]"),
    ],
)
def test_errors_name_the_cause(at, change, error, words):
    inputs = block(6, "cpu", torch.float32)
    with pytest.raises(error, match=words):
        undivided.experts(*inputs[:at], change(inputs[at]), *inputs[at + 1 :])


@pytest.mark.slow
def test_compiles(device, dtype, fresh_compiler):
    def both(x, gate_up, down, ids, weights, offsets):
        return undivided.grouped_matmul(undivided.experts(x, gate_up, down, ids, weights), down, offsets)

    samples = [[*block(tokens, device, dtype), ends(1, 1, 4, 6, tokens, device=device)] for tokens in (9, 11)]
    assert_compiles(both, *samples)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch's grouped GEMM is not on every device")
def test_the_backend_takes_torchs_grouped_gemm(device):
    like, offsets = {"device": device, "dtype": torch.bfloat16}, ends(16, 16, 40, device=device)
    inputs = [torch.randn(shape, **like).requires_grad_() for shape in ((40, 16), (3, 24, 16))]
    backend = assert_same_meaning(lambda a, b: torch._grouped_mm(a, b.mT, offs=offsets), inputs, tolerance=2e-2)
    assert backend.taken == ["grouped_mm"]


@pytest.mark.gpu
def test_one_graph_serves_every_routing():
    *tensors, ids, weights = block(33, "cuda", torch.bfloat16, sizes=(40, 136, 72))
    undivided.experts(*tensors, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = undivided.experts(*tensors, ids, weights)
    for experts in 1, 40, 80:
        ids.random_(experts)
        graph.replay()
        assert out.equal(undivided.experts(*tensors, ids, weights))
