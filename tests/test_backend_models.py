"""The backend on whole models, behind its name, and with Inductor, its caches and torch's distributed wrappers."""

import copy
import os
import re
from functools import partial, partialmethod
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import undivided
from backend import Backend, assert_same_meaning
from support import run_python
from test_backend import LAYER, diffusion_block, inputs_of, layer
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode
from undivided import _backend
from undivided._backend import policy
from undivided._backend.policy import Policy

transformers = pytest.importorskip("transformers")
from models import DECODER, SIZES  # noqa: E402

MLP = "linear + silu + gate + linear + residual"
FAMILIES = {
    "llama": (DECODER, {MLP, "attention", "rms_norm", "rotary", "linear + residual", "linear + cross_entropy"}),
    "qwen3": (DECODER, {MLP, "rms_norm + rotary"}),
    "olmo2": (DECODER, {"linear + silu + gate + linear", "rms_norm + rotary"}),
    "phi3": (DECODER, {MLP}),
    "gemma2": (DECODER, {"linear + gelu_tanh + gate + linear", "linear + cross_entropy", "rms_norm"}),
    "gpt2": (
        SIZES | {f"{x}_pdrop": 0.0 for x in ("attn", "embd", "resid")},
        {"linear + gelu_tanh + linear + residual"},
    ),
}


def language_model(kind, device, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind][0] | {"num_hidden_layers": 1} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # GPT-2 would warn that it has none, which breaks the graph.
    model.loss_type = "ForCausalLM"
    return model.to(device)


@pytest.fixture
def taking_all(monkeypatch, fresh_compiler):
    """The real backend, which takes on a CPU all that it would on a GPU."""
    monkeypatch.setattr(_backend, "Policy", partial(Policy, takes_all=True))
    return _backend.compile_graph


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_language_models_keep_their_loss_and_gradients(device, kind):
    model, ids = language_model(kind, device), [torch.randint(3, 64, (2, 12), device=device)]
    backend = assert_same_meaning(
        lambda ids: model(ids, labels=ids).loss, ids, parameters=model.parameters(), tolerance=2e-4
    )
    assert FAMILIES[kind][1] <= set(backend.taken)


@pytest.mark.slow
def test_one_graph_serves_every_length(device):
    model, samples = language_model("llama", device), [[torch.randint(3, 64, (2, n), device=device)] for n in (9, 13)]
    backend = assert_same_meaning(
        lambda ids: model(ids, labels=ids).loss, *samples, parameters=model.parameters(), tolerance=2e-4, dynamic=True
    )
    assert FAMILIES["llama"][1] <= set(backend.taken)


@pytest.mark.slow
def test_flux_and_wan_keep_their_results(device):
    diffusers = pytest.importorskip("diffusers")
    from test_diffusers import flux

    wan = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=32, text_dim=32, ffn_dim=64, num_layers=1
    ).to(device)
    inputs = [x.to(device) for x in (torch.randn(1, 16, 2, 4, 4), torch.tensor([5]), torch.randn(1, 6, 32))]
    for call in (flux(device, torch.float32)[0], lambda: wan(*inputs).sample):
        with torch.no_grad():
            backend = assert_same_meaning(call, [], tolerance=2e-4)
        assert {"attention", "layer_norm", "rms_norm + rotary", "linear + scale + residual"} <= set(backend.taken)
        assert "rotary" not in backend.taken and "pointwise" not in backend.reasons


@pytest.mark.slow
def test_the_loss_follows_eagers_through_training(device, fresh_compiler):
    """Each sequence counts on from a random start, by one of three steps."""
    starts, steps = torch.randint(64, (300, 8, 1)), torch.randint(1, 4, (300, 8, 1))
    batches, curves = ((starts + steps * torch.arange(16)) % 64).to(device), []
    for backend in (None, Backend()):
        model = language_model("llama", device, num_hidden_layers=2, initializer_range=0.02)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []

        def loss_of(ids, model=model):
            with torch.autocast(device, torch.bfloat16):
                return model(ids, labels=ids).loss

        for ids in batches:
            losses.append((torch.compile(loss_of, backend=backend) if backend else loss_of)(ids))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach().view(-1, 20).mean(1))
    assert FAMILIES["llama"][1] <= set(backend.taken) and curves[0][-1] < curves[0][0] / 4
    torch.testing.assert_close(curves[1], curves[0], rtol=0.02, atol=0)


