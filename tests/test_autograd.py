"""Training: gradients of any strides, dropout's seeds, checkpointing, and a whole small model."""

import copy

import pytest
import torch
import undivided
from support import learning, normal
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def dropped(q, k, v):
    return undivided.attention(q, k, v, dropout=0.5, deterministic=True)


def test_the_backward_pass_has_the_window_of_the_call():
    inputs, window = learning(*normal("cpu")), [1, 0]
    outs = [undivided.attention(*inputs, window=given) for given in (window, (1, 0))]
    window[0] = 7
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))


def test_only_inputs_output_and_row_statistics_are_saved(device):
    q, k, v = learning(*normal(device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = undivided.attention(q, k, v)
    others = [x for x in saved if x.data_ptr() not in {known.data_ptr() for known in (q, k, v, out)}]
    assert [x.shape for x in others] == [(2, 4, 70, 2)]


def test_a_gradient_may_have_any_strides(device):
    inputs = learning(*normal(device, queries=5, keys=5, heads=3, key_heads=3))
    out = undivided.attention(*inputs, deterministic=True)
    transposed = torch.randn_like(out.transpose(1, 3).contiguous()).transpose(1, 3)
    for grad in transposed, out.new_ones(()).expand_as(out), torch._neg_view(torch.randn_like(out)):
        found, expected = (
            torch.autograd.grad(out, inputs, x, retain_graph=True) for x in (grad, grad.clone().contiguous())
        )
        torch.testing.assert_close(found, expected)


def test_deterministic_gradients_have_the_same_bits(device):
    inputs = learning(*normal(device, queries=2048 if device == "cuda" else 300, keys=2048))
    out = undivided.attention(*inputs, deterministic=True)
    first, *others = (torch.autograd.grad(out, inputs, inputs[0], retain_graph=True) for _ in range(20))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_second_derivative_is_an_error():
    q, k, v = learning(*normal("cpu"))
    out = undivided.attention(q, k, v)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (out.sum() + dq.square().sum()).backward()


def test_a_tangent_is_an_error():
    q, k, v = normal("cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        undivided.attention(forward_ad.make_dual(q, q), k, v)


def test_dropout_follows_torchs_seed(device):
    inputs = normal(device)
    torch.manual_seed(1)
    first = dropped(*inputs)
    torch.manual_seed(1)
    assert torch.equal(dropped(*inputs), first)
    assert not torch.equal(dropped(*inputs), first)


def test_a_seed_may_be_a_number_or_a_tensor(device):
    inputs, seeds = normal(device), (-5, 2**64 - 5, torch.tensor([-5], device=device), 5)
    negative, unsigned, stored, other = (undivided.attention(*inputs, dropout=0.5, seed=seed) for seed in seeds)
    assert torch.equal(negative, unsigned) and torch.equal(negative, stored) and not torch.equal(negative, other)


def assert_same_training_step(attend, device):
    inputs, results = normal(device), []
    for function in attend, dropped:
        torch.manual_seed(1)
        leaves = learning(*inputs)
        out = function(*leaves)
        out.backward(inputs[0])
        results.append((out, *(x.grad for x in leaves)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_dropouts_mask(device, reentrant):
    assert_same_training_step(lambda *inputs: checkpoint(dropped, *inputs, use_reentrant=reentrant), device)


@pytest.mark.slow
def test_compiled_code_draws_eagers_seed():
    compiled = torch.compile(lambda q, k, v: dropped(q * 1, k, v) * 1, fullgraph=True, backend="aot_eager")
    assert_same_training_step(compiled, "cpu")


class Transformer(nn.Module):
    VOCABULARY, LENGTH, WIDTH = 32, 96, 128

    def __init__(self):
        super().__init__()
        width = self.WIDTH
        self.tokens, self.places = nn.Embedding(self.VOCABULARY, width), nn.Parameter(torch.randn(self.LENGTH, width))
        self.projections = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in "12")
        self.mixers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in "12")
        self.head = nn.Linear(width, self.VOCABULARY)

    def forward(self, tokens, attend, dtype):
        x = self.tokens(tokens) + self.places
        for project, mix in zip(self.projections, self.mixers, strict=True):
            q, k, v = project(x).to(dtype).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
            x = x + mix(attend(q, k, v).transpose(1, 2).flatten(2).float())
        return self.head(x)


def test_a_transformer_learns_as_with_torchs_attention(device):
    dtype, tolerance = (torch.float32, 1e-3) if device == "cpu" else (torch.bfloat16, 2e-2)
    start = Transformer().to(device)
    # Each sequence draws from four tokens of its own, which only attention can tell.
    choices = torch.randint(start.VOCABULARY, (40, 4, 4), device=device)
    batches = choices.gather(2, torch.randint(4, (40, 4, start.LENGTH + 1), device=device))

    def losses(attend):
        model = copy.deepcopy(start)
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        for batch in batches:
            loss = nn.functional.cross_entropy(model(batch[:, :-1], attend, dtype).transpose(1, 2), batch[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours = list(losses(lambda *inputs: undivided.attention(*inputs, layout="bhsd", causal=True)))
    theirs = list(losses(lambda *inputs: nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)))
    assert ours == pytest.approx(theirs, rel=tolerance)
    assert ours[-1] < 0.8 * ours[0]
