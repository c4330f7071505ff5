"""Read a source once, and split and prepare it once for each config."""

import hashlib
import math
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from chainrule.config.data import CommonData, DataConfig, Digits, NamedData, OwnData, TorchData
from chainrule.config.schema import Config
from chainrule.data.dataset import Dataset, Examples, Split
from chainrule.data.image_statistics import with_mirror_trial
from chainrule.data.prepare import prepare_dataset
from chainrule.data.preprocessor import Preprocessor
from chainrule.memory import host_memory
from chainrule.runs.checkpoint import checkpoint_path

T = TypeVar("T")

AFTER_READING = set(CommonData.model_fields) - {"task"}  # keys that act once a source has been read
_MOST_ENTRIES = 1_024
_IDLE_BYTES = 2**27  # what stays cached between calls from Python
_cache: dict[tuple[Any, ...], tuple[Any, int]] = {}  # a value and its bytes, the least recently used first
_MANY_FILES, _LISTING_SECONDS = 1_000, 2.0
_UNKNOWN = "unknown files of class "
_listings: dict[str, tuple[float, str]] = {}


def dataset_for(config: Config) -> Dataset:
    """The data as a run of this config trains on it. Configs with the same data get the same object."""
    if config.augment.flip != "auto":
        return _prepared(config)
    key = "mirror trial", *_dataset_key(config.data, config.init_from)
    return _cached(key, lambda: with_mirror_trial(_prepared(config)))


def _prepared(config: Config) -> Dataset:
    if not config.init_from:
        return load_dataset(config.data)
    from chainrule.data.inherited import inherited_examples

    key = "dataset", *_dataset_key(config.data, config.init_from)
    return _cached(key, lambda: prepare_dataset(inherited_examples(config, read_examples), config.data))


def is_changed_by(fix: str, config: Config) -> bool:
    """Whether a fix made the user's data into another data set than the first release made of it."""
    if not isinstance(config.data, OwnData):
        return False
    return fix in _cached(
        ("fixes", *_dataset_key(config.data, config.init_from)), lambda: _prepared(config).fixes
    )


def load_dataset(config: DataConfig) -> Dataset:
    """With a preprocessor fitted on its own training rows."""
    return _cached(("dataset", *_dataset_key(config)), lambda: prepare_dataset(read_examples(config), config))


def read_examples(config: DataConfig, *stored: Preprocessor) -> Examples:
    """A table or images may be read as those of the `stored` preprocessor were."""
    key = "examples", *_source_key(config), repr(stored)
    return _cached(key, lambda: source_of(config).read(config, *stored))


def fingerprint(config: DataConfig) -> str:
    """A digest of the data's content, wherever it lies."""
    _listings.clear()
    return _cached(("fingerprint", *_source_key(config)), lambda: _digest(config))


def encoder_digest(config: DataConfig) -> str:
    """Of the files of `data.encoder`. Empty where there is none."""
    if not (name := getattr(config, "encoder", None)):
        return ""
    from chainrule.data.encoder import content_of, locate

    return content_of(locate(name))


def data_label(config: DataConfig) -> str:
    """`<data>` in a sweep's default name."""
    if isinstance(config, TorchData):
        return str(config.source.get("_target_") or config.name).rpartition(".")[2]
    if not isinstance(config, OwnData) or config.path is None:
        return config.name
    path = Path(config.path).expanduser()
    return path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def source_of(config: DataConfig) -> ModuleType:
    """The module with `read(config) -> Examples` and `files(config)`, imported only now with its libraries.

    `files` gives the files that `read` reads, by names that do not depend on where the data lies.
    """
    if isinstance(config, TorchData):
        return import_module("chainrule.data.torch_dataset")
    if isinstance(config, OwnData):
        return import_module(f"chainrule.data.{'tables' if config.name == 'table' else config.name}")
    return import_module(
        f"chainrule.data.{'named' if isinstance(config, Digits | NamedData) else 'generated'}"
    )


def release_datasets(keep_bytes: int = _IDLE_BYTES) -> None:
    """A call from Python ends with this, so that it pins little memory."""
    for key in [key for key in _cache if key[2].startswith(_UNKNOWN)]:
        del _cache[key]
    _evict(keep_bytes, keep_entries=0)


def _evict(keep_bytes: int, keep_entries: int) -> None:
    held = sum(size for _, size in _cache.values())
    for key in list(_cache)[: max(0, len(_cache) - keep_entries)]:
        if (held > keep_bytes and _cache[key][1]) or len(_cache) > _MOST_ENTRIES:
            held -= _cache.pop(key)[1]


def _dataset_key(config: DataConfig, init_from: str | None = None) -> tuple[Any, ...]:
    start = _stamp(checkpoint_path(Path(init_from))) if init_from else None
    return *_source_key(config), config.model_dump_json(exclude={"batch_size"}), start


def _cached(key: tuple[Any, ...], compute: Callable[[], T]) -> T:
    if key in _cache:
        _cache[key] = _cache.pop(key)
        return _cache[key][0]
    value = compute()
    _cache[key] = value, _size(value)
    _evict(host_memory() // 4, keep_entries=2)  # a data set and its examples stay, however large
    return value


def _size(value: Any) -> int:
    if isinstance(value, Dataset | Split | Examples | dict):
        return sum(map(_size, (value if isinstance(value, dict) else vars(value)).values()))
    return value.estimated_size() if hasattr(value, "estimated_size") else getattr(value, "nbytes", 0)


def _source_key(config: DataConfig) -> tuple[str, str]:
    """Changes with the way of reading, and whenever a file does."""
    reading = config.model_dump_json(exclude=AFTER_READING)
    if isinstance(config, TorchData):  # what it reads is unknown, so `release_datasets` drops it
        return reading, f"{_UNKNOWN}{id(source_of(config).dataset_class(config))}"
    taken, stamps = _listings.get(reading, (-math.inf, ""))
    # Every run of a sweep asks, and listing a folder of images again for each would take minutes.
    if time.monotonic() > taken + _LISTING_SECONDS:
        paths = source_of(config).files(config).values()
        stamps = hashlib.sha256(ascii([_stamp(path) for path in paths]).encode()).hexdigest()
        if len(paths) > _MANY_FILES:
            _listings[reading] = time.monotonic(), stamps
    return reading, stamps + encoder_digest(config)


def _stamp(path: Path) -> tuple[object, ...]:
    stat = path.stat()
    return str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _digest(config: DataConfig) -> str:
    digest = hashlib.sha256()
    if isinstance(config, OwnData):
        for name, path in source_of(config).files(config).items():
            with path.open("rb") as file:
                digest.update(name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
    else:  # by its decoded content, which is the same however a named set was packed
        examples = read_examples(config)
        for array in (examples.x, examples.y):
            digest.update(np.ascontiguousarray(array).data)
        if isinstance(config, TorchData):
            digest.update(repr((examples.x.shape, examples.x.dtype.str, examples.targets)).encode())
    return digest.hexdigest()
