"""Resample what varies continuously, where a log's clock really slides against the step.

Mere jitter is taken to be an error of the stamps, and changes no value.
"""

from collections.abc import Callable

import numpy as np

from rtobs.base.floats import Floats

_CHUNK = 2**18
_FEWEST_ROWS = 30


def is_drifting(offsets: Floats, dt: float) -> bool:
    """Whether the stamps' offsets from their steps are large, and last from row to row."""
    spread = offsets.std() if len(offsets) >= _FEWEST_ROWS else 0.0
    return bool(spread > 0.1 * dt and np.diff(offsets).std() < 0.7 * spread)


def average_over_steps(row: Floats, t: Floats, dt: float, stamps: Floats, cells: Floats) -> None:
    """Give each step that has a value the mean of the input that acted during it."""
    stamps, cells = _finite(stamps, cells)
    for first in range(0, len(t) if len(cells) else 0, _CHUNK):
        part, starts = row[first : first + _CHUNK], t[first : first + _CHUNK]
        ends = np.r_[starts, starts[-1] + dt]
        edges = np.union1d(ends, stamps[slice(*np.searchsorted(stamps, ends[[0, -1]]))])
        acting = cells[np.maximum(np.searchsorted(stamps, edges[:-1], side="right") - 1, 0)]
        areas = np.add.reduceat(acting * np.diff(edges), np.searchsorted(edges, starts))
        np.copyto(part, areas / np.diff(ends), where=np.isfinite(part))


def interpolate_at_steps(
    row: Floats,
    t: Floats,
    dt: float,
    stamps: Floats,
    cells: Floats,
    nearest: Callable[[Floats], Floats],
) -> None:
    """Move each value to its step's time, if there are samples close by on both sides.

    `nearest` takes the whole turns out of a change.
    """
    stamps, cells = _finite(stamps, cells)
    for first in range(0, len(t) if len(cells) > 1 else 0, _CHUNK):
        part, times = row[first : first + _CHUNK], t[first : first + _CHUNK]
        after = np.clip(np.searchsorted(stamps, times), 1, len(stamps) - 1)
        span, change = stamps[after] - stamps[after - 1], nearest(cells[after] - cells[after - 1])
        with np.errstate(all="ignore"):
            share = (times - stamps[after - 1]) / span
        is_between = (span < 2 * dt) & (share >= 0) & (share <= 1) & np.isfinite(part)
        np.copyto(
            part, cells[after - 1] + np.where(is_between, share, 0) * change, where=is_between
        )


def _finite(stamps: Floats, cells: Floats) -> tuple[Floats, Floats]:
    kept = np.isfinite(cells)
    return (stamps, cells) if kept.all() else (stamps[kept], cells[kept])
