"""Any table, on disk or in memory, as batches of cells under a header."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.files import intact
from chainrule.errors import UserError, did_you_mean
from chainrule.phrases import listed

HEAD_ROWS = 200  # the header is looked for this far down
_NOT_TABLES = {"xls", "xlsb", "ods", "numbers", "json", "jsonl", "zip", "npz", "npy", "pkl", "feather"}


@dataclass(frozen=True)
class Batch:
    columns: list[pl.Series]  # in the header's order: text, or the types that the format stores
    rows: Sequence[int]  # as an editor or a spreadsheet numbers them

    def place(self, index: int) -> str:
        return f"row {self.rows[index]}"


# A text file's first rows -> the places of its columns of bare numbers, each with its word for no value
FindFloats = Callable[[Batch], dict[int, str]]


@dataclass(frozen=True)
class RawTable:
    name: str  # for messages
    header: list[str]
    batches: Callable[[FindFloats], Iterator[Batch]]  # from the top, without the empty rows
    expected_rows: int  # estimated from the file's size, or 0
    separator: str | None = None
    titles: int = 0  # rows above the header that are not empty
    skipped: set[int] = field(default_factory=set)  # the rows that `batches` has left out so far
    notes: list[str] = field(default_factory=list)
    uncomputed: dict[int, int] = field(default_factory=dict)  # by column, a row whose formula has no value

    def locate(self, names: Sequence[str], way_out: str) -> list[int]:
        """The place of each of these columns. `way_out` ends the message about absent ones."""
        header = Names(self.header)
        found = [header.find(name) for name in names]
        # `x` must not stand in for `X` where both are asked for.
        taken = set(names) & set(self.header)
        absent = [
            name
            for name, places in zip(names, found, strict=True)
            if not places or (name not in taken and self.header[places[0]] in taken)
        ]
        if absent:
            spare = [name for name in self.header if name not in taken]
            hint = did_you_mean(absent[0], spare) if spare else ""
            hint = f"{hint} " if hint.endswith("?") else ""
            raise UserError(f"{self.name} has no column {listed(absent)}. {hint}{way_out}")
        for name, places in zip(names, found, strict=True):
            if len(places) > 1:
                numbers = " and ".join(str(place + 1) for place in places)
                raise UserError(f"Columns {numbers} of {self.name} are both called {name}. Rename one.")
        return [places[0] for places in found]


class Names:
    """A header. The exact name wins; failing that, letter case, spaces and underscores do not count."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._exact = names, _places(names)

    @cached_property
    def _loose(self) -> dict[str, list[int]]:
        return _places(map(_loosely, self._names))

    def find(self, name: str) -> list[int]:
        return self._exact.get(name) or self._loose.get(_loosely(name), [])

    def match(self, pattern: str) -> list[int]:
        """As `find`, but * stands for any text."""
        if (found := self.find(pattern)) or "*" not in pattern:
            return found
        glob = re.sub(r"[\[?]", r"[\g<0>]", _loosely(pattern))
        return sorted(
            index for key, indices in self._loose.items() if fnmatchcase(key, glob) for index in indices
        )


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def _places(names: Iterable[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        places.setdefault(name, []).append(index)
    return places


def open_table(path: Path, form: TableFormat, wanted: Sequence[str]) -> RawTable:
    """`wanted` holds names or patterns of columns, by which the header is told from titles above it."""

    suffix = path.suffix[1:].lower()
    if path.is_dir() or suffix in _NOT_TABLES:
        raise UserError(f"{path} cannot be read as a table. Give a CSV, TSV, Parquet or xlsx file.")
    if suffix in ("parquet", "pq"):
        return _open_parquet(path)
    if suffix in ("xlsx", "xlsm"):
        from chainrule.data.tables.workbook import open_workbook

        return open_workbook(path, form, wanted)
    from chainrule.data.tables.delimited import open_delimited

    return open_delimited(path, form, wanted)


def frame_table(rows: Any) -> RawTable:
    columns = columns_of(rows)
    height, step = len(columns[0]) if columns else 0, batch_rows(len(columns) or 1)

    def batches(_: FindFloats) -> Iterator[Batch]:
        for start in range(0, height, step):
            yield Batch([each.slice(start, step) for each in columns], range(1, height + 1)[start:][:step])

    return RawTable("the input", [column.name for column in columns], batches, height)


def columns_of(rows: Any) -> list[pl.Series]:
    """Of a polars or pandas DataFrame, or whatever makes one: a list of dicts, or a dict of columns."""
    if isinstance(rows, pl.DataFrame):
        columns = rows.get_columns()
    else:
        import pandas as pd

        rows = pd.DataFrame(rows)
        columns = [_from_pandas(column) for _, column in rows.items()]
    return [column.alias(name) for name, column in zip(column_names(rows.columns), columns, strict=True)]


def _from_pandas(column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    cells = zip(column, column.isna(), strict=True)
    return pl.Series([None if absent else str(cell) for cell, absent in cells], dtype=pl.String)


def _open_parquet(path: Path) -> RawTable:
    with intact(path, pl.exceptions.PolarsError):
        scan = pl.scan_parquet(path.resolve(), glob=False)
        names, height = scan.collect_schema().names(), scan.select(pl.len()).collect().item()
    step = 2 * batch_rows(len(names) or 1)  # a slice decodes every row group that it touches

    def batches(_: FindFloats) -> Iterator[Batch]:
        with intact(path, pl.exceptions.PolarsError):
            for start in range(0, height, step):
                yield Batch(
                    scan.slice(start, step).collect().get_columns(), range(1, height + 1)[start:][:step]
                )

    return RawTable(str(path), column_names(names), batches, height)


def batch_rows(width: int) -> int:
    return min(max(2_048, 1_000_000 // width), 100_000)


def find_header(head: Sequence[Sequence[str]], wanted: Sequence[str], given: int | None) -> tuple[int, int]:
    """The header's index among a file's first rows, and how many of the `wanted` columns it names.

    Titles and notes above a table have few cells and do not name its columns.
    """
    filled = [sum(map(bool, map(str.strip, row))) for row in head]

    def named(index: int) -> int:
        names = Names([cell.strip() for cell in head[index]])
        return sum(bool(names.match(pattern)) for pattern in wanted)

    if given == 0:  # no header: the row above the first
        return -1, 0
    if given is not None:
        return given - 1, named(given - 1) if given <= len(head) else 0
    usual = max(Counter(filter(None, filled)).most_common(), key=lambda item: item[::-1], default=(0, 0))[0]
    candidates = [index for index, count in enumerate(filled) if count > usual / 2]
    for index in candidates:
        # `y` among a column of y and n is a value, and the header above it lacks that name.
        if (found := named(index)) and (index == candidates[0] or not _holds_values(head, index, wanted)):
            return index, found
    return min(candidates, default=0), 0  # lets the user see the header that lacks the column they named


def _holds_values(head: Sequence[Sequence[str]], index: int, wanted: Sequence[str]) -> bool:
    """Whether each cell of this row that passes for a wanted name is also in its column in another row."""
    row = head[index]
    names = Names([cell.strip() for cell in row])
    others = [other for other in head if other != row]
    return all(
        any(place < len(other) and other[place] == row[place] for other in others)
        for pattern in wanted
        for place in names.match(pattern)
    )


def column_names(cells: Iterable[object]) -> list[str]:
    """Unnamed columns get the names that pandas gives them, so a file and its DataFrame agree."""
    names = [str(cell).strip() or f"Unnamed: {index}" for index, cell in enumerate(cells)]
    # Polars takes `*` and `^...$` for patterns. A space stops that, and does not count in matching.
    return [re.sub(r"^(\*|\^.*\$)$", r"\1 ", name) for name in names]


def numbered_header(head: Sequence[Sequence[str]]) -> list[str]:
    """For a table without a header: 1, 2, 3."""
    width = next((len(row) for row in head if not is_blank(row)), 1)
    return [str(place + 1) for place in range(width)]


def text_batch(records: Iterable[tuple[int, Sequence[str]]], width: int) -> Batch:
    """Numbered rows of cells as columns, padded or cut to `width`."""
    rows, cells = [], []
    for row, record in records:
        rows.append(row)
        cells.append(record if len(record) == width else [*record, *[""] * width][:width])
    columns = zip(*cells, strict=True) if cells else [()] * width
    return Batch([pl.Series(values=column, dtype=pl.String) for column in columns], rows)


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))
