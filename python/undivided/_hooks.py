"""Lets the top of the package act when the bottom first meets torch, without an import upwards."""

from collections.abc import Callable

# `_torch` calls each when it is imported.
ON_TORCH: list[Callable[[], None]] = []
