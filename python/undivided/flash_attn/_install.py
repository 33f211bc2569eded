"""Gives these modules flash-attn's names, in this process only."""

from __future__ import annotations

import importlib
import importlib.metadata
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

# The release whose interface this follows. Libraries choose what to call by it.
VERSION = "2.8.4"

_PARTS = ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary", ".ops", ".ops.triton"
_MODULES = {f"flash_attn{part}": f"{__package__}{part}" for part in ("", *_PARTS, ".ops.triton.rotary")}
_MODULES |= {"flash_attn_2_cuda": f"{__package__}._extension", "flash_attn_3": f"{__package__}._version_3"}
_MODULES |= dict.fromkeys(("flash_attn_interface", "flash_attn_3.flash_attn_interface"), f"{__package__}.hopper")


def install() -> None:
    """Makes `import flash_attn`, and FlashAttention-3's `import flash_attn_interface`, find undivided.

    Call it before importing a library that looks for them. Nothing is written to disk.
    """
    modules = {name: importlib.import_module(own) for name, own in _MODULES.items()}
    for name, module in modules.items():
        if sys.modules.get(name) not in (None, module):
            raise RuntimeError(f"another {name} has been imported already; call install() before that import")
    sys.modules.update(modules)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Distribution(importlib.metadata.Distribution):
    """transformers and diffusers want a distribution beside the module."""

    def __init__(self, name: str, version: str, module: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Provided by undivided\n",
            "top_level.txt": f"{module}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


class _Finder:
    _DISTRIBUTIONS = (
        ("flash_attn", VERSION, "flash_attn"),
        ("flash_attn_3", "3.0.0", "flash_attn_3\nflash_attn_interface"),
    )

    def find_spec(self, name: str, *arguments: object) -> ModuleSpec | None:
        """Ours are in `sys.modules` already. The others, such as the norms, come from flash-attn if it is installed."""
        parent, (top, *inner) = name.rpartition(".")[0], name.split(".")
        if parent not in _MODULES or (installed := PathFinder.find_spec(top)) is None:
            return None
        folders = [str(Path(x, *inner[:-1])) for x in installed.submodule_search_locations or ()]
        if spec := PathFinder.find_spec(name, folders):
            warnings.warn(f"undivided has no {name}, so that module is the installed flash-attn's", stacklevel=1)
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for name, version, module in self._DISTRIBUTIONS:
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                yield _Distribution(name, version, module)


_FINDER = _Finder()
