"""Check a table's time stamps, and find the step that each row belongs to."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.logs.headers import SECONDS, TIME
from rtobs.logs.stamps import spread_bunches
from rtobs.logs.table import RawTable
from rtobs.model.model import Model

Steps = NDArray[np.int32]

PACE_TOLERANCE = 1.15
FURTHEST_MOVE = 0.75
"""In steps. Above one half, so that stamps which hover between two steps do not flip."""
LONGEST_FREE_GAP = 100_000
_PLAUSIBLE_RATIO = 8  # Of two rates. Beyond it, a misread clock is the likelier cause.
_TOPIC_SLACK = 5.0  # Seconds.
_PACE_ROWS = 200_000
_CHUNK = 2**19


def check_order(table: RawTable, dt: float) -> None:
    t = table.columns[TIME]
    if (unstamped := np.flatnonzero(~np.isfinite(t))).size:
        raise InputError(f"{table.place(unstamped[0])}: has no time. Give it one, or delete it.")
    if (back := np.flatnonzero(np.maximum.accumulate(t) - t > dt / 2)).size:
        row = back[0]
        raise InputError(
            f"{table.place(row)}: the clock runs backwards, from {t[:row].max():.15g} to"
            f" {t[row]:.15g} s. Sort the rows, or split the file where the clock restarts."
        )


def unbunch(table: RawTable, dt: float, keep_start: bool) -> None:
    """Where there is a sample for each step, rows that share a stamp were only held in a buffer."""
    t = table.columns[TIME]
    signals = (cells[:_PACE_ROWS] for name, cells in table.columns.items() if name != TIME)
    if len(t) < 2 or not _near((t[-1] - t[0]) / (len(t) - 1), dt):
        return
    if any(np.isnan(cells).mean() < 0.1 for cells in signals):
        start = t[0]
        if moved := spread_bunches(t, dt):
            t += (start - t[0]) * keep_start
            table.notes.append(
                f"{counted(moved, 'row')} came in bunches, and each was given its own step."
            )


def check_gaps(table: RawTable, dt: float) -> None:
    """One wild stamp must not become millions of empty steps."""
    t = table.columns[TIME]
    if len(t) > 1:
        row = int(np.argmax(np.diff(t))) + 1
        gap = t[row] - t[row - 1]
        if gap > max(LONGEST_FREE_GAP * dt, t[-1] - t[0] - gap):
            raise InputError(
                f"{table.place(row)}: the clock jumps by {gap:.6g} s, which is longer than all the"
                " rest of the log. Correct the stamp, or split the file there."
            )


def check_overlap(table: RawTable, leader: RawTable, dt: float) -> None:
    first, last = leader.columns[TIME][[0, -1]]
    begins, ends = table.columns[TIME][[0, -1]]
    # A topic may have one message only, from just before the others began.
    slack = _TOPIC_SLACK * (table.has_sure_clock and bool(table.part))
    if max(begins - last, first - ends, ends - begins - 10 * (last - first + dt)) > slack:
        raise InputError(
            f"runs from {begins:.15g} to {ends:.15g} s, but {leader.origin or 'another'}"
            f" from {first:.15g} to {last:.15g} s. They need one clock and one unit."
        )


def interval(table: RawTable) -> float:
    """The usual time between rows."""
    return _intervals(table.columns[TIME][:_PACE_ROWS])[0]


def keeps_pace(table: RawTable, model: Model) -> bool:
    """Whether the rows, or one signal's samples, come every step or at their sensor's period."""
    t = table.columns[TIME][:_PACE_ROWS]
    if len(t) < 2 or _agrees(t, model.dt):
        return True
    for name, cells in table.columns.items():
        sensor = model.spec.sensors.get(name)
        if sensor or name in model.inputs:
            stamps = t[~np.isnan(cells[:_PACE_ROWS])]
            period = sensor.period if sensor and sensor.period else model.dt
            if _agrees(stamps, period) and (period == model.dt or only_sensors(table, model)):
                return True
    return False


def take_turns(tables: Sequence[RawTable], dt: float) -> bool:
    """Whether the parts of one file, such as its sensors' rows, together come every step."""
    if not all(table.part and table.file == tables[0].file for table in tables):
        return False
    return _agrees(np.unique(np.concatenate([t.columns[TIME] for t in tables]))[:_PACE_ROWS], dt)


def wrong_pace(table: RawTable, dt: float) -> InputError:
    usual = interval(table)
    if not usual:
        advice = "Check the time column."
    elif 1 / _PLAUSIBLE_RATIO < usual / dt < _PLAUSIBLE_RATIO or table.has_sure_clock:
        advice = f"If the time column is right, set dt = {usual:.4g} or give the sensors a period."
    elif table.has_dates:
        advice = "Check dt, and the layout of the stamps: see time.format under [log]."
    else:
        advice = (
            "Check that the time column is in seconds. If it is not, give its unit or its scale"
            ' under [log], as time = { unit = "ms" }, or set clock = "rows" if a row is a step.'
        )
    for unit, seconds in SECONDS.items():
        if _near(usual * seconds, dt) and not (table.has_dates or table.has_sure_clock):
            advice = f'If the stamps are in {unit}, set time = {{ unit = "{unit}" }} under [log].'
    return InputError(f"its rows are {usual:.4g} s apart, but dt is {dt:g} s. {advice}")


def steps_of(t: Floats, start: float, dt: float) -> Steps:
    """Successive rows take successive steps while they can, and otherwise the nearest."""
    steps, lag = np.empty(len(t), np.int32), None
    for first in range(0, len(t), _CHUNK):
        rows = np.arange(first, min(first + _CHUNK, len(t)))
        ahead = (t[rows] - start) / dt - rows
        nearest = np.rint(ahead)
        lag = nearest[0] if lag is None else lag
        if np.ptp(ahead) < 1 and abs(np.median(ahead) - lag) < 0.5:
            lags = np.full(len(rows), lag)  # Only jitter, which the first stamp has too.
        else:
            is_clear = abs(ahead - nearest) < 1 - FURTHEST_MOVE
            is_clear[1:] |= abs(np.diff(ahead)) > FURTHEST_MOVE  # A gap or a repeat starts afresh.
            latest = np.maximum.accumulate(np.where(is_clear, rows - first + 1, 0))
            held = np.r_[lag, nearest][latest]
            lags = np.where(abs(ahead - held) <= FURTHEST_MOVE, held, nearest)
        steps[rows], lag = rows + lags, lags[-1]
    return np.maximum.accumulate(np.maximum(steps, 0, out=steps), out=steps)


def only_sensors(table: RawTable, model: Model) -> bool:
    return not any(name in table.columns for name in model.inputs)


def _intervals(t: Floats) -> tuple[float, float]:
    """The median between distinct stamps, and the mean."""
    gaps = np.diff(t)
    if not (gaps > 0).any():
        return 0.0, 0.0
    return float(np.median(gaps[gaps > 0])), float(gaps.mean())


def _agrees(t: Floats, period: float) -> bool:
    median, mean = _intervals(t)
    # The mean forgives heavy jitter and bursts, but not stamps far coarser than the step.
    return _near(median, period) or (_near(mean, period) and median < 2 * period)


def _near(interval: float, period: float) -> bool:
    return interval > 0 and abs(math.log(interval / period)) <= math.log(PACE_TOLERANCE)
