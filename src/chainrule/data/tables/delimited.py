"""CSV and its relatives. Polars reads the full rows, and `csv` sorts out blocks that hold anything else."""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.files import intact
from chainrule.data.tables import formats
from chainrule.data.tables.formats import Batch, FindFloats, RawTable, is_blank
from chainrule.errors import UserError
from chainrule.phrases import counted

SAMPLE_CELLS = 50_000  # from which a file's conventions are learned
_SEPARATORS = ",;\t|"
_END = "\0end"  # follows the last line, so that a quotation mark left open there runs on too
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SPELLED = {"tab": "\t", "space": " "}


def open_delimited(path: Path, form: TableFormat, wanted: Sequence[str]) -> RawTable:
    notes: list[str] = []
    encoding: str | None = form.encoding
    if form.encoding == "utf-8":
        with _opened(path, None) as file:
            start = b"".join(islice(file, formats.HEAD_ROWS + (form.header_row or 0))) + file.read(2**16)
            encoding = _encoding_of(start + file.readline(), path, notes)
    with _opened(path, encoding or "utf-8") as file:
        head = list(islice(file, formats.HEAD_ROWS + (form.header_row or 0)))
        is_native = file.encoding == "utf-8-sig" and file.newlines in ("\n", "\r\n")
    if is_blank(head[(form.header_row or 1) - 1 :]):
        where = f" from data.header_row={form.header_row} on" if form.header_row else ""
        raise UserError(f"{path} is empty{where}. It needs a header and rows.")
    if "\0" in head[0]:  # UTF-16 without a byte-order mark decodes as UTF-8, into nonsense
        raise _not_text(path, form.encoding)

    text = "".join(head)
    head_bytes = len(text.encode())
    present = "".join(separator for separator in _SEPARATORS if separator in text) or ","
    attempts = []
    for separator in _SPELLED.get(form.separator, form.separator) if form.separator else present:
        with _csv_reader(head, separator) as reader:
            records, last_lines = zip(*((cells, reader.line_num) for cells in reader), strict=True)
        index, named = formats.find_header(records, wanted, form.header_row)
        index = min(index, len(records) - 1)
        if index < 0:
            attempts.append((named, separator, formats.numbered_header(records), 0, 0))
        else:
            titles = sum(not is_blank(cells) for cells in records[:index])
            attempts.append((named, separator, records[index], last_lines[index], titles))
    _, separator, header, above, titles = max(attempts, key=lambda attempt: (attempt[0], len(attempt[2])))
    body = _Body(path, encoding, is_native, separator, header, head[:above], head_bytes / len(head), notes)
    expected_rows = path.stat().st_size * len(head) // head_bytes
    names = formats.column_names(header)
    return RawTable(str(path), names, body.batches, expected_rows, separator, titles, body.skipped, notes)


