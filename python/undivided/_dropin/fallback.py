"""Which calls of the drop-ins for torch must go on to torch itself, and the warning that says so."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from .._torch import FLOATS, PLAIN_TYPES, constant_when_compiled

_MAX_GPU_DIM = 512
_warned: set[str] = set()


def obstacle(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    """Why attention's kernels cannot take these tensors, whatever their shapes."""
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if reason := obstacle_of_tensors(*tensors):
        return reason
    dims = (*query.shape[-1:], *value.shape[-1:])
    if 0 in dims:
        return "a head dim of 0"
    is_too_wide = query.is_cuda and any(dim > _MAX_GPU_DIM for dim in dims)
    return f"head dims above {_MAX_GPU_DIM} on a GPU" if is_too_wide else None


def obstacle_of_tensors(*tensors: Tensor) -> str | None:
    """Why no kernel can take these tensors. The first one tells the type and the device."""
    for tensor in tensors:
        if tensor.is_nested:
            return "nested tensors"
        if tensor.layout != torch.strided:
            return "sparse tensors"
        if type(tensor) not in PLAIN_TYPES and _wraps_others(tensor):
            return f"a {type(tensor).__name__}"
    first = tensors[0]
    if first.dtype not in FLOATS:
        return str(first.dtype)
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "torch.func's transforms and forward-mode derivatives"
    if first.is_cuda:
        return None if _has_kernels(first.get_device()) else "a GPU that is not NVIDIA's, or is older than Ampere"
    return None if first.is_cpu else f"the device {first.device.type}"


def _wraps_others(tensor: Tensor) -> bool:
    is_traced = isinstance(tensor, (FakeTensor, FunctionalTensor))
    return not is_traced and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


@constant_when_compiled
def _has_kernels(gpu: int) -> bool:
    return _is_ampere_or_later(gpu)


@functools.cache
def _is_ampere_or_later(gpu: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(gpu) >= (8, 0)


def is_of_earlier_call(error: Exception) -> bool:
    """A report of bad lengths is raised only once, and says nothing of this call's arguments."""
    return str(error).startswith("in an earlier call")


@constant_when_compiled
def warn_once(reason: str, instead: str = "torch's own attention", example: str = "") -> None:
    if reason not in _warned:
        _warned.add(reason)
        message = f"undivided cannot take {reason}, so {instead} runs these calls"
        warnings.warn(f"{message}: {example}" if example else message, stacklevel=3)
