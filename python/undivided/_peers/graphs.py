"""CUDA graph capture, kernel names and peak memory, for peers and for users' callables."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

UNSEEN = "unknown: the profiler saw no kernel"
#: Limits on the kernel names in a record.
_MAX_KERNELS, _MAX_CHARACTERS = 8, 120


def _capture(work: Callable[[], object], pool: tuple[int, int]) -> torch.cuda.CUDAGraph:
    # Unlike torch.cuda.graph, this does not collect garbage and empty the allocator for each implementation.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)  # type: ignore[arg-type]
    try:
        work()
    except BaseException:
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return graph


def captured(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Captures `work` on the current stream, which must not be the default one. torch stays usable after an error."""
    pool, mode = torch.cuda.graph_pool_handle(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # A host sync then raises before it can invalidate the capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return _capture(work, pool)
        except Exception:
            # An invalidated capture leaves the allocator and the random generator in capture mode.
            with contextlib.suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            with contextlib.suppress(RuntimeError):
                _capture(lambda: None, torch.cuda.graph_pool_handle())
            raise
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def kernel_times(call: Callable[[], object]) -> dict[str, float]:
    """The total microseconds of each GPU kernel and copy in a call, in order of first launch."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        call()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    times: dict[str, float] = {}
    for event in sorted(events, key=lambda event: event.time_range.start):
        name = event.name.removeprefix("void ").replace("(anonymous namespace)::", "").partition("(")[0].strip()
        times[name] = times.get(name, 0) + event.time_range.elapsed_us()
    return times


def kernel_names(call: Callable[[], object]) -> str:
    """A record's `kernel` for a user's call."""
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return "unknown: another profiler is running"
    names = [name if len(name) <= _MAX_CHARACTERS else name[: _MAX_CHARACTERS - 1] + "…" for name in kernel_times(call)]
    more = [f"{len(names) - _MAX_KERNELS} more"] * (len(names) > _MAX_KERNELS)
    return " + ".join(names[:_MAX_KERNELS] + more) or UNSEEN


def ensure_unseeded(call: Callable[[], object], device: torch.device | str) -> None:
    """Raises if a call seeds the GPU's generator, which a graph's replays would not repeat."""
    torch.rand(1, device=device)
    states = [torch.cuda.get_rng_state(device)]
    for _ in range(2):
        call()
        states.append(torch.cuda.get_rng_state(device))
    if states[1].equal(states[2]) and not states[0].equal(states[1]):
        raise NotImplementedError("it seeds the generator, which a graph cannot replay")


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The peak memory that `work` takes from torch's allocator."""
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
