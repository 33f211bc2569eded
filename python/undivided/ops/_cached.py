"""Attention over a KV cache as operations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from .._torch import FRAMEWORK, copy_into, needs_gradient, refuse_gradients
from ._cache_write import token_type
from ._operation import Operation, autocast, dense_like, is_dispatched, is_recorded
from ._options import FUNCTION_SCHEMA, from_arguments, integers, names_in, sequence_lengths, to_arguments
from ._sharding import AXES, Arguments, Rule, refuse_functions, whole_groups

if TYPE_CHECKING:
    from .._native import CacheOptions

# `_native.CacheOptions`, in a schema.
_OPTION_SCHEMA = (
    "Tensor? pages, Tensor? rows, Tensor? starts, Tensor? new_k, Tensor? new_v, Tensor? cos, Tensor? sin, "
    "Tensor? cu_seqlens_q, Tensor? alibi, Tensor? sinks, float? scale, str causal, SymInt[]? window, float? softcap, "
    "bool interleaved, str query_positions, bool batch_invariant, Tensor? k_scale, Tensor? v_scale"
)


def attention_cached(
    q: Any, k_cache: Any, v_cache: Any, lengths: Any, options: CacheOptions, wants_lse: bool, out: Any
) -> tuple[Any, Any]:
    captured = options["functions"][2] if "functions" in options else ()
    if out is None:
        q, new_k, new_v = autocast(q, options.get("new_k"), options.get("new_v"), to=token_type(k_cache))
        options = {**options, "new_k": new_k, "new_v": new_v}
    else:
        refuse_gradients(q, k_cache, v_cache, out, *options.values(), *captured)
    kind = 2 if "tree_mask" in options else 1 if "functions" in options else 0
    operation = _OPERATIONS[kind][0 if options.get("new_k") is None else 1]
    tensors, names = (q, k_cache, v_cache, lengths), operation.names[4:]
    inputs = *tensors, *options.values(), *captured
    # Autograd does not look into the list of captured tensors, so those are tied on as in a traced call.
    if is_dispatched((*inputs, out)) or ("functions" in options and is_recorded(*inputs)):
        trained = [x for x in inputs if needs_gradient(x)]
        with torch.no_grad():
            result, lse = operation.op(*tensors, *to_arguments(names, options))
        if trained:
            result, lse = _TIE.op(result, trained), _TIE.op(lse, trained)
        out = result if out is None else copy_into(out, result)
    elif out is None and is_recorded(*tensors, *options.values()):
        out, lse = operation(*tensors, *to_arguments(names, options))
    else:
        return _native.attention_cached(FRAMEWORK, *tensors, options, wants_lse, out)
    return out, lse if wants_lse else None


def _kernel(names: list[str], q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *arguments: Any) -> Any:
    options = from_arguments(names, arguments)
    return _native.attention_cached(FRAMEWORK, q, k_cache, v_cache, lengths, options, True, None)


def _fake(call: Arguments) -> Any:
    q, v_cache = call["q"], call["v_cache"]
    if q.dim() not in (3, 4) or v_cache.dim() != 4:
        raise ValueError(f"expected q of 3 or 4 axes and v_cache of 4, got {list(q.shape)} and {list(v_cache.shape)}")
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    return dense_like(q, v_cache.shape[-1]), lse


def _flops(call: Arguments, results: object) -> int:
    q, pages, offsets, new_k = call["q"], call["pages"], call["cu_seqlens_q"], call["new_k"]
    keys = integers(call["lengths"], call["k_cache"].shape[1] * (1 if pages is None else pages.shape[1]))
    starts = [0] * len(keys) if call["starts"] is None else integers(call["starts"], 0)
    queries = [q.shape[1]] * len(keys) if offsets is None else sequence_lengths(offsets, q.shape[0])
    new = [0] * len(keys) if new_k is None else [new_k.shape[1]] * len(keys) if offsets is None else queries
    scores = sum(x * max(end + more - start, 0) for x, end, more, start in zip(queries, keys, new, starts, strict=True))
    return int(2 * scores * q.shape[-2] * (q.shape[-1] + call["v_cache"].shape[-1]))


def _sharding(call: Arguments) -> Rule:
    is_packed, appends = call["cu_seqlens_q"] is not None, call["new_k"] is not None
    is_shared, tokens = call["pages"] is not None or call["rows"] is not None, ".h." if is_packed else "b.h."
    inputs = dict.fromkeys(("q", "new_k", "new_v"), tokens) | dict.fromkeys(("lengths", "rows", "starts"), "b")
    inputs |= dict.fromkeys(("k_cache", "v_cache"), "..h." if is_shared else "b.h.")
    inputs |= {"pages": "b." if call["rows"] is None else "..", "alibi": "bh", "sinks": "h", "tree_mask": "b..."}
    inputs |= dict.fromkeys(("k_scale", "v_scale"), "bh")
    inputs |= dict.fromkeys(("cos", "sin", "cu_seqlens_q"), ".")
    # The copies of a shared cache would each get only some of the new keys.
    letters = "h" if is_packed or (is_shared and appends) else "bh"
    expected = "sharded only by KV head or, if each sequence has its own row, by row, since it changes in place"
    pinned = dict.fromkeys(("k_cache", "v_cache"), expected) if appends else {}
    groups = whole_groups(call["q"], call["k_cache"], ".h.")
    return Rule(inputs, [tokens, "h." if is_packed else "bh."], letters, pinned=pinned, divides=groups)


def _tree_sharding(call: Arguments) -> Rule:
    return _sharding(call) if call["functions"] is None else refuse_functions(call)


def _save_tied(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.kinds = [(x.shape, x.dtype) for x in inputs[1]]


def _differentiate_tied(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    refused = _REFUSE.op(grad)
    return None, [refused.to(dtype).expand(shape) for shape, dtype in ctx.kinds]


def _tie_sharding(call: Arguments) -> Rule:
    axes = AXES[: call["result"].ndim]
    return Rule({"result": axes, "inputs": "."}, [axes], axes)


def _refuse(grad: Tensor) -> Tensor:
    raise RuntimeError("undivided's attention_cached has no derivative")


def _operations(name: str, schema: str, sharding: Callable[[Arguments], Rule]) -> list[Operation]:
    """The one that only reads the cache, and the one that appends to it."""
    heads = (
        f"{name}(Tensor q, Tensor k_cache, Tensor v_cache",
        f"{name}_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache",
    )
    return [
        Operation(
            f"{head}, Tensor lengths, {schema}) -> (Tensor, Tensor)",
            kernel=partial(_kernel, names_in(schema)),
            fake=_fake,
            flops=_flops,
            sharding=sharding,
        )
        for head in heads
    ]


_OPERATIONS = (
    _operations("attention_cached", _OPTION_SCHEMA, _sharding),
    _operations("flex_attention_cached", f"{_OPTION_SCHEMA}, {FUNCTION_SCHEMA}", refuse_functions),
    _operations("tree_attention_cached", f"{_OPTION_SCHEMA}, Tensor tree_mask, {FUNCTION_SCHEMA}", _tree_sharding),
)
# An operator that changes an argument can have no backward pass, and autograd would drop its gradients. So a traced
# call ties its results to its inputs. A compiler traces backward passes that may never run, so an operator raises.
_TIE = Operation(
    "attention_cached_tie(Tensor result, Tensor[] inputs) -> Tensor",
    kernel=lambda result, inputs: result.clone(),
    fake=lambda call: call["result"].clone(),
    flops=None,
    sharding=_tie_sharding,
    save=_save_tied,
    backward=_differentiate_tied,
)
_REFUSE = Operation(
    "attention_cached_backward(Tensor grad) -> Tensor",
    kernel=_refuse,
    fake=lambda call: call["grad"].new_empty(()),
    flops=None,
    sharding=lambda call: Rule({"grad": "."}, [""], ""),
)
