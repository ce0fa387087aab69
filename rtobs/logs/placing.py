"""Put the tables of one recording on the model's fixed step."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.logs import clock, drift
from rtobs.logs.headers import TIME
from rtobs.logs.log import Log
from rtobs.logs.table import RawTable
from rtobs.model.model import Model

MOST_STEPS = 50_000_000
_ON_TIME = 0.01  # Steps; a stamp this close has only been rounded.


def place(model: Model, tables: Sequence[RawTable]) -> Log:
    """Empties the tables as it goes, so that no column is held twice."""
    dt, notes = model.dt, []
    leader = _check_clocks(model, tables)
    start = min(float(table.columns[TIME][0]) for table in tables)
    if (early := float(leader.columns[TIME][0]) - start) > 0:
        start += early - round(early / dt) * dt  # The steps fall on the leading file's stamps.
    span = max(float(table.columns[TIME][-1]) for table in tables) - start
    if span > MOST_STEPS * dt:
        with located(leader.origin):
            raise InputError(f"spans {span / dt:.3g} steps, and the limit is {MOST_STEPS:,}.")
    placed = [clock.steps_of(table.columns[TIME], start, dt) for table in tables]
    count = max(int(steps[-1]) for steps in placed) + 1
    t = start + np.arange(count) * dt
    # Shed the last digits, so that 3 steps of 0.1 s read 0.3, but keep a date's microseconds.
    np.round(t, max(15 - math.ceil(math.log10(abs(t[[0, -1]]).max() + dt)), 6), out=t)
    for table, steps in zip(tables, placed, strict=True):
        summary = _settle_stamps(table, steps, t, dt, table is leader)
        notes += table.headed([*table.notes, *summary])

    def gather(names: Sequence[str]) -> Floats:
        if not any(name in table.columns for name in names for table in tables):
            return np.broadcast_to(np.nan, (count, len(names)))
        block = np.empty((len(names), count))
        for row, name in zip(block, names, strict=True):
            row.fill(np.nan)
            for table, steps in zip(tables, placed, strict=True):
                if name in table.columns:
                    cells = table.columns.pop(name)
                    fill(row, steps, cells)
                    if name in model.inputs:
                        has_row = np.zeros(count, bool)
                        has_row[steps] = True
                        bridge_gaps(model, name, row, has_row)
                    if TIME in table.columns:
                        _resample(model, name, row, t, table.columns[TIME], cells)
        return block.T

    u, y, truth = map(gather, (model.inputs, model.sensors, model.states))
    return Log(t, u, y, truth, tuple(notes))


def _settle_stamps(
    table: RawTable, steps: clock.Steps, t: Floats, dt: float, leads: bool
) -> list[str]:
    """Say what moved. The table keeps its stamps only if its signals are to be resampled."""
    stamps = table.columns.pop(TIME)
    offsets = stamps - t[steps]
    is_drifting = leads and drift.is_drifting(offsets, dt)
    moves = np.abs(offsets, out=offsets)
    summary = _summary(steps, moves, dt, leads)
    if is_drifting:
        table.columns[TIME] = np.maximum.accumulate(stamps, out=stamps)
        summary.append("Its clock drifts against dt, so truth and driving inputs were resampled.")
    elif leads:
        exact = moves <= 1e-6 * dt + 4 * np.spacing(abs(t[[0, -1]]).max())
        t[steps[exact]] = stamps[exact]
    return summary


def _resample(
    model: Model, name: str, row: Floats, t: Floats, stamps: Floats, cells: Floats
) -> None:
    if name in model.states:
        if model.spec.states[name].rotation:
            return  # Its sign may flip from row to row, so each row stays as it is.
        nearest = partial(model.state_space.nearest, model.states.index(name))
        drift.interpolate_at_steps(row, t, model.dt, stamps, cells, nearest)
    # An input that a sensor's equation names must stay with that sensor's sample.
    elif name in model.inputs and model.inputs.index(name) not in model.sensed_inputs:
        if model.inputs_act_before:
            stamps, t = np.r_[stamps[0] - model.dt, stamps[:-1]], t - model.dt
        drift.average_over_steps(row, t, model.dt, stamps, cells)


def _check_clocks(model: Model, tables: Sequence[RawTable]) -> RawTable:
    """Return the table that sets the pace. Others may be slower, if they cover the same time."""
    for table in tables:
        with located(table.origin):
            clock.check_order(table, model.dt)
        clock.unbunch(table, model.dt, keep_start=len(tables) == 1)
    longer = [table for table in tables if len(table.lines) > 1]  # One row shows no pace.
    paced = [table for table in longer or tables if clock.keeps_pace(table, model)]
    if not paced and clock.take_turns(tables, model.dt):
        paced = list(tables)
    # If none keeps pace, the complaint should be about the inputs' rate.
    driving = [table for table in tables if not clock.only_sensors(table, model)]
    leader = max(paced or driving or tables, key=lambda table: len(table.lines))
    for table in sorted(tables, key=lambda table: table is not leader):
        with located(table.origin):
            # Within one file, a fast topic cannot be a clock in another unit.
            is_beside = (
                table.file == leader.file and table.part and clock.only_sensors(table, model)
            )
            may_differ = is_beside or len(table.lines) == 1 or clock.interval(table) > model.dt
            if not (paced and may_differ) and not any(table is other for other in paced):
                raise clock.wrong_pace(table, model.dt)
            clock.check_gaps(table, model.dt)
            clock.check_overlap(table, leader, model.dt)
    return leader


def fill(row: Floats, steps: NDArray[np.integer], cells: Floats) -> None:
    """The last sample of a step counts."""
    present = ~np.isnan(cells)
    at, samples = steps[present], cells[present]
    is_last = np.diff(at, append=np.int32(-1)) != 0
    row[at[is_last]] = samples[is_last]


def bridge_gaps(model: Model, name: str, column: Floats, has_row: NDArray[np.bool_]) -> None:
    """Where an input has no row, give it the value of the row that describes that time."""
    given, gaps = np.flatnonzero(has_row & ~np.isnan(column)), np.flatnonzero(~has_row)
    from_later = model.inputs_act_before and model.inputs.index(name) in model.driving_inputs
    if len(given):
        source = np.searchsorted(given, gaps) - (not from_later)
        column[gaps] = column[given[np.clip(source, 0, len(given) - 1)]]


def _summary(steps: clock.Steps, moves: Floats, dt: float, count_gaps: bool) -> list[str]:
    advances, parts = np.diff(steps), []
    if moved := int((moves > _ON_TIME * dt).sum()):
        parts.append(f"{moved:,} moved onto the step, by at most {moves.max():.3g} s")
    if repeats := int((advances == 0).sum()):
        parts.append(f"{repeats:,} repeated a step, where the last sample counts")
    if count_gaps and len(gaps := advances[advances > 1] - 1):
        parts.append(
            f"{len(gaps):,} followed a gap ({counted(gaps.sum(), 'step')} in all, with inputs"
            " held and sensors missing)"
        )
    return [f"Of {len(steps):,} rows, {'; '.join(parts)}."] if parts else []
