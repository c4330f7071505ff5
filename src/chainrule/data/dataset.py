"""A source's rows, their split into training, validation and test rows, and the data set that results."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from chainrule.config.data import CommonData
from chainrule.data.preprocessor import FitFeatures, Preprocessor, fit_arrays
from chainrule.data.targets import Targets
from chainrule.errors import UserError
from chainrule.phrases import counted
from chainrule.problem import Problem
from chainrule.runs.files import escape_formula, replacing

Part = Literal["train", "val", "test"]
PARTS: tuple[Part, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Examples:
    """What a source hands over: its rows, read and decoded, but not yet split or prepared."""

    x: Any  # an array, or a table's columns by name
    y: np.ndarray  # (rows,) class indices, else (rows, outputs) in the user's units
    targets: Targets
    fit_features: FitFeatures = fit_arrays
    # Where the source brings its own validation or test rows: the size of each part, in the order of `x`.
    parts: Mapping[Part, int] = field(default_factory=dict)
    rows: np.ndarray | None = None  # where each row stands in its file, if rows were left out
    files: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    def source_rows(self) -> np.ndarray:
        if self.rows is not None:
            return self.rows
        return np.concatenate([np.arange(size) for size in self.parts.values() or [len(self.y)]])


@dataclass(frozen=True)
class Split:
    x: np.ndarray  # (rows, *input_shape): float32 features, or an image's bytes
    y: np.ndarray  # (rows,) int64 classes, else (rows, outputs) float32
    rows: np.ndarray  # (rows,) where each row stands in its source, from 0
    files: np.ndarray | None = None  # (rows,) the names of image files
    weights: np.ndarray | None = None  # (rows,) float32, with a mean of 1 over the training rows

    def __len__(self) -> int:
        return len(self.x)


@dataclass(frozen=True)
class Dataset:
    problem: Problem
    train: Split
    val: Split  # may be empty
    test: Split  # may be empty
    preprocessor: Preprocessor
    notes: tuple[str, ...] = ()  # what was understood, shown before training

    @cached_property
    def preparation(self) -> dict[str, Any]:
        return self.preprocessor.to_plain()


def split_rows(strata: np.ndarray, given: Mapping[Part, int], config: CommonData) -> dict[Part, np.ndarray]:
    """Sorted row indices for each part. `strata` holds each row's class; `given` is `Examples.parts`."""
    ends = np.cumsum(list(given.values()), dtype=int)
    parts = dict(zip(given or PARTS[:1], np.split(np.arange(len(strata)), ends[:-1]), strict=True))
    pool = len(parts["train"])
    # Rows are held out from the end of this order.
    rest = parts["train"] if config.split == "ordered" else _mixed(strata[:pool], config.split_seed)

    if "test" not in parts:
        rest, parts["test"] = _hold_out(rest, config.test_fraction * pool)
    if config.folds:
        if "val" in parts:
            raise UserError("data.folds picks the validation rows, but the data brings its own. Drop either.")
        rest, parts["val"] = _fold(rest, config.folds, config.fold, config.split == "ordered")
    elif "val" not in parts:
        rest, parts["val"] = _hold_out(rest, config.val_fraction * pool)

    if not len(rest):
        raise UserError(
            f"None of the {counted(pool, 'row')} is left to train on. "
            "Lower data.val_fraction and data.test_fraction; either may be 0."
        )
    size = config.train_size or len(rest)
    if size > len(rest):
        raise UserError(f"data.train_size={size} is more than the {len(rest):,} training rows. Lower it.")
    parts["train"] = rest[-size:] if config.split == "ordered" else rest[:size]
    return {part: np.sort(parts[part]) for part in PARTS}


def _mixed(strata: np.ndarray, seed: int) -> np.ndarray:
    """A random order in which every stretch has the classes in their overall proportions."""
    # RandomState's stream is frozen, so a split is the same under every version of NumPy.
    shuffled = np.random.RandomState(seed).permutation(len(strata))
    labels = strata[shuffled]
    counts = np.bincount(labels)
    rank = np.empty(len(labels))
    rank[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(
        counts.cumsum() - counts, counts
    )
    # Each class is spread evenly over (0, 1), but for one row at the very front, which is sure to train.
    place = np.where(rank == 0, 0, (rank + 0.5) / counts[labels])
    return shuffled[np.argsort(place, kind="stable")]


def _hold_out(rows: np.ndarray, amount: float) -> tuple[np.ndarray, np.ndarray]:
    cut = max(0, len(rows) - (max(1, round(amount)) if amount else 0))
    return rows[:cut], rows[cut:]


def _fold(rows: np.ndarray, folds: int, fold: int, ordered: bool) -> tuple[np.ndarray, np.ndarray]:
    if len(rows) < folds + ordered:
        raise UserError(f"data.folds={folds} is too many for {counted(len(rows), 'row')}. Lower it.")
    pieces = np.array_split(rows, folds + ordered)
    if ordered:  # a forecast never trains on rows that follow its validation rows
        return np.concatenate(pieces[: fold + 1]), pieces[fold + 1]
    held_out = pieces.pop(fold)
    return np.concatenate(pieces), held_out


def write_split(dataset: Dataset, path: Path) -> None:
    """Record the part that each row went to: by its place in its file, or by the name of its image."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["row" if dataset.train.files is None else "file", "split"])
        for part, split in zip(PARTS, (dataset.train, dataset.val, dataset.test), strict=True):
            names = split.rows.tolist() if split.files is None else map(escape_formula, split.files)
            writer.writerows((name, part) for name in names)
