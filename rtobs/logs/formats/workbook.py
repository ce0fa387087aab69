"""Spreadsheets. People lay a sheet out as they do a CSV file, so its rows go to the same reader."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum

from rtobs.base.records import located
from rtobs.logs.csv_file import CsvReader
from rtobs.logs.csv_layout import find_layout
from rtobs.logs.headers import Wanted
from rtobs.logs.parts import Part, assign, described, within
from rtobs.logs.table import RawTable
from rtobs.logs.text_file import MOST_TITLE_LINES

_BLOCK_ROWS = 50_000


@dataclass
class _Sheet(Part):
    cells: Any
    head: list[str]


def read(path: Path, wanted: Wanted) -> list[RawTable]:
    mark, sheets, tables = wanted.settings.decimal or ".", [], []
    with (
        path.open("rb") as file,
        CalamineWorkbook.from_filelike(file) as book,
    ):
        for entry in book.sheets_metadata:
            if entry.typ == SheetTypeEnum.WorkSheet:
                cells = book.get_sheet_by_name(entry.name, load_merged_cells=False)
                head = _text(islice(_rows(cells), MOST_TITLE_LINES), mark).splitlines(True)
                if head:
                    own = within(Part(entry.name, []), wanted, wanted.signals)
                    sheets.append(
                        _Sheet(entry.name, find_layout(head, own, ",").headers, cells, head)
                    )
    for sheet, own in assign(sheets, wanted):
        with located(sheet.name):
            layout = find_layout(sheet.head, own, ",")
            reader = CsvReader(own, layout, RawTable(str(path), sheet.name))
            rows = islice(_rows(sheet.cells), layout.first_row, None)
            while text := _text(islice(rows, _BLOCK_ROWS), mark):
                reader.read(text)
            tables += reader.tables()
    return described(tables or [RawTable(str(path))], sheets, wanted)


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
