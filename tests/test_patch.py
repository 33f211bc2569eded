"""`patch()` reaches every caller of torch's SDPA, and leaves the rest of torch working."""

import contextlib
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import undivided
from support import learning, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from tracing import step
from undivided._dropin import overrides

pytestmark = pytest.mark.filterwarnings("error:undivided cannot take")
needs_fused = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="skipped before torch 2.9")
BOTH_PASSES = Counter(forward=1, backward=1)


@pytest.fixture
def inputs(device, dtype):
    return [x.transpose(1, 2) for x in normal(device, dtype, queries=48, keys=48)]


def exact(call, inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return step(call, [x.double() if x.is_floating_point() else x for x in inputs])


def assert_near(found, expected):
    tolerance = 2e-5 if found[0].dtype == torch.float32 else 1e-2
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_patches_end_in_any_order(kernel_calls):
    def is_patched():
        kernel_calls.clear()
        imported_earlier(*normal("cpu"))
        return bool(kernel_calls)

    first, second = undivided.patch(), undivided.patch()
    first.remove()
    first.remove()
    assert is_patched() and F.scaled_dot_product_attention is imported_earlier
    second.remove()
    assert not is_patched()
    with pytest.raises(KeyError), undivided.patch():
        raise KeyError
    assert not is_patched()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, partial(torch.device, "cpu")])
def test_modes_of_inference(inputs, mode, kernel_calls):
    expected = exact(imported_earlier, inputs)[0]
    with undivided.patch(), mode():
        assert_near([imported_earlier(*inputs), undivided.scaled_dot_product_attention(*inputs)], [expected] * 2)
    assert kernel_calls == Counter(forward=2)


def test_autocast(device, inputs, kernel_calls):
    with undivided.patch(), torch.autocast(device, torch.bfloat16):
        found = step(imported_earlier, [*(x.float() for x in inputs), torch.randn(48, 48, device=device)])
    assert found[0].dtype == torch.bfloat16 and kernel_calls == BOTH_PASSES


@pytest.mark.parametrize("trains", [pytest.param(False, marks=needs_fused), True])
@pytest.mark.parametrize("masked", ["nothing", "padding", "causal", "both"])
def test_torchs_own_layers(device, trains, masked, kernel_calls):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 32, dropout=0.0, batch_first=True).to(device).train(trains)
    padding = torch.arange(9) >= torch.tensor([[9], [4]]) if masked in ("padding", "both") else None
    future = torch.ones(9, 9).triu(1).bool() if masked in ("causal", "both") else None
    future, padding = (None if x is None else x.to(device) for x in (future, padding))

    def call(x):
        attended = layer.self_attn(x, x, x, padding, need_weights=False, attn_mask=future)[0]
        return layer(x, future, padding), attended

    x = torch.randn(2, 9, 32, device=device)
    with torch.set_grad_enabled(trains):
        expected = step(call, [x], trains)
        with undivided.patch():
            assert_near(step(call, [x], trains), expected)
    assert kernel_calls == Counter(forward=2, backward=2 * trains)


