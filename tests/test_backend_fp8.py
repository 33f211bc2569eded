"""The backend's option for FP8."""

import copy
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import undivided
from test_fp8 import error
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from undivided._backend import compile_graph, fp8, weight_copies

WIDTH = 512
pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.other_norm = (
            nn.Embedding(WIDTH, WIDTH),
            nn.RMSNorm(WIDTH, 1e-6),
            nn.LayerNorm(WIDTH),
        )
        self.gate, self.up, self.down, self.head = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.left, self.right, self.joined = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64), nn.Linear(WIDTH + 64, WIDTH)

    def forward(self, ids):
        x = self.embedding(ids)
        h = self.norm(x)
        x = x + self.down(F.silu(self.gate(h)) * self.up(h))
        h = self.other_norm(x)
        return self.head(self.joined(torch.cat([F.gelu(self.left(h)), self.right(h)], -1)))


def compiled(model, **options):
    return torch.compile(model, backend=compile_graph, options={"precision": "fp8"} | options)


@pytest.fixture
def model(device, monkeypatch):
    # On a CPU, norms are otherwise left to Inductor.
    monkeypatch.setattr("undivided._backend.policy.Policy.on_pass", lambda *_: None)
    return Model().to(device, torch.bfloat16)


@pytest.fixture
def ids(device):
    return torch.randint(WIDTH, (2, 80), device=device)


def test_inner_layers_go_to_fp8(model, ids):
    with torch.no_grad():
        found = undivided.explain(compiled(model), ids)
    assert [x.what for x in found.taken if "FP8" in x.what] == [
        f"linear{steps} in FP8" for steps in (" + silu + gate", " + residual", " + gelu", "")
    ]
    assert [x.where for x in found.taken if x.what == "quantizing, in a norm"] == ["norm"]
    assert {x.where: x.reason[:12] for x in found.left if x.what == "FP8"} == {
        "right": "it has under",
        "head": "it is the ou",
    }


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
def test_weights_are_quantized_once_and_again_when_they_change(model, ids, graphs, monkeypatch):
    if graphs and not ids.is_cuda:
        pytest.skip("skipped on a CPU, which has no CUDA graphs")
    fast, counts, quantize = compiled(model, **{"triton.cudagraphs": graphs}), [], fp8.quantize
    monkeypatch.setattr(fp8, "quantize", lambda x, block: counts.append(not is_fake(x)) or quantize(x, block))
    changes = [
        (5, lambda: None),
        (0, lambda: None),
        (0, lambda: None),
        (1, lambda: model.up.weight.neg_()),
        (1, lambda: model.down.weight.data.add_(torch.randn_like(model.down.weight) / 8)),
        (1, lambda: setattr(model.left.weight, "data", torch.randn_like(model.left.weight) / 16)),
        (5, lambda: model.load_state_dict(Model().state_dict())),
        (0, lambda: None),
    ]
    for count, change in changes:
        with torch.no_grad():
            counts.clear()
            change()
            out = fast(ids).clone()
            assert sum(counts) == count
            assert 0.01 < error(out, model(ids)) < 0.1


@pytest.mark.slow
def test_training_follows_bfloat16(model, ids):
    twin, grad = copy.deepcopy(model), torch.randn(2, 80, WIDTH, device=ids.device).bfloat16()
    compiled(model)(ids).backward(grad)
    twin(ids).backward(grad)
    errors = [error(own.grad, other.grad) for own, other in zip(model.parameters(), twin.parameters(), strict=True)]
    assert 0.01 < max(errors) < 0.12


def test_another_precision_is_refused(model, ids):
    with pytest.raises(Exception, match="expected precision to be"):
        compiled(model, precision="int4")(ids)


@pytest.mark.parametrize("is_joined", [False, True])
def test_long_attention_goes_to_eight_bits_for_inference(device, is_joined):
    if device == "cpu":
        q, k, v = torch.randn(3, 1, 2, 96, 128).bfloat16()
    else:
        q, k, v = torch.randn(3, 1, 8, 8192, 128, device=device).bfloat16()

    def attend(q, k, v):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return torch.cat([out, q[:, 0]], -1) if is_joined else out

    found = undivided.attention(q, k, v, layout="bhsd", causal=True, precision="fp8").transpose(1, 2).flatten(2)
    assert torch.equal(compiled(attend)(q, k, v)[..., : found.shape[-1]], found)
    assert "attention, in 8 bits if that is faster" in [
        x.what for x in undivided.explain(compiled(attend), q, k, v).taken
    ]
    assert "attention" in [x.what for x in undivided.explain(compiled(attend), q.requires_grad_(), k, v).taken]


