"""What the outputs stand for, and which task that makes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chainrule.errors import UserError
from chainrule.phrases import counted, listed
from chainrule.problem import Task

_MOST_NUMBERED_CLASSES = 20
_NOTE_WIDTH = 100


@dataclass(frozen=True)
class Targets:
    task: Task
    names: list[str]
    # For each target, its labels as the user wrote them: the classes, or a label's "no" and "yes".
    labels: list[list[str]] = field(default_factory=list)
    # Of regression: the network learns (value - mean) / scale, with `log` of the value's logarithm.
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    log: bool = False

    @property
    def outputs(self) -> int:
        return len(self.labels[0] if self.task == "classification" else self.names)

    def from_own_units(self, y: np.ndarray) -> np.ndarray:
        """As the network learns them."""
        if self.task == "regression":
            y = ((np.log(y) if self.log else y) - np.array(self.mean)) / np.array(self.scale)
        return np.ascontiguousarray(y, np.int64 if self.task == "classification" else np.float32)

    def to_own_units(self, outputs: Any) -> Any:
        """Undoes `from_own_units` for (rows, targets) amounts, in an array or a tensor."""
        if self.task != "regression":
            return outputs
        is_array = isinstance(outputs, np.ndarray)
        scale, mean = map(np.array if is_array else outputs.new_tensor, (self.scale, self.mean))
        amounts = outputs * scale + mean
        if not self.log:
            return amounts
        return np.exp(amounts) if is_array else amounts.exp()

    def describe(self, y: np.ndarray) -> str:
        if self.task == "regression":
            return _one_line(f"Task: regression of {'the logarithm of ' * self.log}", self.names)
        if self.task == "multilabel":
            return _one_line(f"Task: multilabel, {counted(self.outputs, 'label')}: ", self.names)
        counts = np.bincount(y, minlength=self.outputs)
        classes = [f"{label} ({n:,})" for label, n in zip(self.labels[0], counts, strict=True)]
        start = f"Task: classification of {self.names[0]}, {counted(self.outputs, 'class')}: "
        return _one_line(start, classes)


def _one_line(start: str, items: list[str]) -> str:
    """With as many of the items as fit."""
    lines = [start + listed(items, most) for most in range(10, 0, -1)]
    return next((line for line in lines if len(line) <= _NOTE_WIDTH), lines[-1])


def classes(name: str, labels: list[str]) -> Targets:
    if len(labels) < 2:
        raise UserError(
            f"Every row has the same {name}, {labels[0]!r}, so there is nothing to learn. "
            "Add rows of another class."
        )
    return Targets("classification", [name], [labels])


def numbered_classes(count: int) -> Targets:
    return classes("label", [str(label) for label in range(count)])


def numbers_are_classes(values: np.ndarray) -> bool:
    """Two values, or a few whole numbers that repeat, are labels. Other numbers are amounts."""
    distinct = np.unique(values)
    few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, len(values) / 2)
    return len(distinct) <= 2 or (few and bool(np.all(distinct % 1 == 0)))


def require_repeats(name: str, distinct: int, rows: int) -> None:
    if distinct > max(_MOST_NUMBERED_CLASSES, rows / 2):
        raise UserError(
            f"{name} has {distinct:,} different values in {rows:,} rows, too many to be classes. "
            "Choose another target or, for amounts, set data.task=regression."
        )
