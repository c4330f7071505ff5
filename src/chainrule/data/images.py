"""`data=images`: a folder for each class."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from chainrule.config.data import CommonData, Images
from chainrule.data.dataset import PARTS, Examples, Part
from chainrule.data.encoder import Encoder
from chainrule.data.files import own_paths
from chainrule.data.pictures import FULL_RANGE, decode, is_hidden, is_picture, survey, visible_files
from chainrule.data.preprocessor import Encoded, Features, Findings, Pixels, Preprocessor, fit_arrays
from chainrule.data.targets import classes
from chainrule.errors import UserError
from chainrule.memory import require_memory
from chainrule.phrases import counted, dimensions, listed

_PART_WORDS: dict[Part, str] = {
    "train": "train(ing)?|trn",
    "val": "val(id(ation)?)?|dev(el)?|eval(uation)?",
    "test": "test(ing)?|tst|hold.?out",
}
_LARGEST_KEPT, _RESIZED = 64, 32


@dataclass(frozen=True)
class _Picture:
    part: Part
    label: str
    path: Path
    name: str  # from the folder that the user named


def files(config: Images) -> dict[str, Path]:
    return {f"{picture.part}:{picture.name}": picture.path for picture in _find(config)[0]}


def read(config: Images, stored: Preprocessor | None = None) -> Examples:
    pictures, notes = _find(config)
    found = survey([picture.path for picture in pictures if picture.part == "train"])
    earlier = stored.features if stored else None
    window = earlier.window if isinstance(earlier, Pixels) else found.window
    shape = _shape(config, found.shapes or {(1, 1, 1)})  # if every file is damaged, decoding will say so
    if not (encoder := _encoder(config, window, earlier)):
        require_memory(
            2 * len(pictures) * math.prod(shape),  # as decoded, and again as split
            f"{counted(len(pictures), 'image')} of {shape[1]} × {shape[2]} pixels",
            "Lower data.image_size.",
        )
    trained = {picture.label for picture in pictures if picture.part == "train"}
    # `test/Cat` is the class of `train/cat`.
    by_folded = {label.casefold(): label for label in sorted(trained)}
    labels = [p.label if p.label in trained else by_folded.get(p.label.casefold(), p.label) for p in pictures]
    names, y = np.unique(labels, return_inverse=True)
    if all(_part_of(name) for name in names):
        raise UserError(
            f"The images in {config.path} lie directly in {listed(names.tolist())}, so they have no classes. "
            "Arrange them as train/CLASS/IMAGE.png."
        )
    for part in PARTS[1:]:
        held_out = {label for label, picture in zip(labels, pictures, strict=True) if picture.part == part}
        if held_out and not held_out & trained:
            raise UserError(
                f"No {part} image is of a class that has training images: they lie in "
                f"{listed(sorted(held_out), 4)}. Sort them into the classes' folders, or give only the train "
                "folder as data.path."
            )
    targets, fixes = classes("label", names.tolist()), set[str]()
    paths = [picture.path for picture in pictures]
    x = encoder.encode_once(paths, notes) if encoder else decode(paths, shape, window, fixes)
    if all(np.array_equal(image, x[0]) for image in x):
        raise UserError(
            f"All the images in {config.path} decode to the same pixels. "
            "Raise data.image_size or data.channels, or save their values as an array (data=arrays)."
        )
    if window != FULL_RANGE:
        notes.append(
            f"Pixels of 16 bits: {window[0]:,} is black and {window[0] + (256 << window[1]) - 1:,} is white"
        )
        fixes.add("blank_images")

    def fit(x: np.ndarray, rows: np.ndarray, config: CommonData, findings: Findings) -> Features:
        # An encoder's features are never codes for "no value", however far out they lie.
        features = fit_arrays(x, rows, config.model_copy(update={"keep_outliers": True}), findings)
        if encoder:
            return Encoded(**vars(features), encoder=vars(encoder))
        assert isinstance(features, Pixels)
        return replace(features, window=window)

    parts, names = (
        Counter(picture.part for picture in pictures),
        np.array([picture.name for picture in pictures]),
    )
    return Examples(x, y, targets, fit, parts, files=names, notes=tuple(notes), fixes=frozenset(fixes))


def _encoder(config: Images, window: tuple[int, int], earlier: "Features | None") -> Encoder | None:
    """`earlier` are the features of the run of init_from."""
    size = None if config.image_size == "auto" else _sides(config.image_size)
    encoder = Encoder.named(config.encoder, size, window) if config.encoder else None
    if not isinstance(earlier, Encoded):
        return encoder
    stored = Encoder(**earlier.encoder)
    if not encoder or encoder.digest != stored.digest or size not in (None, stored.shape[1:]):
        raise UserError(
            f"The run of init_from takes the features of data.encoder={stored.name} at "
            f"{dimensions(stored.shape[1:])} pixels. Use the same, or leave init_from out."
        )
    return replace(encoder, shape=stored.shape, window=stored.window)


def _find(config: Images) -> tuple[list[_Picture], list[str]]:
    """The labelled images in the order train, val, test, and notes on the files that were left out."""
    roots = own_paths(config)
    for root in roots.values():
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. data=images needs one with a folder for each class.")
    top = roots["train"]
    inner = _part_folders(top, config)
    has_parts = bool(inner)
    pictures, unlabelled, others, used = [], [], [], []
    for part in PARTS:
        in_top = has_parts and (part == "train" or part not in roots)
        if (folder := inner.get(part) if in_top else roots.get(part)) is None:
            continue
        used += [folder, folder.parent]
        above = folder.relative_to(top).parts if in_top else ()
        for path in visible_files(folder):
            label, *below = path.parts[len(folder.parts) :]
            name = "/".join([*above, label, *below])
            if not is_picture(path):
                others.append(name)
            elif below:
                pictures.append(_Picture(part, unicodedata.normalize("NFC", label), path, name))
            else:
                unlabelled.append(name)
    for part, root in roots.items():
        if not any(picture.part == part for picture in pictures):
            raise UserError(
                f"{root} has no images in class folders. Arrange them as {root / 'CLASS' / 'IMAGE.png'}."
            )
    beside = [folder.name for folder in _subfolders(top) if has_parts and folder not in used]
    left_out = {"not images": others, "in no class folder": unlabelled, "beside the train folder": beside}
    return pictures, [f"Left out, {why}: {listed(names, 3)}" for why, names in left_out.items() if names]


def _part_of(name: str) -> Part | None:
    """As in `val`, `seg_train`, `Test Set` or `train2017`."""
    patterns = {
        part: rf"(?<![a-z])({words})(set|data|images)?(?![a-z])" for part, words in _PART_WORDS.items()
    }
    found = [part for part, pattern in patterns.items() if re.search(pattern, name.lower())]
    return found[0] if len(found) == 1 else None


def _part_folders(top: Path, config: Images) -> dict[Part, Path]:
    """The folders of the parts that `top` is divided into, if it is."""
    folders = _subfolders(top)
    plain = [
        folder
        for folder in folders
        if re.fullmatch("(?i)train(ing)?|val(id(ation)?)?|test(ing)?", folder.name)
    ]
    parts = {
        part: folder for folder in (*folders, *plain) if (part := _part_of(folder.name))
    }  # a plain name wins
    # A folder of images called `train` is the class of that name, and so is a lone `train station`.
    if "train" in parts and _subfolders(parts["train"]) and (parts["train"] in plain or len(parts) > 1):
        # Archives unpack to seg_train/seg_train/CLASS.
        return {
            part: path / path.name if (path / path.name).is_dir() and len(_subfolders(path)) == 1 else path
            for part, path in parts.items()
        }
    below = [{folder.name for folder in _subfolders(each)} for each in folders]
    if config.task == "auto" and 2 <= len(folders) <= 4 and len(shared := set.intersection(*below)) >= 2:
        raise UserError(
            f"{listed(folder.name for folder in folders)} in {top} each hold {listed(sorted(shared), 4)}. "
            "If they are parts, name them with data.path, data.val_path and data.test_path. "
            "If they are classes, set data.task=classification."
        )
    return {}


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())


def _shape(config: Images, shapes: set[tuple[int, int, int]]) -> tuple[int, int, int]:
    channels = max(shape[0] for shape in shapes) if config.channels == "auto" else config.channels
    if config.image_size == "auto":
        (height, width), *others = {shape[1:] for shape in shapes}
        is_small_and_uniform = not others and max(height, width) <= _LARGEST_KEPT
        return (channels, height, width) if is_small_and_uniform else (channels, _RESIZED, _RESIZED)
    return channels, *_sides(config.image_size)


def _sides(size: int | list[int]) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, list) else (size, size)
