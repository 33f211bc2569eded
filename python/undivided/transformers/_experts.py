"""transformers' mixtures of experts."""

from __future__ import annotations

import contextlib
import functools
import gc
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from .._dropin.fallback import obstacle_of_tensors, warn_once
from .._experts import run_experts
from .._quantized import Quantized
from .._torch import constant_when_compiled, needs_gradient
from .._tracer.gates import trace_gate
from .._tracer.graph import UntranslatableError
from .._types import ExpertsCall
from ..ops._operation import is_autocast
from ._models import NAME


@functools.cache
def allow_experts() -> None:
    """transformers 5.4 accepts only its own names, whatever is registered."""
    ExpertsInterface.register(NAME, mix)
    with contextlib.suppress(ImportError):
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface

        FP8ExpertsInterface.register(NAME, mix)
    check = PreTrainedModel.get_correct_experts_implementation

    @functools.wraps(check)
    def allowing(model: Any, requested_experts: str | None) -> str:
        return NAME if requested_experts == NAME else check(model, requested_experts)

    PreTrainedModel.get_correct_experts_implementation = allowing


def _gate_of(module: Any) -> tuple[str, str]:
    """Its text and its arrangement, or else nothing and the reason."""
    try:
        if not module.has_gate:
            return (*trace_gate(module.act_fn, None),)
        return (*trace_gate(module._apply_gate, module.gate_up_proj.shape[1 + module.is_transposed]),)
    except UntranslatableError as error:
        return "", error.what


@constant_when_compiled
def _note_gates(kind: Any) -> None:
    """Dynamo guards on these notes, so layers with equal gates share their compiled code."""
    kind._undivided_gate_now = property(_gate_of)
    for module in gc.get_objects():
        # A layer that failed to be built lacks `has_gate`.
        if type(module) is kind and hasattr(module, "has_gate"):
            module._undivided_gate = _gate_of(module)


def _guard_gate(context: Any) -> None:
    """Guards what a gate reads, which is part of its text. transformers' gates read attributes of the layer, its
    activation and its config. Other code may read anything, so a guard traces it again in each call.

    To read the numbers in traced code would guard them, but Dynamo makes floats that differ symbolic, and starts over.
    """
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    layer = variable.value

    def guard(path: str, check: Any) -> None:
        install_guard(functools.reduce(AttrSource, filter(None, path.split(".")), variable.source).make_guard(check))

    code = [*layer.modules(), *filter(callable, (getattr(layer, name, None) for name in ("act_fn", "_apply_gate")))]
    if any(str(getattr(part, "__module__", "")).partition(".")[0] not in ("torch", "transformers") for part in code):
        return guard("_undivided_gate_now", GuardBuilder.EQUALS_MATCH)
    if gate := getattr(layer, "_apply_gate", None):
        guard("_apply_gate.__func__" if isinstance(gate, MethodType) else "_apply_gate", GuardBuilder.ID_MATCH)
    for path, owner in [*layer.named_modules(), *([("config", layer.config)] if hasattr(layer, "config") else [])]:
        guard(path, GuardBuilder.TYPE_MATCH)
        for name, value in vars(owner).items():
            if name.startswith("_") or name == "training":
                continue
            if isinstance(value, int | float | str | None):
                guard(f"{path}.{name}", GuardBuilder.CONSTANT_MATCH)
            elif isinstance(value, FunctionType | BuiltinFunctionType):
                guard(f"{path}.{name}", GuardBuilder.ID_MATCH)


def _obstacle_of_fp8(module: Any, x: Tensor, weights: Tensor) -> str | None:
    if module.down_proj.dtype != torch.float8_e4m3fn or list(module.block_size or [128] * 2) != [128] * 2:
        return f"experts of {module.down_proj.dtype} in blocks of {module.block_size}"
    if module.block_size and module.has_gate and module.gate_up_proj.shape[1] <= 128:
        return "FP8 experts whose gate and up projection share a block"
    return "gradients through FP8 experts" if needs_gradient(x, weights) else obstacle_of_tensors(x)


def _quantized(module: Any, name: str) -> Quantized:
    weight, scale = getattr(module, name), getattr(module, f"{name}_scale_inv")
    # Without blocks, the gate and the up projection have a scale each.
    return Quantized(
        weight, scale if module.block_size else scale.repeat_interleave(weight.shape[1] // scale.shape[1], 1)
    )


def mix(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """The forward pass of a module that `use_experts_implementation` has decorated."""
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    first, second = (getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names)
    first_bias, second_bias = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    if torch.compiler.is_dynamo_compiling():
        _note_gates(type(module))
        comptime(_guard_gate)
        # The collector does not list objects that were frozen.
        gate, arrangement = getattr(module, "_undivided_gate", ("", "a layer that is compiled after gc.freeze"))
    else:
        gate, arrangement = _gate_of(module)
    has_scales = second.element_size() == 1
    obstacle = (
        _obstacle_of_fp8(module, hidden_states, top_k_weights)
        if has_scales
        else obstacle_of_tensors(first, second, hidden_states)
    )
    if reason := obstacle if gate else arrangement:
        warn_once(reason, "transformers' own loop over the experts")
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        rest = ids, weights, first_bias, second_bias, gate, arrangement
        if not has_scales:
            return run_experts(ExpertsCall(x if is_autocast(x) else x.to(first.dtype), first, second, *rest))
        call = ExpertsCall(x, _quantized(module, names[0]), _quantized(module, names[1]), *rest)
        return run_experts(call, None, True)

    tokens, top_k = hidden_states.shape[0], top_k_index.shape[-1]
    if not getattr(module, "has_post_expert_norm", False):
        out = run(hidden_states, top_k_index.reshape(tokens, top_k), top_k_weights.reshape(tokens, top_k))
        return out.to(hidden_states.dtype)
    # The norm comes before the sum, so each choice is a token of its own.
    ids = top_k_index.reshape(-1, 1)
    rows = run(hidden_states.repeat_interleave(top_k, 0), ids, torch.ones_like(ids, dtype=torch.float32))
    rows = module._apply_post_expert_norm(rows, ids[:, 0].clamp(0, second.shape[0] - 1))
    terms = torch.where((ids >= 0) & (ids < second.shape[0]), rows * top_k_weights.reshape(-1, 1), 0)
    return terms.view(tokens, top_k, hidden_states.shape[1]).sum(1).to(hidden_states.dtype)
