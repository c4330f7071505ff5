"""Image files to bytes of one shape."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps

from chainrule.errors import UserError
from chainrule.memory import core_limit
from chainrule.phrases import listed

T = TypeVar("T")

_SUFFIXES = {"png", "jpg", "jpeg", "jfif", "bmp", "gif", "webp", "avif", "tif", "tiff", "ppm", "pgm"}
# Only these decoders may look at a file, whatever it is called: Pillow's EPS reader starts Ghostscript.
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM"]
_ORIENTATION = 0x0112
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")  # raw modes: big-endian, little-endian or native
FULL_RANGE = (0, 8)  # the window that maps all of 16 bits to a byte
_HOT_PIXELS = 4  # so many of an image's brightest and darkest may be a sensor's faults


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def visible_files(folder: Path) -> Iterator[Path]:
    """The files in and below `folder`, in order of name."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not is_hidden(entry.name):
            yield from visible_files(folder / entry.name) if entry.is_dir() else [folder / entry.name]


def is_picture(path: Path) -> bool:
    return path.suffix[1:].lower() in _SUFFIXES and path.is_file()  # opening a pipe would wait for ever


@dataclass(frozen=True)
class Survey:
    shapes: set[tuple[int, int, int]]  # (channels, height, width) when upright
    window: tuple[int, int]  # as `Pixels.window`


def survey(paths: Sequence[Path]) -> Survey:
    """From the files' headers, and from the pixels of those with 16 bits. Damaged files are passed over."""
    shapes, levels = set(), []
    for path in paths:
        with suppress(_Damaged), _opened(path) as image:
            # A PNG's EXIF data may follow its pixels, and is not worth decoding them for.
            turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) > 4
            height, width = image.size if turned else image.size[::-1]
            shapes.add((1 if Image.getmodebase(image.mode) == "L" else 3, height, width))
            if image.mode != "F" and (deep := _deep_pixels(image)) is not None:
                pixels = deep.ravel()
                rank = min(_HOT_PIXELS, len(pixels) // 64)
                levels.append(np.partition(pixels, [rank, -1 - rank])[[rank, -1 - rank]])
    return Survey(shapes, _window(np.array(levels)) if levels else FULL_RANGE)


def _deep_pixels(image: Image.Image) -> np.ndarray | None:
    """Upright, where a channel has more than 8 bits. Transparency is left out."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(image))
    tiles, file = getattr(image, "tile", ()), getattr(image, "fp", None)
    if not (file and tiles and _DEEP_COLOUR.search(str(tiles[0].args))):
        return None
    # Pillow keeps the upper byte of a 16-bit colour. Told the other byte order, it gives the lower one.
    again = Image.open(file, formats=_FORMATS)
    again.tile = [tile._replace(args=_byte_swapped(tile.args)) for tile in tiles]
    lower, upper = (np.asarray(ImageOps.exif_transpose(each))[..., :3] for each in (again, image))
    return upper.astype(np.uint16) << 8 | lower


def _byte_swapped(args: Any) -> Any:
    """A decoder's arguments are its raw mode, or begin with that."""
    if not isinstance(args, str):
        return _byte_swapped(args[0]), *args[1:]
    order = sys.byteorder[0].upper() if args.endswith("N") else args[-1]
    return args[:-1] + ("L" if order == "B" else "B")


def _window(levels: np.ndarray) -> tuple[int, int]:
    """The 256 steps that cover nearly all of the images' (darkest, brightest) levels."""
    black = int(np.quantile(levels[:, 0], 0.02, method="higher"))
    white = int(np.quantile(levels[:, 1], 0.98, method="lower"))
    black = (
        black if white > 255 and white >= black > white / 2 else 0
    )  # a thermal camera's range is narrow and high
    return black, min(8, max(0, (white - black).bit_length() - 8)) if white else 0


def decode(
    pictures: Sequence[Path | Image.Image],
    shape: tuple[int, ...],
    window: tuple[int, int] = FULL_RANGE,
    fixes: set[str] | None = None,
) -> np.ndarray:
    """(pictures, channels, height, width) bytes. All the damaged files are named at once."""
    decoded, damaged = np.empty((len(pictures), *shape), np.uint8), []
    fixes = set() if fixes is None else fixes

    def fill(start: int) -> None:
        for index, picture in enumerate(pictures[start : start + 64], start):
            if isinstance(picture, Image.Image):
                decoded[index] = _fitted(picture, shape, window, "An image", fixes)
                continue
            try:
                with _opened(picture) as image:
                    decoded[index] = _fitted(image, shape, window, str(picture), fixes)
            except _Damaged:
                damaged.append(picture)

    with ThreadPoolExecutor(core_limit() or os.cpu_count()) as pool:  # Pillow releases the GIL to decode
        list(pool.map(fill, range(0, len(pictures), 64)))
    if len(damaged) == 1:
        raise UserError(f"{damaged[0]} is damaged, cut short or not an image. Replace or remove it.")
    if damaged:
        raise UserError(
            f"{len(damaged):,} files are damaged, cut short or not images. "
            f"Replace or remove them: {listed(sorted(damaged), 200)}"
        )
    return decoded


def _fitted(
    image: Image.Image, shape: tuple[int, ...], window: tuple[int, int], name: str, fixes: set[str]
) -> np.ndarray:
    channels, height, width = shape
    pixels, image = _deep_pixels(image), ImageOps.exif_transpose(image)
    if pixels is not None:  # which `convert` would clip to white or round to black
        if image.mode == "F" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise UserError(
                f"{name} holds measurements, not pixels of 8 or 16 bits. "
                "Convert it, or save the values as an array (data=arrays)."
            )
        levels = ((pixels.astype(np.int32) - window[0]) >> window[1]).clip(0, 255).astype(np.uint8)
        image = Image.fromarray(
            np.dstack([levels, np.asarray(image)[..., 3]]) if image.mode == "RGBA" else levels
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if is_white := _is_drawn_in_white(image):
            fixes.add("blank_images")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), image)
    image = image.convert("L" if channels == 1 else "RGB")
    image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _is_drawn_in_white(image: Image.Image) -> bool:
    """Whether most of what stands on a transparent ground would vanish on a white one."""
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() >= 128:
        return False
    return bool(alpha[np.asarray(image.convert("L")) >= 240].sum() > alpha.sum() / 2)


class _Damaged(Exception):
    pass


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with path.open("rb") as file:
        try:
            yield Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise UserError(f"{path} has too many pixels to decode. Scale it down.") from None
        except (OSError, SyntaxError, ValueError):
            raise _Damaged from None
