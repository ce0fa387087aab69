"""Turn columns of text into numbers. A cell that is neither a number nor missing becomes null."""

import polars as pl

_MISSING = ["", "-", "--", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"]
_GROUPED = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_ISO_FORMATS = ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M:%S%.f%#z")


def tidy(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.strip_chars('"').fill_null("")


def decimal_mark(cells: pl.Series, separator: str) -> str | None:
    """The mark that these cells prove; None if they have none, or only ones such as 1,234."""
    numeric = cells.filter(cells.str.contains(r"^[+-]?\d*[.,]\d+([eE][+-]?\d+)?$"))
    commas = numeric.filter(numeric.str.contains(",", literal=True))
    if 2 * len(commas) < len(numeric):
        return "."
    proven = len(commas) and (separator == ";" or not commas.str.contains(_GROUPED).all())
    return "," if proven else None


def numbers(cells: pl.Series, mark: str | None, grouped: bool) -> pl.Series:
    """`cells` are tidy. The other mark groups thousands if `grouped`, and is an error otherwise."""
    text = cells.str.replace("\N{MINUS SIGN}", "-", literal=True)
    if grouped:
        other = "." if mark == "," else ","
        fits = text.str.contains(rf"^[+-]?\d{{1,3}}([{other}]\d{{3}})+([{mark}]\d*)?$")
        text = text.str.replace_all(other, "", literal=True).zip_with(fits, text)
    if mark == ",":
        text = text.str.replace_many([",", "."], [".", "?"])
    return _or_missing(text.cast(pl.Float64, strict=False), cells)


def date_times(cells: pl.Series, layout: str | None) -> pl.Series:
    """Seconds since 1970, or since midnight where there is no date."""
    if layout:
        parsed = [cells.str.to_datetime(layout, time_unit="us", strict=False)]
    else:
        text = cells.str.replace("T", " ").str.replace_all("/", "-").str.replace(",", ".")
        text = text.str.replace(r"^(\d\d?:)", "1970-01-01 $1")
        text = text.zip_with(text.str.contains(r"^\d{4}-"), pl.Series([""]))
        parsed = [text.str.to_datetime(f, time_unit="us", strict=False) for f in _ISO_FORMATS]
    microseconds = pl.select(pl.coalesce(moments.dt.epoch("us") for moments in parsed)).to_series()
    return _or_missing(pl.Series(microseconds.to_numpy() / 1e6).fill_nan(None), cells)


def _or_missing(values: pl.Series, cells: pl.Series) -> pl.Series:
    if not values.null_count():
        return values
    missing = cells.str.to_lowercase().is_in(_MISSING)
    return pl.Series([float("nan")]).zip_with(missing, values)
