"""New rows with their true answers, prepared for a model and in the terms of its targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl

from chainrule.config.data import TableFormat
from chainrule.data.arrays import as_labels, open_arrays
from chainrule.data.inherited import label_keys
from chainrule.data.new_rows import prepared_batches
from chainrule.data.pictures import is_picture
from chainrule.data.tables import usable_rows
from chainrule.data.tables.cells import Kind
from chainrule.data.tables.encoding import TableFeatures
from chainrule.data.tables.formats import Names, open_table
from chainrule.data.tables.new_rows import read_batches, transform_together
from chainrule.data.tables.parsing import category_keys
from chainrule.data.targets import Targets
from chainrule.errors import UserError
from chainrule.model import Model
from chainrule.phrases import listed


@dataclass(frozen=True)
class Labelled:
    prepared: list[np.ndarray]  # under each of the model's `features`
    truth: np.ndarray  # (rows,) class indices, else (rows, outputs) in the user's units
    place: str  # what `names` are: a file's row, an array's index, or a file
    names: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # numbered from 0


def read_labelled(model: Model, source: Path, form: Mapping[str, Any], notes: list[str]) -> Labelled:
    read = _table if model.features[0].kind == "table" else _arrays_or_images
    return read(model, source, model.table_format(form), notes)


def _table(model: Model, source: Path, form: TableFormat, notes: list[str]) -> Labelled:
    targets, features = model.targets, cast(list[TableFeatures], model.features)
    kind: Kind = "number" if targets.task == "regression" else "category"
    extra: dict[str, Kind] = dict.fromkeys(targets.names, kind)
    if weight := _column_for("weight", model, source, form, notes):
        extra[weight] = "number"
    if group := _column_for("group", model, source, form, notes):
        extra[group] = "category"
    batches = list(read_batches(source, features, form, extra, (), notes))
    values = {key: _joined([read[key] for read, _ in batches]) for key in batches[0][0]}
    usable = usable_rows(
        {name: each for (name, _), each in values.items()}, targets.names, source.name, notes
    )
    values = {key: each[usable] for key, each in values.items()}
    rows = np.concatenate([batch.rows for _, batch in batches])[usable]

    prepared = transform_together(features, values)
    truth = _truth([values[name, kind] for name in targets.names], targets, f"{source}, row", rows)
    weights = values[weight, "number"] if weight else None
    if weights is not None and (faulty := ~(weights >= 0)).any():
        raise UserError(f"{source}, row {rows[faulty][0]}, needs a {weight} of 0 or more. Fill it in.")
    if weights is not None and not weights.any():
        raise UserError(f"Every {weight} in {source} is 0. Give some rows a weight.")
    groups = _numbered(values[group, "category"]) if group else None
    return Labelled(prepared, truth, "row", rows, weights, groups)


def _column_for(role: str, model: Model, source: Path, form: TableFormat, notes: list[str]) -> str | None:
    """The column of `data.weight` or `data.group`, if the model trained with one and the input has it."""
    if (name := getattr(model.checkpoints[0].config.data, role, None)) is None:
        return None
    header = open_table(source, form, model.targets.names).header
    if places := Names(header).match(name):
        return header[places[0]]
    notes.append(f"{source.name} has no column {name}, so its rows count without a {role}")
    return None


def _joined(pieces: list[Any]) -> Any:
    return np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else pl.concat(pieces)


def _numbered(cells: pl.Series) -> np.ndarray:
    """A row without a group is one of its own."""
    numbers = category_keys(cells).rank("dense").fill_null(0).to_numpy().astype(int) - 1
    numbers[numbers < 0] = numbers.max() + 1 + np.arange((numbers < 0).sum())
    return numbers


def _arrays_or_images(model: Model, source: Path, form: TableFormat, notes: list[str]) -> Labelled:
    targets, is_stored = model.targets, source.suffix.lower() in (".npz", ".npy")
    keep = [] if is_stored or source.is_dir() or is_picture(source) else targets.names
    batches, kept = zip(*prepared_batches(source, model.features, form, keep, notes), strict=True)
    prepared = list(map(np.concatenate, zip(*batches, strict=True)))
    cells = {
        name: pl.Series([cell for each in kept for cell in each[name]], dtype=pl.String) for name in kept[0]
    }
    place, names = "index", np.arange(len(prepared[0]))
    if is_stored:
        columns = _stored_targets(source, targets, len(names))
    elif keep:
        columns = [cells[name].str.strip_chars() for name in keep]
    else:
        place, names = "file", np.array(cells["file"].to_list())
        if targets.task != "classification" or not cells["file"].str.contains("/").all():
            raise UserError(
                f"evaluate needs each image's class. Arrange them as {source / 'CLASS' / 'IMAGE.png'}."
            )
        columns = [cells["file"].str.split("/").list.first()]
    return Labelled(prepared, _truth(columns, targets, f"{source}, {place}", names), place, names)


def _stored_targets(path: Path, targets: Targets, rows: int) -> list[pl.Series]:
    with open_arrays(path) as arrays:
        name = "y" if "x" in arrays else "y_test"
        if name not in arrays:
            raise UserError(
                f"{path} has no array {name}. Save the true answers under that name, beside the rows."
            )
        y = as_labels(arrays[name].read(), arrays[name].name)
    if targets.task == "classification" and y.shape[1] == targets.outputs and ((y == 1).sum(1) == 1).all():
        y = (y == 1).argmax(1)[:, None]
    if y.shape != (rows, len(targets.names)):
        raise UserError(f"{name} in {path} has shape {y.shape}, and needs {(rows, len(targets.names))}.")
    return [pl.Series(column if column.dtype.kind in "fiu" else column.astype(str)) for column in y.T]


def _truth(columns: Sequence[Any], targets: Targets, where: str, names: np.ndarray) -> np.ndarray:
    found = []
    for index, cells in enumerate(map(pl.Series, columns)):
        if targets.task == "regression":
            values, way_out = cells.cast(pl.Float64, strict=False).fill_nan(None), "It needs a number."
        else:
            labels = targets.labels[index]
            values = _places(cells.cast(pl.String), labels)
            way_out = f"The model knows {listed(labels)}: rename or remove the others."
        if values.has_nulls():
            row = values.is_null().arg_true()[0]
            raise UserError(f"{where} {names[row]}, has {cells[row]!r} for {targets.names[index]}. {way_out}")
        found.append(values.to_numpy())
    return found[0] if targets.task == "classification" else np.stack(found, axis=1)


def _places(cells: pl.Series, labels: list[str]) -> pl.Series:
    """The exact spelling wins, and else another of the same word or number."""
    written = cells.drop_nulls().unique().to_list()
    by_key = {key: place for place, key in enumerate(label_keys(labels))}
    exact = {label: place for place, label in enumerate(labels)}
    places = [
        exact.get(text, by_key.get(key)) for text, key in zip(written, label_keys(written), strict=True)
    ]
    return cells.replace_strict(written, pl.Series(places, dtype=pl.Int64), default=None)
