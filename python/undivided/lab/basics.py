"""`gen`, `ref` and `cmp` for the five tasks of the suite `basics`. The references are computed in f64.

task = lab.basics.row_softmax
lab.run([task.workload(), task.workload(columns=4000)], gen=task.gen, ref=task.ref, cmp=task.cmp)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ._drawing import counting, default_device, normal, sizes
from ._tensors import allclose

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["TASKS", "Task", "attention", "matmul", "online_softmax", "row_softmax", "vector_add"]


@dataclass(frozen=True)
class Task:
    name: str
    #: The keys of a workload that give each input's shape, and the suite's own values of them.
    shapes: Sequence[Sequence[str]]
    sizes: Mapping[str, int]
    ref: Callable[[Sequence[Tensor]], Tensor]
    rtol: float
    atol: float

    def workload(self, **changes: Any) -> dict[str, Any]:
        """The suite's own, in float32. `changes` may give other sizes, and a name, dtype, device or seed."""
        workload = {**self.sizes, "dtype": "float32", "device": default_device(), "seed": 0, "suite": self.name}
        if unknown := changes.keys() - workload.keys() - {"name"}:
            raise TypeError(f"{self.name} has no {', '.join(sorted(unknown))}; these would fit: {', '.join(workload)}")
        workload |= changes
        return {"name": f"{self.name}_{'x'.join(str(workload[key]) for key in self.sizes)}", **workload}

    def gen(self, wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """Normal values."""
        return normal(wl, [sizes(wl, *keys) for keys in self.shapes], "float32")

    def cmp(self, out: Any, ref: Tensor) -> dict[str, Any]:
        """`allclose` with the task's tolerances, or with two roundings of the type if that is more."""
        import torch

        roundings = 2 * torch.finfo(ref.dtype).eps
        return allclose(out, ref, max(self.rtol, roundings), max(self.atol, roundings)) | {"ref": f"{self.name}_f64"}


@counting(lambda inputs: {"bytes": 3 * inputs[0].nbytes})
def _add(inputs: Sequence[Tensor]) -> Tensor:
    x, y = inputs
    return (x.double() + y.double()).to(x.dtype)


@counting(lambda inputs: {"bytes": 2 * inputs[0].nbytes})
def _softmax(inputs: Sequence[Tensor]) -> Tensor:
    (x,) = inputs
    return x.double().softmax(-1).to(x.dtype)


@counting(lambda inputs: {"flops": 2 * inputs[0].numel() * inputs[1].shape[-1]})
def _matmul(inputs: Sequence[Tensor]) -> Tensor:
    a, b = inputs
    return (a.double() @ b.double()).to(a.dtype)


@counting(lambda inputs: {"flops": 4 * inputs[0].numel() * inputs[1].shape[-2]})
def _attention(inputs: Sequence[Tensor]) -> Tensor:
    q, k, v = (x.double() for x in inputs)
    out: Tensor = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
    return out.to(inputs[0].dtype)


_ATTENTION = {"batch": 1, "heads": 2, "seq_len": 16, "head_dim": 32}
_MATMUL = {"rows": 64, "inner": 96, "columns": 48}

vector_add = Task("vector_add", [["elements"]] * 2, {"elements": 4097}, _add, 1.3e-6, 1e-5)
row_softmax = Task("row_softmax", [["rows", "columns"]], {"rows": 128, "columns": 257}, _softmax, 1e-4, 1e-4)
online_softmax = replace(row_softmax, name="online_softmax")
matmul = Task("matmul", [["rows", "inner"], ["inner", "columns"]], _MATMUL, _matmul, 1e-3, 1e-3)
#: On (batch, heads, tokens, dim), unlike `attn`.
attention = Task("attention", [list(_ATTENTION)] * 3, _ATTENTION, _attention, 2e-3, 2e-3)

TASKS = {task.name: task for task in (vector_add, row_softmax, online_softmax, matmul, attention)}
