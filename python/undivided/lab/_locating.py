"""Says in words which rows, columns and tiles of a result are wrong."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

#: Kernels' usual tiles. Of two that explain an error, the larger is named.
_TILES = (256, 128, 64, 32, 16, 8)
_MAX_RUNS = 3


def _runs(indices: Sequence[int]) -> str:
    groups = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    runs = [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in groups]
    return ", ".join(runs) if len(runs) <= _MAX_RUNS else f"{', '.join(runs[:_MAX_RUNS])}, … {indices[-1]}"


def _tile(indices: Sequence[int], extent: int) -> str | None:
    first, last, count = indices[0], indices[-1], len(indices)
    for tile in (tile for tile in _TILES if tile < extent):
        places = {index % tile for index in indices}
        if first == extent // tile * tile:
            return f"the last, partial tile of {tile}"
        if first % tile == 0 and count == tile == last - first + 1:
            return f"tile {first // tile} of those of {tile}"
        if count > 1 and places <= {0, tile - 1}:
            return f"the {'two ends' if len(places) > 1 else 'start' if 0 in places else 'end'} of tiles of {tile}"
    return "the last" if first == extent - 1 else None


def where_wrong(wrong: Any, axes: Sequence[str] = ()) -> str:
    """Of a boolean tensor with something true. Without names, the last two axes are rows and columns."""
    rank = wrong.ndim
    names = axes if len(axes) == rank else [*(f"axis {axis}" for axis in range(rank - 2)), "rows", "columns"][-rank:]
    parts = []
    for axis, extent in enumerate(wrong.shape):
        along = wrong.swapaxes(0, axis).reshape(extent, -1).any(1)
        if not along.all():
            found = along.nonzero()
            indices = (found[0] if isinstance(found, tuple) else found.flatten()).tolist()
            tile = _tile(indices, extent)
            name = names[axis] if rank > 1 else "elements"
            parts.append(f"{name} {_runs(indices)} of {extent}" + (f" ({tile})" if tile else ""))
    return "in " + " and ".join(parts) if parts else "throughout"
