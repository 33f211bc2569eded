"""Picks the module for a tensor's library, without importing a library that the caller has not."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from . import _native


class Library(Protocol):
    """What `_torch` and `_numpy` both have."""

    FRAMEWORK: _native.Framework

    def is_direct(self, *tensors: Any) -> bool:
        """Whether a call on these tensors or Nones may go straight to `_native`. If not, it goes to `ops`."""

    def is_concrete(self, *tensors: Any) -> bool:
        """Whether these tensors or Nones have their memory now, unlike a tracer's and those that wrap others."""

    def draw_seed(self, beside: Any) -> Any:
        """A seed for dropout on the device of `beside`, or None if the caller must give one."""

    def ensure_tensor(self, name: str, value: object) -> None:
        """For an argument that is used before `_native` checks it."""

    def is_contiguous(self, tensor: Any) -> bool: ...

    def broadcast_to(self, tensor: Any, shape: Sequence[int]) -> Any: ...

    def copy_into(self, out: Any, result: Any) -> Any:
        """`out`, after the checks that `_native` makes of it and a copy of `result`."""

    def outline(self, mask: Any) -> Any:
        """One boolean, expanded to the shape that `mask` has without its own expanded axes."""


_BY_TYPE: dict[type, Library] = {}


def library_of(name: str, tensor: object) -> Library:
    torch = sys.modules.get("torch")
    # torch.compile would guard on the table, and compile again once it had grown.
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return _find(name, tensor)
    return _BY_TYPE.get(type(tensor)) or _BY_TYPE.setdefault(type(tensor), _find(name, tensor))


def _find(name: str, tensor: object) -> Library:
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        from . import _torch

        return _torch
    if isinstance(tensor, getattr(sys.modules.get("numpy"), "ndarray", ())):
        from . import _numpy

        return _numpy
    raise TypeError(f"expected {name} to be a torch tensor or a NumPy array, got {type(tensor).__name__}")


def torch_ops() -> Any:
    """The package `ops`, which needs torch. An import statement on each call would cost half a microsecond."""
    return _import_ops() if sys.modules["torch"].compiler.is_dynamo_compiling() else _imported_ops()


def _import_ops() -> Any:
    from . import ops

    return ops


_imported_ops = functools.cache(_import_ops)


def check_before_folding(library: Library, out: object, **inputs: object) -> None:
    """For tensors with more axes than `_native` takes. It may see only their copies, and torch copies unchecked."""
    if out is not None:
        library.ensure_tensor("out", out)
    if library.is_concrete(out, *inputs.values()):
        _native.check_memory(library.FRAMEWORK, [named for named in inputs.items() if named[1] is not None], out)


def unfolded(library: Library, run: Callable[[Any], Any], folded: Sequence[int], shape: Sequence[int], out: Any) -> Any:
    """The result of `run(out)`, which has the shape `folded`, in `shape` and in `out` if that is given."""
    if out is None:
        return run(None).reshape(shape)
    if list(out.shape) == list(shape) and library.is_contiguous(out):
        run(out.reshape(folded))
        return out
    return library.copy_into(out, run(None).reshape(shape))
