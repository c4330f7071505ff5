"""Pictures of the winner: where it errs, and how it divides a plane."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from chainrule.data import Dataset, Split
from chainrule.data.targets import Targets
from chainrule.model import Model
from chainrule.report import evenly_spaced
from chainrule.report.figures import heat_map, literal, new_figure, room_for
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.runs.run import Run

NAMED_CLASSES = 30
SEPARATE_TARGETS = 3
DOTS = 2000
GRID = 200  # points along each side of the plane
_COLORS = 10  # that can be told apart


def run_figures(runs: Sequence[Run], dataset_of: Callable[[Run], Dataset]) -> Iterator[tuple[str, Figure]]:
    """Of one run, or one for each fold, on the rows that ranked each. The test rows only score."""
    truths, decisions = [], []
    for run in reversed(runs):  # ends with the first, whose plane is drawn
        model, dataset = Model([read_checkpoint(run.folder)]), dataset_of(run)
        targets, split = model.targets, dataset.val or dataset.train
        truths.append(targets.to_own_units(split.y))
        decisions.append(model.predict_prepared(split.x).decisions)
    actual, predicted = np.concatenate(truths), np.concatenate(decisions)
    rows, name = f"{'validation' if dataset.val else 'training'} rows", literal(run.folder.name, 56)
    caption = f"{len(actual):,} {rows}\n" + (f"the winner's {len(runs)} folds" if len(runs) > 1 else name)
    yield from error_figures(actual, predicted, targets, caption)
    if targets.task == "classification" and dataset.problem.input_shape == (2,):
        title = f"Decision regions, and {len(split):,} {rows}\n{name}"
        yield "decision_regions", _regions_in_own_units(model, split, title)


def error_figures(
    actual: np.ndarray, predicted: np.ndarray, targets: Targets, caption: str
) -> Iterator[tuple[str, Figure]]:
    if targets.task == "regression":
        yield from _residual_figures(actual, predicted, targets, caption)
    elif targets.task == "multilabel":
        yield "confusion", _label_outcomes(actual > 0.5, predicted, targets.names, caption)
    else:
        yield "confusion", confusion_matrix(actual, predicted, targets.labels[0], caption)


def _regions_in_own_units(model: Model, split: Split, title: str) -> Figure:
    features = model.checkpoints[0].preparation["features"]
    columns = features.get("columns")
    if columns is None:
        names, mean, scale = ["first input", "second input"], features["mean"], features["scale"]
    elif [column["kind"] for column in columns] == ["number", "number"]:
        names, mean, scale = ([column[key] for column in columns] for key in ("name", "mean", "scale"))
    else:  # flags and dates have no units to go back to
        names, mean, scale = ["first input, as prepared", "second input, as prepared"], 0, 1

    def predict(points: np.ndarray) -> np.ndarray:
        return model.predict_prepared(((points - mean) / scale).astype(np.float32)).decisions

    labels = [literal(label) for label in model.targets.labels[0]]
    figure, axes = new_figure(title, (4.2, 4.2), right=room_for(labels[:_COLORS]) + 0.2)
    dots = decision_regions(axes, predict, split.x * scale + mean, split.y, len(labels))
    if len(labels) <= _COLORS:
        axes.legend(dots, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handletextpad=0.1)
    axes.set(xlabel=literal(names[0], 40), ylabel=literal(names[1], 40))
    return figure


def confusion_matrix(actual: np.ndarray, predicted: np.ndarray, labels: list[str], caption: str) -> Figure:
    title = f"Confusion matrix of {caption}"
    if len(labels) > NAMED_CLASSES:  # too many for a cell each, so each row is a faint dot
        figure, axes = new_figure(title, (5.0, 5.0))
        axes.plot(predicted, actual, "s", markersize=3, markeredgewidth=0, alpha=0.2)
        axes.invert_yaxis()
        axes.set(xlabel="predicted class, numbered", ylabel="actual class, numbered")
        return figure
    counts = np.zeros((len(labels), len(labels)), int)
    np.add.at(counts, (actual, predicted), 1)
    names = [literal(label) for label in labels]
    figure, axes = _counts_map(title, counts, names, names)
    axes.set(xlabel="predicted", ylabel="actual")
    return figure


def _label_outcomes(actual: np.ndarray, predicted: np.ndarray, names: list[str], caption: str) -> Figure:
    """Each label's two-by-two confusion matrix, as a row."""
    outcomes = {
        "found": actual & predicted,
        "missed": actual & ~predicted,
        "false alarm": ~actual & predicted,
        "absent": ~actual & ~predicted,
    }
    shown = np.sort(np.argsort(-actual.sum(0), kind="stable")[:NAMED_CLASSES])
    counts = np.stack([outcome.sum(0) for outcome in outcomes.values()], 1)[shown]
    which = "Each label" if len(shown) == len(names) else f"The {len(shown)} commonest labels"
    rows = [literal(names[index]) for index in shown]
    return _counts_map(f"{which} in {caption}", counts, rows, list(outcomes))[0]


