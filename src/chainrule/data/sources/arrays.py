"""The user's own arrays, in .npz files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from chainrule.config.data import Arrays
from chainrule.data.examples import PARTS, Examples, Part
from chainrule.data.locations import own_files, own_paths
from chainrule.data.npz import open_arrays, require_numbers
from chainrule.data.targets import Targets, classes, numbers_are_classes, require_repeats
from chainrule.errors import UserError
from chainrule.memory import require_memory
from chainrule.phrases import listed

Pair = tuple[np.ndarray, np.ndarray]

files = own_files


def read(config: Arrays) -> Examples:
    pairs: dict[Part, Pair] = {}
    notes: list[str] = []
    for part, path in own_paths(config).items():
        found, unused = _read_pairs(path, part)
        pairs |= found
        if unused:
            notes.append(f"Left out of {path.name}: {listed(unused)}")
    return examples_of(pairs, config.task, notes)


def examples_of(pairs: dict[Part, Pair], task: str, notes: Sequence[str] = ()) -> Examples:
    parts = {part: len(pairs[part][0]) for part in PARTS if part in pairs}
    x, y = (_joined(name, [pairs[part][i] for part in parts]) for i, name in enumerate("xy"))
    targets, y = _targets(y, task)
    return Examples(_as_inputs(x), y, targets, parts=parts, notes=tuple(notes))


def _read_pairs(path: Path, role: Part) -> tuple[dict[Part, Pair], list[str]]:
    """The (x, y) pairs of a file that was named for `role`, and the names of its other arrays."""
    with open_arrays(path) as arrays:
        suffixes = {
            part: f"_{part}" for part in (PARTS if role == "train" else [role]) if f"x_{part}" in arrays
        }
        suffixes.setdefault(role, "")
        names = [f"{axis}{suffix}" for suffix in suffixes.values() for axis in "xy"]
        if absent := [name for name in names if name not in arrays]:
            raise UserError(
                f"{path} has no array {absent[0]}, only {listed(arrays) or 'other files'}. "
                "Save x and y, or x_train and y_train with x_val, y_val, x_test and y_test as you have them."
            )
        # As read, and again as prepared.
        require_memory(2 * sum(arrays[name].nbytes for name in names), str(path), "Save fewer rows.")
        pairs = {}
        for part, suffix in suffixes.items():
            x, y = arrays[f"x{suffix}"], arrays[f"y{suffix}"]
            if x.shape[:1] != y.shape[:1]:
                raise UserError(
                    f"{x.name} has shape {x.shape} and y has {y.shape}. Put the rows first in both."
                )
            labels = y.read()
            labels = labels.astype(str) if labels.dtype.kind in "SU" else require_numbers(labels, y.name)
            pairs[part] = require_numbers(x.read(), x.name), labels.reshape(len(labels), -1)
        return pairs, [name for name in arrays if name not in names]


def _joined(name: str, parts: list[np.ndarray]) -> np.ndarray:
    # Bytes are pixels and other numbers are not, so joining the two would change what either means.
    forms = {
        (part.shape[1:], part.dtype.kind == "U", part.dtype == np.uint8 and part.ndim > 2) for part in parts
    }
    if len(forms) > 1:
        found = listed(f"{part.dtype} {part.shape}" for part in parts)
        raise UserError(f"The parts of {name} do not match: {found}. Give their rows one shape and type.")
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _as_inputs(x: np.ndarray) -> np.ndarray:
    if x.ndim > 4:
        raise UserError(f"x has shape {x.shape}. Reshape it to at most (rows, channels, height, width).")
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 4:
        raise UserError(
            f"x has shape {x.shape}, with its channels last. Images are (rows, channels, height, width): "
            "save x.transpose(0, 3, 1, 2)."
        )
    is_grey_images = x.ndim == 3 and x.dtype == np.uint8
    return x[:, None] if x.ndim == 1 or is_grey_images else x


def _targets(y: np.ndarray, task: str) -> tuple[Targets, np.ndarray]:
    """`y` is (rows, targets)."""
    values = np.unique(y)
    is_text = y.dtype.kind == "U"
    is_binary = not is_text and (set(values.tolist()) <= {0, 1} or set(values.tolist()) == {-1, 1})
    is_one_hot = is_binary and y.shape[1] > 1 and bool(np.all((y == 1).sum(axis=1) == 1))
    if task == "auto" and y.shape[1] == 1:
        is_numbered = y.dtype.kind in "iu" and values[0] == 0 and values[-1] == len(values) - 1 < len(y) / 2
        task = "classification" if is_text or is_numbered or numbers_are_classes(y) else "regression"
    elif task == "auto":
        task = "classification" if is_one_hot else "multilabel" if is_binary else "regression"

    names = ["y"] if y.shape[1] == 1 else [f"y{index}" for index in range(y.shape[1])]
    if task == "classification" and is_one_hot:
        return classes("y", [str(index) for index in range(y.shape[1])]), y.argmax(axis=1)
    if task == "classification" and y.shape[1] == 1:
        require_repeats("y", len(values), len(y))
        return classes("y", [str(value) for value in values]), np.searchsorted(values, y[:, 0])
    if task == "multilabel" and is_binary:
        labels = [str(value) for value in np.array([min(values[0], 0), 1], y.dtype)]
        return Targets("multilabel", names, [labels] * len(names)), y == 1
    if task == "regression" and not is_text:
        return Targets("regression", names), y.astype(np.float64)
    raise UserError(
        f"y, {y.dtype} of shape {y.shape}, does not suit data.task={task}. "
        "Classes are one label a row, multilabel is 0 or 1 for each label, and regression needs numbers."
    )
