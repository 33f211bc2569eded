"""Generates text token by token over a paged cache, with a small transformer whose weights are random.

python examples/generate.py
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import undivided
from torch import Tensor, nn

LAYERS, HEADS, KV_HEADS, DIM = 2, 8, 2, 32
ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 ."
PAGE_SIZE, PAGES, LONGEST = 16, 64, 256

# From a layer's number and its q, k and v, each (tokens, heads, dim), to the output.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Model(nn.Module):
    angles: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(len(ALPHABET), HEADS * DIM), nn.Linear(HEADS * DIM, len(ALPHABET))
        self.inward = nn.ModuleList(nn.Linear(HEADS * DIM, (HEADS + 2 * KV_HEADS) * DIM) for _ in range(LAYERS))
        self.outward = nn.ModuleList(nn.Linear(HEADS * DIM, HEADS * DIM) for _ in range(LAYERS))
        self.register_buffer("angles", torch.arange(LONGEST)[:, None] * 10000 ** (-torch.arange(0, DIM, 2) / DIM))

    @functools.cached_property
    def rotary(self) -> undivided.Rotary[Tensor]:
        return undivided.Rotary(self.angles.cos(), self.angles.sin())

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        x = self.embedding(tokens)
        for layer, (inward, outward) in enumerate(zip(self.inward, self.outward, strict=True)):
            q, k, v = inward(x).unflatten(1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
            x = x + outward(attend(layer, q, k, v).flatten(1))
        logits: Tensor = self.head(x)
        return logits


@torch.no_grad()
def generate(model: Model, prompts: Sequence[list[int]], count: int) -> tuple[list[list[int]], Tensor]:
    """The prompts with `count` more tokens each, and the logits that those were picked from."""
    device, texts, logits = model.angles.device, [list(prompt) for prompt in prompts], []
    integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    # Neither the slots nor the table need clearing: what is not in use is never read.
    caches = torch.empty(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM, device=device)
    table, free_pages = integers([[-1] * (LONGEST // PAGE_SIZE)] * len(texts)), list(range(PAGES))
    cached = [0] * len(texts)

    def attend(lengths: Tensor, offsets: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k_cache, v_cache = caches[layer]
        return undivided.attention_cached(
            q,
            k_cache,
            v_cache,
            lengths,
            pages=table,
            new_k=k,
            new_v=v,
            rotary=model.rotary,
            cu_seqlens_q=offsets,
            causal=True,
        )

    # The first step takes the whole prompts, and each later one a token of each text.
    for _ in range(count):
        for row, text in enumerate(texts):
            for slot in range(cached[row], len(text)):
                if slot % PAGE_SIZE == 0:
                    table[row, slot // PAGE_SIZE] = free_pages.pop()
        new = [text[length:] for text, length in zip(texts, cached, strict=True)]
        offsets = integers([0, *itertools.accumulate(map(len, new))])
        found = model(integers([*itertools.chain(*new)]), functools.partial(attend, integers(cached), offsets))
        logits.append(found[offsets[1:] - 1])
        cached = [len(text) for text in texts]
        for text, token in zip(texts, logits[-1].argmax(1).tolist(), strict=True):
            text.append(token)
    return texts, torch.stack(logits, 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model().to("cuda" if torch.cuda.is_available() else "cpu")
    prompts = [[ALPHABET.index(letter) for letter in prompt] for prompt in ("Once upon a time", "Attention is")]
    for text in generate(model, prompts, 40)[0]:
        print("".join(ALPHABET[token] for token in text))