class Pair(nn.Module):
    """`first` goes to FP8."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.head, self.run = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), forward

    def forward(self, *inputs):
        return self.run(self, *inputs)


def plain(self, x):
    return self.head(self.first(x))


@pytest.mark.slow
@torch.no_grad()
def test_dynamic_rows_compile_once(device):
    model = Pair(plain).to(device)
    fast = torch.compile(model, backend=compile_graph, options={"precision": "fp8"}, dynamic=True)
    for rows in 8, 300, 77:
        with torch.compiler.set_stance("default" if rows == 8 else "fail_on_recompile"):
            x = torch.randn(rows, WIDTH, device=device)
            assert 0.01 < error(fast(x), model(x)) < 0.06


@pytest.mark.slow
@torch.no_grad()
def test_writes_that_torch_does_not_see(device):
    model, x = Pair(plain).to(device), torch.randn(128, WIDTH, device=device)
    fast = compiled(model)
    for export in [torch.from_dlpack, lambda weight: torch.from_numpy(weight.numpy())][: 1 + (device == "cpu")]:
        view = export(model.first.weight.detach())
        fast(x)
        view.neg_()
        assert error(fast(x), model(x)) < 0.06
        del view
        fast(x)
        assert quantizings(lambda: fast(x)) == 1


def test_a_frozen_parameter_is_written_through_dlpack(device):
    weight = nn.Parameter(torch.randn(128, 128, device=device), requires_grad=False)
    view = torch.from_dlpack(weight)
    before = weight_copies.current(weight, False)[0].float()
    view.neg_()
    assert weight_copies.current(weight, False)[0].float().equal(-before)
    del view
    assert [quantizings(lambda: weight_copies.current(weight, False)) for _ in range(2)] == [1, 0]


def test_a_copy_stays_with_its_memory_and_ends_with_it(device):
    """CUDA graphs keep to the memory, whichever parameter has it."""
    weight, other = (nn.Parameter(torch.randn(128, 256, device=device)[:, 128:]) for _ in range(2))
    data = weakref.ref(weight_copies.current(weight, False)[0])
    [kept] = weight_copies._COPIES[weight.untyped_storage()].values()
    weight.data, other.data = other.data, weight.data
    other.data.neg_()
    assert weight_copies.current(kept.source(), False)[0] is data()
    assert data().float().equal(fp8.quantized_weight(other.data, False)[0].float())
    del other
    assert kept.source() is None
    del kept
    assert data() is None


def quantizings(call):
    """The profiler sees those of compiled code. Those of the weights' copies skip torch's dispatcher."""
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        mock.patch.object(weight_copies, "quantized_weight", wraps=fp8.quantized_weight) as of_weights,
    ):
        call()
    return of_weights.call_count + sum(event.name == "undivided::quantize" for event in profile.events())


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_a_replayed_graph_writes_a_weight(mode):
    model, x = Pair(plain).cuda(), torch.randn(128, WIDTH, device="cuda")
    fast = torch.compile(
        model, backend=compile_graph, options={"precision": "fp8", "triton.cudagraphs": mode != "default"}
    )
    # An eager call of the model itself may take the weight's address, which would show as a write.
    twin = copy.deepcopy(model)
    early, _ = captured(model.first.weight.neg_)
    fast(x)
    late = captured(model.first.weight.data.neg_)[0]
    for graph in early, late, early, late:
        graph.replay()
        twin.first.weight.neg_()
        assert error(fast(x).clone(), twin(x)) < 0.06
    assert quantizings(lambda: fast(x)) == (mode == "default")


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_model_follows_its_weights():
    model, x = Pair(plain).cuda(), torch.randn(128, WIDTH, device="cuda")
    fast, twin = compiled(model), copy.deepcopy(model)
    fast(x)
    reading, out = captured(lambda: fast(x))
    writing, after = captured(lambda: (model.first.weight.neg_(), fast(x))[1])
    for write in model.first.weight.neg_, lambda: model.first.weight.data.neg_(), writing.replay:
        write()
        twin.first.weight.neg_()
        reading.replay()
        assert error(out, twin(x)) < 0.06
        assert quantizings(reading.replay) == 0
    assert error(after, twin(x)) < 0.06


@pytest.mark.slow
@torch.no_grad()
def test_a_weight_that_the_graph_writes_is_quantized_after_that(device):
    model = Pair(lambda self, ids: plain(self, F.embedding(ids, self.first.weight, max_norm=0.1))).to(device)
    model.first.bias.zero_(), model.head.bias.zero_()
    ids, twin = torch.arange(WIDTH, device=device), copy.deepcopy(model)
    assert 0.01 < error(compiled(model)(ids), twin(ids)) < 0.06


@pytest.mark.slow
@torch.no_grad()
def test_a_max_norm_of_zero_is_a_write_too(device):
    model = Pair(lambda self, ids, x: (F.embedding(ids, self.first.weight, max_norm=0.0), plain(self, x))[1]).to(device)
    inputs, twin = (torch.arange(WIDTH, device=device), torch.randn(128, WIDTH, device=device)), copy.deepcopy(model)
    torch.testing.assert_close(compiled(model)(*inputs), twin(*inputs))


@pytest.mark.slow
@torch.no_grad()
def test_a_transposed_parameter_is_quantized_once(device):
    model, x = (
        Pair(lambda self, x: self.head(x @ self.first.weight.T)).to(device),
        torch.randn(128, WIDTH, device=device),
    )
    fast = compiled(model)
    assert 0.01 < error(fast(x), model(x)) < 0.06
    fast(x)
    assert quantizings(lambda: fast(x)) == 1


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda self, x: self.head(x) + self.first.bias[None], 0),
        (lambda self, x: self.head(x) + 2 * self.first(x), 0),
        (lambda self, x: self.head(x) + x, 1),
        (lambda self, x: self.head(x) + 2 * self.first(x) + x, 2),
    ],
)
@torch.no_grad()
def test_only_a_residual_makes_the_last_layer_an_inner_one(forward, count):
    model = Pair(forward)
    model.compile(backend=compile_graph, options={"precision": "fp8"})
    found = undivided.explain(model, torch.randn(128, WIDTH))
    assert (found.graphs, sum("in FP8" in x.what for x in found.taken)) == (1, count)


@torch.no_grad()
def test_a_norm_with_an_unread_alias(model, device):
    def forward(self, x):
        normed = F.layer_norm(x, [WIDTH])
        normed.contiguous()
        return plain(self, normed)

    model, x = Pair(forward).to(device), torch.randn(128, WIDTH, device=device)
    assert 0.01 < error(compiled(model)(x), model(x)) < 0.06
