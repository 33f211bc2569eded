"""Turns the result of a user's `cmp` into a record's `corr`."""

from __future__ import annotations

import contextlib
import io
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._closeness import Bound, check_elements, magnitudes, shape_mismatch, to_common_device
from ._rule import Comparison
from ._tensors import filled_like, is_tensor, map_tensors, with_numbers

#: Where a user's `cmp` would pass zeros, an error may be this share of the value and of the values' RMS.
_LOOSE = 0.1
_MIN_REPEATS, _MAX_REPEATS, _REPEAT_SECONDS = 10, 128, 2.0


def repeats() -> Iterator[int]:
    """Numbers the repeated calls that look for an intermittent fault. 128 miss a 10% fault once in 700,000 runs."""
    end = time.monotonic() + _REPEAT_SECONDS
    for call in range(1, _MAX_REPEATS + 1):
        if call > _MIN_REPEATS and time.monotonic() > end:
            return
        yield call


def _any_finite(rows: slice, values: Any) -> tuple[Any, float]:
    return values, sys.float_info.max


def _pairs(out: Any, ref: Any, name: str) -> list[tuple[str, Any, Any]]:
    found = with_numbers(out, name)
    return [(path, found[path], right) for path, right in with_numbers(ref, name).items() if path in found]


def _beyond(out: Any, ref: Any, name: str, bound: Callable[[Any], Bound | None]) -> list[str]:
    """The failures of the leaves of equal shape, by the bound for each reference. With None a leaf is skipped."""
    pairs = ((path, *to_common_device(got, right)) for path, got, right in _pairs(out, ref, name))
    bounded = ((path, got, right, bound(right)) for path, got, right in pairs if got.shape == right.shape)
    findings = (check_elements(path, got, right, own) for path, got, right, own in bounded if own)
    return [finding.failure for finding in findings if finding.failure]


def not_finite(out: Any, ref: Any, name: str = "out") -> list[str]:
    """Where the reference is finite and the result is not."""

    def bound(right: Any) -> Bound | None:
        return _any_finite if not math.prod(right.shape) or math.isfinite(float(abs(right).max())) else None

    return _beyond(out, ref, name, bound)


def _broadcasts(out: Any, ref: Any) -> bool:
    """Whether a `cmp` could miss that the shapes differ. One that takes others apart knows what it does."""
    if not (is_tensor(out) and is_tensor(ref)) or (not ref.ndim and math.prod(out.shape) != 1):
        return False
    return all(1 in pair or pair[0] == pair[1] for pair in zip(out.shape[::-1], ref.shape[::-1], strict=False))


class Checker:
    """Applies the user's `cmp`, with extra checks where it would pass a wrong shape, zeros or NaN."""

    def __init__(self, cmp: Callable[[Any, Any], Any]) -> None:
        self._cmp = cmp
        #: By a result's name: whether `cmp` passes zeros, and NaN. The accuracy rule passes neither.
        self._passes_zeros_nan: dict[str, tuple[bool, bool]] = {}

    def _call_cmp(self, out: Any, ref: Any) -> dict[str, Any]:
        try:
            result = self._cmp(out, ref)
        except AssertionError as error:
            return {"ok": False, "rejection": " ".join(str(error).split()) or "an assertion fails"}
        if isinstance(result, Mapping) and "ok" in result:
            return {**result, "ok": bool(result["ok"])}
        if result is None or isinstance(result, bool) or str(getattr(result, "dtype", "")).endswith("bool"):
            return {"ok": result is None or bool(result)}
        raise ValueError(f'cmp gave no verdict; expected a dict with "ok", a bool or None, got {result!r:.80}')

    def _passes(self, value: float, out: Any, ref: Any) -> bool:
        # A comparison may raise at what it rejects, or print why.
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            return bool(self._call_cmp(map_tensors(lambda tensor: filled_like(tensor, value), out), ref)["ok"])
        return False

    def _missed_errors(self, out: Any, ref: Any, name: str) -> list[str]:
        if isinstance(self._cmp, Comparison):
            return []
        shapes = (shape_mismatch(*pair) for pair in _pairs(out, ref, name) if _broadcasts(*pair[1:]))
        if failures := [shape for shape in shapes if shape]:
            return failures
        if name not in self._passes_zeros_nan:
            self._passes_zeros_nan[name] = self._passes(0.0, out, ref), self._passes(math.nan, out, ref)
        zeros, nan = self._passes_zeros_nan[name]

        def bound(right: Any) -> Any:
            absolute = (_LOOSE * magnitudes(right)[1] if zeros else 0) or sys.float_info.max
            return lambda _, values: (values, absolute + (_LOOSE * abs(values) if absolute < sys.float_info.max else 0))

        failures = _beyond(out, ref, name, bound) if zeros or nan else []
        return [f"{failure}; cmp passes it, but would pass {'zeros' if zeros else 'NaN'} too" for failure in failures]

    def verdict(self, out: Any, ref: Any, name: str = "out") -> dict[str, Any]:
        """What `cmp` gave, with `ok` and the list of `failures`."""
        result = self._call_cmp(out, ref)
        rejection = result.pop("rejection", None)
        if result["ok"]:
            failures = self._missed_errors(out, ref, name)
        elif isinstance(result.get("failure"), str):
            failure = result["failure"]
            failures = [name + failure.removeprefix("out") if failure.startswith("out") else failure]
        else:
            shapes = [shape_mismatch(*pair) for pair in _pairs(out, ref, name)]
            places = [shape for shape in shapes if shape] or _largest_errors(out, ref, name)
            failures = [": ".join(["cmp rejects it", *filter(None, [rejection]), *places])]
        return result | {"ok": not failures, "failures": failures}


def _largest_errors(out: Any, ref: Any, name: str) -> list[str]:
    """The tolerance of a boolean `cmp` is unknown, so this locates the errors above a tenth of the largest."""
    places = []
    for path, *pair in _pairs(out, ref, name):
        got, right = to_common_device(*pair)
        if got.shape == right.shape:
            largest = check_elements(path, got, right, _any_finite).largest
            shown = min(largest / 10, sys.float_info.max)
            places.append(check_elements(path, got, right, lambda _, x, shown=shown: (x, shown)).failure)  # type: ignore[misc]
    return [re.sub(", where [^ ]+ is allowed", "", place) for place in places if place]
