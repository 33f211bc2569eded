"""torch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch._C import _is_any_autocast_enabled as _any_autocast
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch._C._dynamo import guards
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _hooks, _native
from ._shapes import check_out
from ._torch_threads import THREAD_POOL

if TYPE_CHECKING:
    from ._native import Description, Factories

Function = TypeVar("Function", bound=Callable[..., object])

_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float8_e4m3fn", "uint8", "int64")}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# TorchScript's tracer, which torch is removing.
_is_tracing = getattr(torch._C, "_is_tracing", bool)
# Compiled code allocates with these, in under half the time of a public factory.
_FACTORIES: Factories = {
    "on_cpu": getattr(guards, "_empty_strided_cpu", None),
    "on_current_gpu": getattr(guards, "_empty_strided_cuda", None),
    "current_gpu": getattr(torch._C, "_cuda_getDevice", None),
    "dtypes": list(_DTYPES.items()),
}


def ensure_tensor(name: str, value: object) -> None:
    """For an argument that is used before `_native` sees it."""
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} to be a torch tensor, got {type(value).__name__}")


def dtype_name(dtype: torch.dtype) -> str:
    """As `_native` takes it."""
    return str(dtype).removeprefix("torch.")


def _describe(name: str, tensor: Any) -> Description:
    ensure_tensor(name, tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"expected {name} to be a plain tensor, got a {type(tensor).__name__}, which hides its memory")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"expected {name} to be a dense tensor, got a {kind} one")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"expected {name} on cpu or cuda, got {tensor.device}")
    if tensor._is_zerotensor():
        tensor = tensor.detach().clone()
    _check_storage(name, tensor)
    plain = tensor.detach().resolve_neg() if tensor.is_neg() else tensor
    dtype = dtype_name(plain.dtype)
    return plain, plain.data_ptr(), dtype, plain.shape, plain.stride(), plain.device.index if plain.is_cuda else None


def _check_storage(name: str, tensor: Tensor) -> None:
    try:
        storage = tensor.untyped_storage()
        held, has_memory = storage.nbytes(), storage.data_ptr() != 0
    except RuntimeError:
        held, has_memory = -1, False
    if held >= 0 and tensor.numel() == 0:
        return
    reach = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if 0 <= held < needed:
        raise TypeError(f"expected {name} to have {needed} bytes of storage, got {held}: freed or shrunk, as by FSDP")
    if not has_memory:
        raise TypeError(f"expected {name} to be a plain tensor, got one with no memory, as under torch.func")


def _empty(beside: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> object:
    try:
        return beside.new_empty_strided(shape, strides, dtype=_DTYPES[dtype])
    except RuntimeError as error:
        # torch's CPU allocator, unlike its GPU's, raises no type of its own.
        if "DefaultCPUAllocator" in str(error):
            raise torch.OutOfMemoryError(f"out of host memory for a {dtype} tensor of shape {list(shape)}") from error
        raise


def _stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# With a new version, autograd notices if it had saved a written tensor's old values.
FRAMEWORK = _native.Framework(
    _describe,
    _empty,
    torch._C._increment_version,
    stream=_stream,
    plain_types=PLAIN_TYPES,
    factories=_FACTORIES,
    thread_pool=THREAD_POOL,
)
for _hook in _hooks.ON_TORCH:
    _hook()


def is_direct(*tensors: Any) -> bool:
    # Each of these would silently miss a call that skips the dispatcher.
    if is_dynamo_compiling() or _dispatch_modes() or _is_tracing() or _any_autocast() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or (tensor.requires_grad and is_grad_enabled())):
            return False
    return True


def eager_route(q: Any, k: Any, v: Any) -> Literal["direct", "training", "autocast"] | None:
    """It is "direct" if a call on these tensors `is_direct`, and None if more than autograd or autocast prevents it."""
    if is_dynamo_compiling() or _dispatch_modes() or _is_tracing() or forward_ad._current_level >= 0:
        return None
    if not (type(q) in PLAIN_TYPES and type(k) in PLAIN_TYPES and type(v) in PLAIN_TYPES):
        return None
    trains = is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if trains and _are_functorch_transforms_active():
        return None
    return "autocast" if _any_autocast() else "training" if trains else "direct"


def is_concrete(*tensors: Any) -> bool:
    return not is_traced() and all(tensor is None or type(tensor) in PLAIN_TYPES for tensor in tensors)


def is_traced() -> bool:
    """Whether a compiler, a tracer or a dispatch mode must see each operation."""
    return is_dynamo_compiling() or _dispatch_modes() > 0 or _is_tracing()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would spend a second on importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def draw_seed(beside: Tensor) -> Tensor:
    # Drawn on the device, so that checkpointing draws it again and a graph's replays draw others.
    seed = torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=beside.device)
    if type(beside).__name__ != "DTensor":
        return seed
    from torch.distributed.tensor import DTensor, Partial

    # Shards then use their own seeds, and replicas the sum of theirs.
    mesh = beside.device_mesh  # type: ignore[attr-defined]
    return DTensor.from_local(seed ^ mesh.get_rank(), mesh, [Partial()] * mesh.ndim)


def is_contiguous(tensor: Tensor) -> bool:
    return tensor.is_contiguous()


def broadcast_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.broadcast_to(shape)


def needs_gradient(*arguments: object) -> bool:
    return is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def refuse_gradients(*arguments: object) -> None:
    """As in torch, a call with `out` takes no part in autograd."""
    if needs_gradient(*arguments):
        raise ValueError("expected out=None or torch.no_grad(), got out and a tensor that requires a gradient")


def copy_into(out: Tensor, result: Tensor) -> Tensor:
    ensure_tensor("out", out)
    refuse_gradients(out, result)
    check_out(out, result)
    if out.device != result.device:
        raise ValueError(f"expected out on {result.device} like the inputs, got {out.device}")
    return out.copy_(result)


def outline(mask: Tensor) -> Tensor:
    shape = [1 if stride == 0 and size != 0 else size for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    return mask.new_empty(()).expand(shape)
