"""Our errors, as the types that flash-attn's callers catch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ArgumentValueError(RuntimeError, ValueError):
    """flash-attn's extensions raise `RuntimeError`."""


class ArgumentTypeError(RuntimeError, TypeError):
    """flash-attn's extensions raise `RuntimeError`."""


class ShapeError(AssertionError, ValueError):
    """flash-attn's Python code asserts."""


def runtime_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Result:
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
            raise kind(*error.args).with_traceback(error.__traceback__) from None

    # `inspect.getfullargspec`, which ring attention calls, does not follow `__wrapped__`.
    checked.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return checked
