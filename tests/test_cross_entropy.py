"""linear_cross_entropy against float64, with its gradients."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import undivided
from tracing import assert_compiles, assert_passes_opcheck


def unfused(x, weight, target, bias=None, softcap=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.reshape(-1), **options)
    return loss.reshape(target.shape) if options.get("reduction") == "none" else loss


def draw(rows, depth, classes, device="cpu", dtype=torch.float32):
    """Logits of about ±2. Every fifth target is ignored, and small classes are frequent, as a text's are."""
    x = torch.randn(*rows, depth, device=device, dtype=dtype)
    weight = torch.randn(classes, depth, device=device).mul(2 / math.sqrt(depth)).to(dtype)
    target = (classes ** torch.rand(rows, device=device)).long() - 1
    target.view(-1)[4::5] = -100
    return x, weight, target, torch.randn(classes, device=device, dtype=dtype)


def results(function, x, weight, target, bias, grad, **options):
    x, weight, bias = (tensor.detach().requires_grad_() for tensor in (x, weight, bias))
    loss = function(x, weight, target, bias=bias, **options)
    return [loss, *torch.autograd.grad(loss, [x, weight, bias], grad.to(loss.dtype))]


def assert_as_near_as_unfused(x, weight, target, bias, **options):
    grad = 300 * torch.rand(target.shape if options.get("reduction") == "none" else (), device=x.device)
    exact = results(unfused, x.double(), weight.double(), target, bias.double(), grad, **options)
    found, plain = (
        results(f, x, weight, target, bias, grad, **options) for f in (undivided.linear_cross_entropy, unfused)
    )
    for ours, theirs, right in zip(found, plain, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # A single number's error is a matter of luck.
        floor = torch.finfo(x.dtype).eps if right.numel() == 1 else 0
        assert (ours - right).norm() <= 1.5 * (theirs - right).norm() + (floor + 1e-6) * right.norm()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"softcap": 3.0, "label_smoothing": 0.1}], ids=str)
def test_the_loss_and_its_gradients(device, dtype, reduction, options):
    assert_as_near_as_unfused(*draw((3, 21), 24, 1237, device, dtype), reduction=reduction, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "reduction"), [(torch.bfloat16, "mean"), (torch.float16, "sum"), (torch.float32, "none")], ids=str
)
def test_chunks_add_up(device, kind, reduction):
    x, weight, target, bias = draw((390,), 8, 131_075, device, kind)
    assert_as_near_as_unfused(x, weight, target, bias, reduction=reduction)


def test_every_target_ignored(device):
    x, weight = (
        torch.ones(3, 8, device=device, requires_grad=True),
        torch.zeros(4, 8, device=device, requires_grad=True),
    )
    target = torch.full((3,), -100, device=device)
    mean, total = (undivided.linear_cross_entropy(x, weight, target, reduction=name) for name in ("mean", "sum"))
    assert mean.isnan() and total == 0
    for loss in (mean, total):
        assert all(grad.eq(0).all() for grad in torch.autograd.grad(loss, [x, weight]))


def test_no_rows(device):
    x, weight, target, bias = draw((0,), 8, 5, device)
    loss, dx, dweight, dbias = results(
        undivided.linear_cross_entropy, x, weight, target, bias, x.new_ones(()), reduction="sum"
    )
    assert loss == 0 and dx.shape == x.shape and dweight.eq(0).all() and dbias.eq(0).all()


def test_extreme_logits(device):
    x, weight = torch.ones(2, 8, device=device), torch.zeros(3, 8, device=device)
    bias, target = torch.tensor([1e9, 1e9, -math.inf], device=device), torch.tensor([0, 7], device=device)
    loss, _, _, dbias = results(undivided.linear_cross_entropy, x, weight, target, bias, x.new_ones(()), ignore_index=7)
    torch.testing.assert_close(loss.item(), math.log(2))
    assert dbias.tolist() == [-0.5, 0.5, 0]


def test_a_second_backward_pass_gives_the_same_gradients(device):
    x, weight, target, _ = draw((9,), 8, 30, device, torch.bfloat16)
    loss = 3 * undivided.linear_cross_entropy(x, weight.requires_grad_(), target)
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


