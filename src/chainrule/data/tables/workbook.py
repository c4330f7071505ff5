"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from chainrule.config.data import TableFormat
from chainrule.data.files import intact
from chainrule.data.tables.formats import (
    HEAD_ROWS,
    Batch,
    FindFloats,
    RawTable,
    batch_rows,
    column_names,
    find_header,
    is_blank,
    numbered_header,
    text_batch,
)
from chainrule.errors import UserError, did_you_mean


def open_workbook(path: Path, form: TableFormat, wanted: Sequence[str]) -> RawTable:
    """The sheet `data.sheet`, or else the first that names the most of the `wanted` columns."""
    with _book(path) as book:
        titles = [sheet.title for sheet in book.worksheets]
        if form.sheet not in (None, *titles):
            raise UserError(f"{path} has no sheet {form.sheet}. {did_you_mean(form.sheet, titles)}")
        heads = {
            title: [
                list(map(_shown, row))
                for row in islice(_cells(book[title]), HEAD_ROWS + (form.header_row or 0))
            ]
            for title in ([form.sheet] if form.sheet else titles)
        }
    headers = {title: find_header(head, wanted, form.header_row) for title, head in heads.items()}
    title = max(headers, key=lambda title: (headers[title][1], bool(heads[title])))
    index = headers[title][0]
    name = f"{path} (sheet {title})" if len(titles) > 1 else str(path)
    if index < 0:
        header = numbered_header(heads[title])
    elif index >= len(heads[title]) or is_blank(header := heads[title][index]):
        raise UserError(f"{name} has no header in row {index + 1}. Check data.sheet and data.header_row.")

    skipped: set[int] = set()
    uncomputed: dict[int, int] = {}

    @cache
    def formulas() -> set[str]:
        with _book(path, values=False) as book:
            return {cell.coordinate for row in _cells(book[title]) for cell in row if cell.data_type == "f"}

    def shown(cells: Sequence[Any]) -> list[str]:
        """A program that does not calculate saves a formula with no value, which reads as an empty cell."""
        for cell in cells:
            is_empty = cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")
            if is_empty and cell.column - 1 not in uncomputed and cell.coordinate in formulas():
                uncomputed[cell.column - 1] = cell.row
        return list(map(_shown, cells))

    def batches(_: FindFloats) -> Iterator[Batch]:
        with _book(path) as book:
            rows = enumerate(map(shown, islice(_cells(book[title]), index + 1, None)), index + 2)
            filled = (row for row in rows if not is_blank(row[1]))
            last = index + 1
            while records := list(islice(filled, batch_rows(len(header)))):
                for row in dict(records):
                    skipped.update(range(last + 1, row))
                    last = row
                yield text_batch(records, len(header))

    above = sum(not is_blank(cells) for cells in heads[title][: max(index, 0)])
    return RawTable(
        name,
        column_names(header),
        batches,
        expected_rows=0,
        titles=above,
        skipped=skipped,
        uncomputed=uncomputed,
    )


@contextmanager
def _book(path: Path, values: bool = True) -> Iterator[Any]:
    with intact(path, zipfile.BadZipFile, KeyError, SyntaxError):
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not data
            book = openpyxl.load_workbook(path, read_only=True, data_only=values)
        with closing(book):
            yield book


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    return sheet.iter_rows()


def _shown(cell: Any) -> str:
    if cell.value is None:
        return ""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:  # a postcode, stored as a number
        return str(cell.value).zfill(len(cell.number_format))
    if isinstance(cell.value, float) and re.fullmatch(r"-?\d+\.\d{3}", str(cell.value)):
        return f"{cell.value}0"  # 1.234 could pass for thousands, beside text cells with decimal commas
    return str(cell.value)
