"""`attn_implementation="undivided"` against eager attention."""

import inspect

import pytest
import torch
import transformers
import undivided
from models import assert_close_to_eager, pair, tiny, tokens_and_padding
from transformers.models.t5 import modeling_t5
from undivided.transformers import _attend

pytestmark = pytest.mark.filterwarnings("error:.* computes with its attention mask")
undivided.transformers.register()

DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]


@pytest.fixture
def masks(monkeypatch):
    """The shapes of the masks that reach the kernels."""
    shapes, attention = [], _attend.attention

    def watched(*inputs, mask, **options):
        if mask is not None:
            shapes.append(tuple(getattr(mask, "_outline", mask).shape))
        return attention(*inputs, mask=mask, **options)

    monkeypatch.setattr(_attend, "attention", watched)
    return shapes


def training_step(model, used=None, **inputs):
    logits = model(**inputs).logits
    return with_gradients(model, logits if used is None else logits[used.bool()])


def with_gradients(model, logits):
    return [logits, *torch.autograd.grad(logits.sin().mean(), list(model.parameters()), materialize_grads=True)]


@pytest.mark.parametrize("padding", ["none", "left", "right", "both", "holes"])
@pytest.mark.parametrize("kind", [*DECODERS, "bert", "modernbert"])
def test_training_with_padding(device, kind, padding, masks, kernel_calls):
    tokens, used = tokens_and_padding(padding, device)
    found, expected = (training_step(x, used, input_ids=tokens, attention_mask=used) for x in pair(kind, device))
    assert_close_to_eager(found, expected)
    assert kernel_calls["forward"] == kernel_calls["backward"] == 2
    assert masks == ([(2, 1, 1, 20)] * 2 if padding == "holes" else [])


@pytest.mark.parametrize("told", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("kind", DECODERS)
def test_packed_sequences_stay_apart(device, kind, told, masks):
    ours, eager = pair(kind, device)
    tokens, lengths = tokens_and_padding("none", device)[0], [3, 1, 16, 13, 7]
    positions = torch.cat([torch.arange(length, device=device) for length in lengths]).view(2, 20)
    inputs = {"input_ids": tokens, "position_ids": positions}
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0)
    extra = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets} if told == "cu_seq_lens" else {"use_cache": False}
    alone = torch.cat([eager(sequence[None]).logits[0] for sequence in tokens.flatten().split(lengths)]).view(2, 20, -1)
    if told == "position_ids" and not torch.allclose(eager(**inputs, **extra).logits, alone, atol=1e-2):
        pytest.skip(f"skipped: {kind} does not pack by position in transformers {transformers.__version__}")
    assert_close_to_eager(training_step(ours, **inputs, **extra), with_gradients(eager, alone))
    assert not masks


def test_checkpointed_layers_train_with_dropout(device):
    tokens, used = tokens_and_padding("left", device)
    model, steps = pair("mistral", device, attention_dropout=0.5)[0], []
    for change in model.eval, model.train, model.gradient_checkpointing_enable:
        change()
        torch.manual_seed(1)
        steps.append(training_step(model, used, input_ids=tokens, attention_mask=used, use_cache=False))
    assert not torch.allclose(steps[0][0], steps[1][0], atol=0.1)
    assert_close_to_eager(*steps[1:])


def generated(model, tokens, used, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=used, max_new_tokens=6, min_new_tokens=6, **options).logits


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "length"), [("none", 20), ("left", 20), ("left", 5), ("right", 12)])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(device, kind, padding, length, cache, masks, kernel_calls):
    inputs = tokens_and_padding(padding, device, length)
    found, expected = (
        generated(x, *inputs, cache_implementation=cache, disable_compile=True) for x in pair(kind, device)
    )
    assert_close_to_eager(found, expected)
    if padding != "right":
        assert not masks and kernel_calls["forward"] >= 10
    assert all(shape[2] == 1 for shape in masks)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_prompt_in_chunks_with_no_mask(device, kind, cache, masks):
    ours, eager = pair(kind, device)
    tokens = tokens_and_padding("none", device, 30)[0]
    kept = getattr(transformers, cache)(config=ours.config, **{"max_cache_len": 50} if cache == "StaticCache" else {})
    name = "cache" if "cache" in inspect.signature(ours.forward).parameters else "past_key_values"
    with torch.no_grad():
        found = [ours(chunk, **{name: kept}).logits for chunk in tokens.split([3, 12, 1, 10, 4], 1)]
    assert_close_to_eager([torch.cat(found, 1)], [eager(tokens).logits])
    assert not masks


