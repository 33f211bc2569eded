"""Trains a small language model in bfloat16 and with FP8 products, from the same weights and on the same batches.

python benchmarks/fp8_training.py [--steps N] [--seeds N] [--device DEVICE]

It reads the bytes of the reference manual that comes with Python, and prints the loss on a tenth that it holds out.
"""

from __future__ import annotations

import argparse
import pydoc_data.topics
from typing import Any

import torch
import torch.nn.functional as F
import undivided
from torch import Tensor, nn

LAYERS, WIDTH, HEADS, TOKENS, BATCH = 4, 512, 8, 256, 16


class Layer(nn.Module):
    def __init__(self, precision: Any) -> None:
        super().__init__()
        self.precision, self.qkv, self.out = precision, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def project(self, layer: nn.Linear, x: Tensor, **epilogue: Any) -> Any:
        return undivided.linear(x, layer.weight, layer.bias, precision=self.precision, **epilogue)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.project(self.qkv, F.rms_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1)).unbind(-3)
        mixed = undivided.attention(q, k, v, causal=True, alibi=0.5 ** torch.arange(1, HEADS + 1))
        x = x + self.project(self.out, mixed.flatten(-2))
        return x + self.project(self.down, self.project(self.up, F.rms_norm(x, [WIDTH]), activation="gelu"))


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, torch.bfloat16):
        return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])


def train(text: Tensor, held_out: Tensor, steps: int, seed: int, precision: str | None) -> list[float]:
    """The held-out loss after each quarter of the steps."""
    torch.manual_seed(seed)
    layers = [Layer(precision) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
    losses = []
    for starts in torch.randint(len(text) - TOKENS, (steps, BATCH, 1)).tensor_split(4):
        for start in starts:
            optimizer.zero_grad()
            torch.autograd.backward(loss_of(model, text[start + torch.arange(TOKENS + 1)]))
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            losses.append(loss_of(model, held_out).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    # Some topics are the same text, which would be on both sides of the split.
    manual = "\n".join(dict.fromkeys("\n".join(pydoc_data.topics.topics.values()).split("\n\n")))
    text = torch.tensor(list(manual.encode()))
    split = len(text) * 9 // 10
    held_out = text[split:].unfold(0, TOKENS + 1, TOKENS)
    for seed in range(arguments.seeds):
        for precision in (None, "fp8"):
            losses = train(text[:split], held_out, arguments.steps, seed, precision)
            print(f"seed {seed}, {precision or 'bfloat16':<9}", *(f"{loss:.4f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
