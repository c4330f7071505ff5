"""`chainrule predict`: a file of new rows in, a CSV file of predictions out."""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl
import yaml

from chainrule.data.files import existing
from chainrule.data.new_rows import Kept
from chainrule.data.targets import Targets
from chainrule.errors import UserError
from chainrule.inference.serving import serve
from chainrule.inference.threshold import find_threshold
from chainrule.model import Predictions
from chainrule.phrases import counted
from chainrule.runs.files import escape_formula, replacing


def predict_file(
    path: Path,
    source: Path,
    output: Path,
    ensemble: int | None = None,
    keep: Sequence[str] = (),
    settings: Sequence[str] = (),
    data: int = 1,
    threshold: float | str | None = None,
) -> list[str]:
    """Returns the lines to print. `settings` such as `data.decimal=comma` say how `source` is written."""
    source = existing(source)
    if _is_same_file(output, source):
        raise UserError(f"-o {output} is the input. Name another file.")
    form, served = table_form(settings), serve(path, ensemble, data)
    trained_on = {
        run.value(f"data.{key}") for run in served.board.runs for key in ("path", "val_path", "test_path")
    }
    if any(_is_same_file(output, Path(each)) for each in trained_on if each):
        raise UserError(f"-o {output} is the data that these runs were trained on. Name another file.")
    model, rule = served.model, find_threshold(served, threshold)
    notes: list[str] = []
    separator = "\t" if output.suffix.lower() == ".tsv" else ","
    written = 0
    with _opened(output) as file:
        for predictions, kept in model.predict_batches(source, form, list(dict.fromkeys(keep)), notes):
            table = _with_kept(prediction_columns(rule.apply(predictions), model.targets), kept)
            empty = '""' if table.width == 1 else ""  # readers skip an empty line
            file.write(
                table.write_csv(include_header=not written, separator=separator, null_value=empty).encode()
            )
            written += table.height
    where = "standard output" if is_stdout(output) else output
    return [*served.lines, *rule.lines, *notes, f"Wrote {counted(written, 'row')} to {where}"]


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.expanduser().samefile(second.expanduser())
    except OSError:
        return False


def is_stdout(output: Path) -> bool:
    """`-`, or any name of where standard output leads, such as /dev/stdout."""
    try:
        return str(output) == "-" or os.path.samestat(output.stat(), os.fstat(1))
    except OSError:
        return False


def writable(output: Path, suffixes: Collection[str]) -> Path:
    """The file that `output` stands for, in a folder that exists."""
    target = output.expanduser().resolve()
    if is_stdout(output) or (target.exists() and not target.is_file()):
        raise UserError(f"-o {output} is not an ordinary file. Name a file to write.")
    if output.suffix.lower() not in ("", *suffixes):
        raise UserError(f"-o {output} would not hold what its name says. End it in {' or '.join(suffixes)}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextmanager
def _opened(output: Path) -> Iterator[BinaryIO]:
    if is_stdout(output):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with replacing(writable(output, (".csv", ".tsv", ".txt"))) as draft, draft.open("wb") as file:
            yield file


def table_form(settings: Sequence[str]) -> dict[str, object]:
    """From the values of `--set`."""
    return dict(map(_setting, settings))


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"{text} is not a setting. Write it as in data.encoding=cp1252.")
    try:
        parsed = yaml.safe_load(value) if value.startswith("[") or value.isdigit() else value
    except yaml.YAMLError:
        raise UserError(f"""{text} is not a list. Write it as in "data.missing=['#REF!',-999]".""") from None
    return key.removeprefix("data."), parsed


def answer_columns(title: str, answers: np.ndarray, targets: Targets) -> pl.DataFrame:
    """Decisions or true values in own labels, as `title` or, for several targets, `title_<target>`."""
    columns = {}
    for index, name in enumerate(targets.names):
        values = pl.Series(answers if answers.ndim == 1 else answers[:, index])
        if targets.task != "regression":
            values = pl.Series(map(escape_formula, targets.labels[index])).gather(values.cast(pl.UInt32))
        columns[title if len(targets.names) == 1 else f"{title}_{name}"] = values
    return pl.DataFrame(columns)


def prediction_columns(predictions: Predictions, targets: Targets) -> pl.DataFrame:
    """A row without scores has empty cells."""
    table = answer_columns("prediction", predictions.decisions, targets)
    if predictions.probabilities is not None:
        names = targets.labels[0] if targets.task == "classification" else targets.names
        schema = [f"p_{name}" for name in names]
        table = table.hstack(pl.from_numpy(predictions.probabilities, schema, orient="row"))
    if (unscored := predictions.unscored).any():
        table = table.select(pl.when(pl.Series(~unscored)).then(pl.all()).name.keep())
    return table


def _with_kept(table: pl.DataFrame, kept: Kept) -> pl.DataFrame:
    if clash := set(table.columns) & kept.keys():
        raise UserError(f"--keep {min(clash)}: the output has a column of that name. Rename it in the input.")
    carried = [
        pl.Series(escape_formula(name), [escape_formula(cell) if cell else None for cell in cells], pl.String)
        for name, cells in kept.items()
    ]
    return pl.DataFrame([*carried, *table.get_columns()]) if carried else table
