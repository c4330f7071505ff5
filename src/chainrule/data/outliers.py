"""Far values: codes such as 999999999, open-ended dates, and slips of the hand.

Size alone does not make a value far, since honest tails are long. A gap does: one many times as wide as
the range of all the other values, and wider still where those have a heavy tail or are few.
"""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from chainrule.phrases import listed

LARGEST = float(np.finfo(np.float32).max)
UNBOUNDED = (-LARGEST, LARGEST)

_RANGES = 5  # the least gap
_MOST_CODES = 3
_LEAST_VARIED = 8  # rows that differ from the commonest value, without which nothing counts as usual
_NINES = re.compile(r"9+[6-9](\.9+)?")


def bounds(values: np.ndarray, is_target: bool = False) -> tuple[float, float]:
    """The interval outside which a value is far, given a column's training values."""
    ordered = np.sort(values)
    distinct = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])].astype(np.float64)
    # The usual values, distinct[start:stop], grow from the middle until only far ones are left outside.
    start, stop = len(distinct) // 4, len(distinct) - len(distinct) // 4
    if len(distinct) < 8:
        start = int(np.diff(distinct).argmin()) if len(distinct) > 2 else 0
        stop = min(start + 2, len(distinct))
    while True:
        low, high = _fences(distinct[start:stop])
        if low <= distinct[0] and distinct[-1] <= high:
            return _fences(distinct)
        within = int(distinct.searchsorted(low)), int(distinct.searchsorted(high, "right"))
        if within[0] < start or within[1] > stop:
            start, stop = min(start, within[0]), max(stop, within[1])
        elif _are_far(ordered, distinct, start, stop, is_target):
            return low, high
        elif start == 0 or (stop < len(distinct) and distinct[stop] - high < low - distinct[start - 1]):
            stop += 1
        else:
            start -= 1


def _fences(usual: np.ndarray) -> tuple[float, float]:
    low, high, tenth = usual.item(0), usual.item(-1), len(usual) // 10
    if _differ_by_rounding(low, high) or (len(usual) <= 3 and is_constant(usual)):
        span, heaviness = max(abs(high), 1.0), 1.0
    else:
        span, inner = high - low, usual.item(-1 - tenth) - usual.item(tenth)
        heaviness = max(1.0, span / (3 * inner or span))  # 1 for a normal distribution
    gap = span * heaviness * (_RANGES + 50 / len(usual))
    return max(low - gap, -LARGEST), min(high + gap, LARGEST)


def _are_far(ordered: np.ndarray, distinct: np.ndarray, start: int, stop: int, is_target: bool) -> bool:
    """Whether the values outside distinct[start:stop] are accidents, and not part of the column's nature."""
    counts = np.diff(ordered.searchsorted(distinct), append=len(ordered))
    usual, outside = counts[start:stop], np.r_[:start, stop : len(distinct)]
    if usual.sum() - usual.max() < _LEAST_VARIED or is_constant(distinct[start:stop]):
        return False
    # An input that repeats one far value loses nothing as a missing flag. A target would lose its rows.
    any_may_be_code = not is_target and len(usual) >= 10
    commonest = outside[counts[outside].argsort()[-_MOST_CODES:]]
    codes = [i for i in commonest if counts[i] > 1 and (any_may_be_code or is_code(distinct[i]))]
    # Rows in another unit would flatten the rest, so more of them are far than of values that are merely odd.
    first, last = distinct[start], distinct[stop - 1]
    would_flatten = not is_target and np.abs(distinct[outside] - first).min() > 1_000 * (last - first)
    allowed = most_far(len(ordered)) * (5 if would_flatten else 1)
    return counts[outside].sum() - counts[codes].sum() <= allowed


def most_far(rows: int) -> float:
    """More far rows than this are a cluster or a shift, unless they repeat a code."""
    return max(2, 0.02 * rows)


def is_code(value: float) -> bool:
    """As 99, -999 and 9998 are, and a value as large as 2³¹ - 1."""
    return abs(value) >= 1e9 or bool(_NINES.fullmatch(f"{abs(value):.15g}"))


def is_constant(values: np.ndarray) -> bool:
    """But for rounding, as 0.3 and 0.1 + 0.2 are, or 0.3 in two precisions."""
    low, high = float(values.min()), float(values.max())
    may_be_float32 = high - low <= 2.4e-7 * abs(high) and high % 1 != 0
    return _differ_by_rounding(low, high) or (may_be_float32 and len(np.unique(values)) <= 3)


def _differ_by_rounding(low: float, high: float) -> bool:
    return high - low <= 1e-14 * abs(high)


def far_targets(y: np.ndarray, parts: dict) -> np.ndarray:
    """Which of the (rows, targets) amounts are far, by the training rows."""
    far = np.zeros(y.shape, bool)
    for target, values in enumerate(y.T):
        low, high = bounds(values[parts["train"]], is_target=True)
        for rows in parts.values():
            outside = rows[(values[rows] < low) | (values[rows] > high)]
            # Many held-out ones are a trend or a shift, and the score has to show that it was missed.
            if len(outside) > most_far(len(rows)) and rows is not parts["train"]:
                outside = outside[[is_code(value) for value in values[outside]]]
            far[outside, target] = True
    return far


class FarValues:
    """Counts the far values of each column, and names the first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(
        self,
        name: str,
        values: np.ndarray,
        far: np.ndarray,
        place: Callable[[int], str],
        is_date: bool = False,
    ) -> None:
        """`place` says where a row of `values` stands in the user's data."""
        if far.any():
            self._counts[name] += int(far.sum())
            index = np.unravel_index(far.argmax(), far.shape)
            value = (
                np.datetime64(int(values[index]), "s").astype("M8[D]") if is_date else f"{values[index]:.10g}"
            )
            self._first.setdefault(name, f"{value} in {place(int(index[0]))}")

    def notes(self, heading: str = "Far values, taken as missing") -> list[str]:
        more = {name: f" and {count - 1:,} more" * (count > 1) for name, count in self._counts.items()}
        columns = listed(f"{name} ({first}{more[name]})" for name, first in self._first.items())
        return [f"{heading}: {columns}"] if columns else []
