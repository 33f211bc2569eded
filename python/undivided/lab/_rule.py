"""The accuracy rule as a `cmp`, on the device.

A helper's `ref` works in f64. It returns that rounded to the workload's type, so that any `cmp` can take it, and
attaches an `Expected`: what the rounding lost, and the error that each element may have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ._closeness import (
    Finding,
    allclose,
    as_rows,
    check_elements,
    check_tolerance,
    compare_trees,
    finite,
    in_f64,
    to_common_device,
    typical_bound,
)
from ._tensors import is_float, is_torch, version

if TYPE_CHECKING:
    import torch
    from torch import Tensor

#: With this many elements, chance moves an RMS error by about 1%.
_RMS_SAMPLE = 1 << 14
#: Against a user's reference of unknown accuracy: the allowed roundings, and the minimum relative tolerance.
_UNKNOWN_ROUNDINGS, _UNKNOWN_RTOL = 3, 1e-4


@dataclass(frozen=True)
class Precision:
    """The precision of a dtype."""

    epsilon: float
    #: The step between the smallest values that a kernel must keep. In f32 it may flush subnormals to zero.
    underflow: float

    @staticmethod
    def of(dtype: torch.dtype) -> Precision:
        import torch

        limits = torch.finfo(dtype)
        return Precision(limits.eps, max(limits.tiny * limits.eps, 4 * torch.finfo(torch.float32).tiny))

    @property
    def working(self) -> float:
        """The accumulator's epsilon."""
        return min(self.epsilon, 2.0**-23)

    @property
    def is_half(self) -> bool:
        return self.epsilon > self.working

    def rounding(self, values: Tensor) -> Tensor:
        """The maximum error of rounding these values to the dtype, by way of f32."""
        return (self.epsilon / 2 + self.working * self.is_half) * values.abs() + self.underflow


class Expected:
    """Collects an f64 reference in chunks, as its rounded value, its rounding error and its allowed error."""

    def __init__(self, shape: Sequence[int], like: Tensor, axes: Sequence[str] = (), rms_factor: float = 0) -> None:
        import torch

        self.precision, self.axes, self._rms_factor = Precision.of(like.dtype), axes, rms_factor
        self._rounded: Tensor | None = like.new_empty(shape)
        self._lost, self._allowed = (like.new_empty(shape, dtype=torch.bfloat16) for _ in range(2))
        self._rms_weights = like.new_zeros((*shape[:-1], 1), dtype=torch.float64)
        self._worst: Tensor | None = None
        self._plain_error = self._rms_squares = 0.0
        self._version: int | None = None

    def add(self, place: Any, exact: Tensor, allowed: Tensor | float, plain: Tensor | None = None) -> None:
        """`plain` is what a plain implementation in the type gives. Any element may also have twice its worst error."""
        assert self._rounded is not None
        self._rounded[place] = exact
        exact = exact.detach()
        self._lost[place] = finite(exact - self._rounded.detach()[place])
        # The margin covers the rounding of these two to bf16.
        self._allowed[place] = allowed * (1 + 2.0**-6)
        if plain is not None and plain.numel():
            self._plain_error = max(self._plain_error, float(finite(plain - exact).abs().max()))

    def add_rms(self, place: Any, errors: Tensor, weights: Tensor | float = 1.0) -> None:
        """The yardstick errors for the RMS rule. Rows of weight 0 don't count."""
        self._rms_weights[place] = weights
        self._rms_squares += float((finite(errors * weights) ** 2).sum())

    def add_worst(self, place: Any, errors: Tensor) -> None:
        """Bounds that hold whatever `plain` gives. Like the RMS rule, they count only in a large result."""
        if self._worst is None:
            self._worst = self._allowed.new_full(self._allowed.shape, math.inf)
        self._worst[place] = errors * (1 + 2.0**-6)

    def reference(self, shape: Sequence[int] | None = None) -> Tensor:
        """The rounded values, which carry the rest. Another shape must keep the last axis."""
        assert self._rounded is not None
        rounded, self._rounded = self._rounded if shape is None else self._rounded.view(shape), None
        self._version = version(rounded)
        rounded.__dict__["_expected"] = self
        return rounded

    @staticmethod
    def of(ref: Any) -> Expected | None:
        """The `Expected` attached to `ref`, unless `ref` has been modified since."""
        expected: Expected | None = getattr(ref, "_expected", None)
        return expected if expected and expected._version == version(ref) else None

    def _exact(self, rows: slice, rounded: Tensor) -> Tensor:
        lost: Tensor = as_rows(self._lost)[rows]
        return rounded + lost

    def _is_large(self) -> bool:
        rows = int(self._rms_weights.count_nonzero())
        return rows * self._allowed.shape[-1] >= _RMS_SAMPLE and (rows >= 256 or self._rms_factor >= 2)

    def _rms_failure(self, name: str, out: Tensor, ref: Tensor) -> str | None:
        weights = as_rows(self._rms_weights)
        if not self._rms_squares or not self._is_large():
            return None
        errors = ((got - self._exact(rows, right)) * weights[rows] for rows, (got, right) in in_f64(out, ref))
        ratio = math.sqrt(sum(float((finite(part) ** 2).sum()) for part in errors) / self._rms_squares)
        if ratio <= self._rms_factor:
            return None
        return f"{name} has {ratio:.2f}x the RMS error that its roundings explain; {self._rms_factor}x is allowed"

    def check(self, name: str, out: Tensor, ref: Tensor) -> Finding:
        def bound(rows: slice, rounded: Tensor) -> tuple[Tensor, Tensor]:
            allowed = as_rows(self._allowed)[rows].double() + 2 * self._plain_error
            return self._exact(rows, rounded), allowed if worst is None else allowed.fmin(as_rows(worst)[rows])

        worst = self._worst if self._worst is not None and self._is_large() else None
        finding = check_elements(name, out, ref, bound, axes=self.axes)
        if not finding.failure and self.precision.is_half and self._rms_factor:
            scaled = _scale_failure(name, out, ref, self.precision.epsilon)
            finding.failure = scaled or self._rms_failure(name, out, ref)
        return finding


