"""Reading one file's cells as values. A cell that is unreadable or ambiguous is refused, with its row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.outliers import LARGEST
from chainrule.data.tables.delimited import SAMPLE_CELLS
from chainrule.data.tables.formats import HEAD_ROWS, Batch, RawTable
from chainrule.data.tables.parsing import (
    SYMBOL,
    by_distinct,
    parse_booleans,
    parse_dates,
    parse_numbers,
    plain_numbers,
    shared_unit,
    without_unit,
)
from chainrule.errors import UserError

Kind = Literal["number", "boolean", "date", "category"]
Values = Any  # of one column: a category's text as a Series, else an array of floats with NaN for no value

_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?"}
# These may be categories, but among numbers and dates they can only mean that there is none.
_NO_AMOUNT = ["none", "-", "--", "–", "—", "."]
LONGEST_VALUE = 100  # a longer cell is no number or date, and is not worth parsing as one


@dataclass
class Convention:
    """One of two ways of writing, which the file has to show or the user to name."""

    key: str
    options: tuple[str, str]
    parse: Callable[[pl.Series, str], pl.Series]
    chosen: str | None
    by_column: dict[str, str] = field(default_factory=dict)  # a column keeps to one, from batch to batch

    def learn(self, sample: pl.Series) -> None:
        """Choose the option that alone can read some cells, unless the other alone can read others."""
        first, second = (self.parse(sample, option).is_not_null() for option in self.options)
        shown = (first & ~second).any(), (second & ~first).any()
        if shown[0] != shown[1]:
            self.chosen = self.options[shown[1]]

    def readings(self, text: pl.Series) -> dict[str, pl.Series]:
        """The best reading of a column, or both where they read equally many cells but differently."""
        if settled := self.by_column.get(text.name):
            return {settled: self.parse(text, settled)}
        readings = {}
        for option in sorted(self.options, key=lambda option: option != self.chosen):
            readings[option] = self.parse(text, option)
            if option == self.chosen and readings[option].null_count() == text.null_count():
                return readings
        fewest = min(values.null_count() for values in readings.values())
        return {option: values for option, values in readings.items() if values.null_count() == fewest}


class CellReader:
    def __init__(self, table: RawTable, form: TableFormat, dialect: Mapping[str, Any] | None = None) -> None:
        """`dialect` is that of the training file. It decides what a file of its kind leaves open."""
        self._table = table
        self._in_percent: dict[str, bool] = dict((dialect or {}).get("in_percent", {}))
        self.units: dict[str, str] = dict((dialect or {}).get("units", {}))
        self.fixes: set[str] = set()  # as in `Findings`
        self._remarks: dict[str, str] = {}
        dialect = dialect if dialect and table.separator in (None, dialect["separator"]) else {}
        self.decimal = Convention("decimal", ("point", "comma"), parse_numbers, dialect.get("decimal"))
        self.date_order = Convention(
            "date_order", ("day_first", "month_first"), parse_dates, dialect.get("date_order")
        )
        self._open = []
        for convention in (self.decimal, self.date_order):
            if (named := getattr(form, convention.key)) == "auto":
                self._open.append(convention)
            else:
                convention.chosen = named
        self._missing, self._missing_amounts = missing_words(form), missing_words(form, amounts=True)
        numbers = pl.Series(self._missing, dtype=pl.String).cast(pl.Float64, strict=False)
        self._missing_numbers = numbers.drop_nulls().drop_nans().to_numpy()

    @property
    def dialect(self) -> dict[str, Any]:
        choices = {convention.key: convention.chosen for convention in (self.decimal, self.date_order)}
        columns = {"in_percent": dict(self._in_percent), "units": dict(self.units)}
        return {"separator": self._table.separator, **choices, **columns}

    @property
    def notes(self) -> list[str]:
        return [*self._table.notes, *self._remarks.values()]

    def survey(self, batch: Batch) -> None:
        """Learn the file's conventions from its first rows, in which one column may settle another."""
        if not self._open:
            return
        rows = max(10, SAMPLE_CELLS // len(batch.columns))
        if columns := [column.head(rows) for column in batch.columns if column.dtype == pl.String]:
            cells = pl.concat(columns)
            is_bare = cells.cast(pl.Float64, strict=False).is_not_null()
            # All that bare numbers can show is a point that marks no thousands, and one of them shows it.
            points = cells.filter(
                is_bare & cells.str.contains(r"^[+-]?(0|\d{4,})\.|^[^.]*\.(\d?\d?|\d{4,})$")
            )
            sample = pl.concat(
                [cells.filter(~is_bare & (cells.str.len_bytes() <= LONGEST_VALUE)).unique(), points.head(1)]
            )
            while self._open:
                self._open.pop().learn(sample.str.strip_chars().str.replace(rf" ?{SYMBOL} ?", ""))

    def float_columns(self, sample: Batch, places: Mapping[str, int]) -> dict[int, str]:
        """Those of these columns whose text says no more than their floats, and their words for no value."""
        self.survey(sample)
        places = {name: place for name, place in places.items() if not self._in_percent.get(name)}
        decimal = self.decimal.chosen
        if not places or decimal == "comma" or (decimal is None and self._table.separator == ";"):
            return {}
        cells = (
            pl.concat([sample.columns[place].head(HEAD_ROWS) for place in places.values()])
            .str.strip_chars_start()
            .fill_null("")
        )
        is_number, is_padded, is_long, widths = (
            values.to_numpy().reshape(len(places), -1)
            for values in (
                cells.cast(pl.Float64, strict=False).is_not_null(),
                cells.str.contains(r"^0\d"),
                cells.str.contains(r"^\d\d+(\.0)?$"),
                cells.str.len_bytes(),
            )
        )
        # Whole numbers of one width may be codes, whose leading zeros show further down.
        widest = (widths * is_number).max(axis=1, keepdims=True)
        may_be_codes = is_padded.any(axis=1) | (~is_number | (is_long & (widths == widest))).all(axis=1)
        floats = {}
        for (name, place), numbers, is_text in zip(places.items(), is_number, may_be_codes, strict=True):
            if is_text:
                continue
            gaps: Any = [] if numbers.all() else sample.columns[place].gather(np.flatnonzero(~numbers))
            word, *others = set(gaps) - {None, ""} or {""}
            if not others and (not word or word.strip().lower() in self._missing):
                floats[place] = word
                if decimal:
                    self.decimal.by_column[name] = decimal
        return floats

    def text(self, cells: pl.Series, amounts: bool = False) -> pl.Series:
        """The cells without the spaces around them, and null for those that mean a missing value."""
        missing, cell = self._missing_amounts if amounts else self._missing, pl.first().str.strip_chars()

        def tidied(text: pl.Series) -> pl.Series:
            return (
                text.to_frame()
                .select(pl.when(~cell.str.to_lowercase().is_in(missing)).then(cell))
                .to_series()
            )

        return by_distinct(cells, tidied) if cells.dtype == pl.Categorical else tidied(as_text(cells))

    def read(self, kind: Kind, cells: pl.Series, rows: Sequence[int], way_out: str = "") -> Values:
        """`cells` is named for its column."""
        if kind == "category":
            return self.text(as_text(cells).cast(pl.Categorical)).cast(pl.Categorical)
        parsed = self.bare_numbers(cells) if kind == "number" else None
        has_percent = False
        if parsed is None:
            text = self.text(cells, amounts=True)
            if kind == "number":
                # A column keeps the unit that it first came with, or its lack of one.
                if cells.name not in self._in_percent and (unit := shared_unit(text, 0.6)):
                    self.units.setdefault(cells.name, unit)
                text = without_unit(text, self.units.get(cells.name, ""))
            if kind == "boolean":
                parsed = parse_booleans(text)
            else:
                parsed = self._settled(self.decimal if kind == "number" else self.date_order, text, rows)
            if parsed.null_count() > text.null_count():
                stray = parsed.is_null() & text.is_not_null()
                unit = f" of {self.units[cells.name]}" if cells.name in self.units else ""
                raise UserError(
                    f"{self._place(text, stray, rows)}, which is not a {kind}{unit} like the rest"
                    f"{f' ({stray.sum():,} such cells)' if stray.sum() > 1 else ''}. "
                    f"Mend or empty it, or list it in data.missing.{way_out}"
                )
            has_percent = kind == "number" and text.str.contains("[%％]").any()
        values = parsed.to_numpy()
        if kind == "number" and len(self._missing_numbers):
            values = np.where(np.isin(values, self._missing_numbers), np.nan, values)
        if (infinite := np.abs(values) > LARGEST).any():
            raise UserError(
                f"{self._place(cells, infinite, rows)}, which is infinite or too large. "
                "Mend or empty it, or list it in data.missing."
            )
        if kind == "number" and parsed.null_count() < len(parsed):
            self._check_percent(cells, values, rows, has_percent)
        return values

    def bare_numbers(self, cells: pl.Series) -> pl.Series | None:
        """The values, if they need no tidying: most columns of most files."""
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            return cells.cast(pl.Float64)
        if cells.dtype != pl.String:
            return None
        decimal = self.decimal.by_column.get(cells.name) or self.decimal.chosen
        values = (
            plain_numbers(cells, decimal) if decimal else cells.cast(pl.Int64, strict=False).cast(pl.Float64)
        )
        gaps = cells.filter(values.is_null()).unique().drop_nulls() if values.has_nulls() else ()
        if not all(gap.strip().lower() in self._missing for gap in gaps):
            return None
        if decimal:
            self.decimal.by_column[cells.name] = decimal
        return values

    def _check_percent(self, cells: pl.Series, values: np.ndarray, rows: Sequence[int], found: bool) -> None:
        """`5%` is 0.05 and `5` is 5, so a column that drops or gains the sign may be out by a hundred."""
        if self._in_percent.setdefault(cells.name, found) == found:
            return
        if not found and (large := np.abs(values) > 1).any():
            raise UserError(
                f"{self._place(cells, large, rows)}, where the training rows have percentages. "
                "Write the % sign, as in 5%."
            )
        self._remarks[cells.name] = (
            f"{cells.name} has {'a' if found else 'no'} % sign in {self._table.name}, "
            "unlike in training: 5% and 0.05 are taken to be the same"
        )

    def _settled(self, convention: Convention, text: pl.Series, rows: Sequence[int]) -> pl.Series:
        (option, values), *rivals = convention.readings(text).items()
        if rivals and convention.chosen is None:
            differs = values != rivals[0][1]
            if not differs.any():
                return values
            # 1.234 is a plain number, except in the semicolon files of countries that write 1.234,5.
            is_plain = self._table.separator != ";" and not text.str.contains(",", literal=True).any()
            if not (convention is self.decimal and is_plain):
                keys = " or ".join(f"data.{convention.key}={option}" for option in convention.options)
                raise UserError(
                    f"{self._place(text, differs, rows)}, which can be read in two ways. Set {keys}."
                )
        elif convention.chosen is None:
            convention.chosen = option
        convention.by_column[text.name] = option
        return values

    def _place(self, cells: pl.Series, faulty: Any, rows: Sequence[int]) -> str:
        index = pl.Series(faulty).arg_true()[0]
        return (
            f"Column {cells.name} of {self._table.name} has {str(cells[index])[:40]!r} in row {rows[index]}"
        )


def missing_words(form: TableFormat, amounts: bool = False) -> list[str]:
    """The cells that mean no value, stripped and in lower case."""
    added, removed = ({word.strip().lower() for word in words} for words in (form.missing, form.not_missing))
    return sorted((_MISSING | added | set(_NO_AMOUNT * amounts)) - removed)


def as_text(cells: pl.Series) -> pl.Series:
    try:
        return cells.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise UserError(
            f"Column {cells.name} holds {cells.dtype}, not single values. List it in data.ignore."
        ) from None
