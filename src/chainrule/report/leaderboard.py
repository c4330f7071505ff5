"""Configs, best first, each with the mean of its repeats and a paired test against the best.

Nothing here reads a file, so runs that were trained in memory rank as stored ones do.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from chainrule.config.schema import REPEATS
from chainrule.errors import UserError, did_you_mean
from chainrule.problem import METRICS, higher_is_better
from chainrule.report.columns import value_of, varying_keys
from chainrule.runs.run import Run

SIGNIFICANCE = 0.05
# A regression's loss is in standard deviations of the rows that its targets' scale was fitted on.
_TARGET_SCALE = ("init_from", "data.train_size")


def finished(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.status == "finished"]


class Order:
    """Sorts metrics best first. `runs` are the finished runs to be compared, all on one data set."""

    def __init__(self, runs: Sequence[Run], metric: str | None = None) -> None:
        self.split = "val" if any("val/loss" in run.metrics for run in runs) else "train"
        self._loss, self._unlike_losses = f"{self.split}/loss", _unlike_losses(runs)
        allowed = [f"{self.split}/{name}" for name in METRICS[runs[0].task]]
        self.metric = allowed[1] if metric is None else self._checked(metric, allowed)

    def _checked(self, asked: str, allowed: list[str]) -> str:
        metric = asked if "/" in asked else f"{self.split}/{asked}"
        if metric.startswith("test/"):
            raise UserError(
                f"Ranking by {metric} would tune on the test rows, which only report. "
                f"Choose from {', '.join(allowed)}."
            )
        if metric not in allowed:
            raise UserError(f"These runs have no metric {asked}. {did_you_mean(metric, allowed)}")
        if metric == self._loss and self._unlike_losses:
            raise UserError(f"{metric} cannot rank runs {self._unlike_losses}. Use --metric {allowed[1]}.")
        return metric

    def key(self, metrics: Mapping[str, float]) -> tuple[float, float]:
        """Lower is better. The loss breaks ties, where losses can be compared."""
        return _cost(metrics, self.metric), 0.0 if self._unlike_losses else _cost(metrics, self._loss)

    def sorted(self, runs: Sequence[Run]) -> list[Run]:
        return sorted(runs, key=lambda run: self.key(run.metrics))


def _unlike_losses(runs: Sequence[Run]) -> str:
    """Why these runs' losses cannot be compared, if they cannot."""
    if len(losses := sorted({run.loss for run in runs})) > 1:
        return f"with different loss functions ({', '.join(losses)})"
    for key in _TARGET_SCALE:
        if runs[0].task == "regression" and len({run.value(key) for run in runs}) > 1:
            return f"that differ in {key}, which sets the targets' scale"
    return ""


def _cost(metrics: Mapping[str, float], metric: str) -> float:
    """A missing or undefined value is worst."""
    value = metrics.get(metric, math.nan)
    if not math.isfinite(value):
        return math.inf
    value = float(f"{value:.12g}")  # means that differ only by the order of their sums are a tie
    return -value if higher_is_better(metric) else value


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
    """`runs` are all on one data set, and at least one of them finished."""

    def __init__(self, runs: Sequence[Run], metric: str | None = None) -> None:
        self.runs, self.order = runs, Order(finished(runs), metric)
        self.metric = self.order.metric
        self.configs = group_repeats(runs)
        self.configs.sort(key=lambda config: (not config.finished, self.order.key(config.means)))

    def winner(self) -> list[Run]:
        """What is served of the config that ranks first: all its folds, else its best seed. Best first."""
        runs = self.order.sorted(self.configs[0].finished)
        return runs if len({run.value("data.fold") for run in runs}) > 1 else runs[:1]

    @cached_property
    def keys(self) -> list[str]:
        return varying_keys(self.runs)

    @cached_property
    def tests(self) -> dict[int, PairedTest]:
        return self.against(1)

    def against(self, rank: int) -> dict[int, PairedTest]:
        """By rank, from 1: the configs below this one that share two repeats or more with it."""
        upper, *others = (config.by_repeat(self.metric) for config in self.configs[rank - 1 :])
        sign = 1 if higher_is_better(self.metric) else -1
        gains = ([sign * (lower[key] - upper[key]) for key in upper if key in lower] for lower in others)
        return {place: paired_test(each) for place, each in enumerate(gains, rank + 1) if len(each) > 1}
