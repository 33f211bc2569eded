"""What the backend does with a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from .._quantized import is_fp8
from . import graphs
from .nodes import with_own_graphs
from .policy import Policy
from .rewriter import Decision


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table. Each entry of the lists has `what`, `where` and `reason`."""

    #: What runs on our kernels.
    taken: list[Decision]
    #: What the backend recognised and left to Inductor.
    left: list[Decision]
    #: More than one means graph breaks.
    graphs: int

    def __repr__(self) -> str:
        lines = [f"{self.graphs} graph{'s' * (self.graphs != 1)}"]
        for title, decisions in (("Taken", self.taken), ("Left to Inductor", self.left)):
            places: dict[tuple[str, str | None], list[str]] = {}
            for decision in decisions:
                places.setdefault((decision.what, decision.reason), []).append(decision.where)
            lines.append(f"{title}:" if places else f"{title}: nothing")
            for (what, reason), where in places.items():
                lines.append(
                    f"{len(where):5} × {what} ({where[0]}{', …' * (len(where) > 1)}){f': {reason}' * bool(reason)}"
                )
        return "\n".join(lines)


def explain(model: Callable[..., Any], *inputs: Any, **keywords: Any) -> Explanation:
    """What `torch.compile(model, backend="undivided")` takes on these inputs, what it leaves, and why.

    It runs the model once with torch's own kernels, and compiles none. Like `torch._dynamo.explain`, it calls
    `torch.compiler.reset()`. A model that was compiled with the option "precision" is explained with it.
    """
    found: list[list[Decision]] = []
    # What `Module.compile` leaves.
    model = getattr(model, "_compiled_call_impl", None) or model
    policy = Policy(is_fp8=is_fp8(_options_of(model).get("precision")))

    def record(module: GraphModule, _: object) -> Any:
        found.append(graphs.rewrite(with_own_graphs(module), policy))
        return module.forward

    torch.compiler.reset()
    try:
        torch.compile(getattr(model, "_orig_mod", model), backend=record)(*inputs, **keywords)
    finally:
        torch.compiler.reset()
    decisions = [decision for of_graph in found for decision in of_graph]
    return Explanation([x for x in decisions if not x.reason], [x for x in decisions if x.reason], len(found))


def _options_of(model: Any) -> dict[str, Any]:
    """Those that `torch.compile` was given for it, if it is compiled."""
    is_compiled_function = inspect.isfunction(model) and hasattr(model, "_torchdynamo_orig_callable")
    context = inspect.getclosurevars(model).nonlocals.get("self") if is_compiled_function else None
    backend = getattr(getattr(model, "dynamo_ctx", context), "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    return getattr(backend, "kwargs", {}).get("options") or {}
