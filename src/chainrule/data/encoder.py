"""`data.encoder`: a frozen pretrained network turns images into features, which are kept in a cache."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from PIL import Image
from platformdirs import user_cache_path

from chainrule.data.pictures import decode
from chainrule.errors import UserError, first_line, import_extra
from chainrule.phrases import counted
from chainrule.progress import Progress, progress
from chainrule.runs.files import replacing

CONFIG, WEIGHTS, PREPARATION = "config.json", "model.safetensors", "preprocessor_config.json"
_USUAL_SIDE = 224
_BATCH_PIXELS = 2**19  # of the images that pass through the network together
_SAVED_EVERY = 256  # images: the most that an interruption loses
_CACHE_VERSION = 1  # rises whenever the same file would give other features


@dataclass(frozen=True)
class Encoder:
    """All that it takes to give an image the same features again. Checkpoints store it."""

    name: str  # as the user wrote it
    folder: str | None  # the absolute path, unless it is from the hub
    revision: str | None  # its commit there
    digest: str  # of its files
    shape: tuple[int, ...]  # of the images that it is given
    window: tuple[int, int]  # as `Pixels.window`

    @classmethod
    def named(cls, name: str, size: Sequence[int] | None, window: tuple[int, int]) -> Self:
        """Without a `size`, images take the one that the network was trained on."""
        folder, is_local = locate(name), Path(name).expanduser().is_dir()
        config, preparation = settings(folder, name)
        sizes = preparation.get("crop_size") or preparation.get("size") or config.get("image_size")
        side = min(sizes.values()) if isinstance(sizes, dict) else np.min(sizes or _USUAL_SIDE)
        shape = (1 if config.get("num_channels") == 1 else 3, *(size or [int(side)] * 2))
        path, revision = (str(folder.absolute()), None) if is_local else (None, folder.name)
        return cls(name, path, revision, content_of(folder), shape, window)

    def _found(self) -> Path:
        """A project that has moved may still have the folder under the name that the user gave."""
        if self.folder is None:
            return _downloaded(self.name, self.revision)
        for folder in (Path(self.folder), Path(self.name).expanduser()):
            if folder.is_dir() and content_of(folder) == self.digest:
                return folder
        raise UserError(
            f"This model needs the encoder that it was trained with, and {self.folder} is missing or has "
            "changed. Put it back, or train again."
        )

    def encode(self, pictures: Sequence[Path | Image.Image]) -> np.ndarray:
        """(pictures, features). Only a few are decoded at a time."""
        from chainrule.data.pretrained import network_in

        network = network_in(self._found(), self.name, self.digest)
        count = max(1, _BATCH_PIXELS // (self.shape[1] * self.shape[2]))
        batches = (pictures[start : start + count] for start in range(0, len(pictures), count))
        return np.concatenate([network(decode(batch, self.shape, self.window)) for batch in batches])

    def encode_once(self, paths: Sequence[Path], notes: list[str]) -> np.ndarray:
        """As `encode`, but a file whose content was encoded before is taken from the cache."""
        key = repr((_CACHE_VERSION, self.digest, self.shape, self.window))
        folder = user_cache_path("chainrule") / "features" / hashlib.sha256(key.encode()).hexdigest()[:32]
        contents = [_file_digest(path) for path in paths]
        known = _read_cache(folder, set(contents))
        new = {content: path for content, path in zip(contents, paths, strict=True) if content not in known}
        decode(list(new.values()), (1, 1, 1), self.window)  # names all damaged files before the long wait
        todo = list(new)
        with progress(len(new), noun="image") as report:
            for start in range(0, len(todo), _SAVED_EVERY):
                some = todo[start : start + _SAVED_EVERY]
                features = self.encode([new[content] for content in some])
                known.update(zip(some, features, strict=True))
                _write_cache(folder, some, features)
                report("encoder", start + len(some), Progress(1.0))
        cached = sum(content not in new for content in contents)
        notes.append(
            f"Encoder: {self.name} at {self.shape[1]} × {self.shape[2]} pixels; "
            f"{counted(len(new), 'image')} encoded, {cached:,} from the cache"
        )
        return np.stack([known[content] for content in contents])


def _read_cache(folder: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    known: dict[str, np.ndarray] = {}
    for path in sorted(folder.glob("*.npz")):
        # The images of a damaged file are encoded again.
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), path.open("rb") as file:
            arrays = np.load(file)
            if not wanted.isdisjoint(contents := arrays["contents"].tolist()):
                known.update(zip(contents, arrays["features"], strict=True))
    return known


def _write_cache(folder: Path, contents: list[str], features: np.ndarray) -> None:
    name = hashlib.sha256("".join(contents).encode()).hexdigest()[:32]
    with suppress(OSError):  # training needs no cache
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{name}.npz") as draft, draft.open("wb") as file:
            np.savez(file, contents=contents, features=features)


def locate(name: str) -> Path:
    """The folder of an encoder's files. The hub is asked only for a model that is not on this machine."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            raise UserError(
                f"data.encoder={name} is no folder. Name one, or a model on the Hugging Face hub, "
                "such as facebook/dinov2-small."
            )
        return _downloaded(name, None)
    if not (folder / CONFIG).is_file() or not any(folder.glob("*.safetensors")):
        raise UserError(
            f"data.encoder={name} needs {CONFIG} and {WEIGHTS}, as save_pretrained writes them. "
            "Weights in other formats could run code, and are not read."
        )
    return folder


@cache
def _downloaded(name: str, revision: str | None) -> Path:
    hub = import_extra("huggingface_hub", "pretrained")

    def fetch(file: str, commit: str | None) -> Path:
        cached = hub.try_to_load_from_cache(name, file, revision=commit)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(name, file, revision=commit))

    try:
        with silenced("huggingface_hub"):
            folder = fetch(CONFIG, revision).parent  # named for its commit
            for file in (PREPARATION, WEIGHTS):
                fetch(file, folder.name)
    except Exception as error:  # those of the hub, of its HTTP client and of the disk
        raise UserError(
            f"data.encoder={name} is no folder, and the Hugging Face hub gave no image model with {WEIGHTS} "
            f"by that name ({type(error).__name__}). Check the name and the connection."
        ) from None
    return folder


@contextmanager
def silenced(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def settings(folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the network, and those of its images' preparation, which it may lack."""

    def read(path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise UserError(
                f"The {path.name} of data.encoder={name} is damaged ({first_line(error)}). Replace it."
            ) from None

    return read(folder / CONFIG), read(folder / PREPARATION)


def content_of(folder: Path) -> str:
    """A digest of the files that decide an encoder's features."""
    paths = filter(
        Path.is_file, [folder / CONFIG, folder / PREPARATION, *sorted(folder.glob("*.safetensors"))]
    )
    stats = {path: path.stat() for path in paths}
    return _digest(
        tuple((path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items())
    )


@cache
def _digest(stamps: tuple[tuple[Any, ...], ...]) -> str:
    return hashlib.sha256("".join(_file_digest(path) for path, *_ in stamps).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
