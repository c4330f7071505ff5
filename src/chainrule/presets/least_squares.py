"""Gradient descent on a line, beside the line that least squares gives in closed form."""

import numpy as np

from chainrule.data.features import Scaled
from chainrule.presets.lesson import Evidence, Lesson, in_own_units
from chainrule.presets.panels import line_plot, loss_curves
from chainrule.report.trained import TrainedRun


def teach(evidence: Evidence) -> Lesson:
    evidence.require_data("five_points")
    runs = {evidence.name(run.record): run for run in evidence.best_of_each}
    x, y = _points(evidence.best_of_each[0])
    fits = {name: _line(run) for name, run in runs.items()} | {"closed form": np.polyfit(x, y, 1)}

    ends = np.array([0, x.max() + 0.5])
    lines = line_plot("The fitted lines", {name: (ends, w * ends + b) for name, (w, b) in fits.items()})
    axes = lines.axes[0]
    axes.lines[-1].set(color="black", linestyle=":")
    axes.plot(x, y, "ko")
    axes.set(xlabel="x", ylabel="y")
    axes.legend()
    descent = loss_curves("The descent", {name: run.record for name, run in runs.items()})
    table = [
        {"fit": name, "w": w, "b": b, "rmse": np.sqrt(np.mean(np.square(w * x + b - y)))}
        for name, (w, b) in fits.items()
    ]
    return Lesson("The line y = w x + b, by gradient descent and in closed form.", table, [lines, descent], 2)


def _features(run: TrainedRun) -> Scaled:
    return Scaled(**run.dataset.preparation["features"])


def _points(run: TrainedRun) -> tuple[np.ndarray, np.ndarray]:
    features, train = _features(run), run.dataset.train
    return (train.x * features.scale + features.mean).ravel(), in_own_units(run, train.y).ravel()


def _line(run: TrainedRun) -> np.ndarray:
    """(w, b) in the data's units. The network's own weights are those of the standardised problem."""
    at_zero, at_one = in_own_units(run, run.predict(_features(run).prepare(np.array([[0.0], [1.0]])))).ravel()
    return np.array([at_one - at_zero, at_zero])
