"""`data=table`: from a file to inputs and targets.

`formats` and `delimited` open a file as batches of cells. `cells` reads those as values, with `parsing`.
`columns` decides what each column holds, and `encoding` and `labels` turn them into features and targets.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import Table
from chainrule.data.dataset import Examples, Part
from chainrule.data.files import own_files, own_paths
from chainrule.data.preprocessor import Findings, Preprocessor
from chainrule.data.tables.cells import CellReader, Kind, Values
from chainrule.data.tables.columns import Columns, read_columns
from chainrule.data.tables.encoding import TableFeatures, TableFit, is_missing
from chainrule.data.tables.formats import Names, RawTable, open_table
from chainrule.data.tables.labels import table_targets
from chainrule.data.tables.parsing import category_keys
from chainrule.data.targets import Targets
from chainrule.errors import UserError, did_you_mean
from chainrule.phrases import counted, listed

_ROLES = {"weight": "weighted", "group": "kept together", "time": "ordered"}
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_NO_HEADER = "If it has no header, set data.header_row=0: its columns are then called 1, 2, 3."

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
    if config.header_row is None and _looks_like_values(table, targets):
        raise UserError(
            f"The first row of {table.name} holds values, not names. {_NO_HEADER} If it is one, set it to 1."
        )
    roles = _roles(table, config, targets)
    left_out = [*ignored, *(roles[role] for role in ("weight", "group") if role in roles)]
    given, task = _given_kinds(table, config, targets, roles), config.task
    if stored and features:
        given |= _stored_kinds(features, targets, left_out)
        if task == "auto" and set(targets) == set(stored.targets.names):
            task = stored.targets.task
            given |= dict.fromkeys(targets if task == "regression" else [], "number")

    reader = CellReader(table, config, features.dialect if features else None)
    unread = set(ignored) - set(roles.values())
    wanted = {name: given.get(name) for name in table.header if name not in unread}
    parts: dict[Part, Columns] = {"train": read_columns(table, reader, wanted, targets)}
    kinds, findings = parts["train"].kinds, Findings(fixes=reader.fixes)
    notes = findings.notes
    notes += [f"Ignored: {listed(ignored, 12)}"] * bool(ignored)
    notes += [f"Rows are {_ROLES[role]} by {name}" for role, name in roles.items()]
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

    kept = {
        part: usable_rows(parts[part].values, targets, Path(tables[part].name).name, notes) for part in parts
    }
    values = _joined([part.values for part in parts.values()], kept)
    written = _joined([part.written for part in parts.values()], kept)
    outputs = {name: values.pop(name) for name in targets}
    meaning, y = table_targets(outputs, written, kinds, task, len(kept["train"]), findings)
    marked = {role: values[name] for role, name in roles.items()}
    for name in left_out:
        values.pop(name, None)
    # A separator at the end of each line, or a margin in a sheet, makes a column not worth a note.
    padding = {name for name in values if name.startswith("Unnamed: ") and is_missing(values[name]).all()}
    inputs = {name: kinds[name] for name in values if name not in padding}
    dialect = reader.dialect
    if config.header_row == 0:
        dialect["unnamed_inputs"] = [name for name in table.header if name not in targets]
    columns = dict.fromkeys(table.header, "left out") | dict.fromkeys(ignored, "ignored")
    columns |= dict.fromkeys(targets, "target") | {name: role for role, name in roles.items()}
    examples = Examples(
        values,
        y,
        meaning,
        TableFit(inputs, given, config.max_categories, dialect, config.target_encoding),
        parts={part: len(rows) for part, rows in kept.items()},
        rows=np.concatenate(list(kept.values())),
        notes=tuple(notes),
        fixes=frozenset(findings.fixes),
        lines=np.concatenate([parts[part].lines[rows] for part, rows in kept.items()]),
        columns=columns,
    )
    return _with_roles(examples, roles, marked, kinds)


def _roles(table: RawTable, config: Table, targets: list[str]) -> dict[str, str]:
    """The columns of `data.weight`, `data.group` and `data.time`."""
    roles = {}
    for role in _ROLES:
        if (pattern := getattr(config, role)) is not None:
            name, *others = _select(table, [pattern], f"data.{role}")
            if others or name in targets:
                raise UserError(
                    f"data.{role} names {listed([name, *others])}. Name one column, and not a target."
                )
            roles[role] = name
    return roles


def _with_roles(
    examples: Examples, roles: dict[str, str], marked: dict[str, Values], kinds: Mapping[str, Kind]
) -> Examples:
    for role in ("weight", "time"):
        if (name := roles.get(role)) is None:
            continue
        if kinds[name] == "category":
            raise UserError(
                f"data.{role}: {name} holds categories. Write it as numbers, or dates as 2024-01-31."
            )
        for index in np.flatnonzero(~(marked[role] >= (0 if role == "weight" else -np.inf)))[:1]:
            what = "no value" if np.isnan(marked[role][index]) else "a value below 0"
            raise UserError(
                f"data.{role}: {name} has {what} in {examples.place(index)}. Mend or delete that row."
            )
    groups = None
    if "group" in roles:
        keys = marked["group"] if isinstance(marked["group"], np.ndarray) else category_keys(marked["group"])
        ranks = pl.Series(keys, nan_to_null=True).rank("dense").cast(pl.Float64).to_numpy()
        groups = np.where(
            np.isnan(ranks), -1 - np.arange(len(ranks)), ranks
        )  # a row without one is on its own
        earlier = 0
        for size in examples.parts.values():
            for index in np.flatnonzero(np.isin(groups[earlier : earlier + size], groups[:earlier]))[:1]:
                raise UserError(
                    f"data.group: {roles['group']} in {examples.place(earlier + index)} is also in another "
                    "file. Keep each group in one file, or drop the key."
                )
            earlier += size
    return replace(examples, weights=marked.get("weight"), groups=groups, times=marked.get("time"))


def _looks_like_values(table: RawTable, targets: list[str]) -> bool:
    """Whether `data.target=3` met a 3 among a row's values. Names that are numbers are whole, and differ."""
    numbers = (
        [name for name in table.header if _NUMBER.fullmatch(name)] if _NUMBER.fullmatch(targets[0]) else []
    )
    are_names = len(set(numbers)) == len(numbers) and all(name.isdecimal() for name in numbers)
    return table.separator is not None and not are_names


