"""What would make a score too good to be true: a column that gives the target away, and repeated rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chainrule.data.dataset import Split
from chainrule.data.preprocessor import blocks
from chainrule.phrases import listed

_SAMPLE_ROWS, _LEAST_ROWS, _LEAST_MINORITY = 1_000, 30, 6


def leak_notes(columns: Mapping[str, Any], y: np.ndarray, rows: np.ndarray) -> list[str]:
    """A column gives the target away if training rows that are neighbours in it agree on the target."""
    if len(columns) < 2 or len(rows) < _LEAST_ROWS or y.size > len(y):
        return []
    # Shuffled, or equal values would keep the order of a file that is sorted by its target.
    rows = np.random.RandomState(0).permutation(rows)[:_SAMPLE_ROWS]
    levels, target, counts = np.unique(y[rows].ravel(), return_inverse=True, return_counts=True)
    if len(rows) - counts.max() < _LEAST_MINORITY:
        return []
    is_amount = y.dtype.kind == "f"
    by_chance = 2 * target.var() if is_amount else 1 - np.square(counts / len(rows)).sum()

    def gives_away(values: Any) -> bool:
        values = values if isinstance(values, np.ndarray) else values.to_physical().to_numpy()
        order = values.argsort(kind="stable")
        values, ranks = values[order], target[order]
        steps, ties = ranks[1:] - ranks[:-1], values[1:] == values[:-1]
        if has_levels := np.count_nonzero(ties) > len(rows) / 2:
            steps = steps[ties]
        if is_amount:
            return steps @ steps <= 0.002 * by_chance * len(steps)
        unavoidable = 0 if has_levels else min(len(levels) - 1, len(steps) // 10)
        return np.count_nonzero(steps) - unavoidable <= 0.02 * by_chance * len(steps)

    leaks = [name for name, values in columns.items() if gives_away(values[rows])]
    if not leaks:
        return []
    return [
        f"Gives the target away on its own: {listed(leaks)}. If new rows will not, list it in data.ignore."
    ]


def repeat_notes(train: Split, val: Split, test: Split) -> list[str]:
    """Held-out rows whose features and target are those of a training row."""
    known = _hashes(train.x) + _hashes(train.y)
    counts = [
        f"{repeats:,} of {len(part):,} to {verb}"
        for verb, part in (("validate", val), ("test", test))
        if len(part) and (repeats := np.isin(_hashes(part.x) + _hashes(part.y), known).sum())
    ]
    return [f"Held-out rows that repeat a training row: {', '.join(counts)}"] if counts else []


def _hashes(array: np.ndarray) -> np.ndarray:
    """Of each row: the sum of its words times random odd numbers, modulo 2⁶⁴."""
    words = array.reshape(len(array), -1)
    words = words.view(np.uint32) if words[0].nbytes % 4 == 0 else words
    factors = (
        np.random.default_rng(array.shape[1:]).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    )
    return np.concatenate([words[block] @ factors for block in blocks(len(words), words.shape[1:])])
