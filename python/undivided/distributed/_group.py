"""A process group, and the ways in which tensors move through it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import ensure_tensor


class Group:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("there is no process group; start with torchrun, and call init_process_group first")
        self.handle: Any = group or dist.group.WORLD
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("expected a group that holds this process, got one that does not")

    def check(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Shapes that differ between processes would hang them. A GPU is asked only with `UNDIVIDED_CHECK=1`."""
        for name, tensor in ("q", q), ("k", k), ("v", v):
            ensure_tensor(name, tensor)
            if tensor.dim() != 4:
                raise ValueError(f"expected {name} of 4 axes, got shape {list(tensor.shape)}")
        if q.is_cpu or os.environ.get("UNDIVIDED_CHECK") == "1":
            shapes = self.gather(torch.tensor([q.shape, k.shape, v.shape], device=q.device))
            for rank, theirs in enumerate(shapes):
                if not torch.equal(theirs, shapes[0]):
                    raise ValueError(
                        f"expected q, k and v of rank 0's shapes {shapes[0].tolist()}, got {theirs.tolist()} on rank "
                        f"{rank}; pad the sequence to a multiple of the group's size"
                    )

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor."""
        tensors = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        dist.all_gather(tensors, tensor.contiguous(), group=self.handle)
        return tensors

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Starts to send contiguous tensors to the next rank. The result waits for those of the rank before."""
        if self.size == 1:
            return lambda: tensors
        after, before = (dist.get_global_rank(self.handle, (self.rank + step) % self.size) for step in (1, -1))
        received = [torch.empty_like(tensor) for tensor in tensors]
        sends = [dist.P2POp(dist.isend, tensor, after, self.handle) for tensor in tensors]
        transfers = sends + [dist.P2POp(dist.irecv, tensor, before, self.handle) for tensor in received]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> Sequence[Tensor]:
            for request in requests:
                request.wait()
            # What was sent had to live until now.
            transfers.clear()
            return received

        return wait

    def exchange(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends each rank its count of the first axis, and joins what comes. It is differentiable."""
        exchanged: Tensor = _Exchange.apply(tensor, self, sent, received)  # type: ignore[no-untyped-call,unused-ignore]
        return exchanged


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
        ctx.group, ctx.counts = group, (received, sent)
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=group.handle)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.group.exchange(grad, *ctx.counts), None, None, None
