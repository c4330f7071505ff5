"""What each column holds, and reading the columns a batch at a time, so that no file's text is held whole."""

import re
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.tables.cells import CellReader, Kind, Values, as_text
from chainrule.data.tables.encoding import TableFeatures, UnseenValues
from chainrule.data.tables.formats import Batch, RawTable, frame_table, open_table
from chainrule.data.tables.parsing import BOOLEAN_PAIRS, SERIAL, category_keys
from chainrule.errors import UserError
from chainrule.memory import require_memory
from chainrule.phrases import counted, listed

_BYTES_PER_CELL = 12  # as read, and again as a feature
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])id|^(index|row|#|unnamed: 0))$|[a-z]I[dD]$")
_DATE_NAME = re.compile(r"(?i:(^|[\s_.-])date($|[\s_.-]|time))|[a-z]Date$|_(at|on)$")
# Amounts that are not bare numbers: `<0.5`, `12kg`, `3 rooms`.
_QUALIFIED = r"^[<>≤≥~]=? ?-?\d[\d.,]*$|^-?\d[\d.,]*( ?([mk]?g|[kcm]?m|m?l|lbs?|m?s|h|°\pL?)| [\pL/²³]{1,8})$"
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
        words = set(category_keys(reader.text(distinct).drop_nulls()).str.to_lowercase())
        if any(words <= set(pair) for pair in BOOLEAN_PAIRS):
            return "boolean"
    if not values.str.contains(r"(?i)\d|inf").any():
        return "category"

    numbers = next(iter(reader.decimal.readings(values).values())).is_not_null()
    if are_codes(values.filter(numbers)):
        return "category"
    may_be_amounts = len(values) > _MANY_VALUES or numbers.sum() > len(values) / 2  # not `2 years`, `5 years`
    amounts = numbers | (values.str.contains(_QUALIFIED) & may_be_amounts)
    if _nearly_all(amounts, counts):
        return "number"
    dates = next(iter(reader.date_order.readings(values).values())).is_not_null()
    return "date" if _nearly_all(dates, counts) else "category"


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


def read_columns(
    table: RawTable, reader: CellReader, wanted: Mapping[str, Kind | None], targets: Collection[str]
) -> Columns:
    """Read the `wanted` columns as the kinds given. None leaves the kind to the column's cells."""
    # Columns that start as numbers are parsed as they pass. Others are kept as text, and judged when whole.
    collected, rows = _collect(table, reader, wanted, keep_text=targets)
    if misjudged := {name: kind for name, kind in wanted.items() if name not in collected}:
        collected |= _collect(table, reader, misjudged, keep_text=misjudged)[0]
    columns = Columns({}, {}, {name: collected[name] for name in targets})
    for name, given in wanted.items():
        values = collected.pop(name)
        kind = "number" if isinstance(values, np.ndarray) else given or infer_kind(values, reader)
        if isinstance(values, pl.Series):
            key = "data.task=classification" if name in targets else "data.categorical"
            values = reader.read(kind, values, rows, "" if given else f" For categories, set {key}.")
        columns.values[name] = values.cast(pl.Categorical) if kind == "category" else values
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
    for batch in _named_batches(table, reader, list(wanted), floats - set(keep_text)):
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


def encoded_batches(
    rows: Any, features: Sequence[TableFeatures], form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[list[np.ndarray], dict]]:
    """New rows, whose columns are matched by name. `notes` gets what the first run had not seen."""
    kinds = dict.fromkeys((column.name, column.kind) for each in features for column in each.columns)
    names = list(dict.fromkeys(name for name, _ in kinds))
    table = open_table(rows, form, names) if isinstance(rows, Path) else _in_memory(rows, names)
    reader, unseen = CellReader(table, form, features[0].dialect), UnseenValues()
    floats = set(names) - {name for name, kind in kinds if kind != "number"}
    for batch in _named_batches(table, reader, names, floats, keep):
        cells = dict(zip(names, batch.columns, strict=False))
        read = {(name, kind): reader.read(kind, cells[name], batch.rows) for name, kind in kinds}
        for column in features[0].columns:
            unseen.add(column, read[column.name, column.kind])
        raws = [{column.name: read[column.name, column.kind] for column in each.columns} for each in features]
        yield [each.transform(raw) for each, raw in zip(features, raws, strict=True)], _kept(batch, keep)
    notes += [*_skipped_note(table), *reader.notes, *unseen.notes()]


def number_batches(
    rows: Any, form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[np.ndarray, dict]]:
    """A table's columns in their order, but for those to keep: new rows for a model trained on arrays."""
    table = open_table(rows, form, keep) if isinstance(rows, Path) else frame_table(rows)
    if isinstance(rows, Path) and pl.Series(table.header).cast(pl.Float64, strict=False).null_count() == 0:
        raise UserError(f"The first row of {table.name} is numbers. Put a row of column names above it.")
    kept, reader = table.locate(keep, "Check --keep."), CellReader(table, form)
    names = [name for place, name in enumerate(table.header) if place not in kept]
    for batch in _named_batches(table, reader, names, set(names), keep):
        values = np.array(
            [reader.read("number", cells, batch.rows) for cells in batch.columns[: len(names)]]
        ).T
        for row, place in np.argwhere(np.isnan(values))[:1]:
            raise UserError(
                f"Column {names[place]} of {table.name} has no value in row {batch.rows[row]}. Fill it in."
            )
        yield values, _kept(batch, keep)
    notes += _skipped_note(table)


def _named_batches(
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
        reader.survey(batch)
        named = [batch.columns[place].alias(name) for name, place in places.items()]
        yield Batch([*named, *(batch.columns[place] for place in kept)], batch.rows)
    if batch is None:
        raise UserError(f"{table.name} has a header but no rows. Add rows below it.")


def _kept(batch: Batch, keep: Sequence[str]) -> dict[str, list[str | None]]:
    return {name: as_text(batch.columns[place]).to_list() for place, name in enumerate(keep, -len(keep))}


def _skipped_note(table: RawTable) -> list[str]:
    """Whoever lays the predictions beside the input needs to know that the later ones have moved up."""
    rows = sorted(table.skipped)
    note = f"No prediction for {counted(len(rows), 'row')} without values in {table.name}"
    return [f"{note}: row {listed(rows, 5)}"] * bool(rows)


def _in_memory(rows: Any, names: list[str]) -> RawTable:
    if isinstance(rows, dict) and all(np.ndim(value) == 0 for value in rows.values()):
        return frame_table([rows])
    if hasattr(rows, "to_dict") and np.ndim(rows) == 1:  # one row of a pandas DataFrame
        return frame_table([rows.to_dict()])
    if isinstance(rows, np.ndarray | list | tuple) and np.ndim(rows) == 2:
        if len(rows[0]) != len(names):
            raise UserError(
                f"Rows without names need these {counted(len(names), 'value')}: {listed(names, 20)}."
            )
        return frame_table(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))
    return frame_table(rows)
