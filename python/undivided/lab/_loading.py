"""`load`: an operation from a library that `undivided-builder` exports. The structs mirror its `export.rs`."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int64, c_size_t, c_ssize_t, c_uint64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._runner import stream_of

if TYPE_CHECKING:
    from torch import Tensor

_PREFIX = "undivided_1_"
_MAX_AXES = 4
_ERRORS = {"Value": ValueError, "Type": TypeError, "Unsupported": NotImplementedError, "OutOfMemory": MemoryError}
_Allocate = CFUNCTYPE(c_bool, c_char_p, c_size_t, POINTER(c_size_t), c_bool, POINTER(c_uint64))
_Fail = CFUNCTYPE(None, c_char_p, c_char_p)


class _Argument(ctypes.Structure):
    _fields_ = (
        ("keyword", c_char_p),
        ("text", c_char_p),
        ("dtype", c_char_p),
        ("address", c_uint64),
        ("rank", c_size_t),
        ("shape", c_size_t * _MAX_AXES),
        ("strides", c_ssize_t * _MAX_AXES),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("arguments", POINTER(_Argument)),
        ("count", c_size_t),
        ("gpu", c_int64),
        ("stream", c_void_p),
        ("seed", c_uint64),
        ("allocate", _Allocate),
        ("fail", _Fail),
    )


class _Call:
    """Holds one call's tensors, and what went wrong, since an exception cannot pass through the library."""

    def __init__(self) -> None:
        self._arguments: list[_Argument] = []
        self._held: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._errors: list[BaseException] = []

    def add_tensor(self, name: str, keyword: str | None, value: object) -> None:
        import torch

        from .._torch import _describe

        tensor: Any
        tensor, address, dtype, shape, strides, _ = _describe(name, value)
        if self._held and tensor.device != self._held[0].device:
            raise ValueError(f"expected {name} on {self._held[0].device}, like the first, got {tensor.device}")
        if len(shape) > _MAX_AXES:
            raise ValueError(f"expected {name} to have at most {_MAX_AXES} axes, got {list(shape)}")
        if torch.is_grad_enabled() and getattr(value, "requires_grad", False):
            raise NotImplementedError(f"it has no backward pass, but {name} requires a gradient")
        self._held.append(tensor)
        encoded = keyword and keyword.encode()
        self._arguments.append(_Argument(encoded, None, dtype.encode(), address, len(shape), (*shape,), (*strides,)))

    def add_option(self, keyword: str, value: object) -> None:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        self._arguments.append(_Argument(keyword.encode(), text.encode()))

    def _allocate(self, dtype: bytes, rank: int, shape: Any, is_output: bool, address: Any) -> bool:
        import torch

        try:
            tensor = self._held[0].new_empty(shape[:rank], dtype=getattr(torch, dtype.decode()))
            (self._outputs if is_output else self._held).append(tensor)
            address[0] = tensor.data_ptr()
        except BaseException as error:
            self._errors.append(error)
        return not self._errors

    def _fail(self, kind: bytes, message: bytes) -> None:
        self._errors.append(_ERRORS.get(kind.decode(), RuntimeError)(message.decode()))

    def run(self, function: Callable[..., None], seed: int) -> list[Tensor]:
        device = self._held[0].device if self._held else None
        gpu, stream = (device.index, stream_of(str(device))) if device and device.type == "cuda" else (-1, None)
        arguments = (_Argument * len(self._arguments))(*self._arguments)
        request = _Request(arguments, len(arguments), gpu, stream, seed, _Allocate(self._allocate), _Fail(self._fail))
        try:
            function(ctypes.byref(request))
            if self._errors:
                raise self._errors[0]
            return self._outputs
        finally:
            # ctypes keeps callbacks in cycles, which must not keep a GPU's memory until the next collection.
            self._held, self._outputs, self._errors = [], [], []


def load(path: str | os.PathLike[str], name: str) -> Callable[..., Any]:
    """The operation that a Rust library has made loadable with `export!(name)`, as a function of torch tensors.

    It launches on the current stream of the tensors' GPU. On CPU tensors it runs on the simulator, each time with the
    next seed. Keywords are the operation's named inputs and options. It returns its output, or a tuple of several.
    """
    import torch

    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no library {os.fspath(path)}")
    function = getattr(ctypes.CDLL(str(Path(path).resolve())), _PREFIX + name, None)
    if function is None:
        raise ValueError(f"{os.fspath(path)} has no export!({name}) from this release of undivided-builder")
    function.argtypes, function.restype = [POINTER(_Request)], None
    seeds = itertools.count()

    def operation(*inputs: Tensor, **options: object) -> Any:
        call = _Call()
        for position, tensor in enumerate(inputs):
            call.add_tensor(f"input {position}", None, tensor)
        for keyword, value in options.items():
            if isinstance(value, torch.Tensor):
                call.add_tensor(keyword, keyword, value)
            elif value is not None:
                call.add_option(keyword, value)
        outputs = call.run(function, next(seeds))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    operation.__name__ = operation.__qualname__ = name
    return operation
