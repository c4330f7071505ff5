"""`data=table`: from a file to inputs and targets.

`formats` and `delimited` open a file as batches of cells. `cells` reads those as values, with `parsing`.
`columns` decides what each column holds, and `encoding` turns the columns into features.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import Table
from chainrule.data.dataset import Examples, Part
from chainrule.data.files import own_files, own_paths
from chainrule.data.preprocessor import Preprocessor
from chainrule.data.tables.cells import CellReader, Kind, Values
from chainrule.data.tables.columns import Columns, read_columns
from chainrule.data.tables.encoding import TableFeatures, fit_table, is_missing
from chainrule.data.tables.formats import Names, RawTable, open_table
from chainrule.data.tables.parsing import category_keys
from chainrule.data.targets import Targets, classes, numbers_are_classes, require_repeats
from chainrule.errors import UserError, did_you_mean
from chainrule.phrases import counted, listed

files = own_files


def read(config: Table, stored: Preprocessor | None = None) -> Examples:
    """With the `stored` preprocessor of a run, its columns are read as that run read them."""
    patterns = [config.target] if isinstance(config.target, str) else config.target or []
    tables = {part: open_table(path, config, patterns) for part, path in own_paths(config).items()}
    if not patterns:
        name, header = tables["train"].name, tables["train"].header
        raise UserError(f"Name the column to predict with data.target. {name} has {listed(header, 20)}.")
    return examples_of(tables, patterns, config, stored)


def examples_of(
    tables: Mapping[Part, RawTable], patterns: list[str], config: Table, stored: Preprocessor | None = None
) -> Examples:
    features = stored.features if stored and isinstance(stored.features, TableFeatures) else None
    table = _renamed(tables["train"], features, stored.targets) if stored and features else tables["train"]
    ignored = _select(table, config.ignore, "data.ignore")
    targets = [name for name in _select(table, patterns, "data.target") if name not in ignored]
    if not targets:
        raise UserError(f"data.ignore leaves out the target, {listed(patterns)}. Take it off that list.")
    given, task = _given_kinds(table, config, targets), config.task
    if stored and features:
        given |= _stored_kinds(features, targets, ignored)
        if task == "auto" and set(targets) == set(stored.targets.names):
            task = stored.targets.task
            given |= dict.fromkeys(targets if task == "regression" else [], "number")

    reader = CellReader(table, config, features.dialect if features else None)
    wanted = {name: given.get(name) for name in table.header if name not in ignored}
    parts: dict[Part, Columns] = {"train": read_columns(table, reader, wanted, targets)}
    kinds = parts["train"].kinds
    notes = [f"Ignored: {listed(ignored, 12)}"] * bool(ignored)
    if table.titles:
        notes.append(f"Left out of {Path(table.name).name}: {counted(table.titles, 'row')} above the header")
    notes += ["Numbers were read with decimal commas"] * (reader.decimal.chosen == "comma")
    if "date" in kinds.values() and reader.date_order.chosen:
        notes.append(f"Dates were read {reader.date_order.chosen.replace('_', ' ')}")
    notes += reader.notes
    for part in list(tables)[1:]:
        other = CellReader(tables[part], config, reader.dialect)
        parts[part] = read_columns(tables[part], other, kinds, targets)
        notes += other.notes

    kept = [_usable_rows(parts[part].values, targets, Path(tables[part].name).name, notes) for part in parts]
    values = _joined([part.values for part in parts.values()], kept)
    written = _joined([part.written for part in parts.values()], kept)
    outputs = {name: values.pop(name) for name in targets}
    meaning, y = _targets(outputs, written, kinds, task, notes)
    # A separator at the end of each line, or a margin in a sheet, makes a column not worth a note.
    padding = {name for name in values if name.startswith("Unnamed: ") and is_missing(values[name]).all()}
    inputs = {name: kinds[name] for name in values if name not in padding}
    fit = partial(
        fit_table, kinds=inputs, insisted=given, max_categories=config.max_categories, dialect=reader.dialect
    )
    sizes = {part: len(rows) for part, rows in zip(parts, kept, strict=True)}
    return Examples(values, y, meaning, fit, sizes, rows=np.concatenate(kept), notes=tuple(notes))


def _select(table: RawTable, patterns: Sequence[str], key: str) -> list[str]:
    header, selected = Names(table.header), []
    for pattern in patterns:
        if not (places := header.match(pattern)):
            hint = did_you_mean(pattern, table.header)
            if not hint.endswith("?"):
                hint += " If that is not its header, set data.separator or data.header_row."
            raise UserError(f"{key}: {table.name} has no column {pattern}. {hint}")
        selected += [table.header[place] for place in places]
    return list(dict.fromkeys(selected))


def _renamed(table: RawTable, features: TableFeatures, targets: Targets) -> RawTable:
    """Under a stored run's spelling of its inputs, and of those of its targets that are here."""
    inputs = [column.name for column in features.columns]
    names = dict(zip(table.locate(inputs, "The run of init_from needs it as an input."), inputs, strict=True))
    header = Names(table.header)
    for name in targets.names:
        if len(places := header.find(name)) == 1:
            names.setdefault(places[0], name)
    return replace(table, header=[names.get(place, name) for place, name in enumerate(table.header)])


