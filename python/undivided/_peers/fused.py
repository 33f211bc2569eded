"""The peers for gated_linear and linear_cross_entropy."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .. import _matmul
from .implementation import Call, Job, Kernel

Function = Callable[..., Tensor]
INPUTS = {"gated_linear": ("x", "gate_weight", "up_weight"), "linear_cross_entropy": ("x", "weight", "target")}


def _gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate_weight)) * functional.linear(x, up_weight)


def _linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def kernel(job: Job, function: Function) -> Kernel:
    """Only the loss has a backward workload, which times both passes."""

    def both_passes(grad: Tensor, x: Tensor, weight: Tensor, target: Tensor) -> Call:
        leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
        return torch.enable_grad()(lambda: torch.autograd.grad(function(*leaves, target), leaves, grad))  # type: ignore[no-untyped-call,no-any-return,unused-ignore]

    return Kernel(function, inputs=INPUTS[job.workload.op], backward=both_passes)


def _unfused(job: Job) -> Function:
    return _gated_linear if job.workload.op == "gated_linear" else _linear_cross_entropy


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "torch": lambda job: kernel(job, _unfused(job)),
    "compiled": lambda job: kernel(job, torch.compile(_unfused(job), dynamic=False)),
    "undivided-python": lambda job: kernel(job, getattr(_matmul, job.workload.op)),
}