def _counts_map(title: str, counts: np.ndarray, rows: list[str], columns: list[str]) -> tuple[Figure, Axes]:
    """Shaded by each cell's share of its row."""
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    texts = [[str(count or "") for count in row] for row in counts]
    return heat_map(title, shares, texts, rows, columns, "Blues")


def _residual_figures(
    actual: np.ndarray, predicted: np.ndarray, targets: Targets, caption: str
) -> Iterator[tuple[str, Figure]]:
    if len(targets.names) > SEPARATE_TARGETS:
        subject = f"value of {len(targets.names)} targets, each standardised"
        actual, predicted = (((each - targets.mean) / targets.scale).ravel() for each in (actual, predicted))
        yield "residuals", _residuals(actual, predicted, subject, caption)
        return
    for index, name in enumerate(targets.names):
        figure = _residuals(actual[:, index], predicted[:, index], literal(name, 40), caption)
        yield "residuals" if index == 0 else f"residuals_{index + 1}", figure


def _residuals(actual: np.ndarray, predicted: np.ndarray, subject: str, caption: str) -> Figure:
    figure, axes = new_figure(f"Residuals of {caption}", left=1.1)
    shown = evenly_spaced(len(actual), DOTS)
    axes.axhline(0, color="darkgrey", linewidth=1)
    axes.plot(predicted[shown], (actual - predicted)[shown], ".", alpha=0.6)
    axes.locator_params(nbins=6)
    axes.set(xlabel=f"predicted {subject}", ylabel="actual − predicted")
    return figure


def decision_regions(
    axes: Axes, predict: Callable[[np.ndarray], np.ndarray], x: np.ndarray, y: np.ndarray, classes: int
) -> list[Line2D]:
    """Colour the plane around the rows `x` (rows, 2) by `predict`'s classes. Returns each class's dots."""
    low, high = x.min(0), x.max(0)
    margin = np.where(high > low, 0.15 * (high - low), 1)
    across, up = np.linspace(low - margin, high + margin, GRID, dtype=np.result_type(x, np.float32)).T
    regions = predict(np.stack(np.meshgrid(across, up), -1).reshape(-1, 2)).reshape(GRID, GRID)
    few = classes <= _COLORS
    colors = colormaps["tab10"](range(classes)) if few else colormaps["turbo"](np.linspace(0, 1, classes))
    shades, extent = ListedColormap(colors)(regions, alpha=0.3), (across[0], across[-1], up[0], up[-1])
    axes.imshow(shades, extent=extent, origin="lower", aspect="auto", interpolation="nearest")
    axes.locator_params(nbins=5)
    shown = evenly_spaced(len(x), DOTS)
    return [
        axes.plot(*x[shown][y[shown] == index].T, "o", color=color, markersize=5, markeredgecolor="white")[0]
        for index, color in enumerate(colors)
    ]
