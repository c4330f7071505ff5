"""The user's own table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from chainrule.config.data import Table
from chainrule.data.examples import Examples, Part
from chainrule.data.locations import own_files, own_paths
from chainrule.data.tables.cells import CellReader, Kind
from chainrule.data.tables.columns import Columns, read_columns
from chainrule.data.tables.encoding import TableFeatures, TableFit
from chainrule.data.tables.formats import open_table
from chainrule.data.tables.grid import Grid
from chainrule.data.tables.labels import table_targets
from chainrule.data.tables.names import Names
from chainrule.data.targets import Targets
from chainrule.errors import UserError, did_you_mean
from chainrule.phrases import counted, listed

files = own_files


def read(config: Table, features: TableFeatures | None = None, learned: Targets | None = None) -> Examples:
    """With the `features` and targets of a stored run, its columns are read as that run read them."""
    paths = own_paths(config)
    patterns = [config.target] if isinstance(config.target, str) else config.target or []
    grid = open_table(paths["train"], config, patterns)
    if not patterns:
        raise UserError(
            f"Name the column to predict with data.target. {grid.name} has {listed(grid.header, 20)}."
        )
    if features and learned:
        grid = _renamed(grid, [column.name for column in features.columns], learned.names)
    ignored = _select(grid, config.ignore, "data.ignore")
    targets = [name for name in _select(grid, patterns, "data.target") if name not in ignored]
    if not targets:
        raise UserError(f"data.ignore leaves out the target, {listed(patterns)}. Take it off that list.")
    return examples_of(grid, targets, config, paths, features, learned)


def examples_of(
    grid: Grid,
    targets: list[str],
    config: Table,
    paths: dict[Part, Path],
    features: TableFeatures | None = None,
    learned: Targets | None = None,
) -> Examples:
    ignored = _select(grid, config.ignore, "data.ignore")
    given, task = _given_kinds(grid, config, targets), config.task
    if features and learned:
        given |= _stored_kinds(features, targets, ignored)
        if task == "auto" and set(targets) == set(learned.names):
            task = learned.task
            given |= dict.fromkeys(targets if task == "regression" else [], "number")

    reader = CellReader(grid, config, features.habits if features else None)
    wanted = {name: given.get(name) for name in grid.header if name not in ignored}
    tables: dict[Part, Columns] = {"train": read_columns(grid, reader, wanted, targets)}
    kinds, readers = tables["train"].kinds, [reader]
    for part in list(paths)[1:]:
        other = open_table(paths[part], config, targets)
        readers.append(CellReader(other, config, reader.habits))
        tables[part] = read_columns(other, readers[-1], kinds, targets)

    notes = [f"Ignored: {listed(ignored, 12)}"] * bool(ignored)
    if grid.titles:
        notes.append(f"Left out of {paths['train'].name}: {counted(grid.titles, 'row')} above the header")
    notes += ["Numbers were read with decimal commas"] * (reader.decimal.chosen == "comma")
    if "date" in kinds.values() and reader.date_order.chosen:
        notes.append(f"Dates were read {reader.date_order.chosen.replace('_', ' ')}")
    notes += [note for each in readers for note in each.notes]
    kept = {}
    for part, table in tables.items():
        kept[part], dropped = _usable_rows(table, targets, paths[part].name)
        notes += dropped
    values = _joined([table.values for table in tables.values()], list(kept.values()))
    written = _joined([table.written.select(targets) for table in tables.values()], list(kept.values()))

    meaning, y, target_notes = table_targets(values, written, kinds, task)
    inputs = {
        name: kind for name, kind in kinds.items() if name not in targets and not _is_padding(values[name])
    }
    return Examples(
        values.drop(targets),
        y,
        meaning,
        TableFit(inputs, given, config.max_categories, reader.habits),
        parts={part: len(rows) for part, rows in kept.items()},
        rows=np.concatenate(list(kept.values())),
        notes=(*notes, *target_notes),
    )


def _select(grid: Grid, patterns: Sequence[str], key: str) -> list[str]:
    header, selected = Names(grid.header), []
    for pattern in patterns:
        if not (places := header.match(pattern)):
            hint = did_you_mean(pattern, grid.header)
            if not hint.endswith("?"):
                hint += " If that is not its header, set data.separator or data.header_row."
            raise UserError(f"{key}: {grid.name} has no column {pattern}. {hint}")
        selected += [grid.header[place] for place in places]
    return list(dict.fromkeys(selected))


def _renamed(grid: Grid, inputs: list[str], targets: list[str]) -> Grid:
    """Under a stored run's spelling of its inputs, and of those of its targets that are here."""
    names = dict(zip(grid.locate(inputs, "The run of init_from needs it as an input."), inputs, strict=True))
    header = Names(grid.header)
    for name in targets:
        if len(places := header.find(name)) == 1:
            names.setdefault(places[0], name)
    return replace(grid, header=[names.get(place, name) for place, name in enumerate(grid.header)])


