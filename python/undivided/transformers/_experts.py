"""transformers' mixtures of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._dropin.fallback import obstacle_of_tensors, warn_once
from .._experts import run_experts
from .._torch import constant_when_compiled
from .._tracer.gates import trace_gate
from .._tracer.graph import UntranslatableError
from .._types import ExpertsCall


@constant_when_compiled
def _gate_of(module: Any, identity: int, width: int) -> tuple[str, str]:
    """Its text and its arrangement, or else nothing and why. With `identity`, compiled code tells layers apart."""
    try:
        text, arrangement = (
            trace_gate(module._apply_gate, width) if module.has_gate else trace_gate(module.act_fn, None)
        )
    except UntranslatableError as error:
        return "", error.what
    return text, arrangement


def mix(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """The forward pass of a module that `use_experts_implementation` has decorated."""
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    first, second = (getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names)
    first_bias, second_bias = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    gate, arrangement = _gate_of(module, id(module), int(first.shape[1]))
    if reason := obstacle_of_tensors(hidden_states, first, second) if gate else arrangement:
        warn_once(reason, "transformers' own loop over the experts")
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        return run_experts(ExpertsCall(x, first, second, ids, weights, first_bias, second_bias, gate, arrangement))

    if not getattr(module, "has_post_expert_norm", False):
        return run(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)
    # The norm comes before the sum, so each choice is a token of its own.
    (tokens, top_k), ids = top_k_index.shape, top_k_index.reshape(-1, 1)
    rows = run(hidden_states.repeat_interleave(top_k, 0), ids, torch.ones_like(ids, dtype=torch.float32))
    rows = module._apply_post_expert_norm(rows, ids[:, 0].clamp(0, second.shape[0] - 1))
    terms = torch.where((ids >= 0) & (ids < second.shape[0]), rows * top_k_weights.reshape(-1, 1), 0)
    return terms.view(tokens, top_k, hidden_states.shape[1]).sum(1).to(hidden_states.dtype)
