"""`RawTable`: signals that share a clock, as numbers, before they are put on the step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.logs.headers import ADDED_TIME, CLOCK, DATE, TIME, Conditions, Source, Wanted
from rtobs.logs.stamps import COUNTERS, DAY, added, unwrap
from rtobs.model.log_settings import Cell

Rows = NDArray[np.bool_]
Lines = NDArray[np.int32]


@dataclass
class RawTable:
    file: str | None
    part: str = ""
    """The topic, the sheet or the choice of rows, in a file that has several."""
    row_word: str = "row"
    headers: list[str] = field(default_factory=list)
    lines: Lines = field(default_factory=lambda: np.empty(0, np.int32))
    """Each row's line in the file, or its position in the frame."""
    columns: dict[str, Floats] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_dates: bool = False
    """Whether the clock was written as dates or times of day."""
    has_sure_clock: bool = False
    """Whether the format fixes the clock's unit."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why signals that the user mapped are not here."""
    offer: Callable[[str, str], str] | None = None
    """Says what the file has, given a signal and the header under which it was not found."""

    @property
    def origin(self) -> str | None:
        return ": ".join(filter(None, (self.file, self.part))) or None

    def place(self, row: int) -> str:
        return f"{self.row_word} {self.lines[row]}"

    def headed(self, notes: Iterable[str]) -> list[str]:
        # A design stores these notes, and should not depend on where the log was kept.
        heads = filter(None, (self.file and Path(self.file).name, self.part))
        prefix = "".join(f"{head}: " for head in heads)
        return [prefix + note for note in notes]

    def fill(
        self,
        wanted: Wanted,
        sources: Mapping[str, Source],
        values: Mapping[str, Floats],
        where: Conditions,
    ) -> None:
        """Take `values` over, in the signals' units. They are from the rows that `where` chose."""
        signals = [name for name in sources if name not in CLOCK]
        if where and not len(self.lines):
            why = f"No row has {self._worded(where)}"
            self.left_out = {name: f"{why}, so {name} has no samples." for name in signals}
            return
        self.part = ", ".join(filter(None, (self.part, self._worded(where))))
        if TIME in values:
            self._add_clock(wanted, sources, values)
        for name in signals:
            self._add(wanted, name, sources[name], values[name])

    def _add(self, wanted: Wanted, name: str, source: Source, cells: Floats) -> None:
        if missing := wanted.missing(name):
            cells[among(cells, missing)] = np.nan
        scale, offset = wanted.conversion(name, source)
        if source.rule.scale is None and (scale, offset) != (1, source.rule.offset):
            self.notes.append(f"Converted {source.header!r} to {wanted.model.unit(name)}.")
        self.columns[name] = _scaled(cells, scale, offset)

    def _add_clock(
        self, wanted: Wanted, sources: Mapping[str, Source], clock: Mapping[str, Floats]
    ) -> None:
        t, (scale, offset) = clock[TIME], wanted.conversion(TIME, sources[TIME])
        if len(t) and wanted.counts_nanoseconds(sources[TIME], t[0]):
            scale = 1e-9
        if ADDED_TIME in clock:
            source = sources[ADDED_TIME]
            if not (source.unit or source.rule.scale or wanted.settings.time.unit):
                raise InputError(
                    f"the unit of its second time column, {source.header!r}, is not known. Give it"
                    ' under [log], as time = { columns = [...], unit = "us" }.'
                )
            more = _scaled(clock[ADDED_TIME], *wanted.conversion(TIME, source))
            t, scale = added(_scaled(t, scale, 0), more), 1
        elif DATE in clock and self.has_dates and (t < DAY).all():
            if (clock[DATE] % DAY == 0).all():
                t = added(clock[DATE], t)
            elif (unclear := (abs(np.diff(clock[DATE])) > 0) & (np.diff(t) >= 0)).any():
                raise InputError(
                    f"{self.place(int(unclear.argmax()) + 1)}: the date changes, and is not written"
                    f' year first. Under [log], give time = {{ columns = ["{sources[DATE].header}",'
                    f' "{sources[TIME].header}"], format = "%d/%m/%Y %H:%M:%S%.f" }} or the like.'
                )
        if wraps := unwrap(t, [DAY] if self.has_dates else COUNTERS):
            self.notes.append(f"Its clock wraps {counted(wraps, 'time')}, and was counted on.")
        self.columns[TIME] = _scaled(t, scale, offset)

    def _worded(self, where: Conditions) -> str:
        def shown(value: Cell) -> str:
            return repr(value) if isinstance(value, str) else f"{value:.15g}"

        return " and ".join(
            f"{self.headers[index]} = {' or '.join(map(shown, values))}" for index, values in where
        )


def among(cells: NDArray[Any], values: Sequence[Cell]) -> Rows:
    """Which numbers are one of the values. A logger may have kept -999.9 in single precision."""
    numbers = []
    for value in values:
        with suppress(ValueError), np.errstate(over="ignore"):
            number = float(value)
            # Rounding a large whole number, such as an identifier, would give its neighbour.
            is_rounded = not number.is_integer() or abs(number) > 2**64
            numbers += [number, float(np.float32(number))] if is_rounded else [number]
    return np.isin(cells, numbers)


def _scaled(cells: Floats, scale: float, offset: float) -> Floats:
    with np.errstate(over="ignore"):
        # 60 ms must give the same bits as 0.06 s, which multiplying by 0.001 does not.
        if 1 / scale == round(1 / scale, 0) or scale == 1e-9:
            cells /= round(1 / scale, 0)
        else:
            cells *= scale
    if offset:
        cells += offset
    return cells