def test_sdpa_kernel_picks_torchs_backend(device, inputs, kernel_calls):
    for backend in [SDPBackend.MATH, *[SDPBackend.EFFICIENT_ATTENTION] * (device == "cuda")]:
        leaves = learning(*inputs)
        with sdpa_kernel(backend):
            expected = imported_earlier(*leaves)
        with undivided.patch():
            with sdpa_kernel(backend):
                found = imported_earlier(*leaves), undivided.scaled_dot_product_attention(*leaves)
            torch.autograd.grad(found[0].sum(), leaves)
        assert all(torch.equal(x, expected) for x in found) and not kernel_calls
    with undivided.patch(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        step(imported_earlier, inputs)
    assert kernel_calls == BOTH_PASSES


def test_a_gradient_penalty_under_the_math_backend(inputs):
    def penalty(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(imported_earlier(q, k, v).square().sum(), q, create_graph=True)[0] + v

    expected = step(penalty, inputs)
    with undivided.patch():
        torch.testing.assert_close(step(penalty, inputs), expected, rtol=0, atol=0)


@needs_fused
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_flops_are_counted_as_before(inputs, mode, kernel_calls):
    def flops():
        with mode(), FlopCounterMode(display=False) as counter:
            step(imported_earlier, inputs, mode is contextlib.nullcontext)
        return counter.get_total_flops()

    expected = flops()
    with undivided.patch():
        assert flops() == expected
    assert kernel_calls["forward"] == 1


@needs_fused
@pytest.mark.parametrize("keeps", [False, True])
def test_selective_checkpointing_keeps_what_its_policy_names(inputs, keeps, kernel_calls):
    def policy(context, op, *arguments, **keywords):
        is_kept = keeps and op.name().startswith("aten::_scaled_dot_product_")
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    def block(*inputs):
        return imported_earlier(*inputs, is_causal=True).cos()

    contexts = partial(create_selective_checkpoint_contexts, policy)
    expected = exact(block, inputs)
    with undivided.patch():
        assert_near(step(partial(checkpoint, block, use_reentrant=False, context_fn=contexts), inputs), expected)
    assert kernel_calls == Counter(forward=1 if keeps else 2, backward=1)


@needs_fused
def test_a_checkpoint_is_recomputed_after_the_patch_has_ended(inputs, kernel_calls):
    def block(*inputs):
        with undivided.patch():
            return checkpoint(causal, *inputs, use_reentrant=False)

    assert_near(step(block, inputs), exact(causal, inputs))
    assert kernel_calls == Counter(forward=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(inputs, reentrant):
    def gradient(call):
        torch.manual_seed(1)
        leaves = learning(*inputs)
        call(*leaves).sum().backward()
        return [leaves[2].grad]

    attend = partial(imported_earlier, dropout_p=0.5)
    with undivided.patch():
        assert_near(gradient(partial(checkpoint, attend, use_reentrant=reentrant)), gradient(attend))


@needs_fused
def test_subclasses_and_modes_see_torchs_function(inputs, kernel_calls):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, keywords)

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    watched, expected = [x.as_subclass(Watched) for x in inputs], exact(imported_earlier, inputs)[0]
    for attend in imported_earlier, undivided.scaled_dot_product_attention:
        seen.clear()
        with undivided.patch():
            found = attend(*watched)
            with Watching():
                plain = attend(*inputs)
        assert seen.count(F.scaled_dot_product_attention) == 2 and type(found) is Watched
        assert_near([plain, found.as_subclass(torch.Tensor)], [expected] * 2)
    assert kernel_calls == Counter(forward=4)


def test_our_function_keeps_a_subclass_and_traces(inputs, kernel_calls):
    class Tagged(torch.Tensor):
        pass

    ours = undivided.scaled_dot_product_attention
    assert type(ours(inputs[0].as_subclass(Tagged), *inputs[1:])) is Tagged
    graph = torch.fx.symbolic_trace(lambda q, k, v: ours(q, k, v, is_causal=True))
    assert torch.equal(graph(*inputs), ours(*inputs, is_causal=True)) and kernel_calls == Counter(forward=3)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def causal_by_our_name(q, k, v):
    return undivided.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_fx_makes_a_graph_that_reaches_us(inputs, kernel_calls):
    expected = exact(causal, inputs)
    with undivided.patch():
        assert_near(step(torch.fx.symbolic_trace(causal), inputs), expected)
    assert kernel_calls == BOTH_PASSES


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="skipped without TorchScript")
@pytest.mark.parametrize("function", [causal, causal_by_our_name])
def test_torchscript_reaches_us(inputs, function, kernel_calls, unwarned):
    expected = exact(causal, inputs)
    with pytest.warns(UserWarning, match="outside patch") if function is not causal else contextlib.nullcontext():
        scripted = torch.jit.script(function)
    with undivided.patch():
        assert_near(step(scripted, inputs), expected)
    assert kernel_calls == BOTH_PASSES


@needs_fused
def test_a_mode_with_the_math_backend_is_warned_of(unwarned):
    x = torch.randn(1, 2, 4, 8)
    with undivided.patch(), FlopCounterMode(display=False), pytest.warns(UserWarning, match="math backend"):
        imported_earlier(x, x, x[..., :4])


@needs_fused
@pytest.mark.parametrize("patched", ["forward", "backward", "both"])
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_fused_pass_works_with_torchs_other_one(device, inputs, backend, patched, kernel_calls):
    if device == "cpu" and backend != "FLASH":
        pytest.skip("skipped: the CPU has one fused backend")
    if backend != "FLASH" or device == "cpu":
        inputs.append(torch.randn(2, 1, 48, 48).to(inputs[0]))
    if backend != "CUDNN" and len(inputs) == 4:
        inputs[3][:, :, 5] = -torch.inf
    attend = partial(imported_earlier, attn_mask=inputs[3]) if len(inputs) == 4 else causal
    leaves = learning(*inputs[:3])
    first = sdpa_kernel([getattr(SDPBackend, f"{backend}_ATTENTION"), SDPBackend.FLASH_ATTENTION], set_priority=True)
    # The mode keeps the patch from taking the call whole.
    with (
        contextlib.nullcontext() if patched == "backward" else undivided.patch(),
        first,
        FlopCounterMode(display=False),
    ):
        out = attend(*leaves)
    assert backend.lower() in type(out.grad_fn).__name__.lower()
    with contextlib.nullcontext() if patched == "forward" else undivided.patch():
        found = [out, *torch.autograd.grad(out.float().sin().sum(), leaves)]
    attend = partial(attend, attn_mask=inputs[3].double()) if len(inputs) == 4 else attend
    assert_near(found, exact(attend, inputs[:3]))
    assert kernel_calls == (BOTH_PASSES if patched == "both" else Counter([patched]))


@needs_fused
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("backend", ["efficient", "cudnn"])
def test_the_gpus_operators_have_the_strides_that_torch_declares(device, dtype, backend, layout, monkeypatch):
    """Without a GPU, their kernels are registered for the CPU."""
    if device == "cpu":
        monkeypatch.setitem(overrides.SDPA_KERNELS, "CPU", overrides.SDPA_KERNELS["CUDA"])
        monkeypatch.setattr(overrides.Overrides, "own", lambda *arguments: None)
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{backend}_attention")
    inputs = [x.transpose(1, 2) for x in normal(device, dtype, queries=9, keys=24)]
    inputs = [x.contiguous() if layout == "bhsd" else x for x in inputs]
    bias = torch.randn(2, 1, 9, 24).to(inputs[0])

    def passes(q, k, v, bias):
        bias = bias.requires_grad_(backend == "efficient").expand(2, 4, 9, 24)
        leaves = [*learning(q, k, v), bias]
        out, lse, *_ = operator(*leaves, True, 0.0, True, scale=0.3)
        return out, lse, *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], out.detach().cos())

    with undivided.patch():
        found = passes(*inputs, bias)
    declared = passes(*(x.detach().to("meta") for x in (*inputs, bias)))
    assert [(x.shape, x.stride()) for x in found] == [(x.shape, x.stride()) for x in declared]
    future = torch.full((9, 24), -torch.inf, device=device).triu(1)
    whole = bias.expand(2, 4, 9, 24)
    expected = exact(lambda q, k, v, bias: imported_earlier(q, k, v, bias + future, scale=0.3), [*inputs, whole])
    assert_near([found[0], *found[2:]], expected[: len(found) - 1])