def summed(x, g, w, w2):
    normalized = F.rms_norm(x, [32], g, 1e-6)
    return x + F.linear(F.linear(normalized, w), w, None) + F.linear(normalized, w2)


@pytest.mark.slow
def test_inductor_compiles_the_rest_and_caches_it(device, taking_all, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    hits, inputs = [], inputs_of(summed, device)
    for fingerprint in ("one", "one", "another"):
        monkeypatch.setattr(_backend, "_fingerprint", lambda fingerprint=fingerprint: fingerprint)
        counters.clear()
        assert_same_meaning(summed, inputs, backend=taking_all)
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


@pytest.mark.slow
def test_gradients_are_summed_by_their_kernels_and_the_users_pass_runs(device, taking_all):
    graphs, inputs = [], inputs_of(summed, device)
    options = {"post_grad_custom_pre_pass": lambda graph: graphs.append(str(graph))}
    with torch._inductor.config.patch(post_grad_custom_post_pass=options["post_grad_custom_pre_pass"]):
        assert_same_meaning(summed, inputs, backend=taking_all, options=options)
    assert [graph.count("aten.add.") for graph in graphs] == [0, 0, 3, 0]


@pytest.mark.slow
def test_a_deep_model_compiles_without_printing_its_graph():
    """Only a process's first meeting with an operator does that, and its time grows exponentially with the depth."""
    code = """
        import logging, torch, undivided
        from torch._inductor import graph, ir

        # Versions after 2.11 format the message only if it is logged.
        graph.log.setLevel(logging.INFO)

        def deep(x, w):
            for _ in range(3):
                x = undivided.linear(x, w, residual=x)
            return undivided.softmax(x)

        def refuse(self):
            raise SystemExit("Inductor printed a node")

        ir.ExternKernel.__str__ = ir.ExternKernel.__repr__ = refuse
        x, w = torch.randn(2, 8, 8)
        torch.testing.assert_close(torch.compile(deep, options={"fx_graph_cache": False})(x, w), deep(x, w))
    """
    run_python(code)


@pytest.mark.slow
def test_inductor_keeps_writes_in_place(device, taking_all):
    from torch._inductor.utils import run_and_get_code

    inputs = inputs_of(diffusion_block, device, False)
    found, (code,) = run_and_get_code(torch.compile(diffusion_block, backend=taking_all), *inputs)
    torch.testing.assert_close(found, diffusion_block(*inputs), rtol=1e-4, atol=1e-4)
    assert code.count("_into.default(") == 5
    # Inductor's one kernel copies a part that is not ours.
    assert len(re.findall(r"= async_compile\.(cpp|triton)", code)) == 1


@pytest.mark.gpu
def test_cuda_graphs_replay_it(fresh_compiler):
    samples = [inputs_of(layer, "cuda", dtype=torch.float16) for _ in range(4)]
    counters.clear()
    assert_same_meaning(layer, *samples, backend=_backend.compile_graph, mode="reduce-overhead", tolerance=2e-2)
    manager = torch._inductor.cudagraph_trees.get_container(0).tree_manager
    assert not counters["inductor"]["cudagraph_skips"] and manager.new_graph_id().id > 0


@pytest.mark.slow
@pytest.mark.skipif(
    not entry_points(group="torch_dynamo_backends", name="undivided"), reason="skipped unless installed"
)
def test_its_name_is_found_with_no_import():
    run_python("""
        import sys
        import torch

        q, attend = torch.randn(1, 2, 512, 16), torch.nn.functional.scaled_dot_product_attention
        assert "undivided" not in sys.modules
        compiled = torch.compile(lambda q: attend(q, q, q), backend="undivided")
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(compiled(q), attend(q, q, q))
        assert "undivided::attention" in [event.name for event in profile.events()]
    """)


def test_an_unknown_option_is_an_error(fresh_compiler):
    with pytest.raises(RuntimeError, match="no_such_option"):
        torch.compile(lambda x: x + 1, backend=_backend.compile_graph, options={"no_such_option": 1})(torch.ones(2))


def test_explain_tells_what_a_cpu_takes_and_leaves():
    inputs = inputs_of(layer, "cpu", tokens=512)
    found = undivided.explain(layer, *inputs)
    assert [decision.what for decision in found.taken] == ["attention"] and found.graphs == 1
    assert {"rms_norm", "add + layer_norm", "linear + residual"} < {decision.what for decision in found.left}
    assert "1 × attention" in str(found) and "other than on Hopper" in str(found)
    assert "under 512 keys" in str(undivided.explain(layer, *inputs_of(layer, "cpu")))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_what_a_gpu_takes(monkeypatch, capability):
    monkeypatch.setattr(policy, "_capability", lambda device: capability)
    with FakeTensorMode():
        small, large = (torch.empty(rows, 1024, dtype=torch.bfloat16, device="cuda") for rows in (16, 8192))
        weight, wide = (torch.empty(1024, 1024, dtype=dtype, device="cuda") for dtype in (small.dtype, torch.float32))
    plain, with_graphs = Policy(), Policy(has_cuda_graphs=True)
    assert not (plain.on_pass(large) or with_graphs.on_pass(small) or plain.on_attention(small, small))
    assert "too small" in plain.on_pass(small)
    products = [(plain, large, False), (plain, small, True), (with_graphs, small, False), (plain, small, False)]
    taken = [not each.on_product(result, weight, is_fused) for each, result, is_fused in products]
    assert taken == [capability == (9, 0)] * 3 + [False]
    assert bool(plain.on_product(wide, wide, True)) == (capability != (9, 0))
    torch.set_float32_matmul_precision("high")
    reason = plain.on_product(wide, wide, True)
    torch.set_float32_matmul_precision("highest")
    assert reason


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.g, self.w, self.w2 = map(torch.nn.Parameter, inputs_of(layer, "cpu")[1:])

    def forward(self, x):
        return layer(x, self.g, self.w, self.w2)


@pytest.fixture
def group(fresh_compiler, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_distributed_wrappers_keep_working(group, wrapper, monkeypatch):
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch.distributed.fsdp import fully_shard

    model, x, backend = torch.nn.Sequential(Layer(), Layer()), torch.randn(2, 6, 32), Backend()
    twin = copy.deepcopy(model)
    if wrapper == "ddp":
        # Each bucket gets a graph of its own.
        monkeypatch.setattr(DDPOptimizer, "__init__", partialmethod(DDPOptimizer.__init__, first_bucket_cap=8000))
        compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.008), backend=backend)
    else:
        compiled = torch.compile(fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,))), backend=backend)
    for each in (compiled, twin):
        each(x).sin().sum().backward()
    for ours, eager in zip(model.parameters(), twin.parameters(), strict=True):
        found = ours.grad.full_tensor() if wrapper == "fsdp" else ours.grad
        torch.testing.assert_close(found, eager.grad, rtol=0, atol=1e-4 * eager.grad.abs().max().item())
    assert len(backend.modules) > 1 or wrapper == "fsdp"
    assert {"attention", "linear", "rms_norm"} <= set(backend.taken) <= {*LAYER, "linear + gelu", "add + layer_norm"}


@pytest.mark.slow
def test_dtensors_are_left_to_torch(group):
    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh, backend = dist.init_device_mesh("cpu", (1,)), Backend()
    x, g, w, _ = (distribute_tensor(x, mesh, [Replicate()]) for x in inputs_of(layer, "cpu", False))

    def call(x):
        return F.gelu(F.linear(F.layer_norm(x, [32], g), w)) + x

    torch.testing.assert_close(torch.compile(call, backend=backend)(x).to_local(), call(x).to_local())
    assert not backend.taken and "DTensor" in backend.reasons