def test_autocast_out_and_numpy_arrays():
    x, weight, target, _ = draw((2, 5), 8, 30)
    with torch.autocast("cpu", torch.bfloat16):
        found = undivided.linear_cross_entropy(x, weight, target)
    assert torch.equal(found, undivided.linear_cross_entropy(x.bfloat16(), weight.bfloat16(), target))
    out = np.full((2, 5), np.nan, np.float32)
    assert undivided.linear_cross_entropy(x.numpy(), weight.numpy(), target.numpy(), reduction="none", out=out) is out
    np.testing.assert_allclose(out, unfused(x, weight, target, reduction="none"), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"target": torch.tensor([0, 5])}, ValueError, "target below 5 or ignore_index, got 5"),
        ({"target": torch.tensor([0, -1])}, ValueError, "target below 5 or ignore_index, got -1"),
        ({"target": torch.tensor([0, 1]).int()}, TypeError, "target to be int64, got int32"),
        ({"target": torch.tensor([0])}, ValueError, r"got \[2, 4\] and \[1\]"),
        ({"weight": torch.ones(0, 4)}, ValueError, "weight .* with a class"),
        ({"bias": torch.ones(4)}, ValueError, r"bias .* got \[4\]"),
        ({"reduction": "max"}, ValueError, "reduction .* got 'max'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing from 0 to 1, got 1.5"),
        ({"softcap": 0.0}, ValueError, "positive softcap"),
    ],
)
def test_errors_name_the_cause(change, error, words):
    call = {"x": torch.ones(2, 4), "weight": torch.ones(5, 4), "target": torch.tensor([0, 1])}
    with pytest.raises(error, match=words):
        undivided.linear_cross_entropy(**call | change)


@pytest.mark.gpu
def test_a_target_out_of_range_spoils_its_own_row_on_a_gpu():
    x, weight, _, _ = draw((4,), 8, 30, "cuda")
    target = torch.tensor([1, 30, -1, 2**32], device="cuda")
    assert undivided.linear_cross_entropy(x, weight, target, reduction="none").isnan().tolist() == [0, 1, 1, 1]


@pytest.mark.gpu
def test_it_replays_in_a_graph_and_holds_a_quarter_of_the_logits():
    inputs, grad = draw((4096,), 256, 50257, "cuda", torch.bfloat16), torch.ones((), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(undivided.linear_cross_entropy, *inputs, grad)
    assert torch.cuda.max_memory_allocated() - before < 0.45 * 4096 * 50257 * 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = results(undivided.linear_cross_entropy, *inputs, grad)
    inputs[2][::2] = -100
    graph.replay()
    assert all(map(torch.equal, found, results(undivided.linear_cross_entropy, *inputs, grad)))


@pytest.mark.slow
def test_the_line_for_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes))
    ids = labels = torch.randint(99, (2, 9))
    loss = undivided.linear_cross_entropy(model.model(ids)[0][:, :-1], model.lm_head.weight, labels[:, 1:])
    found, expected = ([x, *torch.autograd.grad(x, model.parameters())] for x in (loss, model(ids, labels=labels).loss))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "reduction"), [(torch.bfloat16, "mean"), (torch.float32, "none")], ids=str)
def test_compiles(device, fresh_compiler, kind, reduction):
    def loss(x, weight, target, bias):
        return undivided.linear_cross_entropy(x, weight, target, bias=bias, reduction=reduction, softcap=9.0)

    samples = draw((2, 5), 8, 12, device, kind), draw((3, 7), 16, 20, device, kind)
    assert_passes_opcheck(loss, *samples[0])
    assert_compiles(loss, *samples)
    torch._dynamo.reset()
    assert_compiles(loss, samples[0], backend="inductor")


def test_the_fake_knows_the_type_of_the_weights_sum():
    for rows in (16384, 16385):
        x, weight, target, _ = draw((rows,), 8, 4, dtype=torch.bfloat16)
        loss = undivided.linear_cross_entropy(x, weight.requires_grad_(), target)
        assert (loss.grad_fn.saved_tensors[5].dtype == torch.float32) == loss.grad_fn.sums_in_f32
