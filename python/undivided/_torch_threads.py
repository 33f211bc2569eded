"""torch's intra-op thread pool, on which calls with its tensors run."""

from __future__ import annotations

import ctypes
import multiprocessing
from pathlib import Path

import torch

from . import _native

# In the flags of /proc/self/stat: the process was forked, and has not called exec since.
_PF_FORKNOEXEC = 0x40


def _was_forked() -> bool:
    """A child hangs in OpenMP's pool if its parent has used that. `_native` notices only forks after this import."""
    if multiprocessing.parent_process() is not None and multiprocessing.get_start_method() != "spawn":
        return True
    # For a bare `os.fork`. macOS has no such file, and gVisor leaves the flags 0.
    stat = Path("/proc/self/stat")
    return stat.exists() and int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC != 0


# torch has this function from 2.10 on.
_parallel_for = None if _was_forked() else getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
THREAD_POOL = _native.ThreadPool(
    torch.get_num_threads, None if _parallel_for is None else ctypes.cast(_parallel_for, ctypes.c_void_p).value
)
