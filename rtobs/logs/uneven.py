"""Join the tables of one recording on their own stamps, for `varying_dt`."""

from collections.abc import Sequence

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.logs import clock
from rtobs.logs.headers import TIME
from rtobs.logs.log import Log
from rtobs.logs.placing import bridge_gaps, fill
from rtobs.logs.table import RawTable
from rtobs.model.model import Model

_SAME = 1e-3  # Times dt. Stamps this close are one instant.
_PLAUSIBLE = 30  # The usual step over dt, or its inverse. Beyond it, the clock was misread.
_SLEEP = 100  # Times dt. So long a step is worth a note.


def on_own_stamps(model: Model, tables: Sequence[RawTable]) -> Log:
    """Every stamp of every table is a row. Inputs last until, or since, their next row."""
    dt, notes = model.dt, []
    for table in tables:
        with located(table.origin):
            clock.check_order(table, dt)
        clock.unbunch(table, dt, keep_start=len(tables) == 1)
        notes += table.headed(table.notes)
    _check_clocks(model, tables)
    stamps = [np.maximum.accumulate(table.columns[TIME]) for table in tables]
    every = np.unique(np.concatenate(stamps))
    t = every[np.diff(every, prepend=-np.inf) > _SAME * dt]
    placed = [np.searchsorted(t, own, "right") - 1 for own in stamps]

    def gather(names: Sequence[str]) -> Floats:
        block = np.full((len(names), len(t)), np.nan)
        for row, name in zip(block, names, strict=True):
            for table, rows in zip(tables, placed, strict=True):
                if name in table.columns:
                    fill(row, rows, table.columns[name])
        return block.T

    u, y, truth = map(gather, (model.inputs, model.sensors, model.states))
    for i, name in enumerate(model.inputs):
        has_row = np.zeros(len(t), bool)
        for table, rows in zip(tables, placed, strict=True):
            if name in table.columns:  # A row with none of its inputs is only some sensor's.
                own = [table.columns[other] for other in model.inputs if other in table.columns]
                has_row[rows[~np.isnan(own).all(axis=0)]] = True
        bridge_gaps(model, name, u[:, i], has_row)
    if len(t) > 1 and (longest := np.diff(t).max()) > _SLEEP * dt:
        notes.append(f"Its longest step is {longest:.6g} s, over which the inputs are held.")
    return Log(t, u, y, truth, tuple(notes))


def _check_clocks(model: Model, tables: Sequence[RawTable]) -> None:
    leader = max(tables, key=lambda table: len(table.lines))
    periods = [model.dt * every for every in (1, *model.sensor_every)]
    usual = clock.interval(leader)
    if len(leader.lines) > 1 and not any(1 / _PLAUSIBLE < usual / p < _PLAUSIBLE for p in periods):
        with located(leader.origin):
            raise clock.wrong_pace(leader, model.dt)
    for table in tables:
        with located(table.origin):
            clock.check_overlap(table, leader, model.dt)
