"""Compares tensors element by element, on the device where the reference lies."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ._locating import where_wrong
from ._tensors import is_torch, with_numbers

#: Elements converted to f64 at a time, by whether that is on a CPU: enough to fill a core's cache, or to amortize a
#: GPU's launches.
_CHUNK = {True: 1 << 17, False: 1 << 24}

#: Maps a slice of the reference's rows, and their f64 values, to the exact values and the allowed errors.
Bound = Callable[[slice, Any], tuple[Any, Any]]


@dataclass
class Finding:
    largest: float = 0.0
    mean: float = 0.0
    mean_square: float = 0.0
    failure: str | None = None


def library(tensor: Any) -> Any:
    return sys.modules["torch" if is_torch(tensor) else "numpy"]


def to_common_device(out: Any, ref: Any) -> tuple[Any, Any]:
    """Converts two tensors or numbers to real tensors of one library, on one device."""
    if not (is_torch(out) or is_torch(ref)) and "numpy" in sys.modules:
        numpy = sys.modules["numpy"]
        out, ref = (
            numpy.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in map(numpy.array, (out, ref))
        )
        return out, ref
    torch = importlib.import_module("torch")
    device = next((x.device for x in (ref, out) if is_torch(x) and x.device.type != "cpu"), "cpu")

    def converted(value: Any) -> Any:
        if not is_torch(value):
            value = torch.tensor(value.copy() if hasattr(value, "copy") else float(value), dtype=wide(value))
        value = value.detach().to(device).resolve_conj()
        return torch.view_as_real(value) if value.is_complex() else value

    def wide(value: Any) -> Any:
        return torch.complex128 if getattr(getattr(value, "dtype", None), "kind", "") == "c" else torch.float64

    return converted(out), converted(ref)


def as_rows(tensor: Any) -> Any:
    width = tensor.shape[-1] if tensor.ndim else 1
    return tensor.reshape(math.prod(tensor.shape[:-1]), width)


def row_chunks(rows: int, width: int, like: Any) -> Iterator[slice]:
    """Slices of rows, sized for the device of `like`."""
    step = max(1, _CHUNK[not is_torch(like) or like.device.type == "cpu"] // max(1, width))
    return (slice(start, start + step) for start in range(0, rows * (width > 0), step))


def in_f64(*tensors: Any) -> Iterator[tuple[slice, list[Any]]]:
    """Yields a slice of rows at a time, with those rows of each tensor in f64."""
    matrices = [as_rows(tensor) for tensor in tensors]
    for rows in row_chunks(len(matrices[0]), matrices[0].shape[1], matrices[0]):
        yield rows, [x[rows].double() if is_torch(x) else x[rows].astype("f8") for x in matrices]


def finite(values: Any) -> Any:
    """Replaces NaN and infinities with 0."""
    return library(values).nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)


def magnitudes(tensor: Any) -> tuple[float, float]:
    """The maximum magnitude and the RMS of the finite values."""
    largest = squares = 0.0
    for _, [values] in in_f64(tensor):
        values = finite(values)
        largest, squares = max(largest, float(abs(values).max())), squares + float((values * values).sum())
    return largest, math.sqrt(squares / max(1, math.prod(tensor.shape)))


def format_float(value: float, digits: int = 6) -> str:
    """Formats a number as the Rust lab does."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    mantissa, exponent = f"{value:.{digits}e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def _index(element: int, shape: Sequence[int]) -> list[int]:
    return [element // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]


def shape_mismatch(name: str, out: Any, ref: Any) -> str | None:
    shapes = [list(getattr(tensor, "shape", ())) for tensor in (out, ref)]
    return None if shapes[0] == shapes[1] else f"{name} has the shape {shapes[0]} but the reference has {shapes[1]}"


def check_elements(
    name: str, out: Any, ref: Any, bound: Bound, equal_nonfinite: bool = True, axes: Sequence[str] = ()
) -> Finding:
    """Checks each element of `out`, which is on the device of `ref`. NaN or infinity on one side fails."""
    if failure := shape_mismatch(name, out, ref):
        return Finding(math.inf, failure=failure)
    xp, count, finding, masks = library(ref), math.prod(ref.shape), Finding(), []
    wrong, worst, message = 0, 0.0, ""
    with xp.no_grad() if is_torch(ref) else xp.errstate(all="ignore"):
        for rows, (got, right) in in_f64(out, ref):
            exact, allowed = bound(rows, right)
            errors = abs(got - exact)
            if not math.isfinite(largest := float(errors.max())):
                agree = ((got == exact) | ((got != got) & (exact != exact))) & equal_nonfinite
                errors = xp.where(xp.isfinite(errors), errors, xp.where(agree, 0.0, math.inf))
                allowed, largest = finite(allowed + xp.zeros_like(errors)), float(errors.max())
            finding.largest = max(finding.largest, largest)
            finding.mean += float(errors.sum()) / count
            finding.mean_square += float((errors * errors).sum()) / count
            masks.append(errors > allowed)
            if not masks[-1].any():
                continue
            wrong += int(masks[-1].sum())
            allowed = allowed + xp.zeros_like(errors)
            # Where nothing is allowed, the largest error is the worst.
            used = xp.where(masks[-1], errors / (allowed + 1e-200), 0.0).reshape(-1)
            at = int(used.argmax())
            if not message or float(used[at]) > worst:
                worst, value, wanted, error, tolerance = (
                    float(x.reshape(-1)[at]) for x in (used, got, exact, errors, allowed)
                )
                limit = f", where {format_float(tolerance, 2)} is allowed" if tolerance else ""
                off = f": off by {format_float(error, 2)}{limit}" if math.isfinite(error) else ""
                index = _index(rows.start * got.shape[1] + at, ref.shape)
                values = f"{format_float(value)} but the reference has {format_float(wanted)}"
                message = f"{name} at {index} is {values}{off}"
        if wrong:
            where = f", {where_wrong(xp.concatenate(masks).reshape(ref.shape), axes)}" if wrong > 1 or count > 1 else ""
            finding.failure = f"{message} ({wrong} of {count} wrong{where})"
    return finding


def typical_bound(ref: Any, fraction: float, floor: float = 0.0) -> Bound:
    """Allows a fraction of each value plus the typical value: the RMS of its row, or of the tensor if that is more."""
    typical = magnitudes(ref)[1]

    def bound(rows: slice, right: Any) -> tuple[Any, Any]:
        of_row = (finite(right) ** 2).mean(1)[:, None] ** 0.5
        return right, fraction * (abs(right) + of_row.clip(typical, None)) + floor

    return bound


def compare_trees(out: Any, ref: Any, check: Callable[[str, Any, Any], Finding]) -> dict[str, Any]:
    """Applies `check` to each pair of leaves of two trees, and returns a `cmp`'s dict."""
    found, wanted = with_numbers(out), with_numbers(ref)
    if not wanted:
        raise TypeError(f"expected ref to hold a tensor or a number, got a {type(ref).__name__}")
    findings = [check(path, found[path], right) for path, right in wanted.items() if path in found]
    if found.keys() != wanted.keys():
        gave = ", ".join(sorted(found)) or type(out).__name__
        findings = [Finding(math.inf, failure=f"it gave {gave} but the reference has {', '.join(sorted(wanted))}")]
    failures = [finding.failure for finding in findings if finding.failure]
    return {
        "ok": not failures,
        "absmax": max(finding.largest for finding in findings),
        "mae": sum(finding.mean for finding in findings) / len(findings),
        "mse": sum(finding.mean_square for finding in findings) / len(findings),
        "failure": "; ".join(failures) or None,
    }


def check_tolerance(
    name: str, out: Any, ref: Any, rtol: float, atol: float, equal_nonfinite: bool = False, axes: Sequence[str] = ()
) -> Finding:
    out, ref = to_common_device(out, ref)
    # An absolute tolerance is meant for values of about 1.
    atol *= min(1.0, magnitudes(ref)[0]) or 1.0
    return check_elements(name, out, ref, lambda _, right: (right, atol + rtol * abs(right)), equal_nonfinite, axes)


def allclose(
    out: Any, ref: Any, rtol: float = 1e-5, atol: float = 1e-8, *, equal_nonfinite: bool = False
) -> dict[str, Any]:
    """A `cmp` for tensors and numbers, and for tuples, lists and dicts of them.

    An element passes if |out − ref| ≤ atol · min(1, max |ref|) + rtol · |ref|, so zeros fail however small the right
    values are. NaN and infinity fail, unless `equal_nonfinite` is set and both sides have the same.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"expected {name} to be finite and not negative, got {tolerance!r}")
    figures = compare_trees(out, ref, lambda name, a, b: check_tolerance(name, a, b, rtol, atol, equal_nonfinite))
    return figures | {"rtol": rtol, "atol": atol}
