"""Models and calls from which a wrong mask could be inferred, and models that cannot call us."""

import pytest
import torch
import transformers
import undivided
from models import DECODER, SIZES, assert_close_to_eager, pair, tokens_and_padding, with_eager
from support import int32, run_python

undivided.transformers.register()


def test_an_encoder_with_no_flags_and_no_padding_is_not_causal(device, kernel_calls):
    models = with_eager(transformers.ClapTextModel(transformers.ClapTextConfig(**SIZES)).to(device).eval())
    tokens = tokens_and_padding("none", device)[0]
    assert_close_to_eager(*([model(tokens).last_hidden_state] for model in models))
    assert kernel_calls["forward"] == 2


def test_a_window_in_the_keywords_that_the_mask_lacks_is_ignored(device, kernel_calls):
    config = transformers.MoonshineStreamingEncoderConfig(**SIZES, num_key_value_heads=4, sliding_windows=[[2, 1]] * 2)
    encoder = transformers.models.moonshine_streaming.modeling_moonshine_streaming.MoonshineStreamingEncoder(config)
    models, sound = with_eager(encoder.to(device).eval()), torch.randn(2, 6400, device=device)
    for inputs in {}, {"attention_mask": torch.ones_like(sound, dtype=torch.int64)}:
        assert_close_to_eager(*([model(sound, **inputs).last_hidden_state] for model in models))
    assert kernel_calls["forward"] == 4


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("padding", [0, 2])
def test_offsets_keep_documents_apart_beside_a_mask(device, padding, compiled, fresh_compiler):
    ours, eager = pair("llama", device)
    tokens, offsets = tokens_and_padding("none", device, 8 + padding)[0][:1], int32([0, 3, 8], device)
    inputs = {
        "attention_mask": int32([[1] * 8 + [0] * padding], device),
        "position_ids": torch.tensor([[0, 1, 2, *range(5 + padding)]], device=device),
    }
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    found = ours(tokens, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False, **inputs).logits
    assert_close_to_eager([found[:, :8]], [torch.cat([eager(x).logits for x in tokens[:, :8].split([3, 5], 1)], 1)])


@pytest.mark.parametrize("images", [1, 2])
def test_a_vision_tower_does_not_get_the_texts_offsets(device, images):
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4, initializer_factor=4.0)
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**DECODER),
        image_token_index=63,
        vision_feature_layer=-1,
    )
    ours, eager = with_eager(transformers.LlavaForConditionalGeneration(config).to(device).eval())
    tokens = torch.tensor([[63] * 4 + [5, 6] + [63 if images == 2 else 7] * 4], device=device)
    inputs = {"pixel_values": torch.randn(images, 3, 8, 8, device=device), "use_cache": False}
    inputs["position_ids"], offsets = torch.tensor([[*range(4), *range(6)]], device=device), int32([0, 4, 10], device)
    found = ours(tokens, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **inputs).logits
    assert_close_to_eager([found], [eager(tokens, **inputs).logits])


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_continuous_batching_gives_the_tokens_of_generate(device, kind, kernel_calls):
    if kind in ("mistral", "gpt_oss") and transformers.__version__.startswith("5.4."):
        pytest.skip("skipped: this version's own cache is wrong for a prompt in chunks that outgrows the window")
    ours, eager = pair(kind, device)
    prompts = [[5, 6, 7], list(range(3, 23)), [9]]
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    found = ours.generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False).values()
    assert len(found) == 3 and kernel_calls["forward"] >= 2
    for request in found:
        expected = eager.generate(torch.tensor([request.prompt_ids], device=device), config)
        assert request.prompt_ids + request.generated_tokens == expected[0].tolist()
    tokens = tokens_and_padding("none", device)[0]
    assert_close_to_eager([ours(tokens).logits], [eager(tokens).logits])


@pytest.mark.parametrize(
    ("kind", "options", "reads_pages"),
    [
        ("llama", {}, True),
        # These pad the batch with empty requests.
        pytest.param("llama", {"use_cuda_graph": True}, True, marks=pytest.mark.gpu),
        ("llama", {"decode_compile_config": transformers.CompileConfig(backend="eager", mode=None)}, True),
        ("llama", {"max_blocks_per_request": 0}, False),
        # It changes its values after the cache has given them.
        ("diffllama", {}, False),
    ],
)
def test_continuous_batching_decodes_from_its_pages_in_place(device, kind, options, reads_pages, kernel_calls):
    if "paged|sdpa" in transformers.AttentionInterface():
        pytest.skip("skipped: this version gives its pages only to flash-attn")
    config = transformers.AutoConfig.for_model(kind, **DECODER)
    ours, eager = with_eager(transformers.AutoModelForCausalLM.from_config(config).to(device).eval())
    prompts = [[5, 6, 7], list(range(3, 16)), [9]]
    config = transformers.GenerationConfig(max_new_tokens=7, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, page_size=4, max_batch_tokens=16, **options)
    # Compiling would take half a minute.
    with torch.compiler.set_stance("force_eager"):
        found = ours.generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False).values()
    assert len(found) == 3 and (kernel_calls["cached"] > 0) == reads_pages
    for request in found:
        expected = eager.generate(torch.tensor([request.prompt_ids], device=device), config)
        assert request.prompt_ids + request.generated_tokens == expected[0].tolist()


@pytest.mark.parametrize("kind", ["mpnet", "roformer", "deberta-v2"])
def test_a_model_that_never_calls_us_is_warned_of(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    with pytest.warns(UserWarning, match="cannot run the attention of (MPNet|RoFormer|DebertaV2)Model"):
        model = transformers.AutoModel.from_config(config, attn_implementation="undivided")
    with pytest.warns(UserWarning, match="cannot run the attention of"):
        model.set_attn_implementation("undivided")


def test_a_model_with_its_own_table_of_layers_is_refused():
    sizes = {"hidden_size": 16, "num_heads": 2, "num_layers": 2, "attention_types": [[["global"], 2]], "vocab_size": 8}
    with pytest.raises(ValueError, match=r"GPTNeo\w+ picks its attention layers by name"):
        transformers.AutoModel.from_config(transformers.GPTNeoConfig(**sizes), attn_implementation="undivided")


@pytest.mark.slow
def test_old_versions_are_named():
    run_python("""
        import sys
        import types
        import pytest
        import torch
        import undivided

        for version in "4.57.1", "5.3.0.dev0":
            sys.modules["transformers"] = types.SimpleNamespace(__version__=version)
            with pytest.raises(ImportError, match=f"transformers 5.4 or newer for undivided, got {version}"):
                undivided.transformers.register()
        torch.__version__, x = "2.7.1+cu126", torch.ones(1, 2, 3, 8, requires_grad=True)
        for call in lambda: undivided.patch(), lambda: undivided.flash_attn, lambda: undivided.attention(x, x, x):
            with pytest.raises(ImportError, match="torch 2.8 or newer"):
                call()
    """)
