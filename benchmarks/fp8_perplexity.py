"""The perplexity of a pretrained language model in bfloat16, with an FP8 cache, and with FP8 products.

python benchmarks/fp8_perplexity.py [--model NAME] [--text FILE] [--windows N] [--device DEVICE]

The default text is the reference manual that comes with Python. The first window only calibrates the scales.
"""

from __future__ import annotations

import argparse
import math
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
import transformers
import undivided
from torch import Tensor

WINDOW = 1024
FP8 = torch.float8_e4m3fn
# Later tokens may exceed the calibration's largest by this much before they saturate.
HEADROOM = 2.0


class CachedAttention:
    """An attention function for transformers. It appends a window's keys and values to an empty cache."""

    def __init__(self) -> None:
        self.dtype, self.is_scaled = torch.bfloat16, False
        # For each layer, of the keys and of the values. The first call sets them.
        self.scales: dict[int, list[Tensor]] = {}

    def __call__(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if layer.layer_idx not in self.scales:
            largest = [x.abs().amax((0, 1, 3)).float() for x in (k, v)]
            self.scales[layer.layer_idx] = [x * HEADROOM / torch.finfo(FP8).max for x in largest]
        k_scale, v_scale = self.scales[layer.layer_idx] if self.is_scaled else (None, None)
        k_cache, v_cache = (x.new_empty(x.shape, dtype=self.dtype) for x in (k, v))
        lengths, scale = q.new_zeros(len(q), dtype=torch.int32), options.get("scaling")
        out = undivided.attention_cached(
            q, k_cache, v_cache, lengths, new_k=k, new_v=v, k_scale=k_scale, v_scale=v_scale, scale=scale, causal=True
        )
        return out, None


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(window[None], labels=window[None], use_cache=False).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    attention = CachedAttention()
    transformers.AttentionInterface.register("cached", attention)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16, attn_implementation="cached"
    )
    model.to(arguments.device)
    manual = "\n".join(pydoc_data.topics.topics.values())
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else manual
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=arguments.device)
    needed = (arguments.windows + 1) * WINDOW
    if len(tokens) < needed:
        parser.error(f"expected a text of {needed} tokens or more, got {len(tokens)}")
    windows = tokens[:needed].view(-1, WINDOW)

    perplexity(model, windows[:1])
    caches = [
        ("bfloat16 cache", torch.bfloat16, False),
        ("FP8 cache, scales of 1", FP8, False),
        ("FP8 cache, calibrated", FP8, True),
    ]
    for name, attention.dtype, attention.is_scaled in caches:
        print(f"{name:<24} {perplexity(model, windows[1:]):.3f}", flush=True)
    model.set_attn_implementation("sdpa")
    for name, options in (("bfloat16 products", {}), ("FP8 products", {"precision": "fp8"})):
        compiled = torch.compile(model, backend="undivided", options=options)
        print(f"{name:<24} {perplexity(compiled, windows[1:]):.3f}", flush=True)


if __name__ == "__main__":
    main()
