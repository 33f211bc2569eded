"""The peers for GEMM."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import _matmul
from .graphs import UNSEEN, kernel_times
from .implementation import Job, Kernel

Matmul = Callable[[Tensor, Tensor], Tensor]
#: With these cuBLAS may round partial sums to 16 bits, or f32 inputs to TF32, and then fails the check.
_REDUCED_PRECISION = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction", "allow_tf32")


def operands(job: Job, a: Tensor, b: Tensor) -> list[Tensor]:
    """From the matrices as they are stored."""
    return [a.mT if hasattr(job.workload, "transposed_a") else a, b.mT if job.workload.transposed else b]


def _kernel(job: Job, function: Matmul) -> Kernel:
    return Kernel(lambda a, b: function(*operands(job, a, b)), inputs="ab")


@contextlib.contextmanager
def _f32_accumulation() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    allowed = [name for name in _REDUCED_PRECISION if getattr(settings, name)]
    try:
        for name in allowed:
            setattr(settings, name, False)
        yield
    finally:
        for name in allowed:
            setattr(settings, name, True)


def _longest_kernel(call: Callable[[], object]) -> str:
    launches = kernel_times(call)
    return max(launches, key=lambda name: launches[name], default=UNSEEN)


def cublas(job: Job) -> Kernel:
    return _kernel(job, torch.matmul)._replace(context=_f32_accumulation, name=_longest_kernel)


def torch_on_cpu(job: Job) -> Kernel | None:
    return _kernel(job, torch.matmul) if job.device.type == "cpu" else None


def numpy(job: Job) -> Kernel | None:
    if job.workload.dtype != "float32" or job.backward:
        return None
    matmul = importlib.import_module("numpy").matmul
    return _kernel(job, lambda a, b: torch.from_numpy(matmul(a.numpy(), b.numpy())))


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "cublas": cublas,
    "torch": torch_on_cpu,
    "numpy": numpy,
    "undivided-python": lambda job: _kernel(job, _matmul.matmul),
}