def _select(table: RawTable, patterns: Sequence[str], key: str) -> list[str]:
    header, selected = Names(table.header), []
    for pattern in patterns:
        if not (places := header.match(pattern)):
            hint = did_you_mean(pattern, table.header)
            if table.separator and any(map(_NUMBER.fullmatch, table.header)):
                hint += f" {_NO_HEADER}"
            elif not hint.endswith("?"):
                hint += " If that is not its header, set data.separator or data.header_row (0 for none)."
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


def _given_kinds(
    table: RawTable, config: Table, targets: list[str], roles: dict[str, str]
) -> dict[str, Kind]:
    given: dict[str, Kind] = dict.fromkeys(_select(table, config.numeric, "data.numeric"), "number")
    given |= dict.fromkeys(_select(table, config.categorical, "data.categorical"), "category")
    if config.task in ("classification", "regression"):
        given |= dict.fromkeys(targets, "number" if config.task == "regression" else "category")
    if "group" in roles and roles["group"] != roles.get("time"):
        given[roles["group"]] = "category"
    if "weight" in roles:
        given[roles["weight"]] = "number"
    return given


def usable_rows(values: dict[str, Values], targets: list[str], file: str, notes: list[str]) -> np.ndarray:
    usable = ~np.any([is_missing(values[name]) for name in targets], axis=0)
    if not usable.any():
        raise UserError(f"No row of {file} has a value for {listed(targets)}. Check data.target.")
    if dropped := int((~usable).sum()):
        is_many = dropped > max(5, len(usable) / 50) and isinstance(values[targets[0]], pl.Series)
        hint = " (if NA is a class, set data.not_missing=NA)" if is_many else ""
        notes.append(f"Left out of {file}: {counted(dropped, 'row')} with no target{hint}")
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


def _joined(parts: list[dict[str, Values]], kept: dict[Part, np.ndarray]) -> dict[str, Values]:
    """The kept rows of each part. The parts give up their columns, so that no table is held twice."""
    joined = {}
    for name in list(parts[0]):
        pieces = [part.pop(name) for part in parts]
        pieces = [
            p if len(p) == len(rows) else p[rows] for p, rows in zip(pieces, kept.values(), strict=True)
        ]
        join: Any = np.concatenate if isinstance(pieces[0], np.ndarray) else pl.concat
        joined[name] = join(pieces) if len(pieces) > 1 else pieces[0]
    return joined
