"""From what a `cmp` says to a record's `corr`."""

from __future__ import annotations

import contextlib
import io
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._closeness import alike, beside_typical, judged, magnitudes, other_shape
from ._rule import Comparison
from ._tensors import filled_like, is_tensor, mapped, with_numbers

#: Where a user's `cmp` would pass zeros, an error may be this share of the value and of the values' RMS.
_LOOSE = 0.1
#: Calls after the timing: at least, at most, and the seconds after which no more are made.
_REPEATS = (10, 128, 2.0)


def repeats() -> Iterator[int]:
    """Numbers the calls that look for a fault which comes only now and then. 128 miss one in ten once in 700,000."""
    fewest, most, seconds = _REPEATS
    end = time.monotonic() + seconds
    for call in range(1, most + 1):
        if call > fewest and time.monotonic() > end:
            return
        yield call


def _any_finite(rows: slice, values: Any) -> tuple[Any, float]:
    return values, sys.float_info.max


def _pairs(out: Any, ref: Any, name: str) -> list[tuple[str, Any, Any]]:
    found = with_numbers(out, name)
    return [(path, found[path], right) for path, right in with_numbers(ref, name).items() if path in found]


def _beyond(out: Any, ref: Any, name: str, bound: Callable[[Any], Any]) -> list[str]:
    """The failures of the leaves that pair up, by the bound that each reference gets."""
    pairs = ((path, *alike(got, right)) for path, got, right in _pairs(out, ref, name))
    findings = (judged(path, got, right, bound(right)) for path, got, right in pairs if got.shape == right.shape)
    return [finding.failure for finding in findings if finding.failure]


def far_apart(out: Any, ref: Any, share: float, name: str = "out") -> list[str]:
    """Where they differ by over this share of the value and of a typical one."""
    return _beyond(out, ref, name, lambda right: beside_typical(right, share, sys.float_info.min))


def not_finite(out: Any, ref: Any, name: str = "out") -> list[str]:
    """Where the reference is finite and the result is not."""
    failures = []
    for path, *pair in _pairs(out, ref, name):
        got, right = alike(*pair)
        if got.shape == right.shape and math.isfinite(float(abs(right).max()) if math.prod(right.shape) else 0):
            failures.append(judged(path, got, right, _any_finite).failure)
    return [failure for failure in failures if failure]


def _broadcasts(out: Any, ref: Any) -> bool:
    """Whether a `cmp` could miss that the shapes differ. One that takes others apart knows what it does."""
    if not (is_tensor(out) and is_tensor(ref)) or (not ref.ndim and math.prod(out.shape) != 1):
        return False
    return all(1 in pair or pair[0] == pair[1] for pair in zip(out.shape[::-1], ref.shape[::-1], strict=False))


class Judge:
    """The user's `cmp` decides, unless it passes another shape, or what it cannot tell from zeros or from NaN."""

    def __init__(self, cmp: Callable[[Any, Any], Any]) -> None:
        self._cmp = cmp
        #: By a result's name: whether `cmp` passes zeros, and NaN. The accuracy rule passes neither.
        self._blindness: dict[str, tuple[bool, bool]] = {}

    def _said(self, out: Any, ref: Any) -> dict[str, Any]:
        try:
            said = self._cmp(out, ref)
        except AssertionError as error:
            return {"ok": False, "rejection": " ".join(str(error).split()) or "an assertion fails"}
        if isinstance(said, Mapping) and "ok" in said:
            return {**said, "ok": bool(said["ok"])}
        if said is None or isinstance(said, bool) or str(getattr(said, "dtype", "")).endswith("bool"):
            return {"ok": said is None or bool(said)}
        raise ValueError(f'cmp gave no verdict; expected a dict with "ok", a bool or None, got {said!r:.80}')

    def _passes(self, value: float, out: Any, ref: Any) -> bool:
        # A comparison may raise at what it rejects, or print why.
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            return bool(self._said(mapped(lambda tensor: filled_like(tensor, value), out), ref)["ok"])
        return False

    def _oversights(self, out: Any, ref: Any, name: str) -> list[str]:
        if isinstance(self._cmp, Comparison):
            return []
        shapes = (other_shape(*pair) for pair in _pairs(out, ref, name) if _broadcasts(*pair[1:]))
        if failures := [shape for shape in shapes if shape]:
            return failures
        if name not in self._blindness:
            self._blindness[name] = self._passes(0.0, out, ref), self._passes(math.nan, out, ref)
        zeros, nan = self._blindness[name]

        def bound(right: Any) -> Any:
            absolute = (_LOOSE * magnitudes(right)[1] if zeros else 0) or sys.float_info.max
            return lambda _, values: (values, absolute + (_LOOSE * abs(values) if absolute < sys.float_info.max else 0))

        failures = _beyond(out, ref, name, bound) if zeros or nan else []
        return [f"{failure}; cmp passes it, but would pass {'zeros' if zeros else 'NaN'} too" for failure in failures]

    def verdict(self, out: Any, ref: Any, name: str = "out") -> dict[str, Any]:
        """What `cmp` gave, with `ok` and the list of `failures`."""
        said = self._said(out, ref)
        rejection = said.pop("rejection", None)
        if said["ok"]:
            failures = self._oversights(out, ref, name)
        elif isinstance(said.get("failure"), str):
            failure = said["failure"]
            failures = [name + failure.removeprefix("out") if failure.startswith("out") else failure]
        else:
            shapes = [other_shape(*pair) for pair in _pairs(out, ref, name)]
            places = [shape for shape in shapes if shape] or _largest_errors(out, ref, name)
            failures = [": ".join(["cmp rejects it", *filter(None, [rejection]), *places])]
        return said | {"ok": not failures, "failures": failures}


def _largest_errors(out: Any, ref: Any, name: str) -> list[str]:
    """A `cmp` that only says no has a tolerance that is not known, so errors over a tenth of the largest are shown."""
    places = []
    for path, *pair in _pairs(out, ref, name):
        got, right = alike(*pair)
        if got.shape == right.shape:
            largest = judged(path, got, right, _any_finite).largest
            shown = min(largest / 10, sys.float_info.max)
            places.append(judged(path, got, right, lambda _, x, shown=shown: (x, shown)).failure)  # type: ignore[misc]
    return [re.sub(", where [^ ]+ is allowed", "", place) for place in places if place]
