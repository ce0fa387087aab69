"""Read a text log a block at a time, so that its text never fills memory."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, TextIO

import polars as pl

from rtobs.base.errors import InputError
from rtobs.logs.csv_file import COMPARED_LINES, CsvReader
from rtobs.logs.csv_layout import find_layout, lacks_header, named
from rtobs.logs.frames import read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.labels import has_labels, labelled_frame
from rtobs.logs.table import RawTable

BLOCK_CHARACTERS = 2**23
MOST_TITLE_LINES = 1000
LONGEST_LINE = 2**20
# The Arduino IDE writes `12:00:00.000 -> `, PlatformIO `... > `, and terminals `[...] `.
_STAMP = r"(?m)^\[?((?:\d{4}-\d\d-\d\d[ T])?\d\d?:\d\d:\d\d[.,]\d+)(?:\]| -?>) ?"


def read_text(origin: str, stream: IO[bytes], wanted: Wanted) -> list[RawTable]:
    encoding = wanted.settings.encoding.replace("utf-8", "utf-8-sig")
    try:
        with io.TextIOWrapper(stream, encoding, errors="replace") as file:
            return _read(origin, file, wanted)
    except UnicodeError as error:
        raise InputError(f"is not {encoding} text: {error}. Change log.encoding.") from None


def _read(origin: str, file: TextIO, wanted: Wanted) -> list[RawTable]:
    head = list(islice(iter(lambda: _line(file), ""), MOST_TITLE_LINES))
    is_stamped = 2 * sum(bool(re.match(_STAMP, line)) for line in head) > len(head)
    bare = [re.sub(_STAMP, "", line) for line in head] if is_stamped else head
    layout = find_layout(bare, wanted)
    if has_labels(bare, wanted, has_header=bool(named(wanted, layout.headers))):
        blocks = _blocks("".join(head), file, is_stamped)
        return read_frames(origin, [labelled_frame(blocks, wanted)], wanted)
    reader = CsvReader(wanted, layout, RawTable(origin, row_word="line"))
    for text, stamps in _blocks("".join(head[layout.first_row :]), file, is_stamped):
        reader.read(text, stamps)
    tables = reader.tables()
    if lacks_header(layout):
        tables[0].offer = lambda name, _: (
            f"It has no header, so give each column's position: time = 1 under [log], and"
            f' "{name}" = 2 under [log.columns].'
        )
    return tables


def _line(file: TextIO) -> str:
    line = file.readline(LONGEST_LINE)
    if len(line) == LONGEST_LINE:
        raise InputError(f"has a line of over {LONGEST_LINE:,} characters, so it is no CSV log.")
    return line


def _blocks(start: str, file: TextIO, is_stamped: bool) -> Iterator[tuple[str, pl.Series | None]]:
    """Whole lines, and apart from them any stamps that a serial monitor put in front."""
    while block := start + file.read(BLOCK_CHARACTERS) + _line(file):
        start = ""
        # A quoted cell may hold line ends.
        if block.count('"') % 2:
            for line in islice(iter(lambda: _line(file), ""), COMPARED_LINES):
                block += line
                if line.count('"') % 2:
                    break
        if is_stamped:
            yield re.sub(_STAMP, "", block), pl.Series(block.split("\n")).str.extract(_STAMP)
        else:
            yield block, None
