"""One summary and one chart from the records of several scripts."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from .._reading import draw, summarize

__all__ = ["generate_combined_results"]


def generate_combined_results(
    cache_env_map: Mapping[str, str],
    output_filename: str = "activation.jsonl",
    svg_filename: str = "latency.svg",
    figure_id: str = "latency",
) -> None:
    """`cache_env_map` leads from a label to an environment variable, which names a folder with `output_filename`.

    One that is unset, absent or empty is noted and left out. If none is left, the program exits with 1.
    """
    files = []
    for label, variable in cache_env_map.items():
        path = Path(os.environ.get(variable, ""), output_filename)
        if not os.environ.get(variable):
            print(f"{label}: left out, since {variable} is not set")
        elif not path.is_file():
            print(f"{label}: left out, since {path} does not exist")
        elif not path.stat().st_size:
            print(f"{label}: left out, since {path} is empty")
        else:
            print(f"{label}: {path}")
            files.append(path)
    if not files:
        print(f"error: none of the {len(cache_env_map)} folders has records in {output_filename}", file=sys.stderr)
        raise SystemExit(1)
    summarize(files)
    draw(files, svg_filename, None, figure_id)
    print(f"Saved {svg_filename}")
