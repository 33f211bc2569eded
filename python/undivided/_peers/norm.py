"""The peers for the norms and RoPE: torch, eager and compiled."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .. import _norm
from .._rotary import Rotary
from .implementation import Call, Job, Kernel

# `EPS` in Rust.
_EPS = 1e-5


def _torchs(job: Job) -> Callable[..., Any]:
    if job.workload.op == "rotary":
        axis, pairs = (-1, (-1, 2)) if job.workload.interleaved else (-2, (2, -1))

        def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            (first, second), cos, sin = torch.unflatten(x, -1, pairs).unbind(axis), cos[:, None], sin[:, None]
            halves = first * cos - second * sin, second * cos + first * sin
            return torch.stack([half.to(x.dtype) for half in halves], axis).flatten(-2)

        return rotate
    function = getattr(torch.nn.functional, job.workload.kind)

    def normalize(x: Tensor, *parameters: Tensor) -> Any:
        return function(x, x.shape[-1:], *parameters, eps=_EPS)

    def add_and_normalize(x: Tensor, *others: Tensor) -> Any:
        total = x.float() + others[-1]
        return normalize(total, *(parameter.float() for parameter in others[:-1])).to(x.dtype), total.to(x.dtype)

    return add_and_normalize if job.workload.residual else normalize


def _ours(job: Job) -> Callable[..., Any]:
    if job.workload.op == "rotary":
        return lambda x, cos, sin: _norm.apply_rotary(x, Rotary(cos, sin, job.workload.interleaved))
    function = partial(getattr(_norm, job.workload.kind), eps=_EPS)
    return (lambda *inputs: function(*inputs[:-1], residual=inputs[-1])) if job.workload.residual else function


def _compiled(job: Job) -> Callable[..., Any]:
    # With code of its own, a workload does not count against the others' limit of compilations.
    function: Any = _torchs(job)
    fresh = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return torch.compile(fresh, dynamic=False, fullgraph=True)


def _repeatable_backward() -> AbstractContextManager[object]:
    from torch._functorch import config

    context: AbstractContextManager[object] = config.patch(donated_buffer=False)
    return context


def kernel(job: Job, call: Callable[..., Any]) -> Kernel:
    """`call` takes the workload's tensors, and no options."""
    if job.workload.op == "norm":
        names = ["x", "weight"] + ["bias"] * (job.workload.kind == "layer_norm") + ["residual"] * job.workload.residual
        return Kernel(call, _repeatable_backward, names)

    def backward(grad: Tensor, x: Tensor, *tables: Tensor) -> Call:
        return Kernel(lambda x: call(x, *tables)).bound([x], grad)

    return Kernel(call, _repeatable_backward, ("x", "cos", "sin"), backward=backward)


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "torch": lambda job: kernel(job, _torchs(job)),
    "compiled": lambda job: kernel(job, _compiled(job)),
    "undivided-python": lambda job: kernel(job, _ours(job)),
}
