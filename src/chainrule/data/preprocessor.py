"""From raw rows to a network's inputs and targets, in the same way for training and for predicting."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np

from chainrule.data.targets import Targets
from chainrule.errors import UserError
from chainrule.phrases import dimensions

if TYPE_CHECKING:
    from chainrule.data.dataset import Examples
    from chainrule.data.tables.encoding import TableFeatures

Features: TypeAlias = "Scaled | Pixels | TableFeatures"
# (all rows, the indices of the training rows, data.standardize) -> the features, and notes on them
FitFeatures = Callable[[Any, np.ndarray, bool], tuple[Features, list[str]]]

_BLOCK_CELLS = 2**20
# A block costs a table several calls for each column, so its blocks must not shrink as it widens.
_LEAST_TABLE_ROWS = 4_096


@dataclass(frozen=True)
class Preprocessor:
    """Fitted on the training rows alone. Its plain form is the `preparation` that a checkpoint stores."""

    features: Features
    targets: Targets

    @classmethod
    def fit(cls, examples: "Examples", rows: np.ndarray, standardize: bool) -> tuple[Self, list[str]]:
        features, notes = examples.fit_features(examples.x, rows, standardize)
        targets = examples.targets
        if targets.task == "regression" and not targets.scale:  # a stored run's targets keep their scale
            mean, scale = moments(examples.y, rows)
            targets = replace(targets, mean=mean.tolist(), scale=scale.tolist())
        return cls(features, targets), notes

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if isinstance(self.features, Pixels) else np.float32)

    def transform(self, examples: "Examples", rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raw, shape = examples.x, self.features.shape
        x = np.empty((len(rows), *shape), self.dtype)
        is_table = isinstance(raw, dict)
        for block in blocks(len(rows), shape, _LEAST_TABLE_ROWS if is_table else 1):
            taken: Any = {name: raw[name][rows[block]] for name in raw} if is_table else raw[rows[block]]
            x[block] = self.features.transform(taken)
        return x, self.targets.from_own_units(examples.y[rows])

    @classmethod
    def from_plain(cls, preparation: dict[str, Any]) -> Self:
        features, targets = preparation["features"], Targets(**preparation["targets"])
        if preparation["kind"] == "table":
            from chainrule.data.tables.encoding import TableFeatures

            return cls(TableFeatures.from_plain(features), targets)
        return cls((Pixels if preparation["kind"] == Pixels.kind else Scaled)(**features), targets)

    def to_plain(self) -> dict[str, Any]:
        features = self.features
        plain = asdict(features) if isinstance(features, Scaled | Pixels) else features.to_plain()
        return {"kind": features.kind, "features": plain, "targets": asdict(self.targets)}


@dataclass(frozen=True)
class Scaled:
    """feature = (value - mean) / scale, for each channel of an image, else along the last axis."""

    kind: ClassVar[str] = "array"
    shape: tuple[int, ...]
    mean: list[float]
    scale: list[float]

    def transform(self, raw: np.ndarray) -> np.ndarray:
        along = (-1, 1, 1) if len(self.shape) == 3 else (-1,)
        return ((raw - np.reshape(self.mean, along)) / np.reshape(self.scale, along)).astype(np.float32)


@dataclass(frozen=True)
class Pixels:
    """Images stay in bytes. The network takes feature = byte · scale + shift, for each channel."""

    kind: ClassVar[str] = "image"
    shape: tuple[int, ...]
    scale: list[float]
    shift: list[float]

    def transform(self, raw: np.ndarray) -> np.ndarray:
        if raw.dtype != np.uint8 and not np.array_equal(raw, np.clip(raw, 0, 255).round()):
            raise UserError("This model takes pixels as whole numbers from 0 to 255. Pass them unscaled.")
        return raw.astype(np.uint8, copy=False)

    def as_floats(self, prepared: np.ndarray) -> np.ndarray:
        scale, shift = np.array([self.scale, self.shift], np.float32)[:, :, None, None]
        return prepared * scale + shift


def shapes_agree(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Rows may come flat, or without their axes of length 1. No other shape is sure to mean the same."""
    ours, theirs = ([size for size in shape if size != 1] for shape in (found, wanted))
    return ours in (theirs, [math.prod(theirs)])


def fit_arrays(x: np.ndarray, rows: np.ndarray, standardize: bool) -> tuple[Features, list[str]]:
    shape = x.shape[1:]
    is_bytes = x.dtype == np.uint8 and x.ndim == 4
    if standardize:
        mean, scale = moments(x, rows)
    else:
        width = shape[0 if x.ndim == 4 else -1]
        mean, scale = np.zeros(width), np.full(width, 255.0 if is_bytes else 1.0)
    notes = [f"Inputs: {dimensions(shape)}{', standardised' if standardize else ''}"]
    if is_bytes:
        return Pixels(shape, (1 / scale).tolist(), (0 - mean / scale).tolist()), notes
    return Scaled(shape, mean.tolist(), scale.tolist()), notes


def moments(x: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of `x[rows]` for each channel or last index. A constant's deviation is 1."""
    axes = (0, 2, 3) if x.ndim == 4 else tuple(range(x.ndim - 1))
    # Sums of distances from one of the values do not cancel, and are exactly 0 for a constant.
    origin = x[rows[:1]].astype(np.float64).max(axes, keepdims=True)
    sums = np.zeros((2, origin.size))
    for block in blocks(len(rows), x.shape[1:]):
        distance = x[rows[block]] - origin
        sums += distance.sum(axes), np.square(distance, out=distance).sum(axes)
    mean, square = sums / (len(rows) * x[0].size / origin.size)
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    return origin.ravel() + mean, np.where(deviation > 0, deviation, 1.0)


def blocks(rows: int, shape: tuple[int, ...], least: int = 1) -> Iterator[slice]:
    """Slices of rows that are small enough for temporary copies not to count."""
    step = max(least, _BLOCK_CELLS // math.prod(shape))
    return (slice(start, start + step) for start in range(0, rows, step))
