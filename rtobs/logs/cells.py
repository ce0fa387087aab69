"""Turn columns of text into numbers. A cell that is neither a number nor missing becomes null."""

from collections.abc import Iterable

import polars as pl

_MISSING = ["", "-", "--", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"]
_SWITCHES = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0}
_GROUPED = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_SAMPLED_CELLS = 5000
UNCLEAR = "?"
_ISO_FORMATS = ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M:%S%.f%#z")


def tidy(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.strip_chars('"').fill_null("")


def decimal_mark(columns: Iterable[pl.Series], separator: str) -> str | None:
    """The mark that these cells prove: None if they have none, `UNCLEAR` if it may group digits."""
    found = [(cells, _with_a_mark(cells)) for cells in columns]
    numeric = pl.concat([marked for _, marked in found])
    if numeric.is_empty():
        return None
    commas = numeric.filter(numeric.str.contains(",", literal=True))
    mark = "." if 2 * len(commas) < len(numeric) else ","
    if not numeric.str.contains(_GROUPED).all() or (mark, separator) == (".", ","):
        return mark
    # All are like 1.234. Beside a 998, or in a file of the other mark's custom, that may be 1234.
    is_mixed = any(
        len(marked) and tidy(cells).str.contains(r"^[+-]?\d+$").any() for cells, marked in found
    )
    return UNCLEAR if is_mixed or (mark == ",") != (separator == ";") else mark


def _with_a_mark(cells: pl.Series) -> pl.Series:
    cells = tidy(cells.filter(cells.str.contains_any([".", ","])).head(_SAMPLED_CELLS))
    return cells.filter(cells.str.contains(r"^[+-]?\d*[.,]\d+([eE][+-]?\d+)?$"))


def numbers(cells: pl.Series, mark: str | None, grouped: bool) -> pl.Series:
    """`cells` are tidy. The other mark groups thousands if `grouped`, and is an error otherwise."""
    text = cells.str.replace("\N{MINUS SIGN}", "-", literal=True)
    if grouped:
        other = "." if mark == "," else ","
        fits = text.str.contains(rf"^[+-]?\d{{1,3}}([{other}]\d{{3}})+([{mark}]\d*)?$")
        text = text.str.replace_all(other, "", literal=True).zip_with(fits, text)
    if mark == ",":
        text = text.str.replace_many([",", "."], [".", "?"])
    elif mark == UNCLEAR:
        text = text.str.replace(".", "?", literal=True)
    values = text.cast(pl.Float64, strict=False)
    if values.null_count():
        switches = cells.str.to_lowercase().replace_strict(_SWITCHES, default=None)
        values = values.fill_null(switches)
    return _or_missing(values, cells)


def date_times(cells: pl.Series, layout: str | None) -> pl.Series:
    """Seconds since 1970, or since midnight where there is no date."""
    if layout:
        parsed = [cells.str.to_datetime(layout, time_unit="us", strict=False)]
    else:
        text = cells.str.replace("T", " ").str.replace_all("/", "-").str.replace(",", ".")
        text = text.str.replace(r"^(\d\d?:\d\d\.\d+)$", "00:$1")  # Minutes and seconds.
        text = text.str.replace(r"^(\d\d?:)", "1970-01-01 $1")
        text = text.str.replace(r"^([\d-]+)$", "$1 00:00")
        text = text.str.replace(r"^([\d-]+ \d\d?:\d\d)($|[Z+-])", "${1}:00$2")
        text = text.zip_with(text.str.contains(r"^\d{4}-"), pl.Series([""]))
        parsed = [text.str.to_datetime(f, time_unit="us", strict=False) for f in _ISO_FORMATS]
    microseconds = pl.select(pl.coalesce(moments.dt.epoch("us") for moments in parsed)).to_series()
    return _or_missing(pl.Series(microseconds.to_numpy() / 1e6).fill_nan(None), cells)


def _or_missing(values: pl.Series, cells: pl.Series) -> pl.Series:
    if not values.null_count():
        return values
    missing = cells.str.to_lowercase().is_in(_MISSING)
    return pl.Series([float("nan")]).zip_with(missing, values)
