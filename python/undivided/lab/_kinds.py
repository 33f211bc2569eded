"""`run_benchmark`: the kinds of kernel that huggingface/kernels-benchmarks has."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import _native
from . import activation, attn, causal_conv1d, deformable_detr, layer_norm, openai_moe, relu, rms_norm, rotary
from ._helpers import default_device
from ._reading import summarize
from ._running import add, run


class KernelTypeEnum(str, Enum):
    ATTENTION = "attention"
    ACTIVATION = "activation"
    RELU = "relu"
    RMS_NORM = "rms_norm"
    LAYER_NORM = "layer_norm"
    CAUSAL_CONV1D = "causal_conv1d"
    ROTARY = "rotary"
    OPENAI_MOE = "openai_moe"
    DEFORMABLE_DETR = "deformable_detr"


_MODULES = (attn, activation, relu, rms_norm, layer_norm, causal_conv1d, rotary, openai_moe, deformable_detr)
#: Each has `workloads`, `gen_inputs`, `ref_impl` and `cmp_allclose`.
KERNEL_MODULES: dict[KernelTypeEnum, ModuleType] = dict(zip(KernelTypeEnum, _MODULES, strict=True))


def run_benchmark(
    kernel_type: KernelTypeEnum | str,
    impl_name: str | None = None,
    impl_tags: Mapping[str, Any] | None = None,
    impl_func: Callable[..., Any] | None = None,
    reps: int = 5,
    warmup: int = 2,
    dtype: str | None = None,
    device: str | None = None,
    **kwargs: Any,
) -> None:
    """Adds the kernel, runs all that have been added on the kind's workloads, and summarizes them.

    The records replace those in `{kernel_type}.jsonl`. By default it runs on a GPU in bf16, or else on the CPU in f32.
    `kwargs` go to `run`.
    """
    names = [kind.value for kind in KernelTypeEnum]
    if kernel_type not in names:
        raise ValueError(f"expected a kernel_type among {', '.join(names)}, got {kernel_type!r}")
    kind, device = KernelTypeEnum(kernel_type), device or default_device()
    if impl_func is not None:
        add(impl_name or getattr(impl_func, "__name__", "kernel"), impl_func, impl_tags)
    module, path = KERNEL_MODULES[kind], Path(kwargs.pop("jsonl", f"{kind.value}.jsonl"))
    workloads = list(module.workloads(dtype=dtype or ("float32" if device == "cpu" else "bfloat16"), device=device))
    print(f"{kind.value}: {len(workloads)} workloads on {device}", flush=True)
    # The old records stay until the run has made new ones. `run` refuses a file that holds anything else.
    old = path.read_bytes() if path.is_file() and _native.lab_holds_records(str(path)) else None
    if old is not None:
        path.write_bytes(b"")
    options = {"gen": module.gen_inputs, "ref": module.ref_impl, "cmp": module.cmp_allclose, "profile_trace": True}
    try:
        run(workloads, jsonl=path, reps=reps, warmup=warmup, **options | kwargs)
    finally:
        if old is not None and not path.stat().st_size:
            path.write_bytes(old)
    summarize([path])