@pytest.mark.parametrize("additive", [False, True])
def test_a_users_own_mask(device, additive):
    ours, eager = pair("llama", device)
    tokens = tokens_and_padding("none", device)[0]
    seen = (torch.rand(2, 1, 20, 20, device=device) > 0.5) | torch.eye(20, dtype=torch.bool, device=device)
    terms = torch.where(seen, 0, torch.finfo(torch.float32).min)
    found = ours(tokens, attention_mask=terms if additive else seen).logits
    assert_close_to_eager([found], [eager(tokens, attention_mask=terms).logits])


def test_chunked_attention_gets_a_dense_mask(masks):
    tokens, used = tokens_and_padding("left", "cpu")
    models = pair("llama4_text", "cpu", attention_chunk_size=6, intermediate_size_mlp=32)
    assert_close_to_eager(*(training_step(x, used, input_ids=tokens, attention_mask=used) for x in models))
    assert masks == [(2, 1, 20, 20)] * 2


@pytest.mark.skipif(not hasattr(modeling_t5, "ALL_ATTENTION_FUNCTIONS"), reason="skipped: T5 has its own attention")
def test_an_encoder_and_a_decoder_with_position_biases(device):
    tokens, used = tokens_and_padding("right", device)
    inputs = {"input_ids": tokens, "attention_mask": used, "decoder_input_ids": tokens[:, :11]}
    ours, eager = (tiny("t5", device, attn_implementation=name) for name in ("undivided", "eager"))
    assert ours.decoder.config._attn_implementation == "undivided"
    assert_close_to_eager(training_step(ours, **inputs), training_step(eager, **inputs))
    assert_close_to_eager(*(generated(x, tokens, used, decoder_start_token_id=0) for x in (ours, eager)))


@pytest.mark.parametrize("padding", ["none", "both", "holes"])
def test_a_model_that_computes_with_its_mask_sees_eagers(padding):
    tokens, used = tokens_and_padding(padding, "cpu")
    arguments = torch.zeros(*tokens.shape, 1), used
    make = transformers.masking_utils.create_sliding_window_causal_mask
    ours, eager = (make(model.config, *arguments, past_key_values=None) for model in pair("mistral", "cpu"))
    with pytest.warns(UserWarning, match="dense"):
        for use in lambda x: x[:, :, :3], lambda x: torch.cat([x, x]), lambda x: x.half(), lambda x: (x == 0) + x:
            assert torch.equal(use(ours), use(eager))
    assert ours.to("cpu") is ours
    if padding != "holes":
        assert ours.to("meta").seen().is_meta


def test_what_would_change_the_result_is_an_error():
    q = torch.zeros(1, 2, 3, 8)
    for name in "sinks", "indices", "block_indices":
        with pytest.raises(ValueError, match="eager"):
            _attend.attend(torch.nn.Identity(), q, q, q, None, **{name: q})


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_a_model_trains_as_one_graph(device, batch, fresh_compiler, kernel_calls):
    ours, eager = pair("gemma2", device)
    tokens, used = tokens_and_padding("left" if batch == "padded" else "none", device)
    positions = (torch.arange(20, device=device) % 13).expand(2, -1)
    inputs = {"attention_mask": used} if batch == "padded" else {"position_ids": positions}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close_to_eager(
        *(training_step(x, used, input_ids=tokens, use_cache=False, **inputs) for x in (compiled, eager))
    )
    assert kernel_calls["backward"] == 2


@pytest.mark.slow
def test_one_compiled_step_serves_a_static_cache(device, fresh_compiler, kernel_calls):
    ours, eager = pair("llama", device)
    inputs = tokens_and_padding("left", device)
    config = transformers.CompileConfig(
        fullgraph=True, **{"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    )
    config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    found = generated(ours, *inputs, cache_implementation="static", compile_config=config)
    assert_close_to_eager(found, generated(eager, *inputs))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1 and kernel_calls["forward"]
