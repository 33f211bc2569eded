"""The peers for softmax and add."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

import torch

from .. import _rowwise
from .implementation import Job, Kernel


def _kernel(library: ModuleType, job: Job) -> Kernel:
    """Both libraries have these functions under the same names."""
    if job.workload.op == "add":
        return Kernel(library.add, inputs="xy")
    options = {"algorithm": job.workload.algorithm} if library is _rowwise and not job.workload.log else {}
    function = library.log_softmax if job.workload.log else library.softmax
    return Kernel(functools.partial(function, dim=-1, **options), inputs="x")


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "torch": functools.partial(_kernel, torch),
    "undivided-python": functools.partial(_kernel, _rowwise),
}
