"""`data=arrays`: NumPy's files, read without pickle."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from chainrule.config.data import Arrays
from chainrule.data.dataset import PARTS, Examples, Part
from chainrule.data.files import intact, own_files, own_paths
from chainrule.data.outliers import LARGEST
from chainrule.data.preprocessor import blocks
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
            pairs[part] = require_numbers(x.read(), x.name), as_labels(y.read(), y.name)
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


@dataclass(frozen=True)
class StoredArray:
    """An array whose header has been read, so that its size is known before its values are."""

    name: str  # for messages
    file: IO[bytes]
    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        self._require_rows()
        self.file.seek(0)
        return npy.read_array(self.file, allow_pickle=False)

    def blocks(self) -> Iterator[np.ndarray]:
        self._require_rows()
        if self.by_columns:  # no row is whole before the file's end
            yield self.read()
            return
        for block in blocks(self.shape[0], self.shape[1:]):
            shape = (min(block.stop, self.shape[0]) - block.start, *self.shape[1:])
            content = self.file.read(math.prod(shape) * self.dtype.itemsize)
            yield np.frombuffer(bytearray(content), self.dtype).reshape(shape)

    def _require_rows(self) -> None:
        if self.dtype.hasobject:
            raise UserError(
                f"{self.name} holds Python objects, and loading those could run code. "
                "Save it again after .astype(float) or, for labels, .astype(str)."
            )
        if not self.shape or 0 in self.shape:
            raise UserError(f"{self.name} has shape {self.shape}. It needs rows, along its first axis.")


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """The arrays of an .npz file by their names in lower case. That of an .npy file is called x."""
    if path.suffix.lower() not in (".npz", ".npy"):
        raise UserError(f"{path} is not an .npz file. Save arrays with np.savez; a CSV file is data=table.")
    with intact(path, zipfile.BadZipFile, ValueError), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            yield {"x": _stored(str(path), file)}
            return
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            yield {name.lower(): _stored(f"{name} in {path}", archive.open(f"{name}.npy")) for name in names}


def _stored(name: str, file: IO[bytes]) -> StoredArray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return StoredArray(name, file, *read_header(file))


def as_labels(y: np.ndarray, name: str) -> np.ndarray:
    """(rows, targets) of text or numbers."""
    labels = np.array(y.tolist(), str) if y.dtype.kind in "SUT" else require_numbers(y, name)
    return labels.reshape(len(y), -1)


def require_numbers(array: np.ndarray, name: str, first_row: int = 0) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} holds {array.dtype}, not numbers. Convert it, or use a table (data=table).")
    limit = np.float64(LARGEST)
    if array.dtype.kind == "f" and array.size and not -limit <= array.min() <= array.max() <= limit:
        row = np.argwhere(~(np.abs(array) <= limit))[0]
        value = array[tuple(row)]
        what = "NaN or infinity" if not np.isfinite(value) else f"{value:g}, which is too large for float32,"
        raise UserError(
            f"{name} has {what} at index {first_row + row[0]}. "
            "Replace such values or drop their rows; a table or a DataFrame may have missing ones."
        )
    return array
