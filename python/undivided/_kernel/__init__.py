"""`undivided export-kernel`: a package for Hugging Face `kernels` that holds its own copy of undivided."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path

from .._native import __version__

_PACKAGE = Path(__file__).parent.parent
# `kernels` picks a variant by torch's build. Each of these serves both devices and every version of torch.
_BACKENDS = ("cuda", "cpu")
_ENTRY = '''"""undivided's attention, with flash-attn's interface."""

from .undivided._kernel.interface import *  # noqa: F403
'''


def export(folder: Path) -> None:
    """Writes `build/` and `benchmarks/` into `folder`, and replaces nothing."""
    for taken in (folder / "build", folder / "benchmarks"):
        if taken.exists():
            raise FileExistsError(f"{taken} exists already; remove it, or name another folder")
    if folder.resolve().is_relative_to(_PACKAGE.resolve()):
        raise FileExistsError(f"{folder} lies in the package that is to be copied; name another folder")
    for backend in _BACKENDS:
        variant = folder / "build" / f"torch-{backend}"
        shutil.copytree(_PACKAGE, variant / "undivided", ignore=shutil.ignore_patterns("__pycache__"))
        (variant / "__init__.py").write_text(_ENTRY)
        metadata = {
            "id": re.sub(r"\W", "_", f"_undivided_{backend}_{__version__}"),
            "name": "undivided",
            "version": 1,
            "license": "MIT OR Apache-2.0",
            "python-depends": [],
            "backend": {"type": backend},
        }
        (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
    (folder / "benchmarks").mkdir()
    shutil.copyfile(Path(__file__).with_name("benchmark.py"), folder / "benchmarks" / "benchmark.py")