def _stored_kinds(features: TableFeatures, targets: list[str], ignored: list[str]) -> dict[str, Kind]:
    kinds = {column.name: column.kind for column in features.columns}
    for key, names in (("data.target", targets), ("data.ignore", ignored)):
        if taken := [name for name in names if name in kinds]:
            raise UserError(
                f"{key} names {listed(taken)}, which the run of init_from needs as an input. "
                f"Change {key}, or leave init_from out."
            )
    return kinds


def _given_kinds(table: RawTable, config: Table, targets: list[str]) -> dict[str, Kind]:
    given: dict[str, Kind] = dict.fromkeys(_select(table, config.numeric, "data.numeric"), "number")
    given |= dict.fromkeys(_select(table, config.categorical, "data.categorical"), "category")
    if config.task in ("classification", "regression"):
        given |= dict.fromkeys(targets, "number" if config.task == "regression" else "category")
    return given


def _usable_rows(values: dict[str, Values], targets: list[str], file: str, notes: list[str]) -> np.ndarray:
    usable = ~np.any([is_missing(values[name]) for name in targets], axis=0)
    if not usable.any():
        raise UserError(f"No row of {file} has a value for {listed(targets)}. Check data.target.")
    if dropped := int((~usable).sum()):
        notes.append(f"Left out of {file}: {counted(dropped, 'row')} with no target")
    if usable[-1] and _ends_with_totals(list(values.values())):
        usable[-1] = False
        notes.append(f"Left out of {file}: the last row, which holds totals")
    return np.flatnonzero(usable)


def _ends_with_totals(columns: list[Values]) -> bool:
    words = [(column[-1] or "").lower() for column in columns if isinstance(column, pl.Series)]
    return any("total" in word or word == "sum" for word in words) and any(
        column[-1] != 0
        and np.isclose(np.nansum(column), 2 * column[-1], rtol=1e-4)
        and (np.abs(column) > 0).sum() > 2  # and not merely a value that occurs twice
        for column in columns
        if isinstance(column, np.ndarray)
    )


def _joined(parts: list[dict[str, Values]], kept: list[np.ndarray]) -> dict[str, Values]:
    """The kept rows of each part. The parts give up their columns, so that no table is held twice."""
    joined = {}
    for name in list(parts[0]):
        pieces = [part.pop(name) for part in parts]
        pieces = [p if len(p) == len(rows) else p[rows] for p, rows in zip(pieces, kept, strict=True)]
        join: Any = np.concatenate if isinstance(pieces[0], np.ndarray) else pl.concat
        joined[name] = join(pieces) if len(pieces) > 1 else pieces[0]
    return joined


def _targets(
    values: dict[str, Values],
    written: dict[str, pl.Series],
    kinds: Mapping[str, Kind],
    task: str,
    notes: list[str],
) -> tuple[Targets, np.ndarray]:
    """The target columns as classes, labels or amounts, and each row's `y`."""
    names = list(values)
    if dates := [name for name in names if kinds[name] == "date"]:
        raise UserError(
            f"The target {dates[0]} holds dates. Give a number of days, or set data.task=classification."
        )
    are_numbers = all(kinds[name] == "number" for name in names)
    if task == "auto" and len(names) > 1:
        task = (
            "regression"
            if are_numbers and any(len(np.unique(v)) > 2 for v in values.values())
            else "multilabel"
        )
    elif task == "auto":
        task = "regression" if are_numbers and not numbers_are_classes(values[names[0]]) else "classification"
        if task == "classification" and are_numbers and len(np.unique(values[names[0]])) > 2:
            notes.append(
                f"The numbers in {names[0]} are taken as classes. For amounts, set data.task=regression."
            )
    if task == "regression":
        return Targets("regression", names), np.column_stack(list(values.values()))

    coded = [_coded(values[name], written[name].str.strip_chars(), notes) for name in names]
    if task == "classification":
        if len(names) > 1:
            raise UserError(f"Classification has one target, not {listed(names)}. Name one in data.target.")
        labels, y = coded[0]
        require_repeats(names[0], len(labels), len(y))
        return classes(names[0], labels), y

    pairs, columns = [], []
    for name, (labels, y) in zip(names, coded, strict=True):
        if len(labels) == 1 and kinds[name] != "category" and values[name][0] in (0, 1):  # always off, or on
            truth = int(values[name][0])
            labels, y = ([labels[0], "1"], ["0", labels[0]])[truth], y + truth
        if len(labels) != 2:
            raise UserError(
                f"Several targets must all be numbers, or have two values each. "
                f"{name} has {listed(labels)}: train on it separately."
            )
        pairs.append(labels)
        columns.append(y)
    return Targets("multilabel", names, pairs), np.stack(columns, axis=1).astype(bool)


def _coded(values: Values, written: pl.Series, notes: list[str]) -> tuple[list[str], np.ndarray]:
    """The labels in their commonest spelling, and each row's index among them."""
    # From 2⁵³ on, neighbouring whole numbers are one float.
    is_exact = isinstance(values, np.ndarray) and np.abs(values).max() < 2**53
    keys = pl.Series(values) if is_exact else category_keys(written)
    y = keys.rank("dense").to_numpy().astype(np.int64) - 1
    tally = pl.DataFrame({"y": y, "text": written}).group_by("y", "text").len()
    spellings = tally.sort("y", "len", "text", descending=[False, True, False])
    groups = spellings.group_by("y", maintain_order=True).agg("text")["text"].to_list()
    merged = [f"{other!r} as {group[0]!r}" for group in groups for other in group[1:]]
    notes += [f"Read in {written.name}: {listed(merged)}"] * bool(merged)
    return [group[0] for group in groups], y
