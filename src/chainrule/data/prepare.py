"""From a source's examples to a data set: split, fit the preprocessor, transform, and say what was found."""

import math
from dataclasses import replace

import numpy as np

from chainrule.config.data import Arrays, DataConfig, OwnData, Table, TorchData
from chainrule.data.dataset import Dataset, Examples, Part, Split
from chainrule.data.diagnostics import leak_notes, repeat_notes
from chainrule.data.image_statistics import patch_moments
from chainrule.data.knots import knots_of
from chainrule.data.outliers import FarValues, far_targets, most_far
from chainrule.data.preprocessor import Findings, Pixels, Preprocessor, Scaled, blocks
from chainrule.data.splits import split_rows
from chainrule.errors import UserError
from chainrule.memory import require_memory
from chainrule.phrases import counted, listed
from chainrule.problem import Problem

Parts = dict[Part, np.ndarray]


def prepare_dataset(examples: Examples, config: DataConfig) -> Dataset:
    task, findings = examples.targets.task, Findings(fixes=set(examples.fixes))
    if config.task not in ("auto", task):
        raise UserError(f"data={config.name} is for {task}, not data.task={config.task}. Leave that key out.")
    strata = examples.y if task == "classification" else np.zeros(len(examples.y), int)
    parts = split_rows(strata, examples.parts, config, examples.groups, examples.times)
    far_rows, far_cells = FarValues(), FarValues()
    if task == "regression" and isinstance(config, Table | Arrays | TorchData) and not config.keep_outliers:
        far = far_targets(examples.y, parts)
        for name, values, is_far in zip(examples.targets.names, examples.y.T, far.T, strict=True):
            far_rows.add(name, values, is_far, examples.place)
        parts = {part: rows[~far[rows].any(axis=1)] for part, rows in parts.items()}
    used = np.sort(np.concatenate(list(parts.values())))
    if config.log_target:
        _require_positive(examples, used)

    preprocessor = Preprocessor.fit(examples, parts["train"], config, findings)
    if isinstance(config, Table) and config.target_encoding and not examples.inherited:
        preprocessor = _with_means(preprocessor, examples, parts["train"])
    features, width = preprocessor.features, math.prod(preprocessor.features.shape)
    require_memory(
        len(used) * width * preprocessor.dtype.itemsize,
        f"{len(used):,} rows of {width:,} features",
        "Use fewer rows (data.train_size) or fewer features.",
    )
    # A network has no good answer for such a row, whose error would then pick the epoch and the winner.
    is_spoiled = _count_far(examples, preprocessor, used, far_cells)[parts["val"]]
    spoiled = int(is_spoiled.sum()) if is_spoiled.sum() <= most_far(len(is_spoiled)) < len(is_spoiled) else 0
    parts["val"] = parts["val"][~is_spoiled] if spoiled else parts["val"]
    source_rows, weights = examples.source_rows(), _weights(examples.weights, parts)
    train, val, test = (
        Split(
            *preprocessor.transform(examples, rows),
            rows=source_rows[rows],
            files=None if examples.files is None else examples.files[rows],
            weights=None if weights is None else weights[rows],
        )
        for rows in parts.values()
    )
    problem = _problem(preprocessor, train)
    if not isinstance(features, Scaled | Pixels):
        from chainrule.data.tables.target_encoding import hide_own_targets

        hide_own_targets(features, examples, parts["train"], train.x)
        problem = replace(problem, knots=(examples.inherited or problem).knots or knots_of(train.x))

    notes = [
        f"Rows: {len(train):,} to train, {len(val):,} to validate, {len(test):,} to test",
        preprocessor.targets.describe(examples.y),
    ]
    for count, amount in enumerate(("no training rows", "a single training row")):
        if rare := [examples.targets.labels[0][i] for i, n in enumerate(problem.class_counts) if n == count]:
            notes.append(f"Classes with {amount}: {listed(rare)}")
    notes += [*findings.notes, *examples.notes]
    far_notes = far_cells.notes() + far_rows.notes("Left out, far targets")
    far_notes += [f"Left out of the validation rows: {counted(spoiled, 'row')} with a far value"] * bool(
        spoiled
    )
    if far_notes:
        notes += [*far_notes, "To take far values as they are, set data.keep_outliers=true."]
        findings.fixes.add("far_values")
    if not isinstance(features, Scaled | Pixels):
        inputs = {column.name: examples.x[column.name] for column in features.columns}
        notes += leak_notes(inputs, examples.y, parts["train"])
    if isinstance(config, OwnData | TorchData):
        notes += repeat_notes(train, val, test)
    columns = {name: findings.columns.get(name, role) for name, role in examples.columns.items()}
    return Dataset(problem, train, val, test, preprocessor, tuple(notes), frozenset(findings.fixes), columns)


