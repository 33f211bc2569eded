"""Runs the rewrites on a graph and on its checkpointed regions."""

from __future__ import annotations

from torch.fx import GraphModule

from . import attention, concatenations, effects, flex, fp8, groups, losses, norms, products, rotary
from .policy import Policy
from .rewriter import Decision, Rewriter

# In order. RoPE and losses come before products, which would take their first steps, and norms take in RoPE.
REWRITES = (
    concatenations.rejoin,
    attention.rewrite,
    flex.rewrite,
    rotary.rewrite,
    losses.rewrite,
    products.rewrite,
    groups.rewrite,
    norms.rewrite,
    concatenations.write_in_place,
    fp8.rewrite,
)
_REGIONS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "invoke_subgraph")


def rewrite(module: GraphModule, policy: Policy) -> list[Decision]:
    """Changes `module` in place."""
    if effects.transforms_floats(module):
        return [Decision("a whole graph", "it uses torch.func's transforms or forward-mode derivatives", "")]
    return _rewrite(module, policy, False, set())


def _rewrite(module: GraphModule, policy: Policy, saves_by_operator: bool, seen: set[GraphModule]) -> list[Decision]:
    rewriter = Rewriter(module, policy, saves_by_operator)
    for node in module.graph.nodes:
        for region in effects.subgraphs(module, node) if getattr(node.target, "__name__", "") in _REGIONS else ():
            if region not in seen:
                is_selective = saves_by_operator or "_checkpoint_context_fn" in region.meta
                rewriter.decisions += _rewrite(region, policy, is_selective, seen | {region})
                seen.add(region)
    for each in REWRITES:
        each(rewriter)
    module.graph.lint()  # type: ignore[no-untyped-call,unused-ignore]
    module.recompile()
    return rewriter.decisions
