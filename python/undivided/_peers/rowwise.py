"""How each peer takes softmax and add."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

import torch

import undivided

from .implementation import Job, Kernel


def _kernel(library: ModuleType, job: Job) -> Kernel:
    """Both libraries have these functions under the same names."""
    if job.workload.op == "add":
        return Kernel(library.add, inputs="xy")
    options = {"algorithm": job.workload.algorithm} if library is undivided and not job.workload.log else {}
    function = library.log_softmax if job.workload.log else library.softmax
    return Kernel(functools.partial(function, dim=-1, **options), inputs="x")


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "torch": functools.partial(_kernel, torch),
    "undivided-python": functools.partial(_kernel, undivided),
}
