"""Read a text log a block at a time, so that its text never fills memory."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, TextIO

import polars as pl

from rtobs.base.errors import InputError
from rtobs.logs.csv_file import CsvFrame, Text
from rtobs.logs.csv_layout import find_layout, named
from rtobs.logs.frames import LogFrame, read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.labels import has_labels, labelled_frame
from rtobs.logs.table import RawTable

BLOCK_CHARACTERS = 2**23
MOST_TITLE_LINES = 1000
LONGEST_LINE = 2**20
COMPARED_LINES = 200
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
    layout, notes = find_layout(bare, wanted), list[str]()
    frame: LogFrame
    if has_labels(bare, wanted, has_header=bool(named(wanted, layout.headers))):
        frame = labelled_frame(_blocks(head, 0, file, is_stamped, "[:=]", notes), wanted)
    else:
        separator = " +" if layout.separator == " " else re.escape(layout.separator)
        texts = _blocks(head, layout.first_row, file, is_stamped, separator, notes)
        frame = CsvFrame("", layout, texts, wanted)
    # A monitor's stamps tell when a line arrived, so they only stand in for the sender's own.
    frame.clock = "the monitor's stamp" if is_stamped and not wanted.settings.time.column else None
    tables = read_frames(origin, [frame], wanted)
    tables[0].notes += notes
    return tables


def _line(file: TextIO) -> str:
    line = file.readline(LONGEST_LINE)
    if len(line) == LONGEST_LINE:
        raise InputError(f"has a line of over {LONGEST_LINE:,} characters, so it is no CSV log.")
    return line


def _blocks(
    head: list[str], done: int, file: TextIO, is_stamped: bool, separator: str, notes: list[str]
) -> Iterator[Text]:
    """Without the first lines that are `done`. `separator` is a pattern."""
    start, above = "".join(head[done:]), list[str]()
    while block := start + file.read(BLOCK_CHARACTERS) + _line(file):
        # A quoted cell may hold line ends.
        for _ in range(COMPARED_LINES * (block.count('"') % 2)):
            block += (line := _line(file))
            if line.count('"') % 2:
                break
        stamps = pl.Series(block.split("\n")).str.extract(_STAMP) if is_stamped else None
        start, block = "", re.sub(_STAMP, "", block) if is_stamped else block
        done += block.count("\n")
        *whole, last = block.rsplit("\n", COMPARED_LINES + 1)
        above = (above + whole)[-COMPARED_LINES:]
        if last.strip() and not _is_cut(last, above, separator):
            notes.append(f"Line {done + 1} has no line end; it was taken as complete.")
            block, last = f"{block}\n", ""
        elif last.strip():
            notes.append(f"Line {done + 1} is cut off, and was left out.")
        if block := block.removesuffix(last):
            yield block, stamps


def _is_cut(last: str, above: list[str], separator: str) -> bool:
    """Whether it is visibly shorter than all the lines above, or all those with its label."""
    cells, *rows = (re.split(separator, line.strip()) for line in [last, *above] if line.strip())
    rows = [row for row in rows if row[0] == cells[0] and row[0][-1:].isalpha()] or rows
    lengths = [len(row[len(cells) - 1]) for row in rows if len(row) >= len(cells)]
    return bool(
        last.count('"') % 2
        or re.search(r"(\d[eE][+-]?|^\s*[+-])$", cells[-1])
        or len(cells) < min(map(len, rows), default=0)
        or (len(lengths) >= 8 and len(cells[-1]) < min(lengths))
    )
