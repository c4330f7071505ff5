"""Columns to features. All that is stored here is fitted on the training rows alone."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from chainrule.config.data import CommonData
from chainrule.data.outliers import LARGEST, UNBOUNDED, FarValues, bounds, is_constant
from chainrule.data.preprocessor import Findings, assumed_bounds
from chainrule.data.tables.cells import Kind, Values
from chainrule.data.tables.parsing import DAY, by_distinct, category_keys
from chainrule.errors import UserError
from chainrule.phrases import counted, listed

CYCLES = {"year": 365.2425 * DAY, "week": 7 * DAY, "day": DAY}
_HEADINGS = {"number": "Numbers", "boolean": "Booleans", "date": "Dates", "category": "Categories"}
_TOO_FEW_TO_JUDGE = 8
_SERIAL_NAME = re.compile(
    r"(?i:(^|[\s_.-])(no|nr|num|number|serial|record|seq|key)\.?)$|[a-z](No|Nr|Num|Number)$"
)
_LISTED, _EXAMPLES = 12, 3


@dataclass(frozen=True)
class Column:
    """A category becomes one flag for each of `categories`; an unseen one raises none. Then come its
    `means`, if the column has any, or zeros for an unseen one.

    The others become (value - mean) / scale, then a sine and a cosine for each of a date's `cycles`.
    Last comes a flag for a missing value, if a training row had one. Such a value counts as `fill`.
    A value outside [low, high] counts as missing, but a date still has its time of year, week and day.
    """

    name: str
    kind: Kind
    flags_missing: bool
    categories: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    fill: float = 0.0
    cycles: list[str] = field(default_factory=list)
    low: float = -LARGEST
    high: float = LARGEST
    capped: bool = False  # the training rows had further, rarer categories
    means: dict[str, list[float]] = field(default_factory=dict)  # see target_encoding.py

    @property
    def mean_count(self) -> int:
        return len(next(iter(self.means.values()), ()))

    def feature_names(self) -> list[str]:
        if self.kind == "category":
            names = [f"{self.name}={category}" for category in self.categories]
            names += [f"{self.name}:target{output}" for output in range(self.mean_count - 1)]
            names += [f"{self.name}:count"] * bool(self.means)
        else:
            waves = [f"{self.name}:{wave}_{cycle}" for cycle in self.cycles for wave in ("sin", "cos")]
            names = [self.name, *waves]
        return names + [f"{self.name}:missing"] * self.flags_missing

    def encode(self, values: Values) -> list[np.ndarray]:
        gaps = is_missing(values)
        if self.kind == "category":
            codes = self.codes(values).fill_null(len(self.categories)).to_numpy()
            features = list(codes == np.arange(len(self.categories))[:, None])
            if self.means:
                table = np.array([*self.means.values(), [0.0] * self.mean_count])
                features += list(table[self.codes(values, self.means).fill_null(-1).to_numpy()].T)
        else:
            gaps |= self._far(values)
            features = [(np.where(gaps, self.fill, values) - self.mean) / self.scale]
            for cycle in self.cycles:
                angle = 2 * np.pi * values / CYCLES[cycle]
                features += [np.nan_to_num(np.sin(angle)), np.nan_to_num(np.cos(angle))]
        return [*features, gaps] if self.flags_missing else features

    def count_far(self, values: Values, place: Callable[[int], str], tally: FarValues) -> np.ndarray:
        far = np.zeros(len(values), bool) if self.kind == "category" else self._far(values)
        tally.add(self.name, values, far, place, self.kind == "date")
        return far

    def _far(self, values: np.ndarray) -> np.ndarray:
        return (values < self.low) | (values > self.high)

    def codes(self, values: pl.Series, among: Collection[str] = ()) -> pl.Series:
        known = pl.Enum(list(among or self.categories))
        return by_distinct(
            values, lambda text: category_keys(text).cast(known, strict=False).to_physical().cast(pl.Int32)
        )


@dataclass(frozen=True)
class TableFeatures:
    kind: ClassVar[str] = "table"
    columns: list[Column]
    dialect: dict[str, Any]  # how the training file wrote its numbers and dates

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        columns = []
        for column in plain["columns"]:
            if "low" not in column:  # version 1
                low, high = (
                    assumed_bounds(column["mean"], column["scale"])
                    if column["kind"] != "boolean"
                    else UNBOUNDED
                )
                column = column | {"low": low, "high": high, "capped": len(column["categories"]) >= 100}
            columns.append(Column(**column))
        return cls(columns, plain["habits"])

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


@dataclass(frozen=True)
class TableFit:
    kinds: Mapping[str, Kind]
    insisted: Collection[str]  # columns whose kind the user named are never taken for IDs
    max_categories: int
    dialect: dict[str, Any]
    has_means: bool = False  # whether a capped column will get them

    def __call__(
        self, raw: Mapping[str, Values], rows: np.ndarray, config: CommonData, findings: Findings
    ) -> TableFeatures:
        columns, left_out = [], []
        described: dict[str, list[str]] = {kind: [] for kind in _HEADINGS}
        for name, kind in self.kinds.items():
            values = raw[name][rows]
            filled: Values = values[~np.isnan(values)] if kind != "category" else values.drop_nulls()
            filled = category_keys(filled) if kind == "category" else filled
            missing = len(rows) - len(filled)
            if reason := self._useless(name, filled, missing, len(raw[name]), findings):
                left_out.append(f"{name} ({reason})")
                findings.columns[name] = f"left out ({reason})"
                continue
            if kind == "category":
                column, detail = self._category(name, filled, bool(missing))
            else:
                column = _amount(name, kind, filled, bool(missing), config, findings)
                detail = self.dialect["units"].get(name, "")
            details = ", ".join(filter(None, [detail, f"{missing:,} missing" * bool(missing)]))
            columns.append(column)
            described[kind].append(f"{name} ({details})" if details else name)
            findings.columns[name] = f"{kind} ({details})" if details else kind
        if not columns:
            raise UserError(
                f"No column is left to learn from{': ' * bool(left_out)}{listed(left_out)}. "
                "Add one, or keep one by listing it in data.numeric or data.categorical."
            )
        lists = {_HEADINGS[kind]: names for kind, names in described.items()} | {"Left out": left_out}
        findings.notes.extend(
            f"{heading}: {listed(names, _LISTED)}" for heading, names in lists.items() if names
        )
        if max(map(len, lists.values())) > _LISTED:
            findings.notes.append("To list every column, give these keys to chainrule columns.")
        return TableFeatures(columns, self.dialect)

    def _useless(self, name: str, filled: Values, missing: int, all_rows: int, findings: Findings) -> str:
        """Why a column is left out, if it is."""
        kind = self.kinds[name]
        if not len(filled):
            return "empty"
        if not missing and (filled.n_unique() == 1 if kind == "category" else is_constant(filled)):
            findings.fixes.update(["rounding"] if filled.min() != filled.max() else [])
            return "constant"
        if name in self.insisted or len(filled) < _TOO_FEW_TO_JUDGE:
            return ""
        if kind == "category":
            distinct = filled.n_unique()
            share = 0.75 if self.has_means and distinct > self.max_categories else 0.5
            if distinct > 0.9 * len(filled) or distinct > max(20, share * len(filled)):
                return "free text" if filled.str.contains(" ").sum() > len(filled) / 2 else "ID"
        # A lone x that counts up is what y is a function of.
        elif kind == "number" and len(self.kinds) > 1 and not missing and not (filled % 1).any():
            if len(filled) - 1 <= np.ptp(filled) < 1.1 * all_rows and len(np.unique(filled)) == len(filled):
                return "row number"
            if _SERIAL_NAME.search(name) and abs(np.sign(np.diff(filled)).sum()) == len(filled) - 1:
                findings.fixes.add("serial_numbers")
                return "serial number"
        return ""

    def _category(self, name: str, keys: pl.Series, flags_missing: bool) -> tuple[Column, str]:
        tally = keys.alias("key").value_counts().sort(["count", "key"], descending=[True, False])
        kept, capped = sorted(tally["key"][: self.max_categories]), len(tally) > self.max_categories
        detail = f"the commonest {len(kept):,} of {len(tally):,}" if capped else f"{len(kept):,}"
        detail += ", and the mean target of each" * (capped and self.has_means)
        return Column(name, "category", flags_missing, kept, capped=capped), detail


def _amount(
    name: str, kind: Kind, numbers: np.ndarray, has_gaps: bool, config: CommonData, findings: Findings
) -> Column:
    low, high = UNBOUNDED if config.keep_outliers or kind == "boolean" else bounds(numbers)
    usual = numbers[(numbers >= low) & (numbers <= high)]
    flags_missing, fill = has_gaps or len(usual) < len(numbers), float(usual.mean())
    if not config.standardize and kind != "date":  # seconds since 1970 are of no use to a network as they are
        return Column(name, kind, flags_missing, fill=fill, low=low, high=high)
    scale = float(usual.std())
    if scale <= 1e-6 * abs(fill) and is_constant(usual):
        findings.fixes.update(["rounding"] if np.ptp(usual) else [])
        scale = 1.0
    cycles = _cycles(usual) if kind == "date" else []
    return Column(name, kind, flags_missing, [], fill, scale, fill, cycles, low, high)


def _cycles(seconds: np.ndarray) -> list[str]:
    """Those that the training rows span, and within which they differ."""
    if 0 <= seconds.min() < seconds.max() <= DAY:  # clock times
        return ["day"]
    return [
        cycle
        for cycle, period in CYCLES.items()
        if np.ptp(seconds) >= period and np.ptp(seconds % period) > 0
    ]


class UnseenValues:
    """Counts the cells of a kind that the training rows did not have."""

    def __init__(self, earlier: str | None = None) -> None:
        """`earlier` names that training, where another is about to begin."""
        self._earlier = earlier
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}
        self._missing: Counter[str] = Counter()
        self._capped: set[str] = set()

    def add(self, column: Column, values: Values) -> None:
        if not column.flags_missing and (missing := np.count_nonzero(is_missing(values))):
            self._missing[column.name] += int(missing)
        if column.kind != "category":
            return
        if len(unseen := values.filter(column.codes(values, column.means).is_null()).drop_nulls()):
            self._capped.update([column.name] * (column.capped and not column.means))
            self._unseen[column.name] += len(unseen)
            examples = [*self._examples.get(column.name, []), *unseen.unique(maintain_order=True)[:_EXAMPLES]]
            self._examples[column.name] = list(dict.fromkeys(examples))[:_EXAMPLES]

    def notes(self) -> list[str]:
        notes = []
        for name, count in self._unseen.items():
            what = f"a category unseen in {self._earlier or 'training'}"
            what = "a rare or new category, beyond data.max_categories" if name in self._capped else what
            examples = listed(repr(example[:40]) for example in self._examples[name])
            notes.append(f"{name}: {counted(count, 'row')} with {what}, such as {examples}")
        missing = listed(f"{name} ({count:,})" for name, count in self._missing.items())
        earlier = self._earlier or "the training rows"
        return notes + [f"Missing values, which {earlier} did not have: {missing}"] * bool(missing)
