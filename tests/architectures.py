"""Builds any architecture of transformers small, from its default config, and finds inputs for it."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_WEIGHTS = 8_000_000
LENGTHS = [5, 1, 8]
TOKENS = sum(LENGTHS)
SMALL = {
    64: "hidden_size d_model n_embd dim embed_dim embedding_size embedding_dim emb_dim hidden_dim model_dim "
    "word_embed_proj_dim cross_attention_hidden_size encoder_hidden_size pooler_hidden_size output_hidden_size "
    "true_hidden_size intra_bottleneck_size lru_width mamba_d_ssm d_embed input_embedding_size output_embedding_size "
    "out_hidden_size attention_hidden_size",
    32: "intermediate_size d_ff n_inner d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size mlp_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dff "
    "expert_ffn_hidden_size dense_intermediate_size projection_dim q_lora_rank kv_lora_rank o_lora_rank "
    "feed_forward_size moe_shared_expert_intermediate_size image_size prefix_dense_intermediate_size",
    16: "head_dim d_kv d_head v_head_dim global_head_dim attention_head_dim kv_channels qk_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size swa_head_dim "
    "hidden_size_per_layer_input mamba_head_dim mamba_d_head max_source_positions",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size mamba_n_heads mamba_num_heads index_topk",
    6: "sliding_window attention_chunk_size local_attention window_size attention_window_size",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_selected_experts attn_layer_period",
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace attn_layer_offset",
    0: "num_kv_shared_layers",
    128: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size "
    "unpadded_vocab_size",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
LAYERS = re.compile(r"(num_|n_)?(encoder_|decoder_)?(num_)?(hidden_)?layers|n_layer|depth")
WIDTHS = re.compile(r".*(_size|_dim|_width|_channels|_filters)")
# Where the default is None.
FILLED = {"head_dim": 16, "num_key_value_heads": 4, "vocab_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 2}
FILLED |= {"n_shared_experts": 1, "pad_token_id": 0}
KV_HEADS = ["num_key_value_heads", "num_kv_heads", "encoder_num_key_value_heads", "decoder_num_key_value_heads"]
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "out_indices": [2]}
# What the rules here get wrong.
CHANGES = {
    "audio-spectrogram-transformer": {"num_mel_bins": 32, "max_length": 48},
    "kimi_linear": {"num_experts_per_token": 2},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 96},
    "mimi": {"upsample_groups": 64, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "num_filters": 4},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "vjepa2": {"pred_hidden_size": 48, "crop_size": 32, "frames_per_clip": 4},
    "xmod": {"default_language": "en_XX"},
    **{kind: {"backbone_config": RESNET} for kind in ("detr", "conditional_detr", "dab-detr", "table-transformer")},
    **{kind: {"window_size": 2, "image_size": 64, "patch_size": 4} for kind in ("swin", "donut-swin")},
}
HEADS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"


def model_classes():
    """The name of one class for each model type, which generates if any does."""
    classes = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for head in HEADS:
        classes |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return {kind: name if isinstance(name, str) else name[0] for kind, name in sorted(classes.items())}


def shrunk(config, is_bolder):
    """The arguments of a small config like this one. `is_bolder` also guesses at widths, and makes no GQA."""
    values = {name: x for name, x in vars(config).items() if not name.startswith(("_", "ignore_keys"))}
    layers = next((x for name, x in values.items() if LAYERS.fullmatch(name) and type(x) is int), None)
    kept = [0, 1]
    # One layer of each type, so that hybrids keep their attention.
    for types in (values.get(name) for name in ("layer_types", "layers_block_type", "block_types")):
        if isinstance(types, list | tuple) and len(set(types)) > 1:
            kept = sorted(types.index(kind) for kind in set(types))
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = {**shrunk(value, is_bolder), "model_type": value.model_type}
        elif value is None:
            values[name] = FILLED.get(name) if is_bolder else None
        elif name in ("depths", "num_heads", "image_size") and isinstance(value, list | tuple):
            values[name] = [{"depths": min(x, 2), "num_heads": 2, "image_size": 64}[name] for x in value]
        elif isinstance(value, list) and len(value) == layers and layers > max(kept):
            values[name] = [value[layer] for layer in kept]
        elif name == "rope_parameters" and "rope_type" in value and (is_bolder or "mrope_section" in value):
            pairs = int(8 * value.get("partial_rotary_factor", 1))
            values[name] = {**value, "mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
        elif type(value) is not int:
            continue
        elif LAYERS.fullmatch(name):
            values[name] = min(value, len(kept))
        elif name in KV_HEADS:
            values[name] = 4 if value == values.get("num_attention_heads", value) or is_bolder else 2
        elif name.endswith(("token_id", "token_index")) and value >= 128:
            values[name] = 100 + value % 23
        elif name == "embed_dim" and "depths" in values:
            values[name] = 16
        elif name in SIZES and value > 0:
            values[name] = min(value, SIZES[name]) if SIZES[name] != 64 and "heads" not in name else SIZES[name]
        elif value >= 256 and WIDTHS.fullmatch(name) and is_bolder:
            values[name] = 64
    if "qk_rope_head_dim" in values and "head_dim" in values and config.head_dim == config.qk_rope_head_dim:
        values["head_dim"] = values["qk_rope_head_dim"]
    return values


def small_configs(kind):
    """Functions that make one, or fail to."""
    default, changes = transformers.AutoConfig.for_model(kind), CHANGES.get(kind, {})
    for is_bolder in False, True:
        yield lambda is_bolder=is_bolder: type(default)(**copy.deepcopy(shrunk(default, is_bolder) | changes))


def build(model_class, config, attn_implementation):
    """The same weights on every call, large enough that attention matters, even behind a gate that starts at 0."""
    config = copy.deepcopy(config)
    config._attn_implementation = attn_implementation
    with contextlib.suppress(AttributeError):
        config._experts_implementation = "eager"
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            weight.data.normal_(0, weight[0].numel() ** -0.5 if weight.dim() != 3 else 0.1)
        elif weight.is_floating_point() and weight.abs().max() < 1e-3:
            weight.data.normal_(0, 0.3)
    return model


def is_small(model_class, config):
    with torch.device("meta"):
        return sum(weight.numel() for weight in model_class(copy.deepcopy(config)).parameters()) <= MOST_WEIGHTS


def other_inputs(model, names):
    """All but the text: an image or a sound if the model cannot do without, and the decoder's tokens."""
    config, inputs = model.config, {}
    is_pair = hasattr(model, "get_image_features") and hasattr(model, "logit_scale")
    if "grid_thw" in names:
        width = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        inputs = {next(iter(names)): torch.randn(24, width), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    elif "spatial_shapes" in names and (is_pair or "input_ids" not in names):
        width, shapes = 3 * getattr(config, "vision_config", config).patch_size ** 2, torch.tensor([[4, 4], [2, 3]])
        used = (torch.arange(16) < shapes.prod(1, keepdim=True)).int()
        inputs = {"pixel_values": torch.randn(2, 16, width), "pixel_attention_mask": used, "spatial_shapes": shapes}
    elif "pixel_values_videos" in names and "input_ids" not in names:
        inputs["pixel_values_videos"] = torch.randn(2, 4, 3, 32, 32)
    elif "input_values" in names and hasattr(config, "frequency_stride"):
        inputs["input_values"] = torch.randn(2, config.max_length, config.num_mel_bins)
    elif "pixel_values" in names and ("input_ids" not in names or is_pair or names["pixel_values"].default is not None):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None) or 64
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        sides = [side, side] if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(2, *frames, getattr(vision, "num_channels", 3), *sides)
    elif "input_ids" not in names and "input_values" in names:
        is_codec = hasattr(config, "audio_channels")
        inputs["input_values"] = torch.randn(2, *[1] * is_codec, 4000)
    elif "input_ids" not in names and "input_features" in names:
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
        is_whisper = hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins")
        inputs["input_features"] = torch.randn(2, bins, 32) if is_whisper else torch.randn(2, 64, bins)
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = torch.randint(3, 20, (2, 9))
    return inputs


