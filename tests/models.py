"""Tiny models with random weights, in which attention matters."""

import copy

import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama": DECODER,
    "llama4_text": DECODER | {"num_local_experts": 2},
    "mistral": DECODER | {"sliding_window": 8},
    "gemma2": DECODER | {"sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": SIZES,
    "modernbert": SIZES | {"local_attention": 6, **{f"{x}_token_id": 1 for x in ("bos", "eos", "cls", "sep")}},
    "t5": {"vocab_size": 64, "d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 4},
}
HEADS = {"bert": "MaskedLM", "modernbert": "MaskedLM", "t5": "Seq2SeqLM"}


def tiny(kind, device, attn_implementation="eager", **changes):
    """The same weights on every call."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    head = getattr(transformers, f"AutoModelFor{HEADS.get(kind, 'CausalLM')}")
    experts = {"experts_implementation": "eager"} if kind == "gpt_oss" else {}
    return head.from_config(config, attn_implementation=attn_implementation, **experts).to(device).eval()


def pair(kind, device, **changes):
    """One model twice: with our attention, and with eager attention."""
    return tiny(kind, device, "undivided", **changes), tiny(kind, device, **changes)


def with_eager(eager):
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("undivided")
    return ours, eager


def tokens_and_padding(padding, device, length=20):
    """Two rows of tokens, and their attention mask."""
    used = torch.ones(2, length, dtype=torch.int64, device=device)
    hidden = {"none": [], "left": [0, 1, 2], "right": [-1, -2], "both": [0, -1, -2], "holes": [0, 4, 5]}[padding]
    used[1, hidden] = 0
    return torch.randint(3, 64, (2, length), device=device), used


def assert_close_to_eager(found, expected, tolerance=2e-4):
    scale = max(x.abs().max().item() for x in expected[1:] or expected)
    for ours, eager in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, eager, rtol=0, atol=tolerance * max(eager.abs().max().item(), 1e-3 * scale))
