"""Which rows train, validate and test."""

from collections.abc import Mapping

import numpy as np

from chainrule.config.data import CommonData
from chainrule.data.dataset import PARTS, Part
from chainrule.errors import UserError
from chainrule.phrases import counted


def split_rows(
    strata: np.ndarray,
    given: Mapping[Part, int],
    config: CommonData,
    groups: np.ndarray | None = None,
    times: np.ndarray | None = None,
) -> dict[Part, np.ndarray]:
    """Sorted row indices for each part. `strata` holds each row's class; `given` is `Examples.parts`.

    Rows of one group stay together. Without groups, so do rows of one time.
    """
    ends = np.cumsum(list(given.values()), dtype=int)
    parts = dict(zip(given or PARTS[:1], np.split(np.arange(len(strata)), ends[:-1]), strict=True))
    pool, is_ordered = len(parts["train"]), config.split == "ordered" or times is not None
    units = times if groups is None else groups
    # Rows are held out from the end of this order.
    if units is None:
        rest = parts["train"] if is_ordered else _mixed(strata[:pool], config.split_seed)
    else:
        _, first, unit = np.unique(units[:pool], return_index=True, return_inverse=True)
        if is_ordered:  # a group comes at the time of its last row
            places = np.full(len(first), -np.inf)
            np.maximum.at(places, unit, np.arange(pool) if times is None else times[:pool])
        else:
            places = _mixed(strata[first], config.split_seed).argsort()
        rest = np.lexsort((unit, places[unit]))

    if "test" not in parts:
        rest, parts["test"] = _hold_out(rest, config.test_fraction * pool, units)
    if config.folds:
        if "val" in parts:
            raise UserError("data.folds picks the validation rows, but the data brings its own. Drop either.")
        rest, parts["val"] = _fold(rest, config.folds, config.fold, is_ordered, units)
    elif "val" not in parts:
        rest, parts["val"] = _hold_out(rest, config.val_fraction * pool, units)

    if not len(rest):
        raise UserError(
            f"None of the {counted(pool, 'row')} is left to train on. "
            "Lower data.val_fraction and data.test_fraction; either may be 0."
        )
    size = config.train_size or len(rest)
    if size > len(rest):
        raise UserError(f"data.train_size={size} is more than the {len(rest):,} training rows. Lower it.")
    parts["train"] = rest[-size:] if is_ordered else rest[:size]
    return {part: np.sort(parts[part]) for part in PARTS}


def _mixed(strata: np.ndarray, seed: int) -> np.ndarray:
    """A random order in which every stretch has the classes in their overall proportions."""
    # RandomState's stream is frozen, so a split is the same under every version of NumPy.
    shuffled = np.random.RandomState(seed).permutation(len(strata))
    labels = strata[shuffled]
    counts = np.bincount(labels)
    rank = np.empty(len(labels))
    rank[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(
        counts.cumsum() - counts, counts
    )
    # Each class is spread evenly over (0, 1), but for one row at the very front, which is sure to train.
    place = np.where(rank == 0, 0, (rank + 0.5) / counts[labels])
    return shuffled[np.argsort(place, kind="stable")]


def _hold_out(rows: np.ndarray, amount: float, units: np.ndarray | None) -> list[np.ndarray]:
    cut = max(0, len(rows) - (max(1, round(amount)) if amount else 0))
    return np.split(rows, _between_units(rows, [cut], units) if 0 < cut < len(rows) else [cut])


def _fold(
    rows: np.ndarray, folds: int, fold: int, ordered: bool, units: np.ndarray | None
) -> list[np.ndarray]:
    if len(rows) < folds + ordered:
        raise UserError(f"data.folds={folds} is too many for {counted(len(rows), 'row')}. Lower it.")
    cuts = np.cumsum([len(piece) for piece in np.array_split(rows, folds + ordered)[:-1]]).tolist()
    pieces = np.split(rows, _between_units(rows, cuts, units))
    if ordered:  # a forecast never trains on rows that follow its validation rows
        return [np.concatenate(pieces[: fold + 1]), pieces[fold + 1]]
    held_out = pieces.pop(fold)
    return [np.concatenate(pieces), held_out]


def _between_units(rows: np.ndarray, cuts: list[int], units: np.ndarray | None) -> list[int]:
    """Each cut moves to the nearest place between two groups or times that leaves no piece empty."""
    if units is None:
        return cuts
    free = np.flatnonzero(units[rows[1:]] != units[rows[:-1]]) + 1
    if len(free) < len(cuts):
        raise UserError(
            "The column of data.group or data.time has too few different values to fill every part. "
            "Name a finer one, lower data.folds, or set data.test_fraction=0."
        )
    moved = []
    for later, cut in zip(reversed(range(len(cuts))), cuts, strict=True):
        nearest = np.abs(free[: len(free) - later] - cut).argmin()
        moved.append(int(free[nearest]))
        free = free[nearest + 1 :]
    return moved