def _stored_kinds(features: TableFeatures, targets: list[str], ignored: list[str]) -> dict[str, Kind]:
    kinds = {column.name: column.kind for column in features.columns}
    for key, names in (("data.target", targets), ("data.ignore", ignored)):
        if taken := [name for name in names if name in kinds]:
            raise UserError(
                f"{key} names {listed(taken)}, which the run of init_from needs as an input. "
                f"Change {key}, or leave init_from out."
            )
    return kinds


def _given_kinds(grid: Grid, config: Table, targets: list[str]) -> dict[str, Kind]:
    given: dict[str, Kind] = dict.fromkeys(_select(grid, config.numeric, "data.numeric"), "number")
    given |= dict.fromkeys(_select(grid, config.categorical, "data.categorical"), "category")
    if config.task in ("classification", "regression"):
        given |= dict.fromkeys(targets, "number" if config.task == "regression" else "category")
    return given


def _usable_rows(table: Columns, targets: list[str], file: str) -> tuple[np.ndarray, list[str]]:
    usable = np.logical_and.reduce([table.values[name].is_not_null().to_numpy() for name in targets])
    if not usable.any():
        raise UserError(f"No row of {file} has a value for {listed(targets)}. Check data.target.")
    dropped = int((~usable).sum())
    notes = [f"Left out of {file}: {counted(dropped, 'row')} with no target"] * bool(dropped)
    if usable[-1] and _ends_with_totals(table.values):
        usable[-1] = False
        notes.append(f"Left out of {file}: the last row, which holds totals")
    return np.flatnonzero(usable), notes


def _ends_with_totals(values: pl.DataFrame) -> bool:
    last = values.row(-1)
    says_so = any(
        isinstance(cell, str) and ("total" in cell.lower() or cell.lower() == "sum") for cell in last
    )
    return says_so and any(
        isinstance(cell, float)
        and cell != 0
        and np.isclose(float(column.sum()), 2 * cell, rtol=1e-4)
        and (column != 0).sum() > 2  # and not merely a value that occurs twice
        for cell, column in zip(last, values, strict=True)
    )


def _joined(frames: list[pl.DataFrame], kept: list[np.ndarray]) -> pl.DataFrame:
    """The kept rows of each frame. The frames give up their columns, so that no table is held twice."""
    columns = []
    for name in frames[0].columns:
        pieces = [frame.drop_in_place(name) for frame in frames]
        pieces = [p if len(p) == len(rows) else p.gather(rows) for p, rows in zip(pieces, kept, strict=True)]
        columns.append(pl.concat([p.to_frame() for p in pieces], how="vertical_relaxed")[name].rechunk())
    return pl.DataFrame(columns)


def _is_padding(column: pl.Series) -> bool:
    """A separator at the end of each line, or a margin in a sheet, makes a column not worth a note."""
    return column.name.startswith("Unnamed: ") and column.null_count() == len(column)
