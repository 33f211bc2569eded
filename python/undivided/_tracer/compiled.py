"""Tracing under `torch.compile`.

Dynamo could step through the tracer, but it gets some operators of plain objects wrong: `j == n` is False once n is
dynamic. So Dynamo sees the functions run on tensors of no axes, between two calls that it does not look into. When its
graph is run or traced on, the first of these gives the tracer's values instead, and the last gets their results.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _allowing_side_effects
from torch._dynamo.utils import get_current_node
from torch._higher_order_ops.wrap import wrap
from torch.overrides import TorchFunctionMode

from .._torch import constant_when_compiled
from .._types import MaskMod, ScoreMod
from . import values
from .continuations import CONTINUATIONS
from .graph import UntranslatableError, refuse

_allow: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.allow_in_graph
_refusal = [""]


def _stand_ins(beside: Tensor) -> list[Tensor]:
    # The score's gradient keeps an autograd.Function apart from its forward pass, for the tracer to notice.
    score = beside.new_zeros((), dtype=torch.float32, requires_grad=torch.is_grad_enabled())
    return [score, *[beside.new_zeros((), dtype=torch.int64) for _ in range(4)]]


@_allow
def _arguments(beside: Tensor, is_probe: bool) -> Sequence[Any]:
    return _stand_ins(beside) if is_probe or get_current_node() is not None else values.arguments_of(beside)


@_allow
def _index(tensor: Any, key: tuple[Any, ...]) -> Any:
    """torch would read the value of an index that is a tensor of no axes."""
    if not isinstance(tensor, Tensor) or any(isinstance(x, values.Value) for x in key):
        return values.index(tensor, key)
    return tensor[tuple(x.reshape(1) if _is_scalar(x) else x for x in key)].reshape(
        tensor[tuple(0 if _is_scalar(x) else x for x in key)].shape
    )


def _is_scalar(index: object) -> bool:
    return isinstance(index, Tensor) and index.dim() == 0


class _Indexing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.__getitem__:
            key = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            if any([_is_scalar(x) for x in key]):
                return _index(arguments[0], key)
        return function(*arguments, **(keywords or {}))


def _replay(last: fx.Node) -> Any:
    """The first two arguments of Dynamo's node `last`, had the graph run on the tracer's values."""
    known: dict[fx.Node, Any] = {}

    def load(argument: Any) -> Any:
        return fx.node.map_arg(argument, lambda node: known[node] if node in known else node.meta.get("example_value"))

    for node in last.graph.nodes:
        if node.target is _arguments:
            known[node] = values.arguments_of(load(node.args[0]))
        elif node is not last and not known.keys().isdisjoint(node.all_input_nodes):
            try:
                known[node] = _run(node, load(node.args), load(node.kwargs))
            except UntranslatableError as error:
                places = re.findall(r'File "(.*)", line (\d+).*\n\s*(.*)', node.meta.get("stack_trace") or "")
                own = [f"{file}:{line}: {code}" for file, line, code in places if file != __file__]
                raise UntranslatableError(error.what, own[-1] if own else "an unknown line") from None
    return load(last.args[:2])


def _run(node: fx.Node, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if node.op == "call_method":
        return getattr(arguments[0], str(node.target))(*arguments[1:], **keywords)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        refuse(f"{node.target.__name__}, as of an autograd.Function, whose gradient would not be followed")
    return node.target(*arguments, **keywords)  # type: ignore[operator]


@_allow
def _finish(given: Any, results: Sequence[Any], name: str, bias_shape: Any, arguments: Sequence[Any]) -> list[Tensor]:
    if (node := get_current_node()) is not None:
        given, results = _replay(node)
    found = CONTINUATIONS[name](values.traced(given, results, bias_shape), *arguments)
    # A region returns only tensors.
    return [arguments[0].new_empty(0, dtype=torch.bool) if x is None else x for x in found]


@_allow
def _probe(given: Tensor, results: Sequence[Any]) -> Tensor:
    """Dynamo can branch on its length, which is 1 if the functions can be translated."""
    try:
        if (node := get_current_node()) is not None:
            score, replayed = _replay(node)
            values.traced(score, replayed, None)
    except (NotImplementedError, TypeError) as error:
        _refusal[0] = str(error)
        return given.new_empty(0)
    return given.new_empty(1)


def _apply(score_mod: ScoreMod | None, mask_mod: MaskMod | None, beside: Tensor, is_probe: bool) -> tuple[Any, Any]:
    given = _arguments(beside, is_probe)

    def indexing() -> tuple[Any, Any]:
        with _Indexing():
            return values.apply(score_mod, mask_mod, given)

    # Entering a mode counts as a side effect, though the mode is left again.
    return given[0], _allowing_side_effects(indexing)


def run_in_graph(
    name: str, score_mod: ScoreMod | None, mask_mod: MaskMod | None, beside: Tensor, bias_shape: Any, arguments: Any
) -> Any:
    # As one region, it is cut neither by a graph break nor by DDP's buckets.
    found = wrap(lambda: _finish(*_apply(score_mod, mask_mod, beside, False), name, bias_shape, arguments))
    return [None if x.dtype == torch.bool else x for x in found]


def is_translatable(score_mod: ScoreMod | None, mask_mod: MaskMod | None, beside: Tensor) -> bool:
    """Its work is dead code, which the compiler drops."""
    return bool(wrap(lambda: _probe(*_apply(score_mod, mask_mod, beside, True))).shape[0])


@constant_when_compiled
def last_refusal() -> str:
    """Why `is_translatable` last said no."""
    return _refusal[0]
