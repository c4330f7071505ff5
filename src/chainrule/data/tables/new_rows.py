"""New rows in a table, for a trained model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.outliers import FarValues
from chainrule.data.tables.cells import CellReader, Kind, Values, as_text
from chainrule.data.tables.columns import named_batches
from chainrule.data.tables.encoding import Column, TableFeatures, UnseenValues
from chainrule.data.tables.formats import Batch, RawTable, frame_table, open_table
from chainrule.errors import UserError
from chainrule.phrases import counted, listed


def read_batches(
    rows: Any,
    features: Sequence[TableFeatures],
    form: TableFormat,
    extra: Mapping[str, Kind],
    keep: Sequence[str],
    notes: list[str],
) -> Iterator[tuple[dict[tuple[str, Kind], Values], Batch]]:
    """The values of the runs' columns and of the `extra` ones, by name and kind. Columns are matched by name.

    The batch ends with the columns to `keep`. At the end, `notes` gets what the first run had not seen.
    """
    inputs = [(column.name, column.kind) for each in features for column in each.columns]
    kinds = dict.fromkeys([*inputs, *extra.items()])
    names, dialect = list(dict.fromkeys(name for name, _ in kinds)), features[0].dialect
    table = _opened(rows, form, names, dialect) if isinstance(rows, Path) else _in_memory(rows, names)
    reader, unseen, far = CellReader(table, form, dialect), UnseenValues(), FarValues()
    floats = set(names) - {name for name, kind in kinds if kind != "number"}
    for batch in named_batches(table, reader, names, floats, keep):
        cells = dict(zip(names, batch.columns, strict=False))
        read = {(name, kind): reader.read(kind, cells[name], batch.rows) for name, kind in kinds}
        for column in features[0].columns:
            unseen.add(column, read[column.name, column.kind])
            column.count_far(read[column.name, column.kind], batch.place, far)
        yield read, batch
    notes += [*_skipped_note(table), *reader.notes, *unseen.notes(), *far.notes()]


def encoded_batches(
    rows: Any, features: Sequence[TableFeatures], form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[list[np.ndarray], dict]]:
    for read, batch in read_batches(rows, features, form, {}, keep, notes):
        yield transform_together(features, read), _kept(batch, keep)


def transform_together(
    features: Sequence[TableFeatures], read: Mapping[tuple[str, Kind], Values]
) -> list[np.ndarray]:
    """Each one's `transform`. Folds differ in a few rare categories, so a column's cells are matched once."""
    known = defaultdict(set)
    for each in features:
        for column in each.columns:
            if column.kind == "category" and not column.means:
                known[column.name].update(column.categories)
    flags = {}
    for name, categories in known.items():
        whole = Column(name, "category", flags_missing=True, categories=sorted(categories))
        flags[name] = dict(zip(whole.feature_names(), whole.encode(read[name, "category"]), strict=True))

    def encoded(column: Column) -> list[np.ndarray]:
        if column.kind == "category" and not column.means:
            return [flags[column.name][feature] for feature in column.feature_names()]
        return column.encode(read[column.name, column.kind])

    return [
        np.array([feature for column in each.columns for feature in encoded(column)], np.float32).T
        for each in features
    ]


def number_batches(
    rows: Any, form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[np.ndarray, dict]]:
    """A table's columns in their order, but for those to keep: new rows for a model trained on arrays."""
    table = open_table(rows, form, keep) if isinstance(rows, Path) else frame_table(rows)
    has_header = isinstance(rows, Path) and form.header_row != 0
    if has_header and pl.Series(table.header).cast(pl.Float64, strict=False).null_count() == 0:
        raise UserError(
            f"The first row of {table.name} is numbers. Put column names above it, or set data.header_row=0."
        )
    kept, reader = table.locate(keep, "Check --keep."), CellReader(table, form)
    names = [name for place, name in enumerate(table.header) if place not in kept]
    for batch in named_batches(table, reader, names, set(names), keep):
        values = np.array(
            [reader.read("number", cells, batch.rows) for cells in batch.columns[: len(names)]]
        ).T
        for row, place in np.argwhere(np.isnan(values))[:1]:
            raise UserError(
                f"Column {names[place]} of {table.name} has no value in row {batch.rows[row]}. Fill it in."
            )
        yield values, _kept(batch, keep)
    notes += _skipped_note(table)


def _kept(batch: Batch, keep: Sequence[str]) -> dict[str, list[str | None]]:
    return {name: as_text(batch.columns[place]).to_list() for place, name in enumerate(keep, -len(keep))}


def _skipped_note(table: RawTable) -> list[str]:
    """Whoever lays the predictions beside the input needs to know that the later ones have moved up."""
    rows = sorted(table.skipped)
    note = f"No prediction for {counted(len(rows), 'row')} without values in {table.name}"
    return [f"{note}: row {listed(rows, 5)}"] * bool(rows)


def _opened(path: Path, form: TableFormat, names: list[str], dialect: dict[str, Any]) -> RawTable:
    """If the training file had no header, this has none either, and may lack the targets' columns."""
    if not (inputs := dialect.get("unnamed_inputs")) or form.header_row:
        return open_table(path, form, names)
    table = open_table(path, form.model_copy(update={"header_row": 0}), names)
    return replace(table, header=inputs) if len(table.header) == len(inputs) else table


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
