"""The table and the figure that a preset ends in. `logging.lesson` names a function of this package."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas import DataFrame

from chainrule.config.schema import Logging
from chainrule.data import Split
from chainrule.errors import UserError
from chainrule.model import Model
from chainrule.report import SUMMARY, evenly_spaced
from chainrule.report.columns import as_label, short_names, value_of, varying_keys
from chainrule.report.figures import literal, save_figures
from chainrule.report.leaderboard import finished, group_repeats
from chainrule.report.order import Order
from chainrule.report.ranking import source_of
from chainrule.report.run_figures import decision_regions
from chainrule.report.summary import DatasetOf
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.runs.files import write_whole
from chainrule.runs.run import Run, read_curves

Row = dict[str, Any]
Table = tuple[str, list[Row]]  # its caption claims nothing, since an override may change any result
Line = tuple[Any, Any]  # x and y


def close_with_lesson(sweep: Path, requested: list[Run], logging: Logging, dataset_of: DatasetOf) -> None:
    from chainrule.presets import published, toys

    if not (runs := finished(requested)):
        return
    name, folder = str(logging.lesson), sweep / SUMMARY
    try:
        lesson = Lesson(runs, dataset_of, Order(runs, among=requested))
        caption, rows = getattr(toys if hasattr(toys, name) else published, name)(lesson)
        table = DataFrame(rows)
        folder.mkdir(exist_ok=True)
        write_whole(folder / "lesson.csv", table.to_csv(index=False).encode())
        text = table.to_string(index=False, na_rep="-", float_format="{:.6g}".format)
        print(f"\n{caption}\n\n{text}\n\nTable:  {folder / 'lesson.csv'}")
        if logging.figures:
            save_figures(folder, "lesson", {name: lesson.arranged()}, logging, source_of(runs))
            print(f"Figure: {folder / f'lesson-{name}.png'}")
    except Exception as error:  # overrides can take a preset anywhere, and its runs are safe by now
        reason = str(error).rstrip(".") or type(error).__name__
        print(f"No {name} lesson for these runs: {reason}. logging.lesson=null skips it.", file=sys.stderr)


class Lesson:
    """A command's finished runs, in the order of its sweep, and the figure whose panels show them."""

    def __init__(self, runs: list[Run], dataset_of: DatasetOf, order: Order) -> None:
        self.runs, self.dataset, self.order = runs, dataset_of, order
        self.best = [self.order.sorted(config.runs)[0] for config in group_repeats(runs)]  # of each config
        self.across = 3  # panels side by side
        self._keys, self._figure = varying_keys(runs), Figure(dpi=80)

    def require_data(self, *names: str) -> None:
        if any(run.value("data.name") not in names for run in self.runs):
            raise UserError(f"it needs data={' or '.join(names)}")

    def test_rows(self, run: Run) -> Split:
        if not (rows := self.dataset(run).test):
            raise UserError("it needs test rows")
        return rows

    def settings(self, run: Run) -> Row:
        """What tells a run's config from the others. A preset's own group is called its recipe."""
        names = ("recipe" if name.startswith("experiment/") else name for name in short_names(self._keys))
        return {name: as_label(value_of(run, key)) for name, key in zip(names, self._keys, strict=True)}

    def name(self, run: Run) -> str:
        pairs = [value if key == "recipe" else f"{key}={value}" for key, value in self.settings(run).items()]
        return ", ".join(pairs) or run.value("model.name")

    def plot(self, title: str, lines: Mapping[str, Line] = {}, style: str = "-", **settings: Any) -> Axes:
        """The next panel."""
        axes = self._figure.add_subplot(title=title, **settings)
        for label, (x, y) in lines.items():
            axes.plot(x, y, style, label=label)
        if 1 < len(lines) <= 10:
            axes.legend(fontsize=9)
        if settings.get("xlabel") == "epoch":
            axes.locator_params("x", integer=True)
        return axes

    def plot_losses(self, title: str, runs: Mapping[str, Run]) -> None:
        lines = {name: curve(run, "train/loss") for name, run in runs.items()}
        self.plot(title, lines, xlabel="epoch", ylabel="training loss", yscale="log")

    def plot_plane(self, title: str, run: Run) -> None:
        """A classifier's decision regions, under its training rows."""
        dataset, model = self.dataset(run), model_of(run)
        if (run.task, dataset.problem.input_shape) != ("classification", (2,)):
            raise UserError("it needs classes of points in a plane")
        shown = evenly_spaced(len(dataset.train), 300)
        x, y, labels = dataset.train.x[shown], dataset.train.y[shown], model.targets.labels[0]
        axes = self.plot(title)
        dots = decision_regions(axes, lambda points: decide(model, points), x, y, len(labels))
        axes.legend(dots, map(literal, labels), loc="upper right", fontsize=9, handletextpad=0.1)

    def arranged(self) -> Figure:
        panels = self._figure.axes
        across = min(self.across, len(panels))
        down = math.ceil(len(panels) / across)
        self._figure.set_size_inches(6 * across, 5.2 * down)
        grid = self._figure.add_gridspec(down, across, wspace=0.24, hspace=0.3)
        grid.update(left=0.16 / across, right=1 - 0.03 / across, bottom=0.11 / down, top=1 - 0.12 / down)
        for place, axes in enumerate(panels):
            axes.set_subplotspec(grid[place])
        return self._figure


def model_of(run: Run) -> Model:
    return Model([read_checkpoint(run.folder)])


def decide(model: Model, prepared: np.ndarray) -> np.ndarray:
    return model.predict_prepared(prepared).decisions


def curve(run: Run, tag: str) -> Line:
    values = np.array(read_curves(run.folder)[tag])
    return range(1, len(values) + 1), values


def scores(run: Run, *names: str) -> Row:
    """These metrics, on each split that the run was scored on."""
    return {tag: value for name in names for tag, value in run.metrics.items() if tag.endswith(f"/{name}")}
