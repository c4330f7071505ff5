"""Opening any table, on disk or in memory, as a grid."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.locations import intact
from chainrule.data.tables.delimited import open_delimited
from chainrule.data.tables.grid import Batch, Grid, batch_rows, column_names
from chainrule.errors import UserError

_NOT_TABLES = {
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".json",
    ".jsonl",
    ".zip",
    ".npz",
    ".npy",
    ".pkl",
    ".feather",
}


def open_table(path: Path, form: TableFormat, wanted: Sequence[str]) -> Grid:
    """`wanted` holds names or patterns of columns, by which the header is told from titles above it."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in _NOT_TABLES:
        raise UserError(f"{path} cannot be read as a table. Give a CSV, TSV, Parquet or xlsx file.")
    if suffix in (".parquet", ".pq"):
        return _open_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        from chainrule.data.tables.workbook import open_workbook

        return open_workbook(path, form, wanted)
    return open_delimited(path, form, wanted)


def grid_of(rows: Any) -> Grid:
    """A polars or pandas DataFrame, or whatever makes one: a list of dicts, or a dict of columns."""
    if isinstance(rows, pl.DataFrame):
        names, columns = rows.columns, rows.get_columns()
    else:
        import pandas as pd

        frame = pd.DataFrame(rows)
        names, columns = list(frame.columns), [_from_pandas(column) for _, column in frame.items()]
    height = len(columns[0]) if columns else 0

    def batches() -> Iterator[Batch]:
        for start, step in _slices(height, len(columns)):
            yield _typed_batch([column.slice(start, step) for column in columns], start)

    return Grid("the input", column_names(names), batches, height)


def columns_of(rows: Any) -> dict[str, pl.Series]:
    """Of a polars or pandas DataFrame, or whatever makes one: a list of dicts, or a dict of columns."""
    if isinstance(rows, pl.DataFrame):
        names, columns = rows.columns, rows.get_columns()
    else:
        import pandas as pd

        frame = pd.DataFrame(rows)
        names, columns = list(frame.columns), [_from_pandas(column) for _, column in frame.items()]
    names = column_names(names)
    if len(set(names)) < len(names):
        raise UserError(f"Two columns of the input are called {max(names, key=names.count)}. Rename one.")
    return dict(zip(names, columns, strict=True))


def _open_parquet(path: Path) -> Grid:
    with intact(path, pl.exceptions.PolarsError):
        scan = pl.scan_parquet(path.resolve(), glob=False)
        names, height = scan.collect_schema().names(), scan.select(pl.len()).collect().item()

    def batches() -> Iterator[Batch]:
        with intact(path, pl.exceptions.PolarsError):
            # A slice decodes every row group that it touches, so these are far larger than batches of text.
            for start, step in _slices(height, len(names) // 16 + 1):
                yield _typed_batch(scan.slice(start, step).collect().get_columns(), start)

    return Grid(str(path), column_names(names), batches, height)


def _slices(height: int, width: int) -> Iterator[tuple[int, int]]:
    step = batch_rows(max(width, 1))
    return ((start, step) for start in range(0, height, step))


def _typed_batch(columns: list[pl.Series], start: int) -> Batch:
    return Batch(columns, range(start + 1, start + len(columns[0]) + 1))


def _from_pandas(column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    cells = zip(column, column.isna(), strict=True)
    return pl.Series([None if absent else str(cell) for cell, absent in cells], dtype=pl.String)
