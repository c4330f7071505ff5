"""`chainrule.fit`: a grid of runs on data in memory, with no Hydra and no files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pandas import DataFrame

from chainrule import interrupts
from chainrule.config.classes import name_of
from chainrule.config.defaults import configure
from chainrule.config.schema import REPEATS
from chainrule.data import Split, datasets_in_memory, is_table
from chainrule.errors import UserError
from chainrule.inference.selection import select
from chainrule.inference.serving import resolve_starts
from chainrule.model import Model
from chainrule.phrases import listed
from chainrule.progress import progress
from chainrule.report.columns import differing_keys
from chainrule.report.leaderboard import Leaderboard, finished
from chainrule.report.ranking import group_by_data
from chainrule.runs.checkpoint import Checkpoint
from chainrule.runs.identity import data_identity, decisive_keys, digest, label
from chainrule.runs.results import result_rows
from chainrule.runs.run import MAX_RUNS, Run
from chainrule.training.fit import train_stack
from chainrule.training.hardware import find_hardware
from chainrule.training.plan import Planner

Grid = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Sequence[Any]]]

# These are about files and processes, which `fit` has none of.
_FOR_TRAIN = ("data", "data.path", "data.target", "data.val_path", "data.test_path", "cluster", "search")


@dataclass(frozen=True, repr=False)
class Sweep:
    """The runs of `fit`, in the order of the grid."""

    runs: list[Run]
    checkpoints: dict[str, Checkpoint]  # of those that finished, by identity
    validation: dict[str, Split]  # each run's validation rows, as it prepared them
    notes: list[str]  # what was understood of the data, as the command prints it

    def __repr__(self) -> str:
        return f"Sweep({len(self.checkpoints)} of {len(self.runs)} runs finished)"

    @cached_property
    def results(self) -> DataFrame:
        """The results table: a row for each run."""
        return DataFrame(result_rows(self.runs))

    @cached_property
    def best(self) -> Model:
        """The config that ranks first: the mean of its folds if it has folds, else its best seed."""
        winners = self._leaderboard().winner() if finished(self.runs) else self.runs[:1]
        return self._model(winners)

    def model(self, *rows: int) -> Model:
        """The run in this row of `results`, or the mean of several."""
        if not rows or not all(-len(self.runs) <= row < len(self.runs) for row in rows):
            raise UserError(f"Name one row of results or more, from 0 to {len(self.runs) - 1}.")
        return self._model([self.runs[row] for row in rows])

    def ensemble(self, metric: str | None = None) -> Model:
        """Runs picked greedily by their validation or out-of-fold `metric`, by default the objective."""
        if not finished(self.runs):
            return self.best  # which says what became of them

        def load(runs: list[Run]) -> tuple[list[Checkpoint], list[Split]]:
            checkpoints = [self.checkpoints[run.identity] for run in runs]
            return checkpoints, [self.validation[run.identity] for run in runs]

        selection = select(self._leaderboard(), load, metric)
        return self._model(selection.runs, selection.weights)

    def _leaderboard(self) -> Leaderboard:
        if len(groups := group_by_data(self.runs)) > 1:
            keys = [key for key in differing_keys([group[0] for group in groups]) if key.startswith("data.")]
            raise UserError(
                f"These runs differ in {listed(keys)}, so their scores answer different questions. "
                "Choose a row of results yourself, with model(row)."
            )
        return Leaderboard(self.runs)

    def _model(self, runs: Sequence[Run], weights: Sequence[int] | None = None) -> Model:
        for run in runs:
            if run.identity not in self.checkpoints:
                raise UserError(f"The run {run.folder} {run.status}: {run.note}.")
        return Model([self.checkpoints[run.identity] for run in runs], weights=weights)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if callable(value):
        return name_of(value)
    return [_plain(each) for each in value] if isinstance(value, list | tuple | range) else value


def _points(grid: Grid) -> Iterator[dict[str, Any]]:
    """As scikit-learn's ParameterGrid: the product of each dict's values, for one dict or for several."""
    for axes in [grid] if isinstance(grid, Mapping) else grid:
        if not isinstance(axes, Mapping):
            raise UserError('A grid is a dict of keys and their values, as in {"optim.lr": [0.01, 0.1]}.')
        for key, values in axes.items():
            if key in _FOR_TRAIN:
                raise UserError(
                    f"fit trains x and y in this process, and takes no {key}. Use chainrule.train."
                )
            if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray) or not len(values):
                raise UserError(
                    f"The grid needs a list of values for {key}, as in {{{key!r}: [{values!r}]}}."
                )
        if (runs := math.prod(map(len, axes.values()))) > MAX_RUNS:
            raise UserError(f"This grid has {runs:,} runs, and the limit is {MAX_RUNS:,}. Try fewer values.")
        yield from (dict(zip(axes, point, strict=True)) for point in product(*map(_plain, axes.values())))


def _run(point: dict[str, Any], source: str) -> Run:
    keys = {
        "model.net._target_" if key == "model.net" and isinstance(value, str) else key: value
        for key, value in point.items()
    }
    is_module = any(key.startswith("model.net") for key in keys)
    config = configure({"data": source, **({"model": "module"} if is_module else {}), **keys})
    decisive = decisive_keys(config) | ({"init_from": config.init_from} if config.init_from else {})
    identity, setting = digest(decisive), digest({key: decisive[key] for key in decisive.keys() - REPEATS})
    groups = {key: value for key, value in point.items() if key in ("model", "optim", "trainer")}
    name = Path(f"{label(point, ())}-{identity[:6]}")
    return Run(
        name, identity, setting, data_identity(decisive, "memory"), config.model_dump(), groups, list(keys)
    )


def fit(x: Any, y: Any, grid: Grid | None = None) -> Sweep:
    asked = (_run(point, "table" if is_table(x) else "arrays") for point in _points(grid or {}))
    runs = list({run.identity: run for run in asked}.values())
    resolve_starts(runs, {})
    dataset_of = datasets_in_memory(x, y)
    hardware = find_hardware(runs[0].config)
    if len(hardware.devices) > 1:
        raise UserError("fit trains on one device. For several, use chainrule.train(..., data=(x, y)).")
    planner, checkpoints = Planner(runs, dataset_of, hardware), dict[str, Checkpoint]()
    try:
        with interrupts.deferred(), hardware.using_threads(), progress(len(runs), lines=False) as report:
            for number, (stack, pays) in enumerate(planner.stacks(runs)):
                kept = train_stack(
                    stack,
                    [dataset_of(run.config) for run in stack],
                    compile=planner.compiles(stack, pays),
                    devices=hardware.devices,
                    report=partial(report, number, len(stack)),
                )
                checkpoints |= {run.identity: each for run, each in zip(stack, kept, strict=True) if each}
    except interrupts.Interrupted:
        raise KeyboardInterrupt from None
    validation = {run.identity: dataset_of(run.config).val for run in runs}
    return Sweep(runs, checkpoints, validation, list(dataset_of(runs[0].config).notes))
