"""The one order that ranks, searches, prunes and picks what is served: that of the objective."""

import math
from collections.abc import Iterable, Mapping, Sequence

from chainrule.errors import UserError
from chainrule.problem import METRICS, Problem, higher_is_better, metric_names, objective_name
from chainrule.runs.run import Run

# A regression's loss is in standard deviations of the rows that its targets' scale was fitted on.
_TARGET_SCALE = ("init_from", "data.train_size", "data.log_target")


class Order:
    """Sorts metrics best first. `runs` are those to be compared: on one data set, and with their metrics.

    `objective` is `auto` or a metric, which is refused if it cannot rank these runs. None takes that of
    the run that started last, of these or `among` more, and falls back on `auto` with a `note`.
    """

    def __init__(self, runs: Sequence[Run], objective: str | None = None, among: Sequence[Run] = ()) -> None:
        self.split = "val" if any("val/loss" in run.metrics for run in runs) else "train"
        self._loss, self._unlike_losses = f"{self.split}/loss", _unlike_losses(runs)
        self._maximize = {_name(tag): up for run in runs for tag, up in run.maximize.items()}
        self.metric, self.note = f"{self.split}/{METRICS[runs[0].task][1]}", ""
        auc = f"{self.split}/auc"
        has_auc = [math.isfinite(run.metrics.get(auc, math.nan)) for run in runs if self._loss in run.metrics]
        if has_auc and all(has_auc):
            self.metric = auc

        asked = objective or max(among or runs, key=lambda run: run.started).value("objective") or "auto"
        if asked != "auto":
            try:
                self._choose(asked, runs)
            except UserError as error:
                if objective:
                    raise
                self.note = f"objective={asked} is passed over. {error}"
        elif any(has_auc) and not all(has_auc):
            self.note = f"Some runs have no AUC, so {self.metric} ranks them all."

    def _choose(self, asked: str, runs: Sequence[Run]) -> None:
        found = (_name(tag) for run in runs for tag in run.metrics if tag.startswith(self.split))
        name = objective_name(asked.replace(f"{self.split}/", "val/"), [*METRICS[runs[0].task], *found])
        if name == "loss" and self._unlike_losses:
            raise UserError(
                f"{self._loss} cannot rank runs {self._unlike_losses}. Use --metric {self.metric}."
            )
        self.metric = f"{self.split}/{name}"
        if lacking := sum(self.metric not in run.metrics for run in runs):
            self.note = f"{lacking:,} of the runs have no {self.metric}, and rank last."

    def maximizes(self, metric: str) -> bool:
        return self._maximize.get(_name(metric), higher_is_better(metric))

    def key(self, metrics: Mapping[str, float]) -> tuple[float, float]:
        """Lower is better. The loss breaks ties, where losses can be compared."""
        loss = 0.0 if self._unlike_losses else self._cost(metrics, self._loss)
        return self._cost(metrics, self.metric), loss

    def sorted(self, runs: Sequence[Run]) -> list[Run]:
        return sorted(runs, key=lambda run: self.key(run.metrics))

    def _cost(self, metrics: Mapping[str, float], metric: str) -> float:
        """A missing or undefined value is worst."""
        value = metrics.get(metric, math.nan)
        if not math.isfinite(value):
            return math.inf
        value = float(f"{value:.12g}")  # means that differ only by the order of their sums are a tie
        return -value if self.maximizes(metric) else value


def check_objective(runs: Sequence[Run], problems: Iterable[Problem]) -> None:
    """Before any training, refuse an objective that will not be able to rank these runs."""
    if (asked := runs[0].config.objective) == "auto":
        return
    for problem in problems:
        objective_name(asked, [*metric_names(problem), *runs[0].config.metrics])
    for data in {run.data for run in runs} if _name(asked) == "loss" else ():
        if unlike := _unlike_losses([run for run in runs if run.data == data]):
            raise UserError(f"objective={asked} cannot rank runs {unlike}. Leave it at auto.")


def _name(tag: str) -> str:
    return tag.rpartition("/")[2]


def _unlike_losses(runs: Sequence[Run]) -> str:
    """Why these runs' losses cannot be compared, if they cannot."""
    if len(losses := sorted({run.loss for run in runs})) > 1:
        return f"with different loss functions ({', '.join(losses)})"
    for key in _TARGET_SCALE:
        if runs[0].task == "regression" and len({run.value(key) or None for run in runs}) > 1:
            return f"that differ in {key}, which sets the targets' scale"
    return ""
