"""The attention workloads of the Hugging Face hub, for `kernels benchmark`."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from kernels.benchmark import Benchmark
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# Heads, dim, the dense workloads' batch and length, and the packed workloads' lengths.
SIZES = {
    "small": (8, 64, 2, 128, (32, 48, 64)),
    "medium": (16, 64, 4, 512, (128, 192, 256, 200, 150)),
    "large": (32, 128, 8, 1024, (256, 384, 512, 448, 320, 480, 400, 512)),
}


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(-3, -2)


class Sizes:
    """Gives a class with `prepare`, `run` and `expect` the three methods that the runner wants for each size."""

    def __init_subclass__(cls: Any) -> None:
        for name, sizes in SIZES.items():
            setattr(cls, f"setup_{name}", lambda self, sizes=sizes: self.prepare(*sizes))
            setattr(cls, f"benchmark_{name}", cls.run)
            setattr(cls, f"verify_{name}", cls.expect)


class Attention(Benchmark, Sizes):  # type: ignore[misc]
    seed = 42
    causal = False

    def prepare(self, heads: int, dim: int, batch: int, length: int, lengths: object) -> None:
        shape = batch, length, heads, dim
        self.q, self.k, self.v = (torch.randn(shape, device=self.device, dtype=torch.float16) for _ in "qkv")

    def run(self) -> None:
        self.out = self.kernel.flash_attn_func(self.q, self.k, self.v, causal=self.causal)

    def expect(self) -> Tensor:
        return reference(self.q, self.k, self.v, self.causal)


class CausalAttention(Attention):
    causal = True


class PackedAttention(Benchmark, Sizes):  # type: ignore[misc]
    seed = 42

    def prepare(self, heads: int, dim: int, batch: int, length: int, lengths: tuple[int, ...]) -> None:
        shape = sum(lengths), heads, dim
        self.q, self.k, self.v = (torch.randn(shape, device=self.device, dtype=torch.float16) for _ in "qkv")
        self.offsets = torch.tensor([0, *accumulate(lengths)], device=self.device, dtype=torch.int32)
        self.lengths, self.longest = list(lengths), max(lengths)

    def run(self) -> None:
        offsets, longest = self.offsets, self.longest
        self.out = self.kernel.flash_attn_varlen_func(self.q, self.k, self.v, offsets, offsets, longest, longest)

    def expect(self) -> Tensor:
        sequences = zip(*(x.split_with_sizes(self.lengths) for x in (self.q, self.k, self.v)), strict=True)
        return torch.cat([reference(q, k, v, False) for q, k, v in sequences])
