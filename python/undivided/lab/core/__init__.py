"""The part of `kernels_benchmark_tools.core` that scripts use."""

from . import visuals

__all__ = ["visuals"]
