"""Attention with a user's functions or a block mask. Its many arguments cost host time, so it has its own operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native, _torch
from .._tracer import Traced, continuation, run_traced
from .._types import MaskMod, ScoreMod
from . import _attention as plain
from ._cached import attention_cached
from ._operation import Operation, autocast, autograd_function, is_dispatched, is_recorded
from ._options import FUNCTION_SCHEMA, from_arguments, names_in, to_arguments, with_learned
from ._sharding import refuse_functions

if TYPE_CHECKING:
    from .._native import Backward, Options

Functions = tuple[ScoreMod | None, MaskMod | None]

_LISTS = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_num_blocks", "full_q_num_blocks"
_SCHEMA = f"{plain.OPTION_SCHEMA}, {FUNCTION_SCHEMA}, int[]? block_size, " + ", ".join(f"Tensor? {x}" for x in _LISTS)
_NAMES = names_in(_SCHEMA)
# Among the forward operator's arguments.
_CAPTURED = 3 + _NAMES.index("captured")


def attention_with_functions(
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    functions: Functions,
    wants_lse: bool,
    deterministic: bool,
    out: Any = None,
) -> Any:
    """The output, and the log-sum-exp or None."""
    shape = None
    _torch.ensure_tensor("k", k)
    if "bias" not in options and "key_start" not in options and "layout" in options and q.dim() == k.dim() == 4:
        heads, tokens = (1, 2) if options["layout"] == "bhsd" else (2, 1)
        shape = q.shape[0], q.shape[heads], q.shape[tokens], k.shape[tokens]
    result, lse = run_traced(_ATTEND, *functions, q, shape, q, k, v, options, wants_lse, deterministic, out)
    return result if out is None else out, lse


def attention_backward_with_functions(
    q: Any, k: Any, v: Any, options: Options, functions: Functions, backward: Backward
) -> Any:
    """`_native.attention_backward`. It records nothing for autograd."""
    return run_traced(_DIFFERENTIATE, *functions, q, None, q, k, v, options, backward)


def attention_cached_with_functions(
    tensors: Sequence[Any], options: Any, functions: Functions, wants_lse: bool, out: Any
) -> Any:
    """`tensors` are q, the caches and the lengths."""
    result, lse = run_traced(_SERVE, *functions, tensors[0], None, *tensors, options, wants_lse, out)
    return result if out is None else out, lse


def _with(traced: Traced, options: Any) -> Any:
    options = options if traced.functions is None else {**options, "functions": traced.functions}
    return options if traced.bias is None else {**options, "bias": traced.bias}


def _attend(
    traced: Traced, q: Any, k: Any, v: Any, options: Any, wants_lse: bool, deterministic: bool, out: Any
) -> Any:
    options = _with(traced, options)
    if "functions" not in options and "block_mask" not in options:
        return plain.attention(q, k, v, options, wants_lse, deterministic, out)
    learners = [options.get("bias"), options.get("sinks"), *(options["functions"][2] if "functions" in options else ())]
    if _torch.is_direct(q, k, v, out, options.get("alibi"), *learners):
        return _native.attention(_torch.FRAMEWORK, q, k, v, options, wants_lse, False, out)[:2]
    q, k, v = plain.prepared(q, k, v, options, out, learners)
    if is_dispatched((q, k, v, out, *learners, *options.values())):
        trains = _torch.needs_gradient(q, k, v, *learners)
        result, lse, _ = _FORWARD.op(q, k, v, *_to_arguments(options), wants_lse, trains, deterministic)
        return result if out is None else _torch.copy_into(out, result), lse
    trains = out is None and is_recorded(q, k, v, *learners)
    out, lse, statistics = _native.attention(_torch.FRAMEWORK, q, k, v, options, wants_lse, trains, out)
    if not trains:
        return out, lse
    results = _record(q, k, v, *learners, (options, deterministic, out, lse, statistics))
    return results if wants_lse else (results, None)


def _attend_backward(traced: Traced, q: Any, k: Any, v: Any, options: Any, backward: Backward) -> Any:
    with torch.no_grad():
        q, k, v = autocast(q, k, v)
        return _run_backward(q, k, v, _with(traced, options), {**backward})


def _serve(
    traced: Traced, q: Any, k_cache: Any, v_cache: Any, lengths: Any, options: Any, wants_lse: bool, out: Any
) -> Any:
    options = _with(traced, options)
    captured = () if traced.functions is None else traced.functions[2]
    if _torch.is_direct(q, k_cache, v_cache, out, *[x for x in options.values() if isinstance(x, Tensor)], *captured):
        return _native.attention_cached(_torch.FRAMEWORK, q, k_cache, v_cache, lengths, options, wants_lse, out)
    return attention_cached(q, k_cache, v_cache, lengths, options, wants_lse, out)


_ATTEND, _DIFFERENTIATE, _SERVE = continuation(_attend), continuation(_attend_backward), continuation(_serve)


def _run_backward(q: Any, k: Any, v: Any, options: Options, backward: Backward) -> Any:
    if not (is_dispatched((q, k, v, *backward.values())) or is_recorded(q, k, v, *backward.values())):
        return _native.attention_backward(_torch.FRAMEWORK, q, k, v, options, backward)
    learned = options["functions"][3] if "functions" in options else 0
    found = _BACKWARD.op(q, k, v, *_to_arguments(options), *map(backward.get, plain.BACKWARD_NAMES), learned)
    rest = list(found[3:])
    return *found[:3], *[rest.pop(0) if _has(backward, options, name) else None for name in ("bias", "sinks")], *rest


def _has(backward: Any, options: Any, name: str) -> bool:
    return bool(backward[f"wants_d{name}"]) and options.get(name) is not None


def _to_arguments(options: Any) -> list[Any]:
    size, lists = options.get("block_mask", (None, [None] * len(_LISTS)))
    return to_arguments(_NAMES, {**options, "block_size": size, **dict(zip(_LISTS, lists, strict=True))})


def _from_arguments(arguments: Sequence[Any]) -> Any:
    options = from_arguments(_NAMES, arguments)
    if "block_size" in options:
        options["block_mask"] = options.pop("block_size"), [options.pop(name, None) for name in _LISTS]
    return options


def _save_call(ctx: Any, options: Any, *tensors: Any) -> None:
    """Captured tensors and the block mask are saved too, so that autograd checks their versions."""
    functions, mask = options.get("functions"), options.get("block_mask")
    ctx.functions, ctx.block_size = functions and functions[:2], mask and mask[0]
    rest = {name: value for name, value in options.items() if name not in ("functions", "block_mask")}
    plain.save_call(
        ctx, rest, *tensors, *(mask[1] if mask else [None] * len(_LISTS)), *(functions[2] if functions else ())
    )


def _gradients(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, needed: Sequence[bool]) -> tuple[Any, list[Any]]:
    """dq, dk, dv, dbias and dsinks; and a gradient or None for each captured tensor."""
    saved, (q, k, v, out, statistics, *rest) = plain.saved_call(ctx)
    options: Any = dict(saved)
    if ctx.block_size:
        options["block_mask"] = ctx.block_size, rest[: len(_LISTS)]
    if ctx.functions:
        learned_bits = sum(1 << at for at, is_needed in enumerate(needed) if is_needed)
        options["functions"] = *ctx.functions, rest[len(_LISTS) :], learned_bits
    if statistics is None:
        # The call was traced for inference, and its graph is trained after all.
        with torch.no_grad():
            statistics = _FORWARD.op(q, k, v, *_to_arguments(options), False, True, False)[2]
    found = _run_backward(q, k, v, options, plain.backward_inputs(ctx, out, statistics, grad, grad_lse))
    learned = iter(found[5:])
    return found[:5], [next(learned) if is_needed else None for is_needed in needed]


def _save_eager(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    options, ctx.deterministic, out, lse, statistics = rest[-1]
    _save_call(ctx, options, q, k, v, out, statistics)
    ctx.set_materialize_grads(False)
    return out if lse is None else (out, lse)


def _differentiate_eager(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Any, ...]:
    own, captured = _gradients(ctx, grad, grad_lse, ctx.needs_input_grad[5:-1])
    return *own, *captured, None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (q, k, v, *arguments, ctx.deterministic), (out, _, statistics) = inputs, output
    if statistics is not None:
        ctx.mark_non_differentiable(statistics)
    _save_call(ctx, _from_arguments(arguments), q, k, v, out, statistics)
    ctx.set_materialize_grads(False)
    # The gradients must have the arguments' structure, in which an empty list may be one of tensors.
    ctx.nothing = [[] if isinstance(x, list) and not x else None for x in inputs]


def _differentiate(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple[Any, ...]:
    own, captured = _gradients(ctx, grad, grad_lse, ctx.needs_input_grad[_CAPTURED] or [])
    return *own, *ctx.nothing[5:_CAPTURED], captured, *ctx.nothing[_CAPTURED + 1 :]


def _forward_kernel(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    wants_lse, wants_statistics, _ = arguments[-3:]
    return _native.attention(_torch.FRAMEWORK, q, k, v, _from_arguments(arguments), wants_lse, wants_statistics, None)


def _backward_kernel(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    backward: Any = dict(zip(plain.BACKWARD_NAMES, arguments[len(_NAMES) : -1], strict=True))
    options = with_learned(_from_arguments(arguments), arguments[-1])
    return [x for x in _native.attention_backward(_torch.FRAMEWORK, q, k, v, options, backward) if x is not None]


def _fake_backward(call: Any) -> Any:
    captured = [x.new_empty(x.shape) for at, x in enumerate(call["captured"]) if call["learned"] >> at & 1]
    return [*(x for x in plain.fake_backward(call) if x is not None), *captured]


_FORWARD = Operation(
    f"flex_attention(Tensor q, Tensor k, Tensor v, {_SCHEMA}, bool wants_lse, bool wants_statistics, "
    "bool deterministic) -> (Tensor, Tensor, Tensor)",
    kernel=_forward_kernel,
    fake=plain.fake_forward,
    flops=plain.forward_flops,
    sharding=refuse_functions,
    save=_save,
    backward=_differentiate,
)
_record = autograd_function("flex_attention", _save_eager, _differentiate_eager)
# Its results are only the gradients that there are.
_BACKWARD = Operation(
    f"flex_attention_backward(Tensor q, Tensor k, Tensor v, {_SCHEMA}, {plain.BACKWARD_SCHEMA}, int learned)"
    " -> Tensor[]",
    kernel=_backward_kernel,
    fake=_fake_backward,
    flops=plain.backward_flops,
    sharding=refuse_functions,
)
