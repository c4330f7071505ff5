"""New rows for a model that was trained on arrays or images."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from chainrule.config.data import TableFormat
from chainrule.data.chunk import Chunk, is_path
from chainrule.data.features import Features, Pixels, blocks, shapes_agree
from chainrule.data.locations import existing
from chainrule.data.npz import StoredArray, open_arrays, require_numbers
from chainrule.data.pictures import decode, is_picture, visible_files
from chainrule.errors import UserError, did_you_mean
from chainrule.phrases import counted, listed

_PICTURES_AT_A_TIME = 256


def array_chunks(
    rows: Any, features: Features, form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[Chunk]:
    path = existing(rows) if is_path(rows) else None
    if path and path.suffix.lower() in (".npz", ".npy"):
        yield from _stored_chunks(path, keep, notes)
    elif path and (path.is_dir() or is_picture(path)):
        yield from _file_chunks(path, keep, notes)
    elif path or hasattr(rows, "columns"):
        from chainrule.data.table_rows import number_chunks

        for values, carried in number_chunks(rows, form, keep, notes):
            yield Chunk(partial(_shaped, values, str(path or "The input")), carried)
    elif pictures := _as_pictures(rows):
        for start in range(0, len(pictures), _PICTURES_AT_A_TIME):
            yield Chunk(partial(_decoded, pictures[start : start + _PICTURES_AT_A_TIME]))
    else:
        values = require_numbers(np.atleast_1d(rows), "The input")
        if values.size == math.prod(features.shape) and len(values) > 1:  # one row, without an axis for rows
            values = values[None]
        for block in blocks(len(values), features.shape):
            yield Chunk(partial(_shaped, values[block], "The input"))


def _stored_chunks(path: Path, keep: Sequence[str], notes: list[str]) -> Iterator[Chunk]:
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
            yield Chunk(partial(_shaped, require_numbers(values, x.name, start), x.name), carried)
            start = rows.stop


def _kept(arrays: dict[str, StoredArray], name: str, x: StoredArray) -> np.ndarray:
    if (array := arrays.get(name.lower())) is None:
        raise UserError(f"--keep: there is no array {name} beside {x.name}. {did_you_mean(name, arrays)}")
    if array.shape != x.shape[:1]:
        raise UserError(f"--keep: {array.name} has shape {array.shape}. It needs one value for each row.")
    return array.read()


def _file_chunks(path: Path, keep: Sequence[str], notes: list[str]) -> Iterator[Chunk]:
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
            yield Chunk(partial(_decoded, pictures), {"file": names})
    if not found:
        raise UserError(f"{path} holds no images. Name an image, a folder of them, or an .npz file.")
    notes += [f"Left out, not images: {counted(skipped, 'file')}"] * bool(skipped)


def _as_pictures(rows: Any) -> list[Path | Image.Image]:
    items = rows if isinstance(rows, list | tuple) else [rows]
    if not all(is_path(item) or isinstance(item, Image.Image) for item in items):
        return []
    return [existing(item) if is_path(item) else item for item in items]


def _decoded(pictures: Sequence[Path | Image.Image], features: Features) -> np.ndarray:
    if not isinstance(features, Pixels) or features.shape[0] not in (1, 3):
        raise UserError(
            f"This model was not trained on image files or bytes. Give it rows of shape {features.shape} "
            "on the scale of its training data, in an .npz file."
        )
    return decode(pictures, features.shape)


def _shaped(values: np.ndarray, name: str, features: Features) -> np.ndarray:
    if not shapes_agree(values.shape[1:], features.shape):
        found, wanted = (sorted(n for n in shape if n != 1) for shape in (values.shape[1:], features.shape))
        raise UserError(
            f"{name} has rows of shape {values.shape[1:]}, and the model takes {features.shape}. "
            + ("Put the channels first." if found == wanted else "Give rows of that shape.")
        )
    return values.reshape(len(values), *features.shape)
