"""The plots that lessons share, and laying several out as one picture."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from chainrule.errors import UserError
from chainrule.report.figures import new_figure
from chainrule.report.run_figures import decision_regions
from chainrule.report.trained import TrainedRun, evenly_spaced
from chainrule.runs.run import Run, read_curves

DOTS_PER_INCH = 80
_LEGEND_LINES = 10
_DOTS = 300

Line = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


def line_plot(title: str, lines: Mapping[str, Line], style: str = "-", **axes_settings: str) -> Figure:
    figure, axes = panel(title, **axes_settings)
    for label, (x, y) in lines.items():
        axes.plot(x, y, style, label=label)
    if 1 < len(lines) <= _LEGEND_LINES:
        axes.legend(fontsize=9)
    return figure


def panel(title: str, **axes_settings: str) -> tuple[Figure, Axes]:
    """As tall as a plot of decision regions, so that the two line up."""
    figure, axes = new_figure(title, (5.0, 4.2), left=1.0)
    axes.set(**axes_settings)
    return figure, axes


def curve(run: Run, tag: str) -> Line:
    values = read_curves(run.folder)[tag]
    return range(1, len(values) + 1), values


def by_epoch(title: str, curves: Mapping[str, Line], **axes_settings: str) -> Figure:
    figure = line_plot(title, curves, xlabel="epoch", **axes_settings)
    figure.axes[0].locator_params("x", integer=True)
    return figure


def loss_curves(title: str, runs: Mapping[str, Run]) -> Figure:
    curves = {name: curve(run, "train/loss") for name, run in runs.items()}
    return by_epoch(title, curves, ylabel="training loss", yscale="log")


def plane(title: str, run: TrainedRun) -> Figure:
    """A classifier's decision regions, under its training rows."""
    problem, train = run.dataset.problem, run.dataset.train
    if (problem.task, problem.input_shape) != ("classification", (2,)):
        raise UserError("it needs classes of points in a plane")
    shown = evenly_spaced(len(train), _DOTS)
    return decision_regions(run.predict, train.x[shown], train.y[shown], run.targets.labels[0], title)


def sheet(panels: Sequence[Figure], across: int) -> Figure:
    pictures = [_pixels(figure) for figure in panels]
    height, width, _ = np.max([picture.shape for picture in pictures], axis=0)
    across = min(across, len(panels))
    down = math.ceil(len(panels) / across)
    figure = Figure(
        figsize=(across * width / DOTS_PER_INCH, down * height / DOTS_PER_INCH), dpi=DOTS_PER_INCH
    )
    page = np.full((down * height, across * width, 4), 255, np.uint8)
    for place, picture in enumerate(pictures):
        top, left = np.multiply(divmod(place, across), (height, width))
        page[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    figure.figimage(page)
    return figure


def _pixels(figure: Figure) -> np.ndarray:
    figure.set_dpi(DOTS_PER_INCH)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())