def features(output):
    """A model's main result."""
    for name in "logits", "last_hidden_state", "logits_per_image":
        if isinstance(getattr(output, name, None), torch.Tensor):
            return output[name]
    return next(x for x in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(x) and x.is_floating_point())


def scenarios(model):
    """Functions of a model, and of whether it is ours, that give what must be the same for both."""
    torch.manual_seed(1)
    names = inspect.signature(model.forward).parameters
    others, tokens = other_inputs(model, names), torch.randint(3, 20, (2, TOKENS))
    # Models like CLIP read the end token, and without one the padding.
    if hasattr(model, "logit_scale") and isinstance(end := model.config.get_text_config().eos_token_id, int):
        tokens[:, -3] = end if end != 2 else 99
    if "input_ids" not in names:
        return {"unpadded": lambda model, _: features(model(**others))}

    def padded(hidden):
        used = torch.ones_like(tokens)
        used[1, hidden] = 0
        return used

    def forward(used):
        def run(model, _):
            found = features(model(input_ids=tokens, attention_mask=used, **others))
            has_padding = used is not None and found.shape[:2] == used.shape and "decoder_input_ids" not in others
            return found[used.bool()] if has_padding else found

        return run

    positions = torch.cat([torch.arange(length) for length in LENGTHS]).expand(2, -1)
    offsets = torch.tensor([0, *LENGTHS, *LENGTHS]).cumsum(0).int()

    def by_position(model, _):
        return features(model(input_ids=tokens, position_ids=positions, use_cache=False, **others))

    def by_offsets(model, is_ours):
        if is_ours:
            told = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "attention_mask": padded([])}
            return features(model(input_ids=tokens, position_ids=positions, use_cache=False, **told))
        alone = torch.cat([features(model(input_ids=part, use_cache=False)) for part in tokens.split(LENGTHS, 1)], 1)
        # Otherwise something else than attention mixes the documents, such as a convolution.
        torch.testing.assert_close(by_position(model, False), alone, rtol=1e-3, atol=1e-3)
        return alone

    def generate(cache):
        def run(model, _):
            options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
            options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True, **cache}
            if model.config.is_encoder_decoder:
                options["decoder_start_token_id"] = 0
            return torch.stack(model.generate(input_ids=tokens, attention_mask=padded([0, 1]), **options).logits)

        return run

    found = {"unpadded": forward(None), "right padding": forward(padded([-2, -1]))}
    found["left padding"] = forward(padded([0, 1]))
    if "position_ids" in names:
        found |= {"packed by position": by_position, "packed by offsets": by_offsets}
    if model.can_generate():
        found |= {"dynamic cache": generate({}), "static cache": generate({"cache_implementation": "static"})}
    return found
