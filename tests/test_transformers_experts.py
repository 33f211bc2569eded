"""transformers' mixtures of experts, against its own implementation."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
import undivided.transformers
from backend import results_of
from models import assert_close_to_eager, tiny
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.integrations.moe import use_experts_implementation
from undivided._tracer.gates import trace_gate

pytestmark = pytest.mark.filterwarnings("error:undivided")
undivided.transformers.register()
MODELS = Path(transformers.__file__).parent / "models"
DECORATED = re.compile(r"^@use_experts_implementation(.*)\nclass (\w+)", re.MULTILINE)


def unusual_classes():
    """Those with a layout or a gate of their own, and one plain one."""
    for path in sorted(MODELS.glob("*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        for options, name in DECORATED.findall(source):
            if options or "def _apply_gate" in source or name == "MixtralExperts":
                yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


def small(module, name):
    """With random weights, and with limits that the values reach."""
    found = importlib.import_module(module)
    kind = getattr(found, name)
    configs = [
        x for key, x in vars(found).items() if key.endswith("Config") and x.__module__.startswith(found.__package__)
    ]
    errors = []
    for config in (make().get_text_config() for make in configs):
        for key, value in config.to_dict().items():
            if type(value) is int and re.search(
                "(hidden|intermediate|latent)_(size|dim)|(local|routed|num)_experts$", key
            ):
                setattr(config, key, 4 if "experts" in key else 16)
        try:
            experts = kind(config, *[0] * ("layer_idx" in inspect.signature(kind).parameters))
        except (AttributeError, TypeError) as error:
            errors.append(error)
            continue
        for key in ("limit", "swiglu_limit"):
            if hasattr(experts, key):
                setattr(experts, key, 0.7)
        for parameter in experts.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        return experts
    pytest.fail(f"cannot build {name}: {errors}")


def run(experts, name, inputs, call=None):
    experts.config._experts_implementation = name
    (x, ids, weights), call = inputs, experts if call is None else call
    return results_of(lambda x, weights: call(x, ids, weights), [x, weights], list(experts.parameters()))


def routed(experts, device):
    count, hidden = len(experts.down_proj), experts.down_proj.shape[1 + experts.is_transposed]
    weights, ids = torch.rand(11, count, device=device).topk(2)
    return torch.randn(11, hidden, device=device, requires_grad=True), ids, weights.requires_grad_()


@pytest.mark.parametrize(("module", "name"), list(unusual_classes()))
def test_every_layout_and_gate(device, module, name):
    experts = small(module, name).to(device)
    inputs = routed(experts, device)
    assert_close_to_eager(run(experts, "undivided", inputs), run(experts, "eager", inputs))


def test_other_ranks_experts_add_nothing():
    experts = small("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts")
    x, ids, weights = routed(experts, "cpu")
    is_own = ids % 2 == 0
    found = run(experts, "undivided", (x, ids.where(is_own, 4), weights))
    expected = run(experts, "eager", (x, ids, weights), lambda x, ids, weights: experts(x, ids, weights * is_own))
    assert_close_to_eager(found, expected)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_pytorch_tanh", "relu"])
def test_the_usual_gates_go_into_the_epilogue(name):
    activation = transformers.activations.ACT2FN[name]

    def gate(row):
        gate, up = row.chunk(2, dim=-1)
        return activation(gate) * up

    assert trace_gate(gate, 16) == (name.replace("_pytorch", ""), "halves")


@pytest.mark.parametrize(
    "gate", [lambda row: (row * 2).chunk(2, -1)[0], lambda row: row.clamp(0, 1), lambda row: row[0]]
)
def test_a_gate_must_take_its_columns_apart_first(gate):
    with pytest.raises(NotImplementedError, match="expected only elementwise"):
        trace_gate(gate, 16)


@use_experts_implementation
class Normalized(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate_up_proj, self.down_proj = (torch.nn.Parameter(torch.randn(2, rows, 8)) for rows in (16, 8))

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return gate.softmax(-1) * up

    def forward(self, x, ids, weights):
        hidden = self._apply_gate(torch.einsum("th,tkih->tki", x, self.gate_up_proj[ids]))
        return torch.einsum("tki,tkhi,tk->th", hidden, self.down_proj[ids], weights)


def test_a_gate_that_is_not_elementwise_goes_to_the_models_own_code(unwarned):
    experts = Normalized(transformers.PreTrainedConfig())
    inputs = routed(experts, "cpu")
    with pytest.warns(UserWarning, match="cannot take softmax"):
        assert_close_to_eager(run(experts, "undivided", inputs), run(experts, "eager", inputs))


@pytest.mark.slow
def test_compiled_layers_share_their_code_and_keep_their_own_limits(device, fresh_compiler):
    layers = [small("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts").to(device) for _ in range(12)]
    layers[1].limit, inputs = 0.2, routed(layers[0], device)
    counter = CompileCounterWithBackend("aot_eager")
    for experts in layers:
        compiled = torch.compile(experts, fullgraph=True, backend=counter)
        assert_close_to_eager(run(experts, "undivided", inputs, compiled), run(experts, "eager", inputs))
    assert counter.frame_count == 2


@pytest.mark.slow
def test_a_compiled_layer_follows_a_number_that_changes(device, fresh_compiler):
    experts = small("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts").to(device)
    compiled, inputs = torch.compile(experts, fullgraph=True, backend="aot_eager"), routed(experts, device)
    for experts.limit in 7.0, 0.2, 0.1, 7.0:
        assert_close_to_eager(run(experts, "undivided", inputs, compiled), run(experts, "eager", inputs))


@pytest.mark.slow
def test_a_compiled_layer_follows_whatever_its_own_gate_reads(device, fresh_compiler, monkeypatch):
    experts, limits = small("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts").to(device), {}
    monkeypatch.setattr(
        type(experts),
        "_apply_gate",
        lambda self, x: x[..., ::2].clamp(limits["least"], self.config.most) * x[..., 1::2],
    )
    counter, inputs = CompileCounterWithBackend("aot_eager"), routed(experts, device)
    compiled = torch.compile(experts, fullgraph=True, backend=counter)
    for limits["least"], experts.config.most in (-7.0, 7.0), (-7.0, 0.1), (-0.1, 0.1), (-0.1, 0.1):
        assert_close_to_eager(run(experts, "undivided", inputs, compiled), run(experts, "eager", inputs))
    assert counter.frame_count == 3


@pytest.mark.slow
def test_a_compiled_layer_follows_its_activation(fresh_compiler):
    experts = small("transformers.models.mixtral.modeling_mixtral", "MixtralExperts")
    compiled, inputs = torch.compile(experts, fullgraph=True, backend="aot_eager"), routed(experts, "cpu")
    for experts.act_fn in torch.nn.SiLU(), torch.nn.Tanh():
        assert_close_to_eager(run(experts, "undivided", inputs, compiled), run(experts, "eager", inputs))


def test_a_compiled_layer_follows_functions_and_strings(fresh_compiler, monkeypatch):
    experts = small("transformers.models.mixtral.modeling_mixtral", "MixtralExperts")
    experts.config._experts_implementation, experts.act_fn = "undivided", torch.nn.GELU()
    compiled, inputs = torch.compile(experts, fullgraph=True, backend="eager"), routed(experts, "cpu")
    for change in (
        lambda: None,
        lambda: setattr(experts.act_fn, "approximate", "tanh"),
        lambda: (delattr(experts, "act_fn"), setattr(experts, "act_fn", F.silu)),
        lambda: setattr(experts, "act_fn", F.relu),
        lambda: monkeypatch.setattr(type(experts), "_apply_gate", lambda _, x: x[..., ::2] * x[..., 1::2]),
    ):
        change()
        with torch.no_grad():
            assert compiled(*inputs).equal(experts(*inputs))


def test_a_whole_model_trains_and_generates(device):
    model, ids = tiny("gpt_oss", device), torch.randint(3, 64, (2, 9), device=device)

    def step():
        logits = model(ids).logits
        gradients = torch.autograd.grad(F.cross_entropy(logits.mT, ids), list(model.parameters()))
        return [logits, *gradients], model.generate(ids, max_new_tokens=4, do_sample=False)

    expected, tokens = step()
    model.set_experts_implementation("undivided")
    with torch.profiler.profile() as profile:
        found, own_tokens = step()
    assert any("UndividedExperts" in event.name for event in profile.events())
    assert_close_to_eager(found, expected)
    assert own_tokens.equal(tokens)


@pytest.mark.parametrize("block_size", [(128, 128), None])
@pytest.mark.parametrize("tokens", [5, 100])
def test_fp8_checkpoints(device, block_size, tokens):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = transformers.MixtralConfig(
        hidden_size=256, intermediate_size=128, num_local_experts=4, experts_implementation="undivided"
    )
    kind = type("Experts", (fp8.FP8Experts,), {})
    layer = use_experts_implementation(kind, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)(config, block_size)
    plain = []
    for name in ("gate_up_proj", "down_proj"):
        weight, scale = getattr(layer, name), getattr(layer, f"{name}_scale_inv")
        weight.data, scale.data = torch.randn(weight.shape).to(weight.dtype), (torch.rand(scale.shape) + 0.5) / 16
        plain.append(weight.float() * F.interpolate(scale[None], weight.shape[1:])[0])
    x, ids, shares = torch.randn(tokens, 256).bfloat16(), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)
    with torch.no_grad():
        found = layer.to(device)(x.to(device), ids.to(device), shares.to(device)).cpu()
        expected = undivided.experts(x.float(), *plain, ids, shares)
    # As in transformers, the activations are quantized too.
    assert (found - expected).norm() < 0.06 * expected.norm()
