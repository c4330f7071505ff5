"""Columns with more categories than flags: each category also becomes what its training rows' targets were.

A training row must not see its own target, or the network would trust these features too much. So it gets the
means of the rows in the other folds, and only other rows get the stored ones (Micci-Barreca 2001).
"""

from dataclasses import replace

import numpy as np
import polars as pl

from chainrule.data.dataset import Examples
from chainrule.data.tables.encoding import Column, TableFeatures
from chainrule.data.tables.parsing import category_keys

PRIOR_ROWS = 4  # a category's mean is pulled to the overall one as if by so many more rows
FOLDS = 10
MOST_OUTPUTS = 16


def with_means(features: TableFeatures, examples: Examples, rows: np.ndarray) -> TableFeatures:
    """`rows` are the training rows."""
    columns = [
        replace(column, means=_Tally(column, examples, rows).stored()) if column.capped else column
        for column in features.columns
    ]
    return replace(features, columns=columns)


def hide_own_targets(features: TableFeatures, examples: Examples, rows: np.ndarray, x: np.ndarray) -> None:
    """In `x`, the prepared training `rows`. Means that another run took from other rows stay as they are."""
    units = np.arange(len(rows)) if examples.groups is None else examples.groups[rows]
    distinct, unit = np.unique(units, return_inverse=True)
    folds, start = (np.random.RandomState(0).permutation(len(distinct)) % FOLDS)[unit], 0
    for column in features.columns:
        if column.means and (tally := _Tally(column, examples, rows)).stored() == column.means:
            first = start + len(column.categories)
            for fold in range(FOLDS):
                held = folds == fold
                x[held, first : first + column.mean_count] = tally.table(~held)[tally.codes[held]]
        start += len(column.feature_names())


class _Tally:
    def __init__(self, column: Column, examples: Examples, rows: np.ndarray) -> None:
        keys = category_keys(examples.x[column.name][rows])
        self.keys = keys.drop_nulls().unique().sort().to_list()
        self.codes = keys.cast(pl.Enum(self.keys)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        weights = np.ones(len(rows)) if examples.weights is None else examples.weights[rows]
        self.weights = weights / (weights.mean() or 1) * (self.codes >= 0)
        self.outcomes = _outcomes(examples, rows)

    def table(self, counted: np.ndarray) -> np.ndarray:
        """(categories + 1, outputs + 1): the means, then log(1 + rows). The last, for no value, is all 0."""
        codes, weights = self.codes[counted] % (size := len(self.keys) + 1), self.weights[counted]
        counts = np.bincount(codes, weights, size)
        sums = [np.bincount(codes, weights * each, size) for each in self.outcomes[counted].T]
        return np.column_stack([*(each / (counts + PRIOR_ROWS) for each in sums), np.log1p(counts) / 4])

    def stored(self) -> dict[str, list[float]]:
        return dict(
            zip(self.keys, self.table(np.ones(len(self.codes), bool)).round(5).tolist(), strict=False)
        )


def _outcomes(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """(rows, outputs), standardised. Of many classes the commonest count, and of two the second."""
    y = examples.y[rows]
    if y.ndim == 1:
        counts = np.bincount(y, minlength=examples.targets.outputs)
        y = y[:, None] == ([1] if len(counts) == 2 else np.argsort(-counts, kind="stable")[:MOST_OUTPUTS])
    y = y[:, :MOST_OUTPUTS].astype(float)
    return (y - y.mean(0)) / np.where(y.std(0) > 0, y.std(0), 1)
