"""`torch.compile(model, backend="undivided")`: rewrites Dynamo's graph to call our kernels, and hands it to Inductor.

An entry point names `compile_graph`. `graphs.REWRITES` lists the rewrites, each of which is a module here.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from .._native import __version__
from .._quantized import is_fp8
from . import graphs, sums, weights
from .explanation import Explanation, explain
from .operations import skip_autograd
from .policy import Policy
from .rewriter import INSERTED

__all__ = ["Explanation", "compile_graph", "explain"]
_PLACE = "post_grad_custom_pre_pass"


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_: Any,
) -> Any:
    """`mode` and `options` are Inductor's, but for the option "precision", which may be "fp8"."""
    from torch._inductor.compile_fx import compile_fx

    options = dict(options or {})
    wants_fp8 = is_fp8(options.pop("precision", None))
    patches = _inductor(mode, options).config
    graphs.rewrite(module, Policy(patches.get("triton.cudagraphs", config.triton.cudagraphs), wants_fp8))
    # This lets AOTAutograd cache a graph with our functions, under a key that covers our backward formulas.
    marked = patches.get("unsafe_marked_cacheable_functions", config.unsafe_marked_cacheable_functions)
    patches["unsafe_marked_cacheable_functions"] = marked | dict.fromkeys(sorted(INSERTED), _fingerprint())
    patches[_PLACE] = _AfterAutograd(patches.get(_PLACE, getattr(config, _PLACE)))
    return weights.hoist(module, inputs, functools.partial(compile_fx, config_patches=patches))


class _AfterAutograd(CustomGraphPass):
    """Inductor has one place for such a pass, so this one runs those that were there."""

    def __init__(self, others: Any) -> None:
        self.others = list(others) if isinstance(others, (list, tuple)) else [others] * (others is not None)

    def __call__(self, graph: Graph) -> None:
        for each in (*self.others, sums.fuse, skip_autograd):
            each(graph)

    def uuid(self) -> Any:
        """Our own code is in the key already. None turns the cache off, as a plain function does."""
        keys = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self.others]
        return None if None in keys else ("undivided", *keys)


def _inductor(mode: str | None, options: dict[str, Any] | None) -> Any:
    return torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call,unused-ignore]


def _reset() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _inductor("reduce-overhead", None).reset()


# `torch.compiler.reset()` calls it, which frees the CUDA graphs.
compile_graph.reset = _reset  # type: ignore[attr-defined]


@functools.cache
def _fingerprint() -> str:
    """Of all that decides what a graph is traced to."""
    digest, package = hashlib.sha256(__version__.encode()), Path(__file__).parent.parent
    for path in sorted(
        path for folder in (".", "ops", "_backend", "_dropin", "_tracer") for path in package.glob(f"{folder}/*.py")
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()
