"""Configs, best first, each with the mean of its repeats and a paired test against the best.

Nothing here reads a file, so runs that were trained in memory rank as stored ones do.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from chainrule.config.classes import named_code
from chainrule.config.data import NamedData
from chainrule.config.keys import option_names
from chainrule.config.schema import REPEATS
from chainrule.report.columns import value_of, varying_keys
from chainrule.report.order import Order
from chainrule.runs.run import Run

SIGNIFICANCE = 0.05
_OFFICIAL_TEST_ROWS = option_names(NamedData)


def finished(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.status == "finished"]


def of_earlier_code(runs: Sequence[Run]) -> set[str]:
    """The identities of those whose own code has since been trained in another version."""
    own = sorted((run for run in runs if run.code), key=lambda run: run.started)
    latest = {named_code(run.values): run.code for run in own}
    return {run.identity for run in own if run.code != latest[named_code(run.values)]}


class Repeats:
    """The runs of one config. They differ in their seed, fold or split."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs, self.finished = runs, finished(runs)
        self._values = defaultdict(list)
        for run in self.finished:
            for metric, value in run.metrics.items():
                self._values[metric].append(value)
        self.means = {metric: sum(values) / len(values) for metric, values in self._values.items()}

    @property
    def name(self) -> str:
        """As its runs' folders are named, without the seed, so that one filter finds them all."""
        repeats = tuple(f"{key.rpartition('.')[2]}=" for key in REPEATS)
        pairs = self.runs[0].folder.name.rpartition("-")[0].split(",")
        label = ",".join(pair for pair in pairs if not pair.startswith(repeats))
        return f"{label or 'default'}-{self.runs[0].setting[:8]}"

    def spread(self, metric: str) -> float | None:
        """The sample standard deviation, which takes two runs."""
        values = self._values.get(metric, [])
        return float(np.std(values, ddof=1)) if len(values) > 1 else None

    def value(self, key: str) -> Any:
        return value_of(self.runs[0], key)

    def by_repeat(self, metric: str) -> dict[tuple[Any, ...], float]:
        scored = (run for run in self.finished if math.isfinite(run.metrics.get(metric, math.nan)))
        return {tuple(map(run.value, REPEATS)): run.metrics[metric] for run in scored}


def group_repeats(runs: Sequence[Run]) -> list[Repeats]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.setting].append(run)
    return [Repeats(group) for group in groups.values()]


@dataclass(frozen=True)
class PairedTest:
    """A config against one that ranks above it, on the repeats that they share."""

    p_value: float
    verdict: Literal["unclear", "better", "worse"]


def paired_test(gains: list[float]) -> PairedTest:
    """Two-sided: t = mean / (s / √n), with n − 1 degrees of freedom."""
    count, mean, spread = len(gains), float(np.mean(gains)), float(np.std(gains, ddof=1))
    if mean == 0:
        return PairedTest(1.0, "unclear")
    # Accuracy moves in steps of one row, so equal gaps are common and do not show that there is no noise.
    # They count as one step, with the spread of two values rounded to it: √(2 · step² / 12).
    if spread < 1e-9 * abs(mean):
        spread = abs(mean) / math.sqrt(6)
    from scipy.special import stdtr  # scipy.stats takes several times as long to import

    p_value = 2 * float(stdtr(count - 1, -abs(mean) * math.sqrt(count) / spread))
    return PairedTest(p_value, "unclear" if p_value >= SIGNIFICANCE else "better" if mean > 0 else "worse")


class Leaderboard:
    """`runs` are on one data set, and at least one has finished. `metric` overrules their objective."""

    def __init__(self, runs: Sequence[Run], metric: str | None = None) -> None:
        self.runs = [run for run in runs if run.status != "pruned"]
        self.pruned = [run for run in runs if run.status == "pruned"]
        self.order = Order(finished(runs), metric, among=runs)
        self.metric = self.order.metric
        self.configs = group_repeats(self.runs)
        self.configs.sort(key=lambda config: (not config.finished, self.order.key(config.means)))

    def winner(self) -> list[Run]:
        """What is served of the config that ranks first: all its folds, else its best seed. Best first."""
        runs = self.order.sorted(self.configs[0].finished)
        return runs if len(self.by_fold(self.configs[0])) > 1 else runs[:1]

    def by_fold(self, config: Repeats) -> list[list[Run]]:
        """A config's finished runs on each fold, best first."""
        folds = defaultdict(list)
        for run in self.order.sorted(config.finished):
            folds[run.value("data.fold")].append(run)
        return list(folds.values())

    @cached_property
    def keys(self) -> list[str]:
        return varying_keys(self.runs + self.pruned)

    @cached_property
    def hides_test(self) -> bool:
        """Where splits differ, one run's test rows validate another, and so help to choose among configs."""
        scored = finished(self.runs) + self.pruned
        return (
            len({run.setting for run in scored}) > 1
            and len({run.value("data.split_seed") for run in scored}) > 1
            and any(_draws_test_rows(run) for run in scored)
        )

    @cached_property
    def metrics(self) -> list[str]:
        """Those whose means may be shown."""
        found = dict.fromkeys(metric for config in self.configs for metric in config.means)
        return [metric for metric in found if not (self.hides_test and metric.startswith("test/"))]

    @cached_property
    def tests(self) -> dict[int, PairedTest]:
        return self.against(1)

    def against(self, rank: int) -> dict[int, PairedTest]:
        """By rank, from 1: the configs below this one that share two repeats or more with it."""
        upper, *others = (config.by_repeat(self.metric) for config in self.configs[rank - 1 :])
        sign = 1 if self.order.maximizes(self.metric) else -1
        gains = ([sign * (lower[key] - upper[key]) for key in upper if key in lower] for lower in others)
        return {place: paired_test(each) for place, each in enumerate(gains, rank + 1) if len(each) > 1}


def _draws_test_rows(run: Run) -> bool:
    in_order = run.value("data.split") == "ordered" or run.value("data.time")
    given = run.value("data.test_path") or run.value("data.name") in _OFFICIAL_TEST_ROWS
    return "test/loss" in run.metrics and not (in_order or given)
