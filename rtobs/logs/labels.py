"""Read lines of `label:value` pairs, as firmware prints them for a serial plotter."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from rtobs.base.errors import InputError, counted
from rtobs.logs import units
from rtobs.logs.csv_file import Text
from rtobs.logs.frames import OWN_CLOCK, LogFrame
from rtobs.logs.headers import CLOCK, TIME, Wanted

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_STAMP = "(monitor's stamp)"
_LABEL = r"[^\W\d][\w./\[\]-]*(?: [\w\[\]]+)*?(?: ?[(\[][^:=,;\t()]*[)\]])?"
_NUMBER = r"[+-]?\.?\d[^\s,;|]*"
_START = re.compile(rf"\s*>?({_LABEL})\s*[:=]\s*(?:{_NUMBER}|nan)")
# A value may go on with more numbers, and a unit counts only before a comma, a tab or the like.
_PAIR = (
    rf"({_LABEL}) *[:=] *([^\s,;|]*(?:(?:, *| +){_NUMBER})*)"
    r"(?: ([^\s\d,;|:=][^\s,;|:=]*)(?: *[,;|\t]|  | *$))?"
)
_SAMPLED = 2**16  # Characters.
_GLUED_UNIT = r"^([+-]?[\d.]+)([^\d.,:\s+eE-][^\s,]*)$"


def has_labels(lines: Sequence[str], wanted: Wanted, has_header: bool) -> bool:
    """Title rows may look alike, so the last lines decide."""
    last = [_COLOUR.sub("", line) for line in lines if re.search(r"\d", line)][-50:]
    paired = [line for line in last if _START.match(line)]
    if 2 * len(paired) <= len(last):
        return False
    labels = list({pair[0] for line in paired for pair in re.findall(_PAIR, line)})
    return (not has_header and not wanted.positions) or _has_signals(wanted, labels)


def labelled_frame(texts: Iterable[Text], wanted: Wanted) -> LogFrame:
    """A row begins at each line with the time or, failing that, with the commonest label."""
    pieces, lines_read, notes = [], 0, []
    for text, stamps in texts:
        lines = _with_units_marked(_COLOUR.sub("", text), wanted).split("\n")[:-1]
        pieces.append(_pairs(lines, lines_read, stamps, wanted.settings.decimal == ","))
        lines_read += len(lines)
    pairs = pl.concat(pieces)
    counts = pairs.group_by("label", maintain_order=True).len()
    headers = [label for label in counts["label"].cast(pl.String) if label != _STAMP]
    if not headers:
        return LogFrame.of("", {})
    found = wanted.find(headers)
    used = {sources[0].header for sources in found.values()} or set(headers)
    sizes = {label: size for label, size in counts.iter_rows() if label in used}
    # A capture begins and ends anywhere, so labels of one rate may differ by a line.
    commonest = next(label for label, size in sizes.items() if size >= max(sizes.values()) - 1)
    leader = found[TIME][0].header if TIME in found else commonest
    starts = pairs.filter(pl.col("label") == leader)["line"].unique(maintain_order=True).to_numpy()
    if early := len(pairs.filter(pl.col("line") < starts[0], pl.col("label").is_in(list(used)))):
        notes.append(f"Left out {counted(early, 'value')} from before the first {leader!r}.")

    def load(index: int) -> pl.Series:
        label = _STAMP if index == OWN_CLOCK else headers[index]
        if len(alike := [h for h in headers if _bare(h) == _bare(label)]) > 1:
            raise InputError(f"has both {alike[0]!r} and {alike[1]!r}. Print one unit throughout.")
        own = pairs.filter(pl.col("label") == label)
        own = own.filter(pl.col("line").is_in(starts) if label == _STAMP else True)
        own = own.filter(pl.col("line") >= starts[0])
        rows = np.searchsorted(starts, own["line"].to_numpy(), "right") - 1
        if (again := np.flatnonzero(np.diff(rows) == 0)).size:
            raise InputError(
                f"line {own['line'][int(again[0]) + 1]}: has {label!r} again, with no new"
                f" {leader!r}. Complete or delete the line."
            )
        return (
            pl.Series(dtype=pl.String)
            .extend_constant(None, len(starts))
            .scatter(rows, own["value"])
        )

    return LogFrame("", headers, load=load, lines=starts, row_word="line", notes=notes)


def _with_units_marked(text: str, wanted: Wanted) -> str:
    """In `volts: 3 mV angle: 1`, put a comma after the unit, unless it is part of a signal."""
    between = set(re.findall(r"\d ([^\s\d,;|:=][^\s,;|:=]*) ([\w ]+?) *[:=]", text[:_SAMPLED]))
    for word in sorted({w for w, rest in between if not _has_signals(wanted, [f"{w} {rest}"])}):
        if units.is_unit(word):
            text = re.sub(rf"(?<=[\dnN]) {re.escape(word)}(?= )", r"\g<0>,", text)
    return text


def _bare(header: str) -> str:
    return header.partition(" (")[0]


def _has_signals(wanted: Wanted, labels: Sequence[str]) -> bool:
    entries = [label + index for label in labels for index in ("", "[0]")]
    found = wanted.find(entries).items()
    return any(n not in CLOCK and not isinstance(s[0].rule.column, int) for n, s in found)


def _pairs(
    lines: Sequence[str], lines_read: int, stamps: pl.Series | None, has_decimal_commas: bool
) -> pl.DataFrame:
    """The line, the label and the value of each pair. A list of numbers is a vector's entries."""
    label, value, unit, entry = map(pl.col, ("label", "value", "unit", "entry"))
    numbered = pl.DataFrame({"value": lines}, {"value": pl.String}).with_columns(
        line=pl.int_range(lines_read + 1, lines_read + 1 + len(lines), dtype=pl.Int32)
    )
    groups = value.str.extract_groups(_PAIR).struct.rename_fields(["label", "value", "unit"])
    pairs = numbered.select("line", value.str.extract_all(_PAIR)).explode("value").drop_nulls()
    pairs = pairs.select("line", groups.struct.unnest())
    gap = r", +| +" if has_decimal_commas else r", *| +"
    is_date = value.str.contains(r"^\d{4}-\d\d-")
    if pairs.select((value.str.contains(gap) & ~is_date).any()).item():
        entries = pl.when(is_date).then(value).otherwise(value.str.replace_all(gap, "\n"))
        pairs = pairs.with_columns(entries.str.split("\n").alias("value"))
        pairs = pairs.with_columns(entry=pl.int_ranges(value.list.len()), size=value.list.len())
        indexed = pl.when(pl.col("size") > 1).then(pl.format("{}[{}]", label, entry))
        pairs = pairs.explode("value", "entry").with_columns(label=indexed.otherwise(label))
    pairs = pairs.with_columns(
        unit=unit.fill_null(value.str.extract(_GLUED_UNIT, 2)),
        value=value.str.replace(_GLUED_UNIT, "$1"),
    )
    header = pl.when(unit.is_null()).then(label).otherwise(pl.format("{} ({})", label, unit))
    pairs = pairs.select("line", header.alias("label"), "value")
    if stamps is not None:
        stamped = numbered.select("line", label=pl.lit(_STAMP), value=stamps.head(len(lines)))
        pairs = pl.concat([pairs, stamped])
    return pairs.with_columns(label.cast(pl.Categorical))
