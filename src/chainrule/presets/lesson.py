"""What a lesson is made from, and what it hands back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from chainrule.data import Split
from chainrule.errors import UserError
from chainrule.report.columns import as_label, short_names, value_of, varying_keys
from chainrule.report.ranking import Order
from chainrule.report.standings import fold_repeats
from chainrule.report.summary import DatasetOf
from chainrule.report.trained import TrainedRun
from chainrule.runs.run import Run

Row = dict[str, Any]


@dataclass(frozen=True)
class Lesson:
    caption: str  # says what the table holds. It claims nothing, since an override may change any result.
    table: list[Row]
    panels: list[Figure]
    across: int  # panels side by side


@dataclass(frozen=True)
class Evidence:
    """A command's finished runs, in the order of its sweep."""

    runs: list[Run]
    dataset_of: DatasetOf

    @cached_property
    def configs(self) -> list[list[Run]]:
        """The repeats of each config, best first."""
        return [ranked(config.runs) for config in fold_repeats(self.runs)]

    @cached_property
    def best_of_each(self) -> list[TrainedRun]:
        return [self.trained(repeats[0]) for repeats in self.configs]

    @cached_property
    def _keys(self) -> list[str]:
        return varying_keys(self.runs)

    def trained(self, run: Run) -> TrainedRun:
        return TrainedRun.of(run, self.dataset_of(run))

    def settings(self, run: Run) -> Row:
        """What tells a run's config from the others. A preset's own group is called its recipe."""
        names = ("recipe" if name.startswith("experiment/") else name for name in short_names(self._keys))
        return {name: as_label(value_of(run, key)) for name, key in zip(names, self._keys, strict=True)}

    def name(self, run: Run) -> str:
        pairs = [value if key == "recipe" else f"{key}={value}" for key, value in self.settings(run).items()]
        return ", ".join(pairs) or run.value("model.name")

    def require_data(self, *names: str) -> None:
        if any(run.value("data.name") not in names for run in self.runs):
            raise UserError(f"it needs data={' or '.join(names)}")


def ranked(runs: Sequence[Run], metric: str | None = None) -> list[Run]:
    """Best first by validation, as everywhere: test rows only report."""
    order = Order(list(runs), metric)
    return sorted(runs, key=lambda run: order.key(run.metrics))


def scores(run: Run, *metrics: str) -> Row:
    """These metrics, on each split that the run was scored on."""
    return {
        tag: value for metric in metrics for tag, value in run.metrics.items() if tag.endswith(f"/{metric}")
    }


def in_own_units(run: TrainedRun, standardised: np.ndarray) -> np.ndarray:
    """Regression targets or outputs, as the data set gave them."""
    return standardised * run.targets.scale + run.targets.mean


def held_out(run: TrainedRun) -> Split:
    if not len(run.dataset.test):
        raise UserError("it needs test rows")
    return run.dataset.test
