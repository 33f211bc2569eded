"""Checks and times any callable on any operation, with the interface of kernels-benchmark-tools.

import undivided.lab as lab

lab.add("mine", my_attention)
result = lab.run(workloads, gen=lab.attn.gen_qkv, ref=lab.attn.ref_math, cmp=lab.attn.cmp_allclose)
lab.summarize(["bench.jsonl"])
"""

from . import attn, basics
from ._reading import summarize, viz
from ._running import IMPLS, Result, add, run
from ._tensors import allclose

__all__ = ["IMPLS", "Result", "add", "allclose", "attn", "basics", "run", "summarize", "viz"]
