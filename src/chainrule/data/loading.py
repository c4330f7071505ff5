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

from chainrule.config.data import CommonData, DataConfig, Digits, NamedData, OwnData
from chainrule.config.schema import Config
from chainrule.data.dataset import Dataset, Examples, Split, split_rows
from chainrule.data.preprocessor import Pixels, Preprocessor
from chainrule.errors import UserError
from chainrule.memory import host_memory, require_memory
from chainrule.phrases import listed
from chainrule.problem import Problem
from chainrule.runs.checkpoint import checkpoint_path

T = TypeVar("T")

AFTER_READING = set(CommonData.model_fields) - {"task"}  # keys that act once a source has been read
_MOST_ENTRIES = 64
_IDLE_BYTES = 2**27  # what stays cached between calls from Python
_cache: dict[object, tuple[Any, int]] = {}  # a value and its bytes, the least recently used first
_MANY_FILES, _LISTING_SECONDS = 1_000, 2.0
_listings: dict[str, tuple[float, str]] = {}


def dataset_for(config: Config) -> Dataset:
    """The data as a run of this config trains on it. Configs with the same data get the same object."""
    if not config.init_from:
        return load_dataset(config.data)
    from chainrule.data.inherited import inherited_examples

    start = checkpoint_path(Path(config.init_from))
    return _dataset(config.data, lambda: inherited_examples(config, read_examples), _stamp(start))


def load_dataset(config: DataConfig) -> Dataset:
    """With a preprocessor fitted on its own training rows."""
    return _dataset(config, lambda: read_examples(config))


def read_examples(config: DataConfig, *stored: Preprocessor) -> Examples:
    """A table may be read as the `stored` preprocessor's table was."""
    key = "examples", *_source_key(config), repr(stored)
    return _cached(key, lambda: source_of(config).read(config, *stored))


def prepare_dataset(examples: Examples, config: DataConfig) -> Dataset:
    task = examples.targets.task
    if config.task not in ("auto", task):
        raise UserError(f"data={config.name} is for {task}, not data.task={config.task}. Leave that key out.")
    strata = examples.y if task == "classification" else np.zeros(len(examples.y), int)
    parts = split_rows(strata, examples.parts, config)
    preprocessor, feature_notes = Preprocessor.fit(examples, parts["train"], config.standardize)
    used, width = sum(map(len, parts.values())), math.prod(preprocessor.features.shape)
    require_memory(
        used * width * preprocessor.dtype.itemsize,
        f"{used:,} rows of {width:,} features",
        "Use fewer rows (data.train_size) or fewer features.",
    )
    source_rows, files = examples.source_rows(), examples.files
    train, val, test = (
        Split(
            *preprocessor.transform(examples, rows), source_rows[rows], None if files is None else files[rows]
        )
        for rows in parts.values()
    )
    problem = _problem(preprocessor, train)
    notes = [
        f"Rows: {len(train):,} to train, {len(val):,} to validate, {len(test):,} to test",
        preprocessor.targets.describe(examples.y),
    ]
    for rows, amount in enumerate(("no training rows", "a single training row")):
        if rare := [examples.targets.labels[0][i] for i, n in enumerate(problem.class_counts) if n == rows]:
            notes.append(f"Classes with {amount}: {listed(rare)}")
    return Dataset(problem, train, val, test, preprocessor, (*notes, *feature_notes, *examples.notes))


def fingerprint(config: DataConfig) -> str:
    """A digest of the data's content, wherever it lies."""
    _listings.clear()
    return _cached(("fingerprint", *_source_key(config)), lambda: _digest(config))


def data_label(config: DataConfig) -> str:
    """`<data>` in a sweep's default name."""
    if not isinstance(config, OwnData) or config.path is None:
        return config.name
    path = Path(config.path).expanduser()
    return path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def source_of(config: DataConfig) -> ModuleType:
    """The module with `read(config) -> Examples` and `files(config)`, imported only now with its libraries.

    `files` gives the files that `read` reads, by names that do not depend on where the data lies.
    """
    if isinstance(config, OwnData):
        return import_module(f"chainrule.data.{'tables' if config.name == 'table' else config.name}")
    return import_module(
        f"chainrule.data.{'named' if isinstance(config, Digits | NamedData) else 'generated'}"
    )


def release_datasets(keep_bytes: int = _IDLE_BYTES, keep_entries: int = 0) -> None:
    """Drop cached data, the least recently used first. A call from Python ends with this."""
    held = sum(size for _, size in _cache.values())
    for key in list(_cache)[: max(0, len(_cache) - keep_entries)]:
        if (held > keep_bytes and _cache[key][1]) or len(_cache) > _MOST_ENTRIES:
            held -= _cache.pop(key)[1]


def _dataset(config: DataConfig, read: Callable[[], Examples], start: object = None) -> Dataset:
    key = "dataset", *_source_key(config), config.model_dump_json(exclude={"batch_size"}), start
    return _cached(key, lambda: prepare_dataset(read(), config))


def _cached(key: object, compute: Callable[[], T]) -> T:
    if key in _cache:
        _cache[key] = _cache.pop(key)
        return _cache[key][0]
    value = compute()
    _cache[key] = value, _size(value)
    release_datasets(host_memory() // 4, keep_entries=2)  # a data set and its examples stay, however large
    return value


def _size(value: Any) -> int:
    if isinstance(value, Dataset | Split | Examples | dict):
        return sum(map(_size, (value if isinstance(value, dict) else vars(value)).values()))
    return value.estimated_size() if hasattr(value, "estimated_size") else getattr(value, "nbytes", 0)


def _source_key(config: DataConfig) -> tuple[str, str]:
    """Changes with the way of reading, and whenever a file does."""
    reading = config.model_dump_json(exclude=AFTER_READING)
    taken, stamps = _listings.get(reading, (-math.inf, ""))
    # Every run of a sweep asks, and listing a folder of images again for each would take minutes.
    if time.monotonic() > taken + _LISTING_SECONDS:
        paths = source_of(config).files(config).values()
        stamps = hashlib.sha256(ascii([_stamp(path) for path in paths]).encode()).hexdigest()
        if len(paths) > _MANY_FILES:
            _listings[reading] = time.monotonic(), stamps
    return reading, stamps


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
    return digest.hexdigest()


def _problem(preprocessor: Preprocessor, train: Split) -> Problem:
    features, targets = preprocessor.features, preprocessor.targets
    counts = np.bincount(train.y, minlength=targets.outputs).tolist() if train.y.ndim == 1 else []
    scale, shift = (features.scale, features.shift) if isinstance(features, Pixels) else ([], [])
    return Problem(
        targets.task,
        features.shape,
        targets.outputs,
        class_counts=tuple(counts),
        target_scale=tuple(targets.scale),
        target_mean=tuple(targets.mean),
        log_target=targets.log,
        pixel_scale=tuple(scale),
        pixel_shift=tuple(shift),
    )
