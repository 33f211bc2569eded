"""Where our kernels are faster than what Inductor would make, with the reason for each number.

Each function gives the reason to leave a part of the graph alone, or None to take it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .nodes import estimate

# Below so many keys, torch's float32 attention on a CPU is about as fast as ours.
_CPU_KEYS = 512
# A call of ours takes the host about as long as an H100 takes for these. A smaller one that replaces just one of
# Inductor's launches would slow down a model that waits for the host.
_WORTH_A_CALL_FLOPS = 1 << 33
_WORTH_A_CALL_BYTES = 1 << 24
# With fewer rows, or a smaller side of the weight, quantizing costs about what FP8 saves.
_FP8_ROWS, _FP8_SIDE = 128, 512
_TOO_SMALL = 'it is too small to repay the call, which mode="reduce-overhead" would make free'


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)


@dataclass(frozen=True)
class Policy:
    has_cuda_graphs: bool = False
    is_fp8: bool = False
    #: For tests, which have no GPU.
    takes_all: bool = False

    def on_attention(self, query: Tensor, key: Tensor) -> str | None:
        is_short = query.is_cpu and query.dtype == torch.float32 and estimate(key.shape[-2]) < _CPU_KEYS
        return f"on a CPU, torch's is as fast under {_CPU_KEYS} keys" if is_short and not self.takes_all else None

    def on_product(self, result: Tensor, weight: Tensor, is_fused: bool) -> str | None:
        if self.takes_all:
            return None
        if not result.is_cuda or _capability(result.device) != (9, 0):
            return "torch's GEMM is as fast, other than on Hopper"
        if result.dtype == torch.float32 and _allows_tf32():
            return "TF32 is allowed, and is faster than our exact float32"
        flops = 2 * estimate(result.numel()) * estimate(weight.shape[-1])
        return None if is_fused or flops >= _WORTH_A_CALL_FLOPS else self._on_small(weight)

    def on_fp8(self, result: Tensor, weight: Tensor) -> str | None:
        """The device makes no difference, so that a model means the same on all. Dynamic rows count as many."""
        rows = math.prod(result.shape[:-1])
        is_small = (isinstance(rows, int) and rows < _FP8_ROWS) or min(map(estimate, weight.shape)) < _FP8_SIDE
        return f"it has under {_FP8_ROWS} rows, or a side under {_FP8_SIDE}" if is_small else None

    def on_pass(self, x: Tensor) -> str | None:
        """A pass over memory."""
        if self.takes_all:
            return None
        return self._on_small(x) if x.is_cuda and _capability(x.device) >= (8, 0) else "Inductor's is as fast here"

    def _on_small(self, read: Tensor) -> str | None:
        is_small = estimate(read.numel()) * read.element_size() < _WORTH_A_CALL_BYTES
        return _TOO_SMALL if is_small and not self.has_cuda_graphs else None


def _allows_tf32() -> bool:
    # Asking in the old way is an error once the new way has been used.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32) if precision is None else precision == "tf32"
