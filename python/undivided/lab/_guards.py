"""Guard zones around torch tensors, which catch a kernel's out-of-bounds writes."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

#: On each side. A multiple of the allocator's alignment.
_ZONE_BYTES = 4096
#: The patterns differ, or a copy from one guard zone into another would go unseen.
INPUT_BYTE, _ALLOCATION_BYTE = 0x5A, 0xA5
#: Beyond these, the oldest allocations of a call are checked and let go. An autotuner makes many.
_MAX_HELD, _MAX_HELD_BYTES = 256, 1 << 30

_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {form.format(word) for word in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")} | {"clone"}


def memory(tensor: Tensor) -> Tensor:
    """The tensor's whole storage, as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class GuardedStorage:
    """A storage as large as that of `tensor`, between two guards."""

    def __init__(self, tensor: Tensor, byte: int) -> None:
        self.size, self._byte = tensor.untyped_storage().nbytes(), byte
        self.what = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        whole = torch.empty(self.size + 2 * _ZONE_BYTES, dtype=torch.uint8, device=tensor.device)
        self._guards = whole[:_ZONE_BYTES].fill_(byte), whole[-_ZONE_BYTES:].fill_(byte)
        self.inside = whole[_ZONE_BYTES:-_ZONE_BYTES]
        self._storage = whole.untyped_storage()[_ZONE_BYTES : _ZONE_BYTES + self.size]

    def laid_out_as(self, tensor: Tensor) -> Tensor:
        return tensor.detach().new_empty(0).set_(self._storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def overrun(self) -> str | None:
        """Describes how far the guards have been overwritten, and restores them."""
        before, after = (guard != self._byte for guard in self._guards)
        if not (before | after).any():
            return None
        for guard in self._guards:
            guard.fill_(self._byte)
        if after.any():
            return f"up to {int(after.nonzero().max()) + 1} bytes past the end"
        return f"up to {_ZONE_BYTES - int(before.nonzero().min())} bytes before the start"


class GuardedAllocations(TorchDispatchMode):
    """Puts new allocations between guard zones, and fills uninitialized ones with NaN."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._held: deque[tuple[str, GuardedStorage]] = deque()
        self._overrun: str | None = None
        is_on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._streams = {torch.cuda.current_stream()} if is_on_gpu else set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """torch.compile then works as it does without the mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = _call_resizable(func, args, kwargs or {})
        space, _, name = getattr(getattr(func, "_schema", None), "name", "").partition("::")
        if space != "aten" or name not in _UNWRITTEN | _FILLED or "out" in (kwargs or ()) or not _can_guard(made):
            return made
        # On a stream of its own, torch.compile warms up in a CUDA graph's pool, and refuses memory that stays held.
        if made.is_cuda and not self._is_callers_stream(torch.cuda.current_stream(made.device)):
            return made
        zone = GuardedStorage(made, _ALLOCATION_BYTE)
        if name in _FILLED:
            zone.inside.copy_(memory(made))
        elif made.is_floating_point():
            zone.inside.fill_(0xFF)
        if made.is_cuda:
            # The kernel may run on another stream, which must not come before these writes.
            torch.cuda.current_stream(made.device).synchronize()
        self._held.append((name, zone))
        while len(self._held) > _MAX_HELD or sum(zone.size for _, zone in self._held) - zone.size > _MAX_HELD_BYTES:
            self._check_oldest()
        return zone.laid_out_as(made)

    def _is_callers_stream(self, stream: torch.cuda.Stream) -> bool:
        return stream in self._streams or stream == torch.cuda.default_stream(stream.device)

    def _check_oldest(self) -> None:
        name, zone = self._held.popleft()
        if zone.inside.is_cuda:
            torch.cuda.synchronize(zone.inside.device)
        if overrun := zone.overrun():
            self._overrun = self._overrun or f"it wrote into a guard zone, {overrun} of the {zone.what} from {name}"

    def overrun(self) -> str | None:
        """Call it after the mode is left."""
        while self._held:
            self._check_oldest()
        return self._overrun


def _call_resizable(func: Any, args: Any, kwargs: Any) -> Any:
    """A guarded storage cannot grow, so a tensor that must be resized is moved to a plain one."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
    for tensor in kwargs.values() if any(isinstance(value, Tensor) for value in kwargs.values()) else args[:1]:
        if isinstance(tensor, Tensor):
            # The failed call may have given it its new shape already.
            storage, layout = tensor.untyped_storage().clone(), (tensor.shape, tensor.stride())  # type: ignore[no-untyped-call, unused-ignore]
            reach = sum(max(0, extent - 1) * stride for extent, stride in zip(*layout, strict=True))
            storage.resize_(max(storage.nbytes(), (tensor.storage_offset() + reach + 1) * tensor.itemsize))
            tensor.set_(storage, tensor.storage_offset(), *layout)
    return func(*args, **kwargs)


def _can_guard(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    if tensor.is_cuda:
        return bool(tensor.numel()) and not torch.cuda.is_current_stream_capturing()
    is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()  # type: ignore[no-untyped-call]
    return tensor.is_cpu and bool(tensor.numel()) and not is_pinned


# The first operation under a mode imports much of torch, which must not count as a kernel's first call.
with GuardedAllocations():
    torch.empty(0)
