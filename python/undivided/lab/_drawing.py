"""What the ready-made `gen` and `ref` functions share. They import torch only when they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Reference = TypeVar("Reference", bound=Callable[..., Any])

_SHORT_NAMES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def sizes(workload: Mapping[str, Any], *keys: str) -> list[int]:
    if missing := [key for key in keys if key not in workload]:
        raise ValueError(f"the workload {dict(workload)} lacks {', '.join(missing)}")
    return [workload[key] for key in keys]


def normal(
    workload: Mapping[str, Any], shapes: Sequence[Sequence[int]], dtype: str, spiky: bool = False
) -> tuple[Tensor, ...]:
    """In the workload's own type if it has one. Spiky values are multiplied by an integer from 1 to 4."""
    import torch

    name = str(workload.get("dtype", dtype)).strip().lower().removeprefix("torch.")
    element = getattr(torch, _SHORT_NAMES.get(name, name), None)
    if not isinstance(element, torch.dtype) or not element.is_floating_point:
        raise ValueError(f"dtype is {workload['dtype']!r}; 'bfloat16', 'float16' or 'float32' would fit")
    device = workload.get("device") or default_device()
    generator = torch.Generator(device).manual_seed(int(workload.get("seed", 0)))

    def draw(shape: Sequence[int]) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=element, device=device)
        return (
            values * torch.randint(1, 5, shape, generator=generator, dtype=element, device=device) if spiky else values
        )

    return tuple(map(draw, shapes))


def counting(work: Callable[[Any], dict[str, int]]) -> Callable[[Reference], Reference]:
    """Gives a reference the attribute `work`: from its inputs to the flops and the bytes that they need."""

    def mark(reference: Reference) -> Reference:
        reference.__dict__["work"] = work
        return reference

    return mark
