"""`data=dataset`: the user's own torch Dataset of (x, y), read once into memory."""

import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from chainrule.config.classes import find_class, import_module
from chainrule.config.data import CommonData, TorchData
from chainrule.data import arrays
from chainrule.data.dataset import Examples
from chainrule.data.in_memory import checked_arrays, without_tensors
from chainrule.data.preprocessor import Features, Findings, fit_arrays
from chainrule.errors import UserError, first_line
from chainrule.memory import require_memory
from chainrule.process import working_directory_on_path


def dataset_class(config: TorchData) -> type:
    name = str(config.source.get("_target_") or "")
    if "." not in name:
        raise UserError(
            "data=dataset needs your Dataset's class. Name it as in data.source._target_=sets.Mine."
        )
    with _blamed(name):
        import_module(name.rpartition(".")[0])
    return find_class(name, Dataset)


def read(config: TorchData) -> Examples:
    kind, name = dataset_class(config), config.source["_target_"]
    xs, ys = list[np.ndarray](), list[np.ndarray]()
    with _blamed(name), _seeded(), working_directory_on_path():
        source = kind(**{key: value for key, value in config.source.items() if key != "_target_"})
        size = 0 if isinstance(source, IterableDataset) else len(source)
        for item in source if isinstance(source, IterableDataset) else map(source.__getitem__, range(size)):
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise UserError(f"Item {len(xs)} of {name} is not a pair. Return (x, y).")
            xs.append(_copied(item[0]))
            ys.append(_copied(item[1]))
            if xs[-1].shape != xs[0].shape:
                raise UserError(
                    f"Item {len(xs) - 1} of {name} has shape {xs[-1].shape}, and the first has "
                    f"{xs[0].shape}. Pad or resize them to one shape."
                )
            if len(xs) % 1_000 == 1:
                row_bytes = 3 * xs[0].nbytes + 300  # as items, as one array, and as prepared
                require_memory(max(size, len(xs)) * row_bytes, name, "Return fewer or smaller items.")
    try:
        examples = arrays.examples_of({"train": checked_arrays(xs, ys)}, config.task)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    note = f"Each item of {name} was read once, so random transforms are fixed"
    if getattr(item[0], "dtype", None) is torch.int64:
        examples = replace(examples, fit_features=_fit_indices)
    return replace(examples, notes=(note,))


def _fit_indices(x: np.ndarray, rows: np.ndarray, config: CommonData, findings: Findings) -> Features:
    """In torch a long tensor holds indices, which no scale or bound may change."""
    as_they_are = config.model_copy(update={"standardize": False, "keep_outliers": True})
    features = fit_arrays(x, rows, as_they_are, findings)
    findings.notes.append("The inputs are torch.int64, and stay indices. To standardise them, return floats.")
    return features


def _copied(value: Any) -> np.ndarray:
    """A Dataset may hand out one buffer again and again."""
    if isinstance(value, Image.Image):
        return np.atleast_3d(np.array(value)).transpose(2, 0, 1)
    return np.array(without_tensors(value))


@contextmanager
def _seeded() -> Iterator[None]:
    """So that a Dataset that draws at random has the same content in every process and every command."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    """Names the last line of the user's module that an error passed through."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        module = name.rpartition(".")[0]
        frames = traceback.walk_tb(error.__traceback__)
        lines = [
            f" in line {line} of {Path(frame.f_code.co_filename).name}"
            for frame, line in frames
            if frame.f_globals.get("__name__") == module
        ]
        where = lines[-1] if lines else ""
        raise UserError(f"{name} raised {type(error).__name__}{where}: {first_line(error)}") from error
