"""What the ready-made `gen` and `ref` functions share. They import torch only when they are called."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from ._closeness import as_rows, magnitudes, row_chunks
from ._rule import Expected
from ._tensors import tensors

if TYPE_CHECKING:
    from torch import Tensor

Reference = TypeVar("Reference", bound=Callable[..., Any])

#: The workload for which `run` is calling `ref`.
WORKLOAD: ContextVar[Mapping[str, Any] | None] = ContextVar("workload", default=None)
#: Scores of this RMS overflow an exponential in f32, even in a short row.
LARGE_SCORES = 64

_SHORT_NAMES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def sizes(workload: Mapping[str, Any], *keys: str) -> list[int]:
    if missing := [key for key in keys if key not in workload]:
        raise ValueError(f"expected {', '.join(missing)} in the workload, got {dict(workload)}")
    return [workload[key] for key in keys]


def grid(name: str, dtype: str, device: str | None, **axes: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """A workload for each combination. `name` is formatted with its keys."""
    for values in itertools.product(*axes.values()):
        workload = dict(zip(axes, values, strict=True)) | {"dtype": dtype, "device": device or default_device()}
        yield {"name": name.format(**workload), **workload, "seed": 0}


class Source:
    """Random tensors in a workload's type, if it has one, from a generator of their own."""

    def __init__(self, workload: Mapping[str, Any], dtype: str = "bfloat16") -> None:
        import torch

        name = str(workload.get("dtype", dtype)).strip().lower().removeprefix("torch.")
        element = getattr(torch, _SHORT_NAMES.get(name, name), None)
        if not isinstance(element, torch.dtype) or not element.is_floating_point:
            raise ValueError(f"expected dtype to be 'bfloat16', 'float16' or 'float32', got {workload['dtype']!r}")
        self.device = workload.get("device") or default_device()
        generator = torch.Generator(self.device).manual_seed(int(workload.get("seed", 0)))
        self._torch = torch
        self._options: dict[str, Any] = {"generator": generator, "dtype": element, "device": self.device}

    def normal(self, *shape: int, **options: Any) -> Tensor:
        return self._torch.randn(shape, **self._options | options)

    def uniform(self, *shape: int) -> Tensor:
        return self._torch.rand(shape, **self._options)

    def integers(self, start: int, end: int, *shape: int, **options: Any) -> Tensor:
        return self._torch.randint(start, end, shape, **self._options | options)


def enlarge(tensor: Tensor, rms: float) -> None:
    """Multiplies it by the power of two that brings it to this RMS or just above, if it is below."""
    now = magnitudes(tensor.detach())[1]
    if 0 < now < rms:
        tensor.detach().mul_(2.0 ** math.ceil(math.log2(rms / now)))


def large_first(rms: float) -> Callable[[Sequence[Tensor]], None]:
    return lambda inputs: enlarge(inputs[0], rms)


def large_scores(inputs: Sequence[Tensor]) -> None:
    """Of attention, whose inputs start with q and k."""
    enlarge(inputs[0], LARGE_SCORES / (magnitudes(inputs[1].detach())[1] or 1))


def moved(results: float) -> Callable[[Sequence[Tensor]], dict[str, int]]:
    """The work of reading all inputs, and writing this many times the first one."""
    return lambda inputs: {"bytes": sum(x.nbytes for x in tensors(inputs).values()) + int(results * inputs[0].nbytes)}


def reference(
    work: Callable[[Any], dict[str, int]], large: Callable[[Any], object] | None = None
) -> Callable[[Reference], Reference]:
    """Marks a `ref` as not writing its inputs, and attaches how to count its work and to make its inputs large."""

    def mark(function: Reference) -> Reference:
        # A wrapper that copies these attributes is not taken for pure.
        function.__dict__.update(work=work, large=large, pure=function)
        return function

    return mark


def _add_unfused(expected: Expected, place: Any, formula: Callable[..., Tensor], inputs: Any, depth: int) -> None:
    exact = formula(*(x.double() if x.is_floating_point() else x for x in inputs))
    values, precision = exact.detach(), expected.precision
    plain = formula(*(x.detach() for x in inputs)).to(inputs[0].dtype)
    # In a tiny problem the plain formula may be exact by luck, so some roundings of the value and of its terms remain.
    size = values.abs() + values.square().mean(-1, keepdim=True).sqrt()
    rounding = precision.epsilon + precision.working * (16 + 2 * math.sqrt(depth))
    expected.add(place, exact, rounding * size + precision.underflow, plain)
    if precision.is_half:
        expected.add_rms(place, plain - values)


def unfused(formula: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int], depth: int = 0) -> Tensor:
    """The reference for a formula in torch, whose sums have this many terms.

    A result may have twice the largest error, and twice the RMS error, of the formula in the inputs' own types.
    """
    expected = Expected(shape, inputs[0], rms_factor=2)
    _add_unfused(expected, ..., formula, inputs, depth)
    return expected.reference()


def unfused_rows(formula: Callable[..., Tensor], x: Tensor, *shared: Tensor, width: int | None = None) -> Tensor:
    """The same for a formula that takes each row of `x` alone, a few rows at a time."""
    matrix, width = as_rows(x), x.shape[-1] if width is None else width
    expected = Expected((len(matrix), width), x, rms_factor=2)
    for rows in row_chunks(len(matrix), x.shape[-1], x):
        _add_unfused(expected, rows, formula, (matrix[rows], *shared), 0)
    return expected.reference((*x.shape[:-1], width))
