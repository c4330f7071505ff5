"""`data=images`: a folder for each class, decoded to bytes of one shape."""

import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from chainrule.config.data import Images
from chainrule.data.dataset import PARTS, Examples, Part
from chainrule.data.files import own_paths
from chainrule.data.targets import classes
from chainrule.errors import UserError
from chainrule.memory import require_memory
from chainrule.phrases import counted, listed

_SUFFIXES = {"png", "jpg", "jpeg", "jfif", "bmp", "gif", "webp", "avif", "tif", "tiff", "ppm", "pgm"}
# Only these decoders may look at a file, whatever it is called: Pillow's EPS reader starts Ghostscript.
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM"]
_ORIENTATION = 0x0112
_PART_FOLDERS: dict[str, Part] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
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


def read(config: Images) -> Examples:
    pictures, notes = _find(config)
    shape = _shape(config, [picture.path for picture in pictures if picture.part == "train"])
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
    if all(name.lower() in _PART_FOLDERS for name in names):
        raise UserError(
            f"The images in {config.path} lie directly in {listed(names.tolist())}, so they have no classes. "
            "Arrange them as train/CLASS/IMAGE.png."
        )
    return Examples(
        decode([picture.path for picture in pictures], shape),
        y,
        classes("label", names.tolist()),
        parts=Counter(picture.part for picture in pictures),
        files=np.array([picture.name for picture in pictures]),
        notes=tuple(notes),
    )


def _find(config: Images) -> tuple[list[_Picture], list[str]]:
    """The labelled images in the order train, val, test, and notes on the files that were left out."""
    roots = own_paths(config)
    for root in roots.values():
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. data=images needs one with a folder for each class.")
    top = roots["train"]
    inner = {_PART_FOLDERS.get(folder.name.lower()): folder for folder in _subfolders(top)}
    # A folder of images called `train` is the class of that name.
    has_parts = "train" in inner and bool(_subfolders(inner["train"]))
    pictures, unlabelled, others, used = [], [], [], []
    for part in PARTS:
        in_top = has_parts and (part == "train" or part not in roots)
        if (folder := inner.get(part) if in_top else roots.get(part)) is None:
            continue
        used.append(folder)
        for path in visible_files(folder):
            label, *below = path.parts[len(folder.parts) :]
            name = "/".join([folder.name] * in_top + [label, *below])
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


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())


def _shape(config: Images, paths: list[Path]) -> tuple[int, int, int]:
    shapes = (
        {stored_shape(path) for path in paths} if "auto" in (config.channels, config.image_size) else set()
    )
    channels = max(shape[0] for shape in shapes) if config.channels == "auto" else config.channels
    if config.image_size == "auto":
        (height, width), *others = {shape[1:] for shape in shapes}
        is_small_and_uniform = not others and max(height, width) <= _LARGEST_KEPT
        return (channels, height, width) if is_small_and_uniform else (channels, _RESIZED, _RESIZED)
    height, width = config.image_size if isinstance(config.image_size, list) else [config.image_size] * 2
    return channels, height, width


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def visible_files(folder: Path) -> Iterator[Path]:
    """The files in and below `folder`, in order of name."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not is_hidden(entry.name):
            yield from visible_files(folder / entry.name) if entry.is_dir() else [folder / entry.name]


def is_picture(path: Path) -> bool:
    return path.suffix[1:].lower() in _SUFFIXES


def stored_shape(path: Path) -> tuple[int, int, int]:
    """(channels, height, width) when upright, from the file's header."""
    with _opened(path) as image:
        # A PNG's EXIF data may follow its pixels, and is not worth decoding them for.
        turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) > 4
        height, width = image.size if turned else image.size[::-1]
        return 1 if Image.getmodebase(image.mode) == "L" else 3, height, width


def decode(pictures: Sequence[Path | Image.Image], shape: tuple[int, ...]) -> np.ndarray:
    """(pictures, channels, height, width) bytes."""
    decoded = np.empty((len(pictures), *shape), np.uint8)

    def fill(start: int) -> None:
        for index, picture in enumerate(pictures[start : start + 64], start):
            if isinstance(picture, Image.Image):
                decoded[index] = _fitted(picture, shape, "An image")
            else:
                with _opened(picture) as image:
                    decoded[index] = _fitted(image, shape, str(picture))

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Pillow releases the interpreter while it decodes
        list(pool.map(fill, range(0, len(pictures), 64)))
    return decoded


def _fitted(image: Image.Image, shape: tuple[int, ...], name: str) -> np.ndarray:
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # which `convert` would clip to white or round to black
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise UserError(
                f"{name} holds measurements, not pixels of 8 or 16 bits. "
                "Convert it, or save the values as an array (data=arrays)."
            )
        image = Image.fromarray((pixels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with path.open("rb") as file:
        try:
            yield Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise UserError(f"{path} has too many pixels to decode. Scale it down.") from None
        except (OSError, SyntaxError, ValueError):
            raise UserError(f"{path} is damaged, cut short or not an image. Replace or remove it.") from None
