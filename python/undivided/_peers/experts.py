"""The peers for grouped_matmul and experts."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .. import _experts
from .implementation import Job, Kernel

Function = Callable[..., Tensor]
_EXPERTS_INPUTS = ("x", "gate_up_weight", "down_weight", "expert_ids", "expert_weights")


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offs=offsets)


def _sorted_experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """With torch's grouped GEMM, as transformers runs them."""
    experts, order = ids.flatten().sort()
    offsets = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = _grouped_mm(x[order // ids.shape[1]], gate_up.mT, offsets).chunk(2, -1)
    rows = _grouped_mm(functional.silu(gate) * up, down.mT, offsets)
    unsorted = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, -1)
    return (unsorted * weights[..., None]).sum(1).to(x.dtype)


def kernel(job: Job, function: Function) -> Kernel:
    """`function` has the signature of ours."""
    if job.workload.op == "experts":
        return Kernel(function, inputs=_EXPERTS_INPUTS)
    if job.workload.weight_gradient:
        return Kernel(lambda a, b, offsets: function(a.mT, b, offsets), inputs=("a", "b", "offsets"))
    return Kernel(lambda a, b, offsets: function(a, b.mT, offsets), inputs=("a", "b", "offsets"))


def _torch(job: Job) -> Kernel:
    return kernel(job, _sorted_experts if job.workload.op == "experts" else _grouped_mm)


def _compiled(job: Job) -> Kernel | None:
    return kernel(job, torch.compile(_sorted_experts, dynamic=False)) if job.workload.op == "experts" else None


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "torch": _torch,
    "compiled": _compiled,
    "undivided-python": lambda job: kernel(job, getattr(_experts, job.workload.op)),
}
