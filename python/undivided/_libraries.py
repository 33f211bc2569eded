"""Picks the module for a tensor's library, without importing a library that the caller has not."""

from __future__ import annotations

import sys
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

    def announce_write(self, name: str, tensor: Any) -> None:
        """Comes before `tensor` is changed in place. It raises if that is forbidden."""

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
    raise TypeError(f"{name} is of type {type(tensor).__name__}; a torch tensor or a NumPy array would fit")


def check_before_reshaping(library: Library, out: object = None, **inputs: object) -> None:
    """For tensors with more axes than `_native` takes. It may see only their copies, and torch copies unchecked."""
    if library.is_concrete(out, *inputs.values()):
        _native.check_memory(library.FRAMEWORK, [named for named in inputs.items() if named[1] is not None], out)


def offer_to_torch() -> None:
    """Makes "undivided" a name that `torch.nn.attention.activate_flash_attention_impl` knows."""

    def activate() -> object:
        from ._overrides import Activation

        return Activation()

    register = getattr(sys.modules.get("torch.nn.attention"), "register_flash_attention_impl", None)
    # The copy in an exported kernel leaves the name to the installed package.
    if register and __package__ == "undivided":
        register("undivided", register_fn=activate)
