"""New rows for a model that was trained on a table."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.chunk import Chunk, is_path
from chainrule.data.features import Features
from chainrule.data.locations import existing
from chainrule.data.tables.cells import CellReader, as_text
from chainrule.data.tables.columns import named_batches
from chainrule.data.tables.encoding import TableFeatures
from chainrule.data.tables.formats import grid_of, open_table
from chainrule.data.tables.grid import Batch, Grid
from chainrule.data.tables.surprises import Surprises
from chainrule.errors import UserError
from chainrule.phrases import counted, listed


def table_chunks(
    rows: Any, preparations: Sequence[TableFeatures], form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[Chunk]:
    """Columns are matched by name. At the end, `notes` gets what the first preparation had not seen."""
    names = list(dict.fromkeys(column.name for features in preparations for column in features.columns))
    grid = open_table(existing(rows), form, names) if is_path(rows) else _in_memory(rows, names)
    kept = grid.locate(keep, "Check --keep.")
    reader = CellReader(grid, form, preparations[0].habits)
    tally = Surprises()
    for batch in named_batches(grid, reader, names, kept):
        cells = dict(zip(names, batch.columns, strict=False))
        carried = zip(keep, batch.columns[len(names) :], strict=True)
        read = {
            (name, kind): reader.read(kind, cells[name], batch.rows)
            for name, kind in {(c.name, c.kind): None for features in preparations for c in features.columns}
        }
        for column in preparations[0].columns:
            tally.add(column, read[column.name, column.kind])
        yield Chunk(partial(_frame, read), {name: as_text(column).to_list() for name, column in carried})
    notes += [*_skipped_note(grid), *reader.notes, *tally.notes()]


def number_chunks(
    rows: Any, form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[np.ndarray, dict]]:
    """A table's columns in their order, but for those to keep: the input of a model trained on arrays."""
    grid = open_table(existing(rows), form, keep) if is_path(rows) else grid_of(rows)
    if is_path(rows) and pl.Series(grid.header).cast(pl.Float64, strict=False).null_count() == 0:
        raise UserError(f"The first row of {grid.name} is numbers. Put a row of column names above it.")
    kept = grid.locate(keep, "Check --keep.")
    reader = CellReader(grid, form)
    for batch in named_batches(grid, reader, grid.header):
        columns = [_complete(grid, reader, batch, i) for i in range(len(grid.header)) if i not in kept]
        carried = {name: as_text(batch.columns[i]).to_list() for name, i in zip(keep, kept, strict=True)}
        yield pl.DataFrame(columns).to_numpy(), carried
    notes += _skipped_note(grid)


def _skipped_note(grid: Grid) -> list[str]:
    """Whoever lays the predictions beside the input needs to know that the later ones have moved up."""
    rows = sorted(grid.skipped)
    note = f"No prediction for {counted(len(rows), 'row')} without values in {grid.name}"
    return [f"{note}: row {listed(rows, 5)}"] * bool(rows)


def _complete(grid: Grid, reader: CellReader, batch: Batch, place: int) -> pl.Series:
    values = reader.read("number", batch.columns[place], batch.rows)
    if values.has_nulls():
        row = batch.rows[values.is_null().arg_true()[0]]
        raise UserError(f"Column {values.name} of {grid.name} has no value in row {row}. Fill it in.")
    return values


def _in_memory(rows: Any, names: list[str]) -> Grid:
    if isinstance(rows, dict) and all(np.ndim(value) == 0 for value in rows.values()):
        return grid_of([rows])
    if hasattr(rows, "to_dict") and np.ndim(rows) == 1:  # one row of a pandas DataFrame
        return grid_of([rows.to_dict()])
    if isinstance(rows, np.ndarray | list | tuple) and np.ndim(rows) == 2:
        if len(rows[0]) != len(names):
            raise UserError(
                f"Rows without names need these {counted(len(names), 'value')}: {listed(names, 20)}."
            )
        return grid_of(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))
    return grid_of(rows)


def _frame(read: dict[tuple[str, Any], pl.Series], features: Features) -> pl.DataFrame:
    assert isinstance(features, TableFeatures)
    return pl.DataFrame([read[column.name, column.kind] for column in features.columns])
