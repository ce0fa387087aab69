"""Recover when rows were sampled, from clocks that wrap and from stamps that came in bunches."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats

DAY = 86400.0
COUNTERS = (2.0**16, 2.0**24, 2.0**32)
_CLOSE = 0.25  # Steps between the rows of a bunch.
_FEWEST_ROWS = 30


def from_nanoseconds(ticks: NDArray[np.int64]) -> Floats:
    """The same bits as the stamp written out in seconds, although a float cannot hold the count."""
    whole, part = np.divmod(ticks, 10**9)
    return np.where(abs(ticks) < 2**53, ticks / 1e9, whole + part / 1e9)


def added(first: Floats, second: Floats) -> Floats:
    """The sum of two times in seconds, to the nanosecond, and rounded once."""
    fits = abs(first) + abs(second) < 2**33
    parts, wholes = np.modf(np.where(fits, [first, second], 0))
    ticks = wholes.sum(0).astype(np.int64) * 10**9 + np.rint(parts.sum(0) * 1e9).astype(np.int64)
    return np.where(fits, from_nanoseconds(ticks), first + second)


def unwrap(t: Floats, periods: Iterable[float]) -> int:
    """Count the wraps, and undo them in place. A restart is left, for `check_order` to refuse."""
    for period in periods if len(t) > 1 and (t[1:] < t[:-1]).any() else ():
        gaps = np.diff(t)
        is_wrap = gaps < -period / 2
        if is_wrap.any() and np.ptp(t) < period:
            usual = 0 if is_wrap.all() else np.median(gaps[~is_wrap])
            if (gaps[is_wrap] + period).max() <= max(3 * usual, period / 1000):
                t[1:] += period * np.cumsum(is_wrap)
                return int(is_wrap.sum())
    return 0


def spread_bunches(t: Floats, dt: float) -> int:
    """Move rows that arrived together back to their own steps, in place, and count them.

    A buffer makes a row late, never early, so the last row of a bunch has the truest stamp.
    """
    is_close = np.diff(t) < _CLOSE * dt
    edges = np.flatnonzero(np.diff(is_close, prepend=False, append=False))
    firsts, lasts = edges[::2], edges[1::2]
    sizes = lasts - firsts + 1
    if len(t) >= _FEWEST_ROWS and len(sizes) > 3 and is_close.mean() > 0.1:
        rows = np.arange(len(t))
        lags = _lags((t - t[0]) / dt - rows, min(8 * int(sizes.max()), len(t)))
        t[:] = t[0] + dt * (rows + lags)
        return int(is_close.sum())
    has_room = (firsts > 0) & (t[lasts] - t[firsts - 1] > (sizes - 0.5) * dt)
    for first, last in zip(firsts[has_room], lasts[has_room], strict=True):
        t[first:last] = t[last] - dt * np.arange(last - first, 0, -1)
    return int((sizes[has_room] - 1).sum())


def _lags(ahead: Floats, rows: int) -> Floats:
    """Shave off peaks narrower than `rows`, and keep the whole steps that are lost or gained."""
    from scipy.ndimage import grey_opening

    floor = grey_opening(ahead, rows, mode="constant", cval=-np.inf)
    changes, level = np.zeros(len(floor)), floor[0]
    changes[0] = level
    for row in np.flatnonzero(np.diff(np.round(8 * floor))) + 1:
        if abs(floor[row] - level) > 1:
            changes[row] = round(floor[row] - level)
            level += changes[row]
    return np.cumsum(changes)
