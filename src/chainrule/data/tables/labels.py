"""A table's target columns, as classes, labels or amounts."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from chainrule.data.preprocessor import Findings
from chainrule.data.tables.cells import Kind, Values
from chainrule.data.tables.parsing import category_keys
from chainrule.data.targets import Targets, classes, numbers_are_classes, require_repeats
from chainrule.errors import UserError
from chainrule.phrases import listed

_MOST_LABELS = 100


def table_targets(
    values: dict[str, Values],
    written: dict[str, pl.Series],
    kinds: Mapping[str, Kind],
    task: str,
    trained: int,
    findings: Findings,
) -> tuple[Targets, np.ndarray]:
    """The targets, and each row's `y`. The first `trained` rows are those of the training file."""
    names, notes = list(values), findings.notes
    if dates := [name for name in names if kinds[name] == "date"]:
        raise UserError(
            f"The target {dates[0]} holds dates. Give a number of days, or set data.task=classification."
        )
    is_single = len(names) == 1 and task in ("auto", "classification")
    if is_single and (keys := _spelled_apart(values[names[0]], written[names[0]], trained)) is not None:
        findings.fixes.add("labels")
        labels, y = _coded(keys, keys, notes)
        return classes(names[0], labels), y
    are_numbers = all(kinds[name] == "number" for name in names)
    if task == "auto" and len(names) > 1:
        task = (
            "regression"
            if are_numbers and any(len(np.unique(v)) > 2 for v in values.values())
            else "multilabel"
        )
    elif task == "auto":
        task = "regression" if are_numbers and not numbers_are_classes(values[names[0]]) else "classification"
        if task == "classification" and are_numbers and len(np.unique(values[names[0]])) > 2:
            notes.append(
                f"The numbers in {names[0]} are taken as classes. For amounts, set data.task=regression."
            )
    if task == "regression":
        return Targets("regression", names), np.column_stack(list(values.values()))

    coded = [
        _coded(_keys(values[name], written[name]), written[name].str.strip_chars(), notes) for name in names
    ]
    if task == "classification":
        if len(names) > 1:
            raise UserError(f"Classification has one target, not {listed(names)}. Name one in data.target.")
        labels, y = coded[0]
        require_repeats(names[0], len(labels), len(y))
        return classes(names[0], labels), y

    pairs, columns = [], []
    for name, (labels, y) in zip(names, coded, strict=True):
        if len(labels) == 1 and kinds[name] != "category" and values[name][0] in (0, 1):  # always off, or on
            truth = int(values[name][0])
            labels, y = ([labels[0], "1"], ["0", labels[0]])[truth], y + truth
        if len(labels) != 2:
            raise UserError(
                f"Several targets must all be numbers, or have two values each. "
                f"{name} has {listed(labels)}: train on it separately."
            )
        pairs.append(labels)
        columns.append(y)
    return Targets("multilabel", names, pairs), np.stack(columns, axis=1).astype(bool)


def _spelled_apart(values: Values, written: pl.Series, trained: int) -> pl.Series | None:
    """The labels as text, if one number recurs in each of two spellings, as versions 1.1 and 1.10 do."""
    if written.head(10 * _MOST_LABELS).n_unique() > _MOST_LABELS:
        return None
    text = written.str.strip_chars()
    keys = _keys(values, text)
    numbers = keys.cast(pl.Float64, strict=False).set(~text.str.contains(r"\d"), None)  # `yes` is no number
    rows = pl.DataFrame({"number": numbers, "text": text, "key": keys}).head(trained).drop_nulls()
    spellings = rows.group_by("key", "text").len()
    twins = spellings.filter(pl.col("len") > 1).filter(pl.col("key").is_duplicated())
    if twins.is_empty() or len(spellings) > min(_MOST_LABELS, trained / 3):
        return None
    # Files that were joined have 0 and 1 in one part, and 0.0 and 1.0 in the other.
    are_joined = 1 < twins["key"].n_unique() == category_keys(twins["text"]).n_unique()
    return None if are_joined else text


def _keys(values: Values, written: pl.Series) -> pl.Series:
    """Equal for the spellings of one label. From 2⁵³ on, neighbouring whole numbers are one float."""
    is_exact = isinstance(values, np.ndarray) and np.abs(values).max() < 2**53
    return pl.Series(values) if is_exact else category_keys(written)


def _coded(keys: pl.Series, written: pl.Series, notes: list[str]) -> tuple[list[str], np.ndarray]:
    """The labels in their commonest spelling, and each row's index among them."""
    y = keys.rank("dense").to_numpy().astype(np.int64) - 1
    tally = pl.DataFrame({"y": y, "text": written}).group_by("y", "text").len()
    spellings = tally.sort("y", "len", "text", descending=[False, True, False])
    groups = spellings.group_by("y", maintain_order=True).agg("text")["text"].to_list()
    merged = [f"{other!r} as {group[0]!r}" for group in groups for other in group[1:]]
    notes += [f"Read in {written.name}: {listed(merged)}"] * bool(merged)
    return [group[0] for group in groups], y
