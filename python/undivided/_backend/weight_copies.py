"""FP8 copies of parameters. Each is made again when its parameter may have changed.

A tensor's version does not count writes through `.data`, which is how adapters are merged. So the storage is also
marked copy-on-write. With no second owner that copies nothing, but whoever takes its address to write clears the mark.
That leaves those who took it earlier: the holder of an alias, as DLPack and NumPy are, and a captured CUDA graph.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from .fp8 import quantized_weight


class _View(NamedTuple):
    offset: int | torch.SymInt
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool


@dataclass(eq=False)
class _Copy:
    weight: weakref.ref[Tensor]
    storage: weakref.ref[UntypedStorage]
    view: _View
    #: The data and the scale. CUDA graphs keep their addresses.
    parts: Sequence[Tensor]
    #: Of the parameter, or None once its storage may have been written.
    version: int | None = None

    def source(self) -> Tensor | None:
        """The parameter, or what lies where it lay, if it is gone or has been given other `data`."""
        weight, storage, view = self.weight(), self.storage(), self.view
        if storage is None:
            return None
        if weight is not None and weight.untyped_storage() is storage:
            return weight
        return torch.empty(0, dtype=view.dtype, device=storage.device).set_(
            storage, view.offset, view.shape, view.strides
        )


@dataclass
class _Capture:
    """What a CUDA graph does with the copies."""

    #: Those that it reads. They must be current before a replay.
    read: set[_Copy] = field(default_factory=set)
    #: Those whose parameters it is known not to write, since their marks outlasted the capture.
    unwritten: weakref.WeakSet[_Copy] = field(default_factory=weakref.WeakSet)


# By storage, and then by the view of it.
_COPIES: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call,unused-ignore]
# Those on GPUs that have been made since a replay last made them stale.
_FRESH: weakref.WeakSet[_Copy] = weakref.WeakSet()
_CAPTURES: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()
_CAPTURING: list[_Capture] = []


def _is_marked(weight: Tensor | None) -> bool:
    return weight is not None and torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined,unused-ignore]


def _is_captured(weight: Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_alias(weight: Tensor) -> bool:
    # DLPack holds the tensor itself. It refuses one that requires gradients, whose other holders are autograd's.
    if not weight.requires_grad and weight._use_count() > 1:  # type: ignore[attr-defined,unused-ignore]
        return True
    # The parameter and the storage's Python object count for two.
    return bool(torch._C._storage_Use_Count(weight.untyped_storage()._cdata) > 2)


def current(weight: Tensor, transposed: bool) -> Sequence[Tensor]:
    """The data and the scale of `weight` as it is now."""
    storage = weight.untyped_storage()
    copies: dict[_View, _Copy] = _COPIES.setdefault(storage, {})
    if not _is_marked(weight):
        for other in copies.values():
            other.version = None
    view = _View(weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, transposed)
    copy, version = copies.get(view), 0 if weight.is_inference() else weight._version
    if copy and copy.version == version:
        if _CAPTURING and _is_captured(weight):
            _CAPTURING[-1].read.add(copy)
        return copy.parts
    with torch.inference_mode(False), torch.no_grad():
        parts: Sequence[Tensor] = quantized_weight(weight, transposed)
        if _is_captured(weight):
            return parts
        if copy:
            parts = [old.copy_(new) for old, new in zip(copy.parts, parts, strict=True)]
        copy = copies.setdefault(view, _Copy(weakref.ref(weight), weakref.ref(storage), view, parts))
        copy.weight, copy.version = weakref.ref(weight), None
        # Memory that torch does not own, such as a mapped file, takes no mark.
        if not _has_alias(weight):
            with contextlib.suppress(RuntimeError):
                weight._lazy_clone()  # type: ignore[attr-defined,unused-ignore]
                copy.version = version
    if weight.is_cuda:
        _watch(torch.cuda.CUDAGraph)
        if kind := getattr(torch.accelerator, "Graph", None):
            _watch(kind)
        _FRESH.add(copy)
    return parts


def _is_inductors(graph: Any) -> bool:
    """Around its replays torch counts the writes itself."""
    from torch._inductor.cudagraph_trees import get_manager

    try:
        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    except AssertionError:  # Older versions of torch keep no managers for a thread that the user started.
        return False
    return manager is not None and graph.pool() == manager.cuda_graphs_thread_pool


@functools.cache
def _watch(kind: Any) -> None:
    """Wraps a class of graphs. A replay runs no Python of the model's, and older torch has no hook for one."""
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

    @functools.wraps(begin)
    def watched_begin(graph: Any, *arguments: Any, **keywords: Any) -> None:
        begin(graph, *arguments, **keywords)
        _CAPTURES[graph] = _Capture()
        _CAPTURING.append(_CAPTURES[graph])

    @functools.wraps(end)
    def watched_end(graph: Any) -> None:
        if capture := _CAPTURES.get(graph):
            _CAPTURING[:] = [other for other in _CAPTURING if other is not capture]
            capture.unwritten.update(copy for copy in _FRESH if _is_marked(copy.source()))
        end(graph)

    @functools.wraps(replay)
    def watched_replay(graph: Any) -> None:
        if _is_inductors(graph):
            return replay(graph)  # type: ignore[no-any-return]
        capture = _CAPTURES.setdefault(graph, _Capture())
        for copy in capture.read:
            if (weight := copy.source()) is not None:
                current(weight, copy.view.transposed)
        replay(graph)
        for copy in _FRESH - capture.unwritten:
            copy.version = None
            _FRESH.discard(copy)

    kind.capture_begin, kind.capture_end, kind.replay = watched_begin, watched_end, watched_replay
