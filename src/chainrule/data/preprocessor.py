"""From raw rows to a network's inputs and targets, in the same way for training and for predicting."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np

from chainrule.config.data import CommonData
from chainrule.data.outliers import UNBOUNDED, FarValues, bounds, is_constant
from chainrule.data.targets import Targets
from chainrule.errors import UserError
from chainrule.phrases import dimensions

if TYPE_CHECKING:
    from chainrule.data.dataset import Examples
    from chainrule.data.tables.encoding import TableFeatures

Features: TypeAlias = "Scaled | Pixels | TableFeatures"
# (all rows, the indices of the training rows, the config, where to put findings) -> the features
FitFeatures = Callable[[Any, np.ndarray, CommonData, "Findings"], Features]

VERSION = 2  # of the plain form. Version 1 had no bounds.
_BLOCK_CELLS = 2**20
# A block costs a table several calls for each column, so its blocks must not shrink as it widens.
_LEAST_TABLE_ROWS = 4_096


@dataclass(frozen=True)
class Findings:
    """What turns up while data is read and prepared."""

    notes: list[str] = field(default_factory=list)
    fixes: set[str] = field(default_factory=set)  # those of `runs.identity.FIXES` that changed this data
    columns: dict[str, str] = field(default_factory=dict)  # how each column of a table was taken


@dataclass(frozen=True)
class Preprocessor:
    """Fitted on the training rows alone. Its plain form is the `preparation` that a checkpoint stores."""

    features: Features
    targets: Targets

    @classmethod
    def fit(cls, examples: "Examples", rows: np.ndarray, config: CommonData, findings: Findings) -> Self:
        features, targets = examples.fit_features(examples.x, rows, config, findings), examples.targets
        # A stored run's targets keep their scale.
        if targets.task == "regression" and (not targets.scale or targets.log != config.log_target):
            mean, scale = moments(np.log(examples.y[rows]) if config.log_target else examples.y[rows])
            targets = replace(targets, mean=mean.tolist(), scale=scale.tolist(), log=config.log_target)
        return cls(features, targets)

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
        if (version := preparation.get("version", 1)) > VERSION:
            raise UserError(f"This run's preparation has version {version}. Upgrade chainrule to use it.")
        features, targets = preparation["features"], Targets(**preparation["targets"])
        if preparation["kind"] == "table":
            from chainrule.data.tables.encoding import TableFeatures

            return cls(TableFeatures.from_plain(features), targets)
        kinds: dict[str, Callable[..., Features]] = {Pixels.kind: Pixels, Encoded.kind: Encoded}
        return cls(kinds.get(preparation["kind"], Scaled)(**features), targets)

    def to_plain(self) -> dict[str, Any]:
        features = self.features
        plain = asdict(features) if isinstance(features, Scaled | Pixels) else features.to_plain()
        return {"version": VERSION, "kind": features.kind, "features": plain, "targets": asdict(self.targets)}


def assumed_bounds(mean: float, scale: float) -> tuple[float, float]:
    """For version 1. None of 10,000 values is over 100 deviations out. A scale of 1 was not fitted."""
    return UNBOUNDED if scale == 1 else (mean - 100 * scale, mean + 100 * scale)


@dataclass(frozen=True)
class Scaled:
    """feature = (value - mean) / scale, or 0 outside [low, high].

    These run along the channels of an image, else along the last axis.
    """

    kind: ClassVar[str] = "array"
    shape: tuple[int, ...]
    mean: list[float]
    scale: list[float]
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        for low, high in () if self.low else map(assumed_bounds, self.mean, self.scale):
            self.low.append(low)
            self.high.append(high)

    def transform(self, raw: np.ndarray) -> np.ndarray:
        features = (raw - self._along(self.mean)) / self._along(self.scale)
        features[self._far(raw)] = 0
        return features.astype(np.float32)

    def count_far(self, raw: np.ndarray, place: Callable[[int], str], tally: FarValues) -> np.ndarray:
        tally.add("x", raw, far := self._far(raw), place)
        return far

    def _far(self, raw: np.ndarray) -> np.ndarray:
        return (raw < self._along(self.low)) | (raw > self._along(self.high))

    def _along(self, values: list[float]) -> np.ndarray:
        return np.reshape(values, (-1, 1, 1) if len(self.shape) == 3 else -1)


@dataclass(frozen=True)
class Encoded(Scaled):
    """Scaled features of images, from a pretrained network."""

    kind: ClassVar[str] = "encoded"
    encoder: dict[str, Any] = field(default_factory=dict)  # the fields of an `Encoder`


@dataclass(frozen=True)
class Pixels:
    """Images stay in bytes. The network takes feature = byte · scale + shift, for each channel."""

    kind: ClassVar[str] = "image"
    shape: tuple[int, ...]
    scale: list[float]
    shift: list[float]
    # (black, bits): a pixel of 16 bits becomes the byte (pixel - black) >> bits.
    window: tuple[int, int] = (0, 8)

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


def fit_arrays(x: np.ndarray, rows: np.ndarray, config: CommonData, findings: Findings) -> Features:
    shape, axis = x.shape[1:], 1 if x.ndim == 4 else x.ndim - 1
    is_bytes = x.dtype == np.uint8 and x.ndim == 4
    if config.standardize:
        mean, scale = moments(x, rows)
    else:
        mean, scale = np.zeros(x.shape[axis]), np.full(x.shape[axis], 255.0 if is_bytes else 1.0)
    findings.notes.append(f"Inputs: {dimensions(shape)}{', standardised' if config.standardize else ''}")
    if is_bytes:
        return Pixels(shape, (1 / scale).tolist(), (0 - mean / scale).tolist())

    limits = np.tile(UNBOUNDED, (len(mean), 1))
    if not config.keep_outliers and x.itemsize == 1:  # no byte is far, but new rows need not be bytes
        limits[:] = bounds(np.array([0, 255]))
    for index, values in enumerate(() if x.itemsize == 1 else _training_values(x, rows, axis)):
        if not config.keep_outliers:
            limits[index] = bounds(values)
        usual = values[(values >= limits[index, 0]) & (values <= limits[index, 1])]
        if config.standardize and len(usual) < len(values):
            mean[index], scale[index] = usual.mean(dtype=float), usual.std(dtype=float)
        if scale[index] != 1 and is_constant(usual):
            scale[index] = 1
            findings.fixes.add("rounding")
    return Scaled(shape, mean.tolist(), scale.tolist(), *limits.T.tolist())


def _training_values(x: np.ndarray, rows: np.ndarray, axis: int) -> Iterator[np.ndarray]:
    """Of each feature or channel in turn. Neighbours share cache lines, so they are copied together."""
    step = 32 if axis == x.ndim - 1 else 1
    for start in range(0, x.shape[axis], step):
        some = np.moveaxis(np.moveaxis(x, axis, -1)[rows, ..., start : start + step], -1, 0)
        yield from np.ascontiguousarray(some).reshape(len(some), -1)


def moments(x: np.ndarray, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of `x[rows]` for each channel or last index. A constant's deviation is 1."""
    rows = np.arange(len(x)) if rows is None else rows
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
