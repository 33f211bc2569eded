"""The f64 attention reference in torch, with the error bounds of the accuracy rule."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from ._closeness import row_chunks
from ._helpers import LARGE_SCORES
from ._rule import Expected, Precision

if TYPE_CHECKING:
    from torch import Tensor

_RMS_FACTOR = 1.15
#: The relative error of a fast exponential.
_EXP_ERROR = 2.0**-13
#: The minimum number of queries in a pass over the keys.
_MIN_ROWS = 128


def visible_keys(query: int, queries: int, keys: int, causal: bool, window: int | None) -> range:
    """Causal masks and windows are aligned to the bottom right."""
    own = query + keys - queries
    return range(0 if window is None else max(0, own - window), max(0, own + 1) if causal else keys)


def _softmax(scores: Tensor) -> Tensor:
    """A row that sees no key gives zeros."""
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    return (
        scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) if is_empty.any() else scores.softmax(-1)
    )


def _worst_errors(probabilities: Tensor, v: Tensor, exact: Tensor, score_error: Tensor, precision: Precision) -> Tensor:
    """The worst-case error of each element, as `tail.rs` in `undivided-reference` derives it."""
    half_step, truncation = precision.epsilon / 2, precision.working * (probabilities.shape[-1] / 16 + 16)
    underflow = probabilities.minimum(precision.underflow / 2 * probabilities.amax(-1, keepdim=True))
    errors = ((half_step * probabilities).maximum(underflow) + 2 * score_error * probabilities) * (probabilities <= 0.5)
    errors += (_EXP_ERROR + truncation) * probabilities
    return 1.02 * (errors @ v.abs() + (errors.sum(-1, keepdim=True) + half_step) * exact.abs()) + precision.underflow


def _add_rows(expected: Expected, place: tuple[object, ...], inputs: tuple[Tensor, ...], hidden: Tensor | None) -> None:
    """Adds the reference for `inputs` of (heads, tokens, dim), whose heads and queries `place` selects."""
    import torch

    dtype, precision, (q, k, v) = inputs[0].dtype, expected.precision, (x.double() for x in inputs)
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    scores = scores if hidden is None else scores.masked_fill(hidden, -math.inf)
    probabilities = _softmax(scores)
    exact = probabilities @ v

    def ordered(x: Tensor) -> Tensor:
        """The layouts differ only in the order of heads and tokens."""
        return x.transpose(0, 1) if expected.axes[1] == "tokens" else x

    with torch.no_grad():
        # A probability's relative error is its score's absolute error, from accumulating and scaling in f32.
        largest = scores.amax(-1, keepdim=True).nan_to_num(neginf=0).abs()
        products = q.norm(dim=-1, keepdim=True) * k.norm(dim=-1).amax(-1)[:, None, None] * q.shape[-1] ** -0.5
        score_error = precision.working * (2 * largest + products / 2).clamp(max=8192)
        sum_error = precision.working * (4 + math.sqrt(k.shape[1]))
        rounding = precision.epsilon * precision.is_half + score_error + sum_error
        spread = rounding * (probabilities.square() @ v.square().mean(-1, keepdim=True)).sqrt()
        allowed = (rounding * exact).hypot(spread) + precision.underflow
        plain = None
        if precision.is_half:
            plain = (_softmax(scores.to(dtype).float()).to(dtype).double() @ v).to(dtype)
            best = (probabilities.to(dtype).double() @ v).to(dtype)
            # The RMS rule needs errors that are the sum of many 16-bit roundings and of little else.
            is_steady = (probabilities > 0).sum(-1, keepdim=True) >= 32
            is_steady &= (score_error < precision.epsilon / 8) & (largest < LARGE_SCORES) & (spread > 0)
            expected.add_rms(place, ordered(best - exact), ordered(torch.where(is_steady, 1 / spread, 0)))
            worst = _worst_errors(probabilities, v, exact, score_error, precision)
            expected.add_worst(place, ordered(torch.where(is_steady, worst, math.inf)))
        else:
            # Plain attention's own error in f32 is about that bound.
            allowed = 3 * allowed
    expected.add(place, ordered(exact), ordered(allowed), None if plain is None else ordered(plain))


def attention(q: Tensor, k: Tensor, v: Tensor, layout: str, causal: bool = False, window: int | None = None) -> Tensor:
    """The reference, in "bshd" or "bhsd". `k` and `v` may have fewer heads than `q`."""
    import torch

    axes = ("batch", "tokens", "heads", "dims") if layout == "bshd" else ("batch", "heads", "tokens", "dims")
    expected = Expected((*q.shape[:3], v.shape[3]), q, axes, _RMS_FACTOR)
    q, k, v = (x.transpose(1, 2) if layout == "bshd" else x for x in (q, k, v))
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if not k.shape[1] or heads % k.shape[1]:
        raise ValueError(f"expected a number of KV heads that divides the {heads} heads, got {k.shape[1]}")
    if not keys:
        expected.add(..., q.new_zeros((), dtype=torch.float64), 0.0)
        return expected.reference()
    kv_head = torch.arange(heads, device=q.device) // (heads // k.shape[1])
    for entry, head_slice in itertools.product(range(batch), row_chunks(heads, queries * keys, q)):
        own_k, own_v = (x[entry, kv_head[head_slice]].double() for x in (k, v))
        for blocks in row_chunks(math.ceil(queries / _MIN_ROWS), _MIN_ROWS * keys, q):
            rows, hidden = slice(blocks.start * _MIN_ROWS, blocks.stop * _MIN_ROWS), None
            if causal or window is not None:
                own = torch.arange(queries, device=q.device)[rows, None] + keys - queries
                behind = own - torch.arange(keys, device=q.device)
                hidden = ((behind < 0) & causal) | (behind > (keys if window is None else window))
            place = (entry, rows, head_slice) if layout == "bshd" else (entry, head_slice, rows)
            _add_rows(expected, place, (q[entry, head_slice, rows], own_k, own_v), hidden)
    return expected.reference()
