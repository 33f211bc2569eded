"""`summarize` and `viz`."""

from __future__ import annotations

import importlib
import importlib.util
import math
import os
import warnings
from collections.abc import Iterable

from .. import _native

Path = str | os.PathLike[str]


def _paths(files: Path | Iterable[Path]) -> list[str]:
    return [os.fspath(files)] if isinstance(files, (str, os.PathLike)) else [os.fspath(file) for file in files]


def _warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def summarize(jsonl_files: Path | Iterable[Path], baseline: str | None = None) -> None:
    """Prints each entry's newest run: its time, verdict, throughput, spread, type and clock, and why it failed.

    With a `baseline`, which names an implementation, each also gets its speed-up over that.
    """
    summary = _native.lab_summarize(_paths(jsonl_files), baseline)
    _warn(summary["warnings"])
    print(summary["table"], end="")


def _draw_png(files: list[str], path: str) -> None:
    summary = _native.lab_summarize(files, None)
    times = dict(zip(summary["keys"], summary["milliseconds"], strict=True))
    names, workloads = (list(dict.fromkeys(key[side] for key in times)) for side in (0, 1))
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot([times.get((name, workload)) or math.nan for workload in workloads], "o-")[0] for name in names]
    axes.set_xticks(range(len(workloads)), workloads, rotation=30, ha="right", parse_math=False)
    axes.set_ylabel("median time in ms")
    for text in axes.legend(lines, names).get_texts():
        text.set_parse_math(False)
    figure.savefig(path)


def draw(files: Iterable[Path], out: Path, baseline: str | None, figure_id: str | None = None) -> None:
    _warn(_native.lab_report(_paths(files), os.fspath(out), baseline, figure_id))


def viz(jsonl_files: Path | Iterable[Path], out: Path | None = None, baseline: str | None = None) -> None:
    """Writes what `undivided report` does to `out`, which ends in .svg, .html or .md.

    By default that is latency.svg. Where matplotlib is installed, latency.png then gets the passing times too.
    """
    files, written = _paths(jsonl_files), [os.fspath(out or "latency.svg")]
    draw(files, written[0], baseline)
    if out is None and importlib.util.find_spec("matplotlib"):
        written.append("latency.png")
        _draw_png(files, written[1])
    print(f"Saved {' and '.join(written)}")
