"""`undivided size` against the models that transformers builds."""

import json
import re
from pathlib import Path

import pytest
import torch
from undivided import _native
from undivided.lab._bench import Implementations

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

FAMILIES = Path(__file__).parents[1] / "crates/lab/src/sizing/families.rs"
MODEL_TYPES = [
    name
    for arm in re.findall(r'^ +("[^=\n]*") =>', FAMILIES.read_text(), re.MULTILINE)
    for name in re.findall(r'"([^"]+)"', arm)
]
#: What `size` leaves out: norms and biases, which have one axis or say so; positions; and the heads of BERT's kin.
UNCOUNTED = re.compile(r"bias|position|wpe|token_type|pooler|\.transform\.|lm_head\.dense|shared_expert_gate")
#: No size here is a default, or follows from the others.
SMALL = {"hidden_size": 3840, "num_attention_heads": 160, "num_hidden_layers": 5, "vocab_size": 1000, "pad_token_id": 0}
NO_DEFAULT = {"deepseek_v2": {"num_experts_per_tok": 6}, "nemotron": {"num_key_value_heads": 8}}
OPTIONAL = re.compile(r"key_value|head_dim|tie_|expert|moe_|lora|dense|sparse|multi_query|n_inner")


def built(config):
    """The parameters in the matrices of the model that transformers builds of a config's keys."""
    config = transformers.AutoConfig.for_model(**config)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        model = (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel).from_config(config)
    count = sum(x.numel() for name, x in model.named_parameters() if x.ndim > 1 and not UNCOUNTED.search(name))
    has_all = is_causal or getattr(config, "tie_word_embeddings", False)
    return count + (0 if has_all else config.vocab_size * config.hidden_size)


def abridged(count):
    return f"{count / 1e6:.1f} M" if count < 1e9 else f"{count / 1e9:.3f} B"


def saved(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return json.loads(transformers.AutoConfig.for_model(model_type, **changes).to_json_string())


@pytest.fixture
def size(tmp_path, capfd):
    def run(config, *flags):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config))
        arguments = ["undivided", "size", str(path), "--device=cpu", "--tolerance=0", *flags]
        status, text = _native.lab(arguments, Implementations()), capfd.readouterr()
        return status, text.err if status else text.out

    return run


def assert_counts(size, config):
    status, text = size(config)
    assert status == 0 and f"; {abridged(built(config))} parameters" in text, (config, text)
    return text


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_known_type_has_the_parameters_of_its_model(size, model_type):
    needed = NO_DEFAULT.get(model_type, {})
    config = saved(model_type, **SMALL, **needed)
    assert_counts(size, config)
    assert_counts(size, {key: value for key, value in config.items() if not OPTIONAL.search(key)} | needed)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [0, 1, 9]}),
        ("qwen2_moe", {"mlp_only_layers": [0, 1, 2, 3, 4]}),
        ("ernie4_5_moe", {"moe_layer_start_index": 2, "moe_layer_end_index": 3, "moe_num_shared_experts": 0}),
        ("ernie4_5_moe", {"moe_layer_end_index": -1, "moe_layer_interval": 2}),
        ("granitemoeshared", {"shared_intermediate_size": 1024}),
        ("deepseek_v3", {"q_lora_rank": None, "num_key_value_heads": 160, "n_shared_experts": 2, "v_head_dim": 64}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 8}),
        ("falcon", {"multi_query": False}),
        ("gpt_bigcode", {"multi_query": False}),
    ],
)
def test_keys_that_change_the_layers_are_heeded(size, model_type, changes):
    assert_counts(size, saved(model_type, **SMALL, **changes))


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("mixtral", {}, ["46.703 B parameters, 12.880 B active", "experts_up"]),
        ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}, ["30.532 B parameters"]),
        ("deepseek_v3", {}, ["671.025 B parameters, 37.551 B active", "in 58 layers", "kv_up_projection"]),
        ("gpt_oss", {}, ["4 of 128 gated experts of 2880"]),
        ("bitnet", {}, ["2.741 B parameters"]),
    ],
)
def test_published_models(size, model_type, changes, words):
    text = assert_counts(size, saved(model_type, **changes))
    assert all(word in text for word in words), text


@pytest.mark.parametrize("model_type", ["bamba", "qwen3_5", "gemma4", "jamba", "llama4", "qwen3_next", "t5"])
def test_other_layers_are_refused_whatever_the_flags(size, model_type):
    for flags in ([], ["--gated", "--tied"]):
        status, text = size(saved(model_type), *flags)
        assert status == 2 and "config.json: " in text, text