def _encoding_of(content: bytes, path: Path, notes: list[str]) -> str | None:
    """None for ASCII, which leaves it open."""
    is_wide = b"\0" in content[:16]
    if not is_wide:
        with suppress(UnicodeError):
            return None if content.decode().isascii() else "utf-8"
    from charset_normalizer import from_bytes

    options = ["utf_16", "utf_16_le", "utf_16_be"] if is_wide or content[:2] in _UTF_16_MARKS else ["cp1252"]
    whole = content if options == ["cp1252"] else content[: len(content) // 2 * 2]
    if (match := from_bytes(whole, cp_isolation=options, threshold=1).best()) is None:
        raise _not_text(path, "utf-8")
    name = match.encoding.replace("_", "-")
    notes.append(f"{path.name} was read as {name}. If its text looks wrong, set data.encoding.")
    return name


@dataclass
class _Body:
    path: Path
    encoding: str | None
    is_native: bool  # its lines end as polars needs them to, and are read as bytes
    separator: str
    header: list[str]
    lines_above: list[str]  # the header's too
    line_bytes: float
    notes: list[str]
    skipped: set[int] = field(default_factory=set)

    def batches(self, find_floats: FindFloats) -> Iterator[Batch]:
        rows = formats.batch_rows(len(self.header))
        sample = next(self._blocks(min(rows, max(20, SAMPLE_CELLS // len(self.header))), {}), None)
        yield from self._blocks(rows, find_floats(sample) if sample else {})

    def _blocks(self, rows: int, floats: dict[int, str]) -> Iterator[Batch]:
        with _opened(self.path, None if self.is_native else self.encoding or "utf-8") as file:
            above = len(list(islice(file, len(self.lines_above))))
            while block := file.read(int(rows * self.line_bytes)) + file.readline():
                block = self._as_utf8(block)
                if columns := self._regular(block, floats) or (self._regular(block, {}) if floats else []):
                    batch, taken = (
                        Batch(columns, range(above + 1, above + len(columns[0]) + 1)),
                        len(columns[0]),
                    )
                else:
                    rest = (self._as_utf8(line).decode() for line in file)
                    batch, taken = self._irregular(
                        list(io.StringIO(block.decode(), newline=None)), rest, above
                    )
                above += taken
                if batch.rows:
                    yield batch

    def _as_utf8(self, content: str | bytes) -> bytes:
        if isinstance(content, str):
            return content.encode()
        if self.encoding is None and not content.isascii():  # the first accent may come late
            self.encoding = _encoding_of(content, self.path, self.notes)
        return content.decode("cp1252").encode() if self.encoding == "cp1252" else content

    def _regular(self, block: bytes, floats: dict[int, str]) -> list[pl.Series]:
        """The columns, if each line is one full row and the `floats` hold only numbers."""
        separator, is_quoted = self.separator, b'"' in block
        # Polars would take a quotation mark after a space for part of the cell.
        if separator not in _SEPARATORS or (is_quoted and b' "' in block):
            return []
        schema = {str(i): pl.Float64 if i in floats else pl.String for i in range(len(self.header))}
        nulls = {str(place): word for place, word in floats.items() if word} or None
        try:
            frame = pl.read_csv(
                block, has_header=False, separator=separator, schema=schema, null_values=nulls
            )
        except pl.exceptions.PolarsError:
            return []
        columns = frame.get_columns()
        texts = {place: column for place, column in enumerate(columns) if place not in floats}
        if is_quoted and block.count(b"\n", 0, -1) + 1 != frame.height:
            return []
        if all((column == self.header[i]).any() for i, column in texts.items()) and self._has_header(block):
            return []
        # Polars refuses a long row. A short or an empty one leaves a gap in the last column.
        last = columns[-1]
        if last.has_nulls() or (last.dtype == pl.String and last.str.strip_chars().eq("").any()):
            quoted = sum(
                each.str.count_matches(separator, literal=True).sum() for each in texts.values() if is_quoted
            )
            is_full = block.count(separator.encode()) - quoted == frame.height * (frame.width - 1)
            if not is_full or re.search(
                rb'\n[\s"%b]*\n' % separator.encode(), b"\n%b\n" % block.removesuffix(b"\n")
            ):
                return []
        return columns

    def _has_header(self, block: bytes) -> bool:
        return bool(self.lines_above) and self.lines_above[-1].rstrip("\n").encode() in block

    def _irregular(self, lines: list[str], rest: Iterator[str], above: int) -> tuple[Batch, int]:
        """The rows that start in `lines`, and the lines they take: a quoted cell may run on into `rest`."""
        source, raw = tee(chain(lines, rest, [_END]))
        named = max(index for index, name in enumerate(["*", *self.header]) if name.strip())
        records = []
        with _csv_reader(source, self.separator) as reader:
            while reader.line_num < len(lines):
                row = above + reader.line_num + 1
                cells = next(reader)
                spanned = list(islice(raw, above + reader.line_num + 1 - row))
                if len(spanned) > 1 and not _is_well_quoted(spanned, self.separator):
                    raise UserError(
                        f'A quotation mark (") in row {row} of {self.path} is never closed. Mend it.'
                    )
                fits = len(cells) >= named and is_blank(cells[len(self.header) :])
                is_header = (
                    named > 1 and self.lines_above and cells == self.header
                )  # again, where files were joined
                if is_blank(cells) or is_header or (not fits and _is_remark(cells)):
                    # An empty line is no row, unless a row has only one cell.
                    if len(cells) > 1 or named == 1:
                        self.skipped.add(row)
                    continue
                if not fits:
                    raise UserError(
                        f"Row {row} of {self.path} has {counted(len(cells), 'cell')} and the header has "
                        f"{named}. Mend or delete that row, or check data.separator and data.header_row."
                    )
                records.append((row, cells))
        return formats.text_batch(records, len(self.header)), reader.line_num


def _is_well_quoted(lines: list[str], separator: str) -> bool:
    """A stray quotation mark would run on to the next one, and make one cell of all the rows between."""
    padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|$)' if separator != " " else r'(?<=") +$')
    try:
        with _csv_reader((padding.sub("", line) for line in lines), separator, strict=True) as reader:
            list(reader)
    except csv.Error:
        return False
    return True


def _is_remark(cells: list[str]) -> bool:
    """`#1023,red,4` is a row about order 1023, and not a comment."""
    return cells[0].startswith(("#", "```") if len(cells) == 1 else ("# ", "##"))


@contextmanager
def _csv_reader(lines: Any, separator: str, strict: bool = False) -> Iterator[Any]:
    limit = csv.field_size_limit(2**31 - 1)  # the default is too few for some free text, and is the process's
    try:
        yield csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    finally:
        csv.field_size_limit(limit)


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[Any]:
    """As text, or with no `encoding` as bytes."""
    as_bytes, encoding = encoding is None, encoding or "utf-8"
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        "a".encode(encoding)
    except LookupError:
        raise UserError(f"data.encoding={encoding} is unknown. Try utf-8, cp1252 or utf-16.") from None
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with intact(path), opener(path, "rb") if as_bytes else opener(path, "rt", encoding=codec) as file:
            yield file
    except UnicodeError:
        raise _not_text(path, encoding) from None


def _not_text(path: Path, encoding: str) -> UserError:
    return UserError(
        f"{path} is not {encoding} text. Name its encoding, as in data.encoding=cp1251 or shift_jis."
    )
