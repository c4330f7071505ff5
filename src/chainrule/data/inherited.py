"""Weights mean something only under their own preprocessor, so `init_from` brings it along."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chainrule.config.data import Arrays, CommonData, DataConfig, Images, Table, TorchData
from chainrule.config.schema import Config
from chainrule.data.dataset import Examples
from chainrule.data.preprocessor import Features, Findings, Pixels, Preprocessor, Scaled, shapes_agree
from chainrule.data.tables.encoding import TableFeatures, UnseenValues
from chainrule.data.tables.parsing import category_keys
from chainrule.data.targets import Targets
from chainrule.errors import UserError
from chainrule.phrases import counted, dimensions, listed
from chainrule.runs.checkpoint import read_checkpoint


def inherited_examples(config: Config, read: Callable[..., Examples]) -> Examples:
    """`read` takes a `data` config and, for a table or images, the stored preprocessor."""
    checkpoint = read_checkpoint(Path(config.init_from or ""))
    stored = Preprocessor.from_plain(checkpoint.preparation)
    examples = _read(read, config.data, stored)
    if stored.features.kind == "table":
        examples = replace(examples, inherited=checkpoint.problem)
    if (source := checkpoint.config.data.name) != config.data.name:
        note = f"The run of init_from was trained on data={source}, and its outputs are reused"
        examples = replace(examples, notes=(*examples.notes, note))
    try:
        return _matched_targets(_matched_inputs(examples, stored.features, config.data), stored.targets)
    except UserError as error:
        raise UserError(f"init_from={config.init_from} does not fit this data: {error}") from None


def _read(read: Callable[..., Examples], config: DataConfig, stored: Preprocessor) -> Examples:
    """What the config leaves to the data, the stored run decides: part of the rows may suggest otherwise."""
    shape = stored.features.shape
    if isinstance(config, Table) and stored.features.kind == "table":
        return read(config, stored)
    if isinstance(config, Images) and stored.features.kind == "encoded":
        return read(config, stored)
    if isinstance(config, Images) and len(shape) == 3 and shape[0] in (1, 3):
        sizes = {"channels": shape[0], "image_size": list(shape[1:])}
        config = config.model_copy(update={k: v for k, v in sizes.items() if getattr(config, k) == "auto"})
        return read(config, stored)
    if isinstance(config, Arrays | TorchData) and config.task == "auto":
        with suppress(UserError):
            return read(config.model_copy(update={"task": stored.targets.task}))
    return read(config)


def _matched_inputs(examples: Examples, stored: Features, config: DataConfig) -> Examples:
    x, features = examples.x, None
    if stored.kind == "table":
        features = stored if isinstance(config, Table) else None
    elif isinstance(x, np.ndarray) and (not isinstance(stored, Pixels) or x.dtype == np.uint8):
        if shapes_agree(x.shape[1:], stored.shape):
            x, features = x.reshape(len(x), *stored.shape), stored
        elif isinstance(stored, Scaled) and len(stored.shape) == 2 and x.shape[2:] == stored.shape[1:]:
            features = replace(stored, shape=x.shape[1:])  # sequences of another length

    def fit(x: Any, rows: np.ndarray, config: CommonData, findings: Findings) -> Features:
        if features is not None:
            findings.notes.append(
                f"Inputs: {dimensions(features.shape)}, prepared as in the run of init_from"
            )
            if isinstance(features, TableFeatures):
                _describe_table(features, x, rows, findings)
            return features
        fitted = examples.fit_features(x, rows, config, findings)
        if math.prod(fitted.shape) != math.prod(stored.shape):
            raise UserError(
                f"The run of init_from takes {dimensions(stored.shape)} inputs, and this data has "
                f"{dimensions(fitted.shape)}. Give it rows of that shape, or leave init_from out."
            )
        findings.notes.append("The run of init_from had inputs of another kind, so these are prepared anew")
        return fitted

    return replace(examples, x=x, fit_features=fit)


def _describe_table(features: TableFeatures, columns: Any, rows: np.ndarray, findings: Findings) -> None:
    """What the training rows of a table hold that the stored run cannot take."""
    unseen = UnseenValues("the run of init_from")
    for column in features.columns:
        unseen.add(column, columns[column.name][rows])
        findings.columns[column.name] = column.kind
    if unused := [name for name in columns if name not in findings.columns]:
        findings.notes.append(f"Left out, as by the run of init_from: {listed(unused, 12)}")
    findings.notes.extend(unseen.notes())


def _matched_targets(examples: Examples, stored: Targets) -> Examples:
    """What the stored run knows keeps its output. The rest, if as many, take the outputs left over."""
    found = examples.targets
    if found.task == stored.task == "classification":
        labels, places, notes = _placed(found.labels[0], stored.labels[0], "class")
        targets, y = replace(found, labels=[labels]), places[examples.y]
    elif found.outputs != stored.outputs:
        raise UserError(
            f"it learned {_described(stored)}, and this is {_described(found)}. "
            "Check data.target and data.task, or leave init_from out."
        )
    elif found.task != stored.task:
        targets, y = found, examples.y
        notes = [f"The run of init_from learned {_described(stored)}, and its outputs are reused in order"]
    else:
        targets, y, notes = _matched_columns(found, examples.y, stored)
    return replace(examples, targets=targets, y=y, notes=(*examples.notes, *notes))


def _matched_columns(found: Targets, y: np.ndarray, stored: Targets) -> tuple[Targets, np.ndarray, list[str]]:
    names, places, notes = _placed(found.names, stored.names, "target")
    order = places.argsort()
    y = y[:, order]
    if found.task == "regression":
        if names == stored.names:
            return stored, y, notes
        # The scale of one amount says nothing of another's.
        return replace(found, names=names), y, [*notes, "The targets are standardised anew"]
    pairs = []
    for output, column in enumerate(order):
        pair, places, _ = _placed(found.labels[column], stored.labels[output], "label")
        pairs.append(pair)
        y[:, output] = places[y[:, output].astype(int)]
    return replace(found, names=names, labels=pairs), y, notes


def _placed(found: list[str], stored: list[str], noun: str) -> tuple[list[str], np.ndarray, list[str]]:
    """What each output now stands for, the output of each of `found`, and a note on those that changed."""
    places: dict[int, int] = {}
    for ours, theirs in ((found, stored), (label_keys(found), label_keys(stored))):  # the exact spelling wins
        taken = set(places.values())
        free = {key: place for place, key in enumerate(theirs) if place not in taken}
        places |= {i: free.pop(key) for i, key in enumerate(ours) if i not in places and key in free}
    new = [i for i in range(len(found)) if i not in places]
    if new and len(found) != len(stored):
        raise UserError(
            f"it has no {noun} {listed(repr(found[i]) for i in new)}, only {listed(stored)}. "
            "Rename or remove those, or leave init_from out."
        )
    names, changes = list(stored), []
    for i, place in zip(new, sorted(set(range(len(stored))) - set(places.values())), strict=False):
        places[i], names[place] = place, found[i]
        changes.append(f"{found[i]} for {stored[place]}")
    notes = [f"New to the run of init_from, each in place of a {noun} that it had: {listed(changes, 4)}"]
    return names, np.array([places[i] for i in range(len(found))]), notes * bool(changes)


def label_keys(labels: list[str]) -> Sequence[object]:
    """Equal for two spellings of one word or number."""

    def exact(key: str) -> object:
        try:
            return number if (number := Decimal(key)).is_finite() else key
        except InvalidOperation:
            return key

    return [exact(key) for key in category_keys(pl.Series(labels))]


def _described(targets: Targets) -> str:
    if targets.task == "classification":
        return f"classification of {targets.names[0]} into {counted(targets.outputs, 'class')}"
    return f"{targets.task} of {listed(targets.names)}"
