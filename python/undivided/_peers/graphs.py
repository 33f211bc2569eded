"""Measures of torch's work on a GPU, for peers and for users' callables."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable

import torch


def _capture(work: Callable[[], object], pool: tuple[int, int]) -> torch.cuda.CUDAGraph:
    # Unlike torch.cuda.graph, this does not collect garbage and empty the allocator for each contender.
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
    """What `work` puts on the current stream, which may not be the default one. After an error, torch works on."""
    pool, mode = torch.cuda.graph_pool_handle(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # A wait for the GPU then raises before it spoils the capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return _capture(work, pool)
        except Exception:
            # A spoilt capture leaves the allocator and the random generator thinking that it goes on.
            with contextlib.suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            with contextlib.suppress(RuntimeError):
                _capture(lambda: None, torch.cuda.graph_pool_handle())
            raise
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator lends to `work`."""
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
