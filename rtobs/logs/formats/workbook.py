"""Spreadsheets. People lay a sheet out as they do a CSV file, so its rows go to the same reader."""

import csv
import io
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum

from rtobs.logs.csv_file import CsvFrame, Text
from rtobs.logs.csv_layout import find_layout
from rtobs.logs.frames import read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.parts import Part, within
from rtobs.logs.table import RawTable
from rtobs.logs.text_file import MOST_TITLE_LINES

_BLOCK_ROWS = 50_000


def read(path: Path, wanted: Wanted) -> list[RawTable]:
    mark, frames = wanted.settings.decimal or ".", []
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        for name in (a.name for a in book.sheets_metadata if a.typ == SheetTypeEnum.WorkSheet):
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            if head := _text(islice(_rows(sheet), MOST_TITLE_LINES), mark).splitlines(True):
                own = within(Part(name, []), wanted, wanted.signals)
                layout = find_layout(head, own, ",")
                texts = _texts(islice(_rows(sheet), layout.first_row, None), mark)
                frames.append(CsvFrame(name, layout, texts, own))
    return read_frames(str(path), frames, wanted)


def _texts(rows: Iterator[list[Any]], mark: str) -> Iterator[Text]:
    while text := _text(islice(rows, _BLOCK_ROWS), mark):
        yield text, None


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """From cell A1, so that rows and columns keep the numbers that the user sees."""
    if sheet.start is None:
        return iter(())
    return ([""] * sheet.start[1] + row for row in sheet.iter_rows(preserve_errors=True))


def _text(rows: Iterator[list[Any]], mark: str) -> str:
    """A float's text gives its bits back."""

    def spelled(cell: Any) -> Any:
        if isinstance(cell, timedelta):
            cell = cell.total_seconds()
        if isinstance(cell, float):
            return repr(cell).replace(".", mark)
        return " ".join((cell.value if isinstance(cell, CellError) else str(cell)).split())

    plain, text = float if mark == "." else None, io.StringIO()
    lines = ([cell if type(cell) is plain else spelled(cell) for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
