"""Numbers, dates, booleans and categories as people write them."""

from collections.abc import Callable

import numpy as np
import polars as pl

BOOLEAN_PAIRS = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"))
_TRUTH = {word: float(truth) for pair in BOOLEAN_PAIRS for truth, word in enumerate(pair)}
SYMBOL = r"[\p{Sc}%]"  # a currency's, or per cent

_UNIT = r"^[+-]?[\d.,' ]*\d ?([\pL°][\pL/²³°. ]{0,11}|[kc]?m[23])$"

DAY = 86_400

# A zone is dropped: daily habits follow the clock on the wall.
_DATE_AND_TIME = (
    r"^(?<date>.{6,30}?)"
    r"(?:[T ,]+(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))? ?(?<half>[AaPp][Mm])?"
    r" ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?$"
)
_COMPACT = r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)"  # 20141013T0930
_CLOCK = r"^(([01]?\d|2[0-3]):[0-5]\d|24:00)"  # counts as that time on the first day of 1970
SERIAL = r"^[2-6]\d{4}(\.\d+)?$"  # a spreadsheet's count of days, from 1954 to 2091
_SERIAL_OF_1970 = 25_569
_MONTH = r"(?i)\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"


def by_distinct(cells: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """`convert(cells)`, at the price of converting each distinct value once."""
    if len(cells) < 1_000:  # finding them would cost more
        return convert(cells.cast(pl.String))
    distinct = cells.drop_nulls().unique()
    if not 0 < len(distinct) <= len(cells) / 2:
        return convert(cells.cast(pl.String))
    ids = distinct.cast(pl.Categorical)  # while these live, the same text gets the same number
    places = np.zeros(ids.to_physical().to_numpy().max() + 1, np.uint32)
    places[ids.to_physical().to_numpy()] = np.arange(len(ids))
    return convert(distinct.cast(pl.String)).gather(
        pl.Series(places).gather(cells.cast(pl.Categorical).to_physical())
    )


def category_keys(text: pl.Series) -> pl.Series:
    """One key for `Adelie`, `adelie` and `Adelie.`, and one for `7` and `7.0`."""

    def convert(text: pl.Series) -> pl.Series:
        key = pl.first().str.normalize("NFKC").str.replace_all(r"[\s\x00]+", " ").str.strip_chars()
        key = key.str.replace(r"^(-?\d+)\.0+$", "${1}").str.replace(r"(\w)\.$", "${1}")
        # In short codes the case carries meaning: letters, or genotypes such as Aa and AA.
        key = pl.when(key.str.len_chars() <= 2).then(key).otherwise(key.str.to_lowercase())
        return text.to_frame().select(key).to_series()

    return by_distinct(text, convert)


def parse_booleans(text: pl.Series) -> pl.Series:
    """0 or 1 for each cell, and null where it is neither."""
    words = category_keys(text).str.to_lowercase()
    return words.replace_strict(_TRUTH | {"0": 0.0, "1": 1.0}, default=None, return_dtype=pl.Float64)


def parse_numbers(text: pl.Series, decimal: str) -> pl.Series:
    """Each cell's value where the decimal mark is a `point` or a `comma`, and null where it has none."""
    values = plain_numbers(text, decimal)
    if values.null_count() == text.null_count():
        return values
    return by_distinct(text, lambda cells: _dressed(cells, decimal, _usual_symbol(text)))


def plain_numbers(text: pl.Series, decimal: str) -> pl.Series:
    """As `parse_numbers`, but quickly, and only for digits, a sign, the decimal mark and an exponent."""
    if decimal == "comma":
        text = text.str.replace_many([",", "."], [".", ","])
    return text.cast(pl.Float64, strict=False)


def _usual_symbol(text: pl.Series) -> str:
    symbols = text.drop_nulls().head(10_000).str.extract(SYMBOL, 0).fill_null("")
    return min(symbols.mode())


def _dressed(text: pl.Series, decimal: str, symbol: str) -> pl.Series:
    """Numbers with thousands marks, an accountant's minus, and the symbol that their column shares."""
    mark, thousands = (r"\.", r"[,' ]") if decimal == "point" else (",", r"[.' ]")
    cell = pl.first().str.normalize("NFKC").str.replace_all("[−–]", "-").str.replace_all("’", "'")
    shares_symbol = cell.str.extract(SYMBOL, 0).fill_null("") == symbol
    cell = cell.str.replace(rf" ?{SYMBOL} ?", "")
    cell = cell.str.replace(r"^\((.+)\)$", "-${1}").str.replace(r"^(.+)-$", "-${1}")
    # Groups of two before the last of three are the Indian way: 12,34,567.
    grouped = cell.str.contains(
        rf"^[+-]?[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}}({mark}\d*)?$"
    )
    cell = pl.when(grouped).then(cell.str.replace_all(thousands, "")).otherwise(cell)
    value = cell.str.replace(mark, ".").cast(pl.Float64, strict=False) / (100 if symbol == "%" else 1)
    return (
        text.to_frame().select(pl.when(shares_symbol & ~cell.str.contains(thousands)).then(value)).to_series()
    )


def shared_unit(text: pl.Series, share: float) -> str:
    """The unit that follows the number in this share of the cells, such as `hp`. A plural's s is dropped."""
    units = text.drop_nulls().str.extract(_UNIT).str.replace(r"(\pL\pL)s$", "${1}")
    unit = min(units.drop_nulls().mode(), default="")
    return unit if (units == unit).sum() >= share * len(units) else ""


def without_unit(text: pl.Series, unit: str) -> pl.Series:
    plural = "s?" * (len(unit) > 1)
    return text.str.replace(rf"(\d) ?{pl.escape_regex(unit)}{plural}$", "${1}") if unit else text


def parse_dates(text: pl.Series, order: str) -> pl.Series:
    """Seconds since 1970 for each cell, read `day_first` or `month_first`, and null where it is no date."""
    return by_distinct(text, lambda cells: _seconds(cells, "%d %m" if order == "day_first" else "%m %d"))


def _seconds(text: pl.Series, day_and_month: str) -> pl.Series:
    cell = pl.first().str.normalize("NFKC").str.replace(_CLOCK, "1970-01-01 ${1}")
    cell = cell.str.replace(rf"{_COMPACT}(\d\d)", "${1}-${2}-${3} ${4}:${5}:${6}")
    cell = cell.str.replace(_COMPACT, "${1}-${2}-${3} ${4}:${5}")
    parts = text.to_frame().select(cell.str.extract_groups(_DATE_AND_TIME)).to_series().struct.unnest()
    parts = parts.with_columns(pl.col("date").str.replace_all(r"[-./, ]+", " ").str.replace(_MONTH, "${1}"))
    layouts = {
        r"\d{4} \d\d? \d\d?": "%Y %m %d",
        r"\d\d? \d\d? \d{4}": f"{day_and_month} %Y",
        r"\d\d? \d\d? \d\d": f"{day_and_month} %y",
        r"\d\d? \pL{3} \d{4}": "%d %b %Y",
        r"\d\d? \pL{3} \d\d": "%d %b %y",
        r"\pL{3} \d\d? \d{4}": "%b %d %Y",
    }
    day = pl.coalesce(
        pl.col("date").str.extract(f"^{shape}$", 0).str.to_date(layout, strict=False)
        for shape, layout in layouts.items()
    )
    hour, minute, second = (
        pl.col(name).cast(pl.Float64, strict=False).fill_null(0) for name in ("hour", "minute", "second")
    )
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    written = parts.select(day.cast(pl.Int64) * DAY + hour * 3_600 + minute * 60 + second).to_series()
    serial = text.str.extract(SERIAL, 0).cast(pl.Float64, strict=False)
    return written.fill_null(((serial - _SERIAL_OF_1970) * DAY).round())