def _scale_failure(name: str, out: Tensor, ref: Tensor, allowed: float) -> str | None:
    """Detects a systematic scale error, which shows even when every element is within its bound."""
    import torch

    def sums(got: Tensor, right: Tensor) -> Tensor:
        terms = finite((got - right) * right)
        return torch.stack([terms.sum(1), (finite(right) ** 2).sum(1), (terms**2).sum(1)])

    if not ref.numel():
        return None
    products, squares, scatter = torch.cat([sums(*pair) for _, pair in in_f64(out, ref)], 1)
    if not (total := float(squares.sum())):
        return None
    slope = float(products.sum()) / total
    # A row's errors may have one cause, such as its sum, so rows count as one sample each.
    noise = ((products - slope * squares) ** 2).sum().maximum(scatter.sum()).sqrt()
    if abs(slope) <= allowed + 4 * float(noise) / total:
        return None
    return f"{name} is {1 + slope:.6g} times the reference throughout, where rounding explains 1 ± {allowed:.1e}"


def _type_mismatch(name: str, out: Any, ref: Any) -> str | None:
    def kind(value: Any) -> str:
        dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
        return f"{dtype} on {value.device}" if is_torch(value) else f"{dtype} ({type(value).__name__})"

    # A user's reference may be wider than the workload, whose own type is then right too.
    is_narrowed = is_torch(out) and getattr(ref, "_workload_type", None) == out.dtype and out.device == ref.device
    return None if kind(out) == kind(ref) or is_narrowed else f"{name} is {kind(out)} but the reference is {kind(ref)}"


@dataclass(frozen=True)
class Comparison:
    """A helper's `cmp`: the accuracy rule, or `allclose` if it is given a tolerance."""

    #: A record's `corr.ref`.
    name: str
    #: The default of either tolerance when only the other is given.
    rtol: float
    atol: float
    #: Whether a result is a sum whose terms may cancel, so that a small one can have the error of a typical one.
    cancels: bool = True
    #: Whether those tolerances also bound the error beside a user's own reference.
    bounds: bool = False
    #: Makes inputs large, in place.
    large: Callable[[Any], object] | None = None

    def _tolerances(self, ref: Any) -> tuple[float, float]:
        roundings = 2 * Precision.of(ref.dtype).epsilon if is_torch(ref) and is_float(ref) else 0
        return max(self.rtol, roundings), max(self.atol, roundings)

    def _check_bare(self, name: str, out: Any, ref: Any) -> Finding:
        """A user's reference comes with no error bounds: only its values and its dtype are known."""
        if not is_torch(ref) or not ref.is_floating_point():
            rtol, atol = (0.0, 0.0) if is_torch(ref) and not is_float(ref) else (self.rtol, self.atol)
            return check_tolerance(name, out, ref, rtol, atol, True)
        precision, tolerances = Precision.of(out.dtype), self._tolerances(out)
        out, ref = to_common_device(out, ref)
        fraction, floor = max(_UNKNOWN_ROUNDINGS * precision.epsilon, _UNKNOWN_RTOL), 2 * precision.underflow
        bound = typical_bound(ref, fraction, floor) if self.cancels else lambda _, x: (x, fraction * x.abs() + floor)
        finding = check_elements(name, out, ref, bound)
        finding.failure = finding.failure or _scale_failure(name, out, ref, max(precision.epsilon, _UNKNOWN_RTOL / 4))
        return check_tolerance(name, out, ref, *tolerances, True) if self.bounds and not finding.failure else finding

    def _check(self, name: str, out: Any, ref: Any) -> Finding:
        if failure := _type_mismatch(name, out, ref):
            return Finding(math.inf, failure=failure)
        expected = Expected.of(ref)
        return expected.check(name, *to_common_device(out, ref)) if expected else self._check_bare(name, out, ref)

    def __call__(self, out: Any, ref: Any, rtol: float | None = None, atol: float | None = None) -> dict[str, Any]:
        if rtol is None and atol is None:
            return compare_trees(out, ref, self._check) | {"rtol": None, "atol": None, "ref": self.name}
        usual = self._tolerances(ref[0] if isinstance(ref, (tuple, list)) and ref else ref)
        rtol, atol = (default if given is None else given for given, default in zip((rtol, atol), usual, strict=True))
        return allclose(out, ref, rtol, atol) | {"ref": self.name}