@pytest.mark.slow
@needs_fused
@pytest.mark.parametrize("masked", [False, True])
def test_compiled_code_reaches_us_only_while_patched(device, inputs, masked, fresh_compiler, kernel_calls):
    inputs += [torch.rand(2, 1, 48, 48, device=device) > 0.2] * masked
    expected = exact(imported_earlier, inputs)
    compiled = torch.compile(lambda *inputs: F.scaled_dot_product_attention(*inputs), fullgraph=True)
    with undivided.patch():
        assert_near(step(compiled, inputs), expected)
    # Only counted. The values are torch's own, and its cuDNN gradients are wrong here in 2.11.
    step(compiled, inputs)
    with undivided.patch():
        assert_near(step(compiled, inputs), expected)
    with undivided.patch(), torch.inference_mode():
        assert_near([compiled(*inputs)], expected[:1])
    assert kernel_calls == Counter(forward=3, backward=2)


@pytest.mark.slow
@needs_fused
def test_an_exported_program_holds_only_torchs_operators(inputs, kernel_calls):
    class Causal(torch.nn.Module):
        def forward(self, q, k, v):
            return causal(q, k, v)

    with undivided.patch():
        program = torch.export.export(Causal(), tuple(inputs))
        assert "undivided" not in program.run_decompositions().graph_module.code
        assert_near([program.module()(*inputs)], exact(causal, inputs)[:1])
    assert kernel_calls == Counter(forward=1)