def _with_means(preprocessor: Preprocessor, examples: Examples, rows: np.ndarray) -> Preprocessor:
    from chainrule.data.tables.target_encoding import with_means

    assert not isinstance(preprocessor.features, Scaled | Pixels)
    return replace(preprocessor, features=with_means(preprocessor.features, examples, rows))


def _count_far(
    examples: Examples, preprocessor: Preprocessor, rows: np.ndarray, tally: FarValues
) -> np.ndarray:
    """Returns whether each of the examples has a far value that no feature flags as missing."""
    features, unflagged = preprocessor.features, np.zeros(len(examples.y), bool)
    if isinstance(features, Scaled):
        for block in blocks(len(rows), features.shape):
            some = rows[block]
            far = features.count_far(examples.x[some], lambda i: examples.place(some[i]), tally)  # noqa: B023
            unflagged[some] = far.reshape(len(some), -1).any(axis=1)
    elif not isinstance(features, Pixels):
        taken = slice(None) if len(rows) == len(examples.y) else rows
        for column in features.columns:
            far = column.count_far(examples.x[column.name][taken], lambda i: examples.place(rows[i]), tally)
            if not column.flags_missing:
                unflagged[taken] |= far
    return unflagged


def _require_positive(examples: Examples, rows: np.ndarray) -> None:
    if (task := examples.targets.task) != "regression":
        raise UserError(
            f"data.log_target is for amounts, and this is {task}. Set data.task=regression, or drop it."
        )
    for index, target in np.argwhere(examples.y[rows] <= 0)[:1]:
        name, row = examples.targets.names[target], rows[index]
        raise UserError(
            f"data.log_target needs amounts above 0, and {name} has {examples.y[row, target]:g} in "
            f"{examples.place(row)}. Add a constant to that column, or drop the key."
        )


def _weights(weights: np.ndarray | None, parts: Parts) -> np.ndarray | None:
    if weights is None:
        return None
    for part, rows in parts.items():
        if len(rows) and not weights[rows].any():
            raise UserError(
                f"data.weight is 0 for all the {part} rows. Give some a weight, or drop those rows."
            )
    return (weights / weights[parts["train"]].mean()).astype(np.float32)


def _problem(preprocessor: Preprocessor, train: Split) -> Problem:
    features, targets = preprocessor.features, preprocessor.targets
    counts = np.bincount(train.y, minlength=targets.outputs).tolist() if train.y.ndim == 1 else []
    scale, shift = (features.scale, features.shift) if isinstance(features, Pixels) else ([], [])
    return Problem(
        targets.task,
        features.shape,
        targets.outputs,
        class_counts=tuple(counts),
        target_scale=tuple(targets.scale),
        target_mean=tuple(targets.mean),
        log_target=targets.log,
        target_range=tuple((float(y.min()), float(y.max())) for y in train.y.T) if targets.scale else (),
        pixel_scale=tuple(scale),
        pixel_shift=tuple(shift),
        patch_moments=patch_moments(train, features),
        rows=len(train),
    )
