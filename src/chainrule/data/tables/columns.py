"""What each column holds, and reading the columns a batch at a time, so that no file's text is held whole."""

import re
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from chainrule.data.tables.cells import LONGEST_VALUE, CellReader, Kind, Values, as_text
from chainrule.data.tables.formats import Batch, RawTable
from chainrule.data.tables.parsing import BOOLEAN_PAIRS, SERIAL, category_keys, shared_unit
from chainrule.errors import UserError
from chainrule.memory import require_memory

_BYTES_PER_CELL = 12  # as read, and again as a feature
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])id|^(index|row|#|unnamed: 0))$|[a-z]I[dD]$")
_DATE_NAME = re.compile(r"(?i:(^|[\s_.-])date($|[\s_.-]|time))|[a-z]Date$|_(at|on)$")
# Amounts that are not bare numbers: `<0.5`, `12kg`, `3 rooms`.
_QUALIFIED = r"^[<>≤≥~]=? ?-?\d[\d.,]*$|^-?\d[\d.,]*( ?([mk]?g|[kcm]?m|m?l|lbs?|m?s|h|°\pL?)| [\pL/²³]{1,8})$"
_TIME = r"^\d+:\d\d|^\d{8}T"
_PADDED = r"^\s*0\d"
_MANY_VALUES = 10


def infer_kind(cells: pl.Series, reader: CellReader) -> Kind:
    """A column that is numbers or dates but for a few cells is of that kind, and reading it names them."""
    if _DATE_NAME.search(cells.name) and _are_serials(reader.text(cells, amounts=True).drop_nulls()):
        return "date"
    if cells.dtype.is_numeric():
        return "category" if cells.dtype.is_integer() and _ID_NAME.search(cells.name) else "number"
    if cells.dtype == pl.String and not _ID_NAME.search(cells.name) and not cells.str.contains(_PADDED).any():
        bare = reader.bare_numbers(cells)
        if bare is not None and bare.null_count() < len(bare):
            return "number"
    distinct, counts = as_text(cells).value_counts(name=f"{cells.name} count").get_columns()
    tally = pl.DataFrame([reader.text(distinct, amounts=True), counts]).drop_nulls()
    values, counts = tally.group_by(cells.name).sum().get_columns()
    if values.is_empty():
        return "category"
    if len(values) <= _MANY_VALUES:
        words = set(
            category_keys(reader.text(distinct).drop_nulls().str.head(LONGEST_VALUE)).str.to_lowercase()
        )
        if any(words <= set(pair) for pair in BOOLEAN_PAIRS):
            return "boolean"
    if not values.str.contains(r"(?i)\d|inf").any():
        return "category"

    values = values.str.head(LONGEST_VALUE)
    numbers = next(iter(reader.decimal.readings(values).values())).is_not_null()
    if are_codes(values.filter(numbers)):
        return "category"
    are_many = len(values) > _MANY_VALUES  # `2 years` and `5 years` are categories, and so are a few times
    if are_many and shared_unit(values, 1.0):
        reader.fixes.add("units_and_times")
        return "number"
    is_short_list = len(values) <= min(2 * _MANY_VALUES, counts.sum() / 3)  # 2, 3, 4 and 5more
    if is_short_list and numbers.any() and not numbers.all() and not values.str.starts_with("#").any():
        return "category"
    may_be_amounts = are_many or numbers.sum() > len(values) / 2
    if _nearly_all(numbers | (values.str.contains(_QUALIFIED) & may_be_amounts), counts):
        return "number"
    dates = next(iter(reader.date_order.readings(values).values())).is_not_null()
    if not _nearly_all(dates, counts):
        return "category"
    if (times := values.str.contains(_TIME)).sum() > len(values) / 2:
        if not are_many or not dates.filter(times).all():  # such as durations, which run past 24:00
            return "category"
        reader.fixes.add("units_and_times")
    return "date"


def are_codes(numbers: pl.Series) -> bool:
    """Whether these cells are names made of digits: postcodes such as 02116, or a column called `id`."""
    if numbers.is_empty() or not numbers.str.contains(r"^\d+(\.0)?$").all():
        return False
    widths = numbers.str.len_chars()
    padded_widths = widths.filter(numbers.str.contains(r"^0\d")).unique()
    # One 007 among amounts of other lengths is a slip of the hand.
    is_fixed_width = widths.is_in(padded_widths.implode()).sum() > len(widths) / 2
    return is_fixed_width or bool(_ID_NAME.search(numbers.name))


def _are_serials(text: pl.Series) -> bool:
    return not text.is_empty() and text.str.contains(SERIAL).all()


def _nearly_all(readable: pl.Series, counts: pl.Series) -> bool:
    """`readable` and `counts` have an entry for each distinct value."""
    good, stray = counts.filter(readable), counts.filter(~readable)
    few_cells = good.sum() > stray.sum() and stray.sum() <= max(2, counts.sum() / 10)
    few_words = len(stray) <= 3 and len(good) > _MANY_VALUES  # a formula's error may fill half a column
    return few_cells or few_words


@dataclass(frozen=True)
class Columns:
    values: dict[str, Values]
    kinds: dict[str, Kind]
    written: dict[str, pl.Series]  # the targets' cells
    lines: np.ndarray  # each row's number, as an editor or a spreadsheet shows it


def read_columns(
    table: RawTable, reader: CellReader, wanted: Mapping[str, Kind | None], targets: Collection[str]
) -> Columns:
    """Read the `wanted` columns as the kinds given. None leaves the kind to the column's cells."""
    # Columns that start as numbers are parsed as they pass. Others are kept as text, and judged when whole.
    collected, rows = _collect(table, reader, wanted, keep_text=targets)
    if misjudged := {name: kind for name, kind in wanted.items() if name not in collected}:
        collected |= _collect(table, reader, misjudged, keep_text=misjudged)[0]
    columns = Columns({}, {}, {name: collected[name] for name in targets}, np.asarray(rows))
    for name, given in wanted.items():
        values = collected.pop(name)
        kind = "number" if isinstance(values, np.ndarray) else given or infer_kind(values, reader)
        if isinstance(values, pl.Series):
            key = "data.task=classification" if name in targets else "data.categorical"
            values = reader.read(kind, values, rows, "" if given else f" For categories, set {key}.")
        columns.values[name] = values
        columns.kinds[name] = kind
    return columns


def _collect(
    table: RawTable, reader: CellReader, wanted: Mapping[str, Kind | None], keep_text: Collection[str]
) -> tuple[dict[str, Values], Sequence[int]]:
    """Whole columns and their row numbers. A column that stops being numbers on the way is left out."""
    numbers: dict[str, array[float]] = {}  # an array grows in place, so a column is never held twice
    texts: dict[str, list[pl.Series]] = {}
    rows = array("q")
    floats = {
        name
        for name, kind in wanted.items()
        if kind == "number" or not (kind or _ID_NAME.search(name) or _DATE_NAME.search(name))
    }
    for batch in named_batches(table, reader, list(wanted), floats - set(keep_text)):
        expected = max(len(rows), table.expected_rows)
        require_memory(
            expected * len(wanted) * _BYTES_PER_CELL,
            f"{table.name}, with some {expected:,} rows of {len(wanted):,} columns,",
            "Use part of its rows, or list columns in data.ignore.",
        )
        for name, cells in zip(wanted, batch.columns, strict=True):
            if not rows and name not in keep_text and (wanted[name] or infer_kind(cells, reader)) == "number":
                numbers[name] = array("d")
            elif not rows or name in texts:
                text = as_text(cells)
                texts.setdefault(name, []).append(text if name in keep_text else text.cast(pl.Categorical))
            if name in numbers:
                parsed = _numbers(cells, batch.rows, reader, may_be_codes=not wanted[name])
                if parsed is None:
                    del numbers[name]
                else:
                    numbers[name].frombytes(parsed.data.cast("B"))
        rows.extend(batch.rows)
    columns = {name: pl.concat(pieces, rechunk=True) for name, pieces in texts.items()}
    return columns | {name: np.asarray(values) for name, values in numbers.items()}, rows


def _numbers(
    cells: pl.Series, rows: Sequence[int], reader: CellReader, may_be_codes: bool
) -> np.ndarray | None:
    try:
        numbers = reader.read("number", cells, rows)
    except UserError:  # the whole column will show whether the cell is at fault, or the guess
        return None
    is_whole = may_be_codes and cells.dtype == pl.String and not np.any(numbers > np.floor(numbers))
    is_padded = is_whole and cells.str.contains(_PADDED).any()
    return None if is_padded and are_codes(reader.text(cells, amounts=True).drop_nulls()) else numbers


def named_batches(
    table: RawTable,
    reader: CellReader,
    names: Sequence[str],
    floats: Collection[str],
    keep: Sequence[str] = (),
) -> Iterator[Batch]:
    """These columns under these names, then those to `keep`. The `floats` need not come as text."""
    kept = table.locate(keep, "Check --keep.")
    places = dict(zip(names, table.locate(names, "It needs the columns of the training data."), strict=True))
    candidates = {name: place for name, place in places.items() if name in floats and place not in kept}
    batch = None
    for batch in table.batches(lambda sample: reader.float_columns(sample, candidates)):
        for place in table.uncomputed.keys() & {*places.values(), *kept} if table.uncomputed else ():
            raise UserError(
                f"Column {table.header[place]} of {table.name} has a formula with no stored value in row "
                f"{table.uncomputed[place]}. Open the file in a spreadsheet program and save it again."
            )
        reader.survey(batch)
        named = [batch.columns[place].alias(name) for name, place in places.items()]
        yield Batch([*named, *(batch.columns[place] for place in kept)], batch.rows)
    if batch is None:
        raise UserError(f"{table.name} has a header but no rows. Add rows below it.")
