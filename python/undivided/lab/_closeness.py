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

#: Elements that are in f64 at a time: what a core's cache holds, and what makes a GPU's launches cheap.
_CHUNK = {True: 1 << 17, False: 1 << 24}

#: From some rows of the reference, and their values in f64, to the right values and the errors allowed.
Bound = Callable[[slice, Any], tuple[Any, Any]]


@dataclass
class Finding:
    largest: float = 0.0
    mean: float = 0.0
    mean_square: float = 0.0
    failure: str | None = None


def library(tensor: Any) -> Any:
    return sys.modules["torch" if is_torch(tensor) else "numpy"]


def alike(out: Any, ref: Any) -> tuple[Any, Any]:
    """Two tensors or numbers as real tensors of one library, on one device."""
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


def row_chunks(rows: int, width: int, beside: Any) -> Iterator[slice]:
    """For work on the device of `beside`."""
    step = max(1, _CHUNK[not is_torch(beside) or beside.device.type == "cpu"] // max(1, width))
    return (slice(start, start + step) for start in range(0, rows * (width > 0), step))


def in_f64(*tensors: Any) -> Iterator[tuple[slice, list[Any]]]:
    """Some rows of each at a time."""
    matrices = [as_rows(tensor) for tensor in tensors]
    for rows in row_chunks(len(matrices[0]), matrices[0].shape[1], matrices[0]):
        yield rows, [x[rows].double() if is_torch(x) else x[rows].astype("f8") for x in matrices]


def finite(values: Any) -> Any:
    """With zeros for the rest."""
    return library(values).nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)


def magnitudes(tensor: Any) -> tuple[float, float]:
    """The largest and the RMS, of the finite values."""
    largest = squares = 0.0
    for _, [values] in in_f64(tensor):
        values = finite(values)
        largest, squares = max(largest, float(abs(values).max())), squares + float((values * values).sum())
    return largest, math.sqrt(squares / max(1, math.prod(tensor.shape)))


def figure(value: float, digits: int = 6) -> str:
    """As the command writes it."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    mantissa, exponent = f"{value:.{digits}e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def _index(element: int, shape: Sequence[int]) -> list[int]:
    return [element // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]


def other_shape(name: str, out: Any, ref: Any) -> str | None:
    shapes = [list(getattr(tensor, "shape", ())) for tensor in (out, ref)]
    return None if shapes[0] == shapes[1] else f"{name} has the shape {shapes[0]} but the reference has {shapes[1]}"


def judged(
    name: str, out: Any, ref: Any, bound: Bound, equal_nonfinite: bool = True, axes: Sequence[str] = ()
) -> Finding:
    """Of two tensors that are `alike`. NaN or infinity on one side fails."""
    if failure := other_shape(name, out, ref):
        return Finding(math.inf, failure=failure)
    xp, count, finding, masks = library(ref), math.prod(ref.shape), Finding(), []
    wrong, worst, account = 0, 0.0, ""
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
            if not account or float(used[at]) > worst:
                worst, value, wanted, error, most = (
                    float(x.reshape(-1)[at]) for x in (used, got, exact, errors, allowed)
                )
                limit = f", where {figure(most, 2)} is allowed" if most else ""
                off = f": off by {figure(error, 2)}{limit}" if math.isfinite(error) else ""
                index = _index(rows.start * got.shape[1] + at, ref.shape)
                account = f"{name} at {index} is {figure(value)} but the reference has {figure(wanted)}{off}"
        if wrong:
            where = f", {where_wrong(xp.concatenate(masks).reshape(ref.shape), axes)}" if wrong > 1 or count > 1 else ""
            finding.failure = f"{account} ({wrong} of {count} wrong{where})"
    return finding


def beside_typical(ref: Any, share: float, floor: float = 0.0) -> Bound:
    """A share of each value and of the typical one: the RMS of its row, or of all if that is more."""
    typical = magnitudes(ref)[1]

    def bound(rows: slice, right: Any) -> tuple[Any, Any]:
        of_row = (finite(right) ** 2).mean(1)[:, None] ** 0.5
        return right, share * (abs(right) + of_row.clip(typical, None)) + floor

    return bound


def compared(out: Any, ref: Any, judge: Callable[[str, Any, Any], Finding]) -> dict[str, Any]:
    """What a `cmp` gives for two trees, whose leaves `judge` takes with their name."""
    found, wanted = with_numbers(out), with_numbers(ref)
    if not wanted:
        raise TypeError(f"ref is of type {type(ref).__name__}, and holds no tensor or number to compare with")
    findings = [judge(path, found[path], right) for path, right in wanted.items() if path in found]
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


def within(
    name: str, out: Any, ref: Any, rtol: float, atol: float, equal_nonfinite: bool = False, axes: Sequence[str] = ()
) -> Finding:
    out, ref = alike(out, ref)
    # An absolute tolerance is meant for values of about 1.
    atol *= min(1.0, magnitudes(ref)[0]) or 1.0
    return judged(name, out, ref, lambda _, right: (right, atol + rtol * abs(right)), equal_nonfinite, axes)


def allclose(
    out: Any, ref: Any, rtol: float = 1e-5, atol: float = 1e-8, *, equal_nonfinite: bool = False
) -> dict[str, Any]:
    """A `cmp` for tensors and numbers, and for tuples, lists and dicts of them.

    An element passes if |out − ref| ≤ atol · min(1, max |ref|) + rtol · |ref|, so zeros fail however small the right
    values are. NaN and infinity fail, unless `equal_nonfinite` is set and both sides have the same.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"{name} is {tolerance!r}; a finite number from 0 would fit")
    figures = compared(out, ref, lambda name, out, ref: within(name, out, ref, rtol, atol, equal_nonfinite))
    return figures | {"rtol": rtol, "atol": atol}
