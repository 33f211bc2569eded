"""`gen`, `ref` and `cmp` for the five tasks of the suite `basics`. The references are computed in f64.

task = lab.basics.row_softmax
lab.run([task.workload(), task.workload(columns=4000)], gen=task.gen, ref=task.ref, cmp=task.cmp)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ._attention import attention as attention_in_f64
from ._closeness import as_rows, row_chunks
from ._helpers import LARGE_SCORES, Source, default_device, large_first, large_scores, moved, reference, sizes
from ._rule import Comparison, Expected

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
    #: For a `cmp` that is given only one of them, and a bound beside a user's own `ref`.
    rtol: float
    atol: float
    #: Whether a result is a sum whose terms may cancel.
    cancels: bool = True

    def workload(self, **changes: Any) -> dict[str, Any]:
        """The suite's own, in float32. `changes` may give other sizes, and a name, dtype, device or seed."""
        workload = {**self.sizes, "dtype": "float32", "device": default_device(), "seed": 0, "suite": self.name}
        if unknown := changes.keys() - workload.keys() - {"name"}:
            raise TypeError(f"expected keys among {', '.join(workload)}, got {', '.join(sorted(unknown))}")
        workload |= changes
        return {"name": f"{self.name}_{'x'.join(str(workload[key]) for key in self.sizes)}", **workload}

    def gen(self, wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """Normal values."""
        source = Source(wl, "float32")
        return tuple(source.normal(*sizes(wl, *keys)) for keys in self.shapes)

    @property
    def cmp(self) -> Comparison:
        """The accuracy rule. Given `rtol` or `atol` it is `allclose`, with the task's own for the other."""
        large = getattr(self.ref, "large", None)
        return Comparison(f"{self.name}_f64", self.rtol, self.atol, self.cancels, bounds=True, large=large)


@reference(moved(1))
def _add(inputs: Sequence[Tensor]) -> Tensor:
    x, y = inputs
    exact = x.double() + y.double()
    expected = Expected(exact.shape, x)
    expected.add(..., exact, expected.precision.rounding(exact.detach()))
    return expected.reference()


@reference(moved(1), large_first(LARGE_SCORES))
def _softmax(inputs: Sequence[Tensor]) -> Tensor:
    """Each probability has its own bound: its rounding, and the f32 errors of the exponentials and their sum."""
    (x,) = inputs
    matrix, columns = as_rows(x), x.shape[-1]
    expected = Expected(matrix.shape, x)
    for rows in row_chunks(len(matrix), columns, x):
        exact = matrix[rows].double().softmax(-1)
        scores, probabilities = matrix[rows].detach().double(), exact.detach()
        largest = scores.amax(-1, keepdim=True)
        # A kernel may scale the scores before it subtracts the largest.
        exp_error = 4 + 2 * ((largest - scores).clamp(max=128) + largest.abs())
        sum_error = 16 + math.sqrt(columns) / 16 + (probabilities * exp_error).sum(-1, keepdim=True)
        lost = expected.precision.working * (exp_error + sum_error) * probabilities
        expected.add(rows, exact, lost + expected.precision.rounding(probabilities + lost))
    return expected.reference(x.shape)


@reference(lambda inputs: {"flops": 2 * inputs[0].numel() * inputs[1].shape[-1]})
def _matmul(inputs: Sequence[Tensor]) -> Tensor:
    """One rounding, and the error of f32 accumulation. Tensor cores truncate, so 16-bit inputs may lose more."""
    a, b = (x.double() for x in inputs)
    exact, depth = a @ b, a.shape[-1]
    expected = Expected(exact.shape, inputs[0])
    terms, precision = (a.detach().square() @ b.detach().square()).sqrt(), expected.precision
    running = exact.detach().abs() + terms
    lost = (4 + math.sqrt(depth)) * (running + terms) + precision.is_half * depth / 8 * running
    expected.add(..., exact, precision.rounding(exact.detach()) + precision.working * lost)
    return expected.reference()


@reference(lambda inputs: {"flops": 4 * inputs[0].numel() * inputs[1].shape[-2]}, large_scores)
def _attention(inputs: Sequence[Tensor]) -> Tensor:
    q, k, v = inputs
    return attention_in_f64(q, k, v, "bhsd")


_ATTENTION = {"batch": 1, "heads": 2, "seq_len": 16, "head_dim": 32}
_MATMUL = {"rows": 64, "inner": 96, "columns": 48}

vector_add = Task("vector_add", [["elements"]] * 2, {"elements": 4097}, _add, 1.3e-6, 1e-5)
row_softmax = Task("row_softmax", [["rows", "columns"]], {"rows": 128, "columns": 257}, _softmax, 1e-4, 1e-4, False)
online_softmax = replace(row_softmax, name="online_softmax")
matmul = Task("matmul", [["rows", "inner"], ["inner", "columns"]], _MATMUL, _matmul, 1e-3, 1e-3)
#: On (batch, heads, tokens, dim), unlike `attn`.
attention = Task("attention", [list(_ATTENTION)] * 3, _ATTENTION, _attention, 2e-3, 2e-3)

TASKS = {task.name: task for task in (vector_add, row_softmax, online_softmax, matmul, attention)}
