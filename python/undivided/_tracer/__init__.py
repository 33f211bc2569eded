"""Traces a score function and a mask function into the text that the native module lowers to a kernel's program.

The functions run on plain Python objects that record operations. That takes microseconds, so it happens at each call,
which is how captured numbers and tensors are read afresh.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._types import MaskMod, ScoreMod
from .continuations import CONTINUATIONS, continuation
from .values import Traced, apply, arguments_of, traced

__all__ = ["Traced", "continuation", "run_traced"]


def run_traced(
    name: str, score_mod: ScoreMod | None, mask_mod: MaskMod | None, beside: Tensor, bias_shape: Any, *arguments: Any
) -> Any:
    """Traces the functions, and gives them to a continuation."""
    for keyword, function in ("score_mod", score_mod), ("mask_mod", mask_mod):
        if not (function is None or callable(function)):
            raise TypeError(f"expected {keyword} to be a function, got {type(function).__name__}")
    if is_dynamo_compiling():
        from .compiled import run_in_graph

        return run_in_graph(name, score_mod, mask_mod, beside, bias_shape, arguments)
    given = arguments_of(beside)
    try:
        results = apply(score_mod, mask_mod, given)
    except RuntimeError as error:
        # As from `torch.as_tensor`, which reads its argument without `__torch_function__`.
        if type(error) is not RuntimeError:
            raise
        raise NotImplementedError(f"expected score_mod and mask_mod to run on traced values, got: {error}") from error
    return CONTINUATIONS[name](traced(given[0], results, bias_shape), *arguments)
