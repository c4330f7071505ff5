"""Columns to features. All that is stored here is fitted on the training rows alone."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from chainrule.data.tables.cells import Kind, Values
from chainrule.data.tables.parsing import DAY, category_keys
from chainrule.errors import UserError
from chainrule.phrases import counted, listed

_CYCLES = {"year": 365.2425 * DAY, "week": 7 * DAY, "day": DAY}
_HEADINGS = {"number": "Numbers", "boolean": "Booleans", "date": "Dates", "category": "Categories"}
_TOO_FEW_TO_JUDGE = 8
_EXAMPLES = 3


@dataclass(frozen=True)
class Column:
    """A category becomes one flag for each of `categories`; an unseen one raises none.

    The others become (value - mean) / scale, then a sine and a cosine for each of a date's `cycles`.
    Last comes a flag for a missing value, if a training row had one. Such a value counts as `fill`.
    """

    name: str
    kind: Kind
    flags_missing: bool
    categories: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    fill: float = 0.0
    cycles: list[str] = field(default_factory=list)

    def feature_names(self) -> list[str]:
        if self.kind == "category":
            names = [f"{self.name}={category}" for category in self.categories]
        else:
            waves = [f"{self.name}:{wave}_{cycle}" for cycle in self.cycles for wave in ("sin", "cos")]
            names = [self.name, *waves]
        return names + [f"{self.name}:missing"] * self.flags_missing

    def encode(self, values: Values) -> list[np.ndarray]:
        gaps = is_missing(values)
        if self.kind == "category":
            codes = self.codes(values).fill_null(len(self.categories)).to_numpy()
            features = list(codes == np.arange(len(self.categories))[:, None])
        else:
            features = [(np.where(gaps, self.fill, values) - self.mean) / self.scale]
            for cycle in self.cycles:
                angle = 2 * np.pi * values / _CYCLES[cycle]
                features += [np.nan_to_num(np.sin(angle)), np.nan_to_num(np.cos(angle))]
        return [*features, gaps] if self.flags_missing else features

    def codes(self, values: pl.Series) -> pl.Series:
        return category_keys(values).cast(pl.Enum(self.categories), strict=False).to_physical().cast(pl.Int32)


@dataclass(frozen=True)
class TableFeatures:
    kind: ClassVar[str] = "table"
    columns: list[Column]
    dialect: dict[str, Any]  # how the training file wrote its numbers and dates

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        return cls([Column(**column) for column in plain["columns"]], plain["habits"])

    def to_plain(self) -> dict[str, Any]:
        return {"columns": [dict(vars(column)) for column in self.columns], "habits": self.dialect}

    @cached_property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names()]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    def transform(self, raw: Mapping[str, Values]) -> np.ndarray:
        features = [feature for column in self.columns for feature in column.encode(raw[column.name])]
        return np.array(features, np.float32).T


def is_missing(values: Values) -> np.ndarray:
    return np.isnan(values) if isinstance(values, np.ndarray) else values.is_null().to_numpy()


def fit_table(
    raw: Mapping[str, Values],
    rows: np.ndarray,
    standardize: bool,
    *,
    kinds: Mapping[str, Kind],
    insisted: Collection[str],  # columns whose kind the user named are never taken for IDs
    max_categories: int,
    dialect: dict[str, Any],
) -> tuple[TableFeatures, list[str]]:
    columns, left_out = [], []
    described: dict[str, list[str]] = {kind: [] for kind in _HEADINGS}
    for name, kind in kinds.items():
        values = raw[name][rows]
        gaps = is_missing(values)
        missing, details = np.count_nonzero(gaps), []
        filled: Values = category_keys(values.drop_nulls()) if kind == "category" else values[~gaps]
        reason = (
            "empty" if not len(filled) else "constant" * bool(filled.min() == filled.max() and not missing)
        )
        # A lone x that counts up is what y is a function of.
        if not reason and name not in insisted and (kind == "category" or len(kinds) > 1):
            reason = _identifier(filled, kind, len(rows), len(raw[name]))
        if reason:
            left_out.append(f"{name} ({reason})")
            continue
        if kind == "category":
            tally = filled.alias("key").value_counts().sort(["count", "key"], descending=[True, False])
            columns.append(Column(name, kind, bool(missing), sorted(tally["key"][:max_categories])))
            details.append(
                f"the commonest {max_categories:,} of " * (len(tally) > max_categories) + f"{len(tally):,}"
            )
        else:
            columns.append(_amount(name, kind, filled, bool(missing), standardize))
        details += [f"{missing:,} missing"] * bool(missing)
        described[kind].append(f"{name} ({', '.join(details)})" if details else name)
    if not columns:
        raise UserError(
            f"No column is left to learn from{': ' * bool(left_out)}{listed(left_out)}. "
            "Add one, or keep one by listing it in data.numeric or data.categorical."
        )
    notes = [f"{_HEADINGS[kind]}: {listed(names, 12)}" for kind, names in described.items() if names]
    return TableFeatures(columns, dialect), notes + [f"Left out: {listed(left_out, 12)}"] * bool(left_out)


def _identifier(filled: Values, kind: Kind, rows: int, all_rows: int) -> str:
    """What the column is, if it only tells the rows apart."""
    if kind == "number" and len(filled) >= _TOO_FEW_TO_JUDGE and rows - 1 <= np.ptp(filled) < 1.1 * all_rows:
        return "row number" if np.all(filled % 1 == 0) and len(np.unique(filled)) == rows else ""
    if kind == "category" and len(filled) >= _TOO_FEW_TO_JUDGE:
        distinct = filled.n_unique()
        if distinct > 0.9 * len(filled) or distinct > max(20, len(filled) / 2):
            return "free text" if filled.str.contains(" ").sum() > len(filled) / 2 else "ID"
    return ""


def _amount(name: str, kind: Kind, numbers: np.ndarray, flags_missing: bool, standardize: bool) -> Column:
    mean, span = float(numbers.mean()), np.ptp(numbers)
    periods = _CYCLES if kind == "date" else {}
    cycles = [cycle for cycle, period in periods.items() if span >= period and np.ptp(numbers % period) > 0]
    if not standardize and kind != "date":  # seconds since 1970 are of no use to a network as they are
        return Column(name, kind, flags_missing, fill=mean)
    scale = float(numbers.std()) if span else 1.0
    return Column(name, kind, flags_missing, mean=mean, scale=scale, fill=mean, cycles=cycles)


class UnseenValues:
    """Counts the cells of a kind that the training rows did not have."""

    def __init__(self, earlier: str | None = None) -> None:
        """`earlier` names that training, where another is about to begin."""
        self._earlier = earlier
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}
        self._missing: Counter[str] = Counter()

    def add(self, column: Column, values: Values) -> None:
        if not column.flags_missing and (missing := np.count_nonzero(is_missing(values))):
            self._missing[column.name] += int(missing)
        if column.kind == "category" and len(
            unseen := values.filter(column.codes(values).is_null()).drop_nulls()
        ):
            self._unseen[column.name] += len(unseen)
            examples = [*self._examples.get(column.name, []), *unseen.unique(maintain_order=True)[:_EXAMPLES]]
            self._examples[column.name] = list(dict.fromkeys(examples))[:_EXAMPLES]

    def notes(self) -> list[str]:
        notes = [
            f"{name}: {counted(count, 'row')} with a category unseen in {self._earlier or 'training'}, "
            f"such as {listed(map(repr, self._examples[name]))}"
            for name, count in self._unseen.items()
        ]
        missing = listed(f"{name} ({count:,})" for name, count in self._missing.items())
        earlier = self._earlier or "the training rows"
        return notes + [f"Missing values, which {earlier} did not have: {missing}"] * bool(missing)
