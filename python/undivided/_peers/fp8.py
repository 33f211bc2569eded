"""The peers for a linear layer in FP8."""

from __future__ import annotations

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from .._matmul import linear
from .._quantized import Quantized
from .implementation import Job, Kernel


def kernel(job: Job, function: Callable[..., Tensor]) -> Kernel:
    """`function` takes x, the weight and their scales. That of an x of floats is None."""
    scales = job.shared("x_scale"), job.shared("weight_scale")
    return Kernel(lambda x, weight: function(x, weight, *scales), inputs=("x", "weight"))


def _cublas(job: Job) -> Kernel | None:
    """Without fast accumulation, which fails the check on deep sums."""
    x_scale, weight_scale, dtype = job.shared("x_scale"), job.shared("weight_scale"), job.results[0][1]
    if x_scale is None or weight_scale is None:
        return None
    scales = x_scale.mT.contiguous().mT if job.workload.scales == "block" else x_scale, weight_scale.mT
    return kernel(job, lambda x, weight, *_: torch._scaled_mm(x, weight.mT, *scales, out_dtype=dtype))


def _deepgemm(job: Job) -> Kernel | None:
    x_scale, (shape, dtype) = job.shared("x_scale"), job.results[0]
    if x_scale is None or job.workload.scales != "block":
        return None
    multiply, x_scale = importlib.import_module("deep_gemm").fp8_gemm_nt, x_scale.mT.contiguous().mT

    def run(x: Tensor, weight: Tensor, _: Tensor, weight_scale: Tensor) -> Tensor:
        out = x.new_empty(shape, dtype=dtype)
        multiply((x, x_scale), (weight, weight_scale), out)
        return out

    return kernel(job, run)


def _ours(x: Tensor, weight: Tensor, x_scale: Tensor | None, weight_scale: Tensor) -> Tensor:
    result: Tensor = linear(x if x_scale is None else Quantized(x, x_scale), Quantized(weight, weight_scale))
    return result


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "cublas": _cublas,
    "deepgemm": _deepgemm,
    "undivided-python": lambda job: kernel(job, _ours),
}
