"""Trains a table of relative positions under a mask function, and then serves the same variant from a paged cache.

python examples/flex.py               # trains and serves
python examples/flex.py masks.svg     # draws the masks below, from what the kernels attend to
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import undivided
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH, HEADS, DIM, PAGE_SIZE = 64, 4, 32, 16

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

document = torch.arange(LENGTH, device=DEVICE) // 24
MASKS: dict[str, MaskMod] = {
    "causal": lambda b, h, i, j: j <= i,
    "prefix": lambda b, h, i, j: (j <= i) | (j < 20),
    "window": lambda b, h, i, j: (j <= i) & (i - j < 16),
    "documents": lambda b, h, i, j: (j <= i) & (document[i] == document[j]),
    "neighbourhood": lambda b, h, i, j: ((i // 8 - j // 8).abs() <= 1) & ((i % 8 - j % 8).abs() <= 1),
}


def train_and_serve() -> tuple[list[float], float]:
    """Learns to copy the value three tokens back. Returns the losses, and how far serving is from training."""
    table = torch.zeros(HEADS, 2 * LENGTH, device=DEVICE, requires_grad=True)

    def relative(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + table[h, i - j + LENGTH]

    blocks = create_block_mask(MASKS["window"], None, None, LENGTH, LENGTH, DEVICE)
    q, k, v = torch.randn(3, 1, HEADS, LENGTH, DIM, device=DEVICE)
    optimizer, losses = torch.optim.Adam([table], lr=0.3), []
    for _ in range(30):
        out = undivided.flex_attention(q, k, v, score_mod=relative, block_mask=blocks)
        loss = (out[:, :, 3:] - v[:, :, :-3]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    with torch.no_grad():
        trained = undivided.flex_attention(q, k, v, score_mod=relative, block_mask=blocks)[:, :, -1]
        k_cache, v_cache = (x[0].transpose(0, 1).reshape(-1, PAGE_SIZE, HEADS, DIM) for x in (k, v))
        pages = torch.arange(LENGTH // PAGE_SIZE, dtype=torch.int32, device=DEVICE)[None]
        lengths = torch.tensor([LENGTH], dtype=torch.int32, device=DEVICE)
        last = q[:, :, -1:].transpose(1, 2)
        served = undivided.attention_cached(
            last, k_cache, v_cache, lengths, pages=pages, score_mod=relative, mask_mod=MASKS["window"]
        )
    return losses, (served[:, 0] - trained).abs().max().item()


def picture() -> str:
    """With the identity as v, the output is the probabilities."""
    v = torch.eye(LENGTH, device=DEVICE)[None, :, None]
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {72 * len(MASKS)} 80" width="{144 * len(MASKS)}">']
    for at, (name, mask_mod) in enumerate(MASKS.items()):
        seen, path = (undivided.attention(0 * v, 0 * v, v, mask_mod=mask_mod)[0, :, 0] > 0).tolist(), ""
        for query, row in enumerate(seen):
            for is_seen, run in itertools.groupby(range(LENGTH), row.__getitem__):
                keys = list(run)
                path += f"M{keys[0]} {query}h{len(keys)}v1h-{len(keys)}z" if is_seen else ""
        lines += [
            f'<g transform="translate({72 * at + 4} 2)"><path d="M0 0h64v64H0z" fill="#e4e7eb"/>',
            f'<path d="{path}" fill="#2563eb" shape-rendering="crispEdges"/>',
            '<text x="32" y="74" font-family="sans-serif" font-size="7" text-anchor="middle" fill="#777">',
            f"{name}</text></g>",
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_text(picture(), encoding="utf-8")
    else:
        losses, difference = train_and_serve()
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; serving differs from training by {difference:.1e}")
