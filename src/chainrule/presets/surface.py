"""How closely networks of each size fit a surface."""

import numpy as np
from matplotlib.figure import Figure

from chainrule.presets.lesson import Evidence, Lesson, scores
from chainrule.presets.panels import line_plot, panel


def teach(evidence: Evidence) -> Lesson:
    evidence.require_data("bumps")
    runs = evidence.best_of_each
    data = runs[0].dataset.train
    limit = float(np.abs(data.y).max())
    panels = [_heights("The surface", data.x, data.y, limit)]
    panels += [_heights(evidence.name(run.record), data.x, run.predict(data.x), limit) for run in runs]

    errors = [scores(run.record, "rmse") for run in runs]
    sizes = [run.record.params for run in runs]
    lines = {tag: (sizes, [error[tag] for error in errors]) for tag in errors[0]}
    panels.append(
        line_plot(
            "Error against size", lines, "o-", xlabel="parameters", ylabel="RMSE", xscale="log", yscale="log"
        )
    )
    table = [
        evidence.settings(run.record) | {"params": run.record.params} | scores(run.record, "rmse", "r2")
        for run in runs
    ]
    return Lesson("How well each network fits the surface.", table, panels, across=4)


def _heights(title: str, points: np.ndarray, heights: np.ndarray, limit: float) -> Figure:
    figure, axes = panel(title, xlabel="first input", ylabel="second input")
    levels = np.linspace(-limit, limit, 24)
    axes.tricontourf(points[:, 0], points[:, 1], heights.ravel(), levels=levels, cmap="RdBu_r", extend="both")
    axes.locator_params(nbins=5)
    return figure
