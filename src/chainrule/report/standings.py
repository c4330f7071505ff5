"""A sweep's configs, best first, each with its repeats folded together and tested against the best."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from chainrule.config.schema import REPEATS
from chainrule.problem import higher_is_better
from chainrule.report.columns import value_of, varying_keys
from chainrule.report.ranking import Order, finished
from chainrule.runs.run import Run

SIGNIFICANCE = 0.05


@dataclass
class Repeats:
    """The runs of one config. They differ in their seed, fold or split."""

    runs: list[Run]

    @cached_property
    def finished(self) -> list[Run]:
        return finished(self.runs)

    @cached_property
    def _values(self) -> dict[str, list[float]]:
        values = defaultdict(list)
        for run in self.finished:
            for metric, value in run.metrics.items():
                values[metric].append(value)
        return dict(values)

    @cached_property
    def means(self) -> dict[str, float]:
        return {metric: sum(values) / len(values) for metric, values in self._values.items()}

    def spread(self, metric: str) -> float | None:
        """The sample standard deviation, which takes two runs."""
        values = self._values.get(metric, [])
        return float(np.std(values, ddof=1)) if len(values) > 1 else None

    def value(self, key: str) -> Any:
        return value_of(self.runs[0], key)

    def by_repeat(self, metric: str) -> dict[tuple[Any, ...], float]:
        return {
            tuple(run.value(key) for key in sorted(REPEATS)): run.metrics[metric]
            for run in self.finished
            if math.isfinite(run.metrics.get(metric, math.nan))
        }


def fold_repeats(records: list[Run]) -> list[Repeats]:
    runs = defaultdict(list)
    for record in records:
        runs[record.setting].append(record)
    return [Repeats(repeats) for repeats in runs.values()]


def paired_p_value(differences: list[float]) -> float:
    """The two-sided paired t-test: t = mean / (s / √n), with n − 1 degrees of freedom."""
    count = len(differences)
    mean, spread = float(np.mean(differences)), float(np.std(differences, ddof=1))
    if mean == 0:
        return 1.0
    # Accuracy moves in steps of one row, so equal gaps are common and do not show that there is no noise.
    # They count as one step, with the spread of two values rounded to it: √(2 · step² / 12).
    if spread < 1e-9 * abs(mean):
        spread = abs(mean) / math.sqrt(6)
    from scipy.special import stdtr  # scipy.stats takes several times as long to import

    return 2 * float(stdtr(count - 1, -abs(mean) * math.sqrt(count) / spread))


@dataclass(frozen=True)
class Duel:
    """A config against one that ranks above it, on the repeats that they share."""

    p_value: float
    leads: bool  # there, although its mean over all of its own repeats is the worse

    @property
    def verdict(self) -> Literal["unclear", "better", "worse"]:
        return "unclear" if self.p_value >= SIGNIFICANCE else "better" if self.leads else "worse"


class Standings:
    """`records` are all on one data set, and at least one of them finished."""

    def __init__(self, records: list[Run], metric: str | None = None) -> None:
        self.records = records
        self.order = Order(finished(records), metric)
        self.metric = self.order.metric
        self.keys = varying_keys(records)
        self.configs = sorted(
            fold_repeats(records), key=lambda config: (not config.finished, self.order.key(config.means))
        )

    @cached_property
    def duels(self) -> dict[int, Duel]:
        return self.against(1)

    def against(self, rank: int) -> dict[int, Duel]:
        """By rank, from 1: the configs below this one that share two repeats or more with it."""
        upper, *others = (config.by_repeat(self.metric) for config in self.configs[rank - 1 :])
        sign = 1 if higher_is_better(self.metric) else -1
        duels = {}
        for lower_rank, lower in enumerate(others, rank + 1):
            if len(gains := [sign * (lower[key] - upper[key]) for key in upper if key in lower]) > 1:
                duels[lower_rank] = Duel(paired_p_value(gains), sum(gains) > 0)
        return duels

    def best_run(self, config: Repeats) -> Run:
        return min(config.finished, key=lambda run: self.order.key(run.metrics))
