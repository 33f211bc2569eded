"""The torch tensors and NumPy arrays within what callables take and give."""

from __future__ import annotations

import ctypes
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .. import _native

if TYPE_CHECKING:
    from .._native import Numbers


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: Any) -> bool:
    """Whether it is a tensor of numbers in memory that strides describe."""
    if is_torch(value):
        torch = sys.modules["torch"]
        return (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.layout == torch.strided
            and not value.is_quantized
        )
    is_array = isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return is_array and value.dtype.kind in "biufc"


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex() if is_torch(tensor) else tensor.dtype.kind in "fc")


def leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """All that tuples, lists and dicts hold, each with the way to it."""
    if isinstance(tree, (tuple, list, dict)):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(branch, f"{name}[{key!r}]")
    else:
        yield name, tree


def tensors(tree: Any, name: str = "") -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves(tree, name) if is_tensor(leaf)}


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree with each tensor changed."""
    if isinstance(tree, dict):
        changed = tree.copy()
        changed.update({key: mapped(change, branch) for key, branch in tree.items()})
        return changed
    if isinstance(tree, (tuple, list)):
        branches = [mapped(change, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return change(tree) if is_tensor(tree) else tree


def filled_like(tensor: Any, value: float) -> Any:
    """An integer tensor has no NaN, and keeps its own values in place of that."""
    if math.isnan(value) and not is_float(tensor):
        return tensor
    return sys.modules["torch" if is_torch(tensor) else "numpy"].full_like(tensor, value)


def _numbers(value: Any) -> Numbers:
    if isinstance(value, (int, float)):
        return bytes(ctypes.c_double(value)), True, ()
    if not is_torch(value):
        numpy = sys.modules["numpy"]
        array = numpy.stack([value.real, value.imag], -1) if value.dtype.kind == "c" else value
        wide = array.dtype.kind != "f" or array.itemsize > 4
        return array.astype("f8" if wide else "f4", copy=False).tobytes(), wide, array.shape
    torch = sys.modules["torch"]
    tensor = torch.view_as_real(value.detach().resolve_conj()) if value.is_complex() else value.detach()
    wide = not tensor.is_floating_point() or tensor.element_size() > 4
    tensor = tensor.to(torch.float64 if wide else torch.float32).resolve_neg().contiguous().cpu()
    return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())), wide, tensor.shape


def _with_numbers(tree: Any) -> dict[str, Any]:
    kinds = (int, float, getattr(sys.modules.get("numpy"), "number", float))
    return {path: leaf for path, leaf in leaves(tree, "out") if is_tensor(leaf) or isinstance(leaf, kinds)}


def paired(out: Any, ref: Any) -> list[tuple[str, Numbers, Numbers]]:
    """The numbers that lie at the same place in both, on the host."""
    results = _with_numbers(out)
    shared = [(path, right) for path, right in _with_numbers(ref).items() if path in results]
    return [(path, _numbers(results[path]), _numbers(right)) for path, right in shared]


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
    found, wanted = sorted(_with_numbers(out)), sorted(_with_numbers(ref))
    if not wanted:
        raise TypeError(f"ref is of type {type(ref).__name__}, and holds no tensor or number to compare with")
    verdict: dict[str, Any] = json.loads(_native.lab_allclose(paired(out, ref), rtol, atol, equal_nonfinite))
    # JSON has no infinity.
    verdict |= {figure: math.inf for figure in ("absmax", "mae", "mse") if verdict[figure] is None}
    if found != wanted:
        failure = f"it gave {', '.join(found) or type(out).__name__} but the reference has {', '.join(wanted)}"
        verdict |= {"ok": False, "absmax": math.inf, "failure": failure}
    return verdict
