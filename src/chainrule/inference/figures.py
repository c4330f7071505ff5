"""The figures of `chainrule evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve, roc_curve

from chainrule.data.pictures import decode
from chainrule.data.targets import Targets
from chainrule.inference.breakdown import one_against_rest, output_names
from chainrule.inference.labelled import Labelled
from chainrule.inference.outcomes import Outcomes
from chainrule.model import Predictions
from chainrule.report import evenly_spaced
from chainrule.report.figures import literal, new_figure, room_for

CURVES = 10  # colours that can be told apart
POINTS = 2000
BINS = 10
BARS = 20
GALLERY = (4, 6)  # rows and columns
_THUMBNAIL = (3, 128, 128)
_SQUARE = (4.0, 4.0)


def curve_figures(
    outcomes: Outcomes, predictions: Predictions, targets: Targets, table: pl.DataFrame, caption: str
) -> Iterator[tuple[str, Figure]]:
    """Of the second of two classes, or else of the commonest against the rest. `table` has a row for each."""
    is_binary = outcomes.margins is not None
    scored = np.flatnonzero(table["auc"].is_not_null())
    commonest = scored[np.argsort(-table["rows"].to_numpy()[scored], kind="stable")]
    shown = scored[1:] if is_binary else np.sort(commonest[:CURVES])
    if not len(shown):
        return
    weights = outcomes.weights[0].numpy()
    which = (
        "" if is_binary else f"\n{'each' if len(shown) == len(scored) else 'the commonest'} against the rest"
    )
    legends = {
        metric: [
            f"{literal(output_names(targets)[i])} ({metric.upper()} {table[metric][i]:.3f})"
            for i in shown.tolist()
        ]
        for metric in ("auc", "ap")
    }
    right = room_for(legends["auc"])
    roc, roc_axes = new_figure(f"ROC of {caption}{which}", _SQUARE, right=right)
    recall, recall_axes = new_figure(f"Precision and recall of {caption}{which}", _SQUARE, right=right)
    lines: dict[str, list] = {"auc": [], "ap": []}
    for strength, positive in zip(*one_against_rest(outcomes, predictions, shown), strict=True):
        false, true, _ = roc_curve(positive, strength, sample_weight=weights)
        some = evenly_spaced(len(false), POINTS)
        lines["auc"] += roc_axes.plot(false[some], true[some])
        precision, found, _ = precision_recall_curve(positive, strength, sample_weight=weights)
        some = evenly_spaced(len(found), POINTS)
        lines["ap"] += recall_axes.plot(found[some], precision[some], drawstyle="steps-post")
    _chance(roc_axes, 0, 1)
    if is_binary:
        _chance(recall_axes, *[float(np.average(positive, weights=weights))] * 2)
    _unit_square(roc_axes, "false positive rate", "true positive rate")
    _unit_square(recall_axes, "recall", "precision")
    for axes, metric in ((roc_axes, "auc"), (recall_axes, "ap")):
        axes.legend(lines[metric], legends[metric], loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    yield from (("roc", roc), ("precision_recall", recall))


def _chance(axes: Axes, left: float, right: float) -> None:
    axes.plot([0, 1], [left, right], "--", color="darkgrey", linewidth=1, zorder=1)


def _unit_square(axes: Axes, across: str, up: str) -> None:
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=across, ylabel=up)


def reliability(rows: Labelled, probabilities: np.ndarray, targets: Targets, caption: str) -> Figure:
    """How often what was given a probability came true, in bins of equal width."""
    if targets.task == "multilabel":
        said, happened, subject = probabilities, rows.truth > 0, "a label"
    elif targets.outputs == 2:
        said, happened, subject = (
            probabilities[:, 1:],
            rows.truth[:, None] == 1,
            literal(targets.labels[0][1]),
        )
    else:
        said, subject = probabilities.max(1, keepdims=True), "the likeliest class"
        happened = (probabilities.argmax(1) == rows.truth)[:, None]
    weights = np.broadcast_to(1.0 if rows.weights is None else rows.weights[:, None], said.shape)
    bins = np.minimum(said * BINS, BINS - 1).astype(int).ravel()
    counts, total, expected, observed = (
        np.bincount(bins, each.ravel(), BINS)
        for each in (np.ones(said.shape), weights, weights * said, weights * happened)
    )
    error = np.abs(observed - expected).sum() / total.sum()
    figure, axes = new_figure(
        f"Reliability of {caption}\nexpected calibration error {error:.3f}", _SQUARE, right=0.9
    )
    filled = total > 0
    bars = axes.twinx()
    bars.bar((np.arange(BINS) + 0.5) / BINS, counts, 0.9 / BINS, color="lightgrey")
    bars.set(ylabel="predictions in the bin (grey)", ylim=(0, 4 * counts.max()))
    bars.set_yticks([0, counts.max()])
    axes.set_zorder(1)
    axes.patch.set_visible(False)
    _chance(axes, 0, 1)
    axes.plot(expected[filled] / total[filled], observed[filled] / total[filled], "o-")
    _unit_square(axes, f"predicted probability of {subject}", "share that came true")
    return figure


def importance_figure(table: pl.DataFrame, metric: str, caption: str) -> Figure:
    names, losses, spreads = table.head(BARS).get_columns()
    labels = list(map(literal, names))
    size = (5.0, max(1.5, 0.25 * len(labels)))
    figure, axes = new_figure(f"Permutation importance on {caption}", size, left=room_for(labels))
    axes.barh(range(len(labels)), losses, xerr=spreads)
    axes.axvline(0, color="darkgrey", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.locator_params("x", nbins=6)
    axes.set(xlabel=f"how much worse {metric} is with the column shuffled")
    return figure


def gallery(
    rows: Labelled, worst: np.ndarray, table: pl.DataFrame, source: Path, features: Any, caption: str
) -> Figure:
    """The first of the `worst` rows, which `table` describes."""
    worst, across = worst[: GALLERY[0] * GALLERY[1]], GALLERY[1]
    if rows.place == "file":
        pictures = decode([source / name for name in rows.names[worst]], _THUMBNAIL, features.window)
    else:
        pictures = rows.prepared[0][worst]
    pictures = (pictures - pictures.min()) / max(float(np.ptp(pictures)), 1e-12)
    down, (width, height) = -(-len(worst) // across), (1.9, 1.95)
    figure, frame = new_figure(
        f"The worst mistakes in {caption}", (across * width, down * height), left=0.1, bottom=0, right=0.1
    )
    frame.axis("off")
    for index, (picture, (name, actual, predicted, *_)) in enumerate(
        zip(pictures, table.rows(), strict=False)
    ):
        row, column = divmod(index, across)
        axes = frame.inset_axes((column / across, 1 - (row + 0.72) / down, 1 / across, 0.72 / down))
        pixels = picture.transpose(1, 2, 0) if len(picture) == 3 else picture[0]
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        name = name if rows.place == "file" else f"index {name}"
        axes.set_xlabel(
            f"{literal(actual, 11)} taken for {literal(predicted, 11)}\n{literal(name, 28)}", size=7.5
        )
    return figure
