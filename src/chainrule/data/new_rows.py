"""New rows for a trained model, from a file or from memory, prepared a batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from chainrule.config.data import TableFormat
from chainrule.data.arrays import StoredArray, open_arrays, require_numbers
from chainrule.data.encoder import Encoder
from chainrule.data.files import existing
from chainrule.data.in_memory import is_table, without_tensors
from chainrule.data.outliers import FarValues
from chainrule.data.pictures import decode, is_picture, visible_files
from chainrule.data.preprocessor import Encoded, Features, Pixels, Scaled, blocks, shapes_agree
from chainrule.errors import UserError, did_you_mean
from chainrule.phrases import counted, listed

Kept = dict[str, Sequence[str | None]]  # columns that pass through to the output

_PICTURES_AT_A_TIME = 256


def prepared_batches(
    rows: Any, features: Sequence[Any], form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[list[np.ndarray], Kept]]:
    """Each batch under each of the runs' `features`. Remarks on the input are added to `notes`."""
    rows = existing(rows) if isinstance(rows, str | Path) else without_tensors(rows)
    if hasattr(rows, "__len__") and len(rows) == 0:
        raise UserError("The input has no rows.")
    if features[0].kind == "table":
        from chainrule.data.tables.new_rows import encoded_batches

        yield from encoded_batches(rows, features, form, keep, notes)
        return
    name = str(rows) if isinstance(rows, Path) else "The input"
    far, done = FarValues(), 0
    for raw, kept in _raw_batches(rows, features[0].shape, form, keep, notes):
        encode = _encoding(raw)
        shaped = [_shaped(encode(each), name, each) for each in features]
        if isinstance(features[0], Scaled):
            features[0].count_far(shaped[0], lambda index: f"index {done + index}", far)  # noqa: B023
        done += len(raw)
        yield [each.transform(values) for each, values in zip(features, shaped, strict=True)], kept
    notes += far.notes()


def _raw_batches(
    rows: Any, shape: tuple[int, ...], form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[np.ndarray | list[Any], Kept]]:
    """Arrays of numbers, or lists of pictures: the runs of an ensemble may differ in their size."""
    is_path = isinstance(rows, Path)
    pictures = rows if isinstance(rows, list | tuple) else [rows]
    if is_path and rows.suffix.lower() in (".npz", ".npy"):
        yield from _stored_batches(rows, keep, notes)
    elif is_path and (rows.is_dir() or is_picture(rows)):
        yield from _picture_batches(rows, keep, notes)
    elif is_path or is_table(rows):
        from chainrule.data.tables.new_rows import number_batches

        yield from number_batches(rows, form, keep, notes)
    elif all(isinstance(picture, str | Path | Image.Image) for picture in pictures):
        pictures = [each if isinstance(each, Image.Image) else existing(each) for each in pictures]
        for start in range(0, len(pictures), _PICTURES_AT_A_TIME):
            yield pictures[start : start + _PICTURES_AT_A_TIME], {}
    else:
        values = require_numbers(np.atleast_1d(rows), "The input")
        if values.size == math.prod(shape) and len(values) > 1:  # one row, without an axis for rows
            values = values[None]
        yield from ((values[block], {}) for block in blocks(len(values), shape))


def _stored_batches(path: Path, keep: Sequence[str], notes: list[str]) -> Iterator[tuple[Any, Kept]]:
    with open_arrays(path) as arrays:
        name = next((name for name in ("x", "x_test", *arrays) if name in arrays), "")
        if name not in ("x", "x_test") and len(arrays) != 1:
            raise UserError(f"{path} has no array x, only {listed(arrays)}. Save the rows to predict as x.")
        x = arrays[name]
        notes += [f"Predicted the rows of {x.name}"] * (name != "x")
        kept = {column: _kept(arrays, column, x) for column in keep}
        start = 0
        for values in x.blocks():
            rows = slice(start, start + len(values))
            carried = {column: cells[rows].astype(str).tolist() for column, cells in kept.items()}
            yield require_numbers(values, x.name, start), carried
            start = rows.stop


def _kept(arrays: dict[str, StoredArray], name: str, x: StoredArray) -> np.ndarray:
    if (array := arrays.get(name.lower())) is None:
        raise UserError(f"--keep: there is no array {name} beside {x.name}. {did_you_mean(name, arrays)}")
    if array.shape != x.shape[:1]:
        raise UserError(f"--keep: {array.name} has shape {array.shape}. It needs one value for each row.")
    return array.read()


def _picture_batches(path: Path, keep: Sequence[str], notes: list[str]) -> Iterator[tuple[Any, Kept]]:
    if set(keep) - {"file"}:
        raise UserError("Images have no columns to --keep. Their names are always written, as `file`.")
    folder, files = (path, visible_files(path)) if path.is_dir() else (path.parent, iter([path]))
    found = skipped = 0
    while some := list(islice(files, _PICTURES_AT_A_TIME)):
        pictures = list(filter(is_picture, some))
        found, skipped = found + len(pictures), skipped + len(some) - len(pictures)
        if pictures:
            # A name that is not UTF-8 could not be written.
            names = [p.relative_to(folder).as_posix().encode(errors="replace").decode() for p in pictures]
            yield pictures, {"file": names}
    if not found:
        raise UserError(f"{path} holds no images. Name an image, a folder of them, or an .npz file.")
    notes += [f"Left out, not images: {counted(skipped, 'file')}"] * bool(skipped)


def _encoding(raw: np.ndarray | list[Any]) -> Callable[[Features], np.ndarray | list[Any]]:
    """A batch as each run's encoder leaves it, if it has one. Runs with the same encoder share the work."""
    done: dict[Encoder, np.ndarray] = {}

    def encode(features: Features) -> np.ndarray | list[Any]:
        if not isinstance(features, Encoded) or (isinstance(raw, np.ndarray) and raw.ndim < 3):
            return raw
        if (encoder := Encoder(**features.encoder)) not in done:
            done[encoder] = encoder.encode(raw if isinstance(raw, list) else _as_pictures(raw))
        return done[encoder]

    return encode


def _as_pictures(images: np.ndarray) -> list[Image.Image]:
    if images.dtype != np.uint8 or images.shape[1:-2] not in ((), (1,), (3,)):
        raise UserError("This model takes image files, or bytes of shape (rows, channels, height, width).")
    planes = images.reshape(len(images), -1, *images.shape[-2:])
    return [Image.fromarray(each[0] if len(each) == 1 else np.moveaxis(each, 0, -1)) for each in planes]


def _shaped(values: np.ndarray | list[Any], name: str, features: Features) -> np.ndarray:
    if isinstance(values, list):
        if not isinstance(features, Pixels) or features.shape[0] not in (1, 3):
            raise UserError(
                f"This model was not trained on image files or bytes. Give it rows of shape {features.shape} "
                "on the scale of its training data, in an .npz file."
            )
        return decode(values, features.shape, features.window)
    if not shapes_agree(values.shape[1:], features.shape):
        found, wanted = (sorted(n for n in shape if n != 1) for shape in (values.shape[1:], features.shape))
        raise UserError(
            f"{name} has rows of shape {values.shape[1:]}, and the model takes {features.shape}. "
            + ("Put the channels first." if found == wanted else "Give rows of that shape.")
        )
    return values.reshape(len(values), *features.shape)
