"""`RawTable`: one file's or one frame's signals as numbers, before they are put on the step."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.logs.headers import TIME, Source, Wanted
from rtobs.logs.stamps import COUNTERS, DAY, unwrap


@dataclass
class RawTable:
    origin: str | None
    """The file, if there is one."""
    headers: list[str]
    lines: NDArray[np.int32]
    """Each row's line in the file, or its position in the frame."""
    columns: dict[str, Floats] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_dates: bool = False
    """Whether the clock was written as dates or times of day."""

    def add(self, wanted: Wanted, name: str, source: Source, cells: Floats) -> None:
        """Take `cells` over, and bring them to the signal's unit."""
        scale, offset = wanted.conversion(name, source)
        if name == TIME and (wraps := unwrap(cells, [DAY] if self.has_dates else COUNTERS)):
            self.notes.append(f"Its clock wraps {wraps:,} time(s), and was counted on.")
        if (
            name != TIME
            and source.rule.scale is None
            and (scale, offset) != (1, source.rule.offset)
        ):
            self.notes.append(f"Converted {source.header!r} to {wanted.model.unit(name)}.")
        with np.errstate(over="ignore"):
            # 60 ms must give the same bits as 0.06 s, which multiplying by 0.001 does not.
            if 1 / scale == round(1 / scale, 0) or scale == 1e-9:
                cells /= round(1 / scale, 0)
            else:
                cells *= scale
        if offset:
            cells += offset
        self.columns[name] = cells

    def place(self, row: int) -> str:
        return f"{'line' if self.origin else 'row'} {self.lines[row]}"
