"""Checks and times your own kernels.

from undivided import lab

# On the lab's suites, beside our kernels and the peers:
lab.bench("regression", kernels={"mine": my_attention})

# On any operation, with the interface of kernels-benchmark-tools:
lab.add("mine", my_attention)
lab.run(workloads, gen=lab.attn.gen_qkv, ref=lab.attn.ref_math, cmp=lab.attn.cmp_allclose)
lab.summarize(["bench.jsonl"])
"""

from . import (
    activation,
    attn,
    basics,
    causal_conv1d,
    core,
    deformable_detr,
    layer_norm,
    openai_moe,
    relu,
    rms_norm,
    rotary,
)
from ._bench import Kernel, bench
from ._classes import run_class
from ._closeness import allclose
from ._kinds import KERNEL_MODULES, KernelTypeEnum, run_benchmark
from ._loading import load
from ._reading import summarize, viz
from ._running import IMPLS, Result, add, run

__all__ = [
    "IMPLS",
    "KERNEL_MODULES",
    "Kernel",
    "KernelTypeEnum",
    "Result",
    "activation",
    "add",
    "allclose",
    "attn",
    "basics",
    "bench",
    "causal_conv1d",
    "core",
    "deformable_detr",
    "layer_norm",
    "load",
    "openai_moe",
    "relu",
    "rms_norm",
    "rotary",
    "run",
    "run_benchmark",
    "run_class",
    "summarize",
    "viz",
]
