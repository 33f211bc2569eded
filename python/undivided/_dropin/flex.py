"""Takes torch's `flex_attention`.

It is no operator, and programs hold it by reference, often inside `torch.compile`. So the function stays, and its code
is exchanged.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import flex_attention as module

from .._flex import attend
from .fallback import is_of_earlier_call, obstacle, warn_once

_FUNCTION: Any = module.flex_attention
_OWN = FunctionType(_FUNCTION.__code__, vars(module), _FUNCTION.__name__, _FUNCTION.__defaults__)
_OWN.__kwdefaults__ = _FUNCTION.__kwdefaults__


def install() -> None:
    vars(module)["_undivided_flex_attention"] = _take
    _FUNCTION.__code__ = _trampoline.__code__


def remove() -> None:
    _FUNCTION.__code__ = _OWN.__code__


def _trampoline(*arguments: Any, **keywords: Any) -> Any:
    """It runs with the globals of torch's module."""
    return _undivided_flex_attention(*arguments, **keywords)  # type: ignore[name-defined]  # noqa: F821


def _take(*arguments: Any, **keywords: Any) -> Any:
    try:
        return _attend(*arguments, **keywords)
    except (NotImplementedError, ValueError, TypeError) as error:
        if not is_dynamo_compiling() and is_of_earlier_call(error):
            raise
        reason = error.args[0]
    # If the call is wrong, this raises torch's own error.
    results = _OWN(*arguments, **keywords)
    warn_once("some calls of flex_attention", example=reason)
    return results


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        raise TypeError("what is no tensor")
    if (reason := obstacle(query, key, value, None)) is not None:
        raise NotImplementedError(reason)
    # torch reads a block mask's lists only when it is compiled.
    if reads_lists := is_dynamo_compiling():
        from .._tracer import compiled

        if not compiled.is_translatable(score_mod, None if block_mask is None else block_mask.mask_mod, query):
            raise NotImplementedError(compiled.last_refusal())
    return attend(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux, reads_lists)
