"""A source's rows, their split into training, validation and test rows, and the data set that results."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from chainrule.data.preprocessor import FitFeatures, Preprocessor, fit_arrays
from chainrule.data.targets import Targets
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
    fixes: frozenset[str] = frozenset()  # as in `Findings`
    # Of a table: each row's number as an editor shows it, and the columns that weigh, group and order rows.
    lines: np.ndarray | None = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # a table's header, and each column's role
    inherited: Problem | None = None  # of the run whose features these rows get, with `init_from`

    def place(self, index: int) -> str:
        """Where a row stands, for a message."""
        where = f"index {self.source_rows()[index]}" if self.lines is None else f"row {self.lines[index]}"
        part = np.cumsum(list(self.parts.values())).searchsorted(index, "right")
        return f"{where} of the {list(self.parts)[part]} rows" if part else where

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
    fixes: frozenset[str] = frozenset()  # as in `Findings`
    columns: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def preparation(self) -> dict[str, Any]:
        return self.preprocessor.to_plain()


def write_split(dataset: Dataset, path: Path) -> None:
    """Record the part that each row went to: by its place in its file, or by the name of its image."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["row" if dataset.train.files is None else "file", "split"])
        for part, split in zip(PARTS, (dataset.train, dataset.val, dataset.test), strict=True):
            names = split.rows.tolist() if split.files is None else map(escape_formula, split.files)
            writer.writerows((name, part) for name in names)
