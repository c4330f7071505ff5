"""Lessons on small problems: what a network can compute, how it learns, and how it overfits."""

import numpy as np
import torch

from chainrule.build import build_stack
from chainrule.data import Dataset
from chainrule.errors import UserError
from chainrule.model import Model
from chainrule.nn import Mode
from chainrule.nn.activations import UNITS
from chainrule.presets import Lesson, Table, curve, decide, model_of, scores
from chainrule.report import evenly_spaced
from chainrule.report.order import Order
from chainrule.report.run_figures import decision_regions
from chainrule.runs.run import Run

# The remedies for overfitting whose strength is tuned. Each is off where its key is 0.
REMEDIES = {"L1": "optim.l1", "L2": "optim.l2", "dropout": "model.dropout"}


def truth_table(lesson: Lesson) -> Table:
    """Which gates a network computes, and the region of the plane in which each of its outputs fires."""
    lesson.require_data("gates")
    table = []
    for run in lesson.best:
        model, train = model_of(run), lesson.dataset(run).train
        lesson.across = len(model.targets.names)
        for index, gate in enumerate(model.targets.names):

            def output(x: np.ndarray, model: Model = model, index: int = index) -> np.ndarray:
                return decide(model, x).reshape(len(x), -1)[:, index].astype(int)

            truth = train.y.reshape(len(train), -1)[:, index].astype(int)
            wanted, given = (" ".join(map(str, bits)) for bits in (truth, output(train.x)))
            row = {"gate": gate, "wanted": wanted, "output": given}
            table.append(lesson.settings(run) | row | {"right": "yes" if wanted == given else "no"})
            axes = lesson.plot(f"{gate.upper()}: {lesson.name(run)}", xlabel="first bit", ylabel="second bit")
            axes.legend(decision_regions(axes, output, train.x, truth, 2), ["0", "1"], loc="center right")
    return "Each gate's output for the inputs 00, 01, 10 and 11.", table


def regions(lesson: Lesson) -> Table:
    """The regions that each network can cut from the plane."""
    table = []
    for run in lesson.best:
        restarts = sum(other.setting == run.setting for other in lesson.runs)
        table.append(lesson.settings(run) | {"restarts": restarts} | scores(run, "acc"))
        tag, accuracy = scores(run, "acc").popitem()
        lesson.plot_plane(f"{lesson.name(run)}\n{tag} {accuracy:.1%}", run)
    return "The accuracy of each network's best restart.", table


def surface(lesson: Lesson) -> Table:
    """How closely networks of each size fit a surface."""
    lesson.require_data("bumps")
    lesson.across, runs = 4, lesson.best
    train = lesson.dataset(runs[0]).train
    truth = model_of(runs[0]).targets.to_own_units(train.y)
    levels = np.linspace(-1, 1, 24) * np.abs(truth - truth.mean()).max() + truth.mean()
    fits = {lesson.name(run): decide(model_of(run), train.x) for run in runs}
    for title, heights in {"The surface": truth, **fits}.items():
        axes = lesson.plot(title, xlabel="first input", ylabel="second input")
        axes.tricontourf(train.x[:, 0], train.x[:, 1], heights.ravel(), levels, cmap="RdBu_r", extend="both")
        axes.locator_params(nbins=5)
    sizes = [run.params for run in runs]
    lines = {tag: (sizes, [run.metrics[tag] for run in runs]) for tag in scores(runs[0], "rmse")}
    lesson.plot("Error against size", lines, "o-", xlabel="parameters", ylabel="RMSE").loglog()
    table = [lesson.settings(run) | {"params": run.params} | scores(run, "rmse", "r2") for run in runs]
    return "How well each network fits the surface.", table


def least_squares(lesson: Lesson) -> Table:
    """Gradient descent on a line, beside the line that least squares gives in closed form."""
    lesson.require_data("five_points")
    runs, fits = {lesson.name(run): run for run in lesson.best}, {}
    for name, run in runs.items():  # the network's own weights are those of the standardised problem
        model, train = model_of(run), lesson.dataset(run).train
        at_zero, at_one = model.predict(np.array([[0.0], [1.0]]))
        fits[name] = at_one - at_zero, at_zero
    features = model.checkpoints[0].preparation["features"]
    x, y = train.x[:, 0] * features["scale"] + features["mean"], model.targets.to_own_units(train.y)[:, 0]
    fits["closed form"] = tuple(np.polyfit(x, y, 1))

    ends = np.array([0, x.max() + 0.5])
    lines = {name: (ends, w * ends + b) for name, (w, b) in fits.items()}
    axes = lesson.plot("The fitted lines", lines, xlabel="x", ylabel="y")
    axes.lines[-1].set(color="black", linestyle=":")
    axes.plot(x, y, "ko")
    axes.legend()
    lesson.plot_losses("The descent", runs)
    table = [
        {"fit": name, "w": w, "b": b, "rmse": np.sqrt(np.mean(np.square(w * x + b - y)))}
        for name, (w, b) in fits.items()
    ]
    return "The line y = w x + b, by gradient descent and in closed form.", table


def activations(lesson: Lesson) -> Table:
    """The units, and how much of the gradient each lets through to the first layer of a deep network."""
    table, gradients, deep_runs = [], {}, {}
    all_norms = [_first_gradients(run, lesson.dataset(run)) for run in lesson.best]
    deepest = max(map(len, all_norms))
    for run, norms in zip(lesson.best, all_norms, strict=True):
        ratio = {"first/last gradient": norms[0] / norms[-1]}
        table.append(lesson.settings(run) | ratio | scores(run, "acc"))
        if len(norms) == deepest:
            unit = run.value("model.activation")
            gradients[unit], deep_runs[unit] = (range(1, deepest + 1), norms), run

    z, network = torch.linspace(-2.5, 2.5, 501), f"{deepest - 1} hidden layers"
    # The units that were trained come first, so each has one colour in every panel.
    graphs = {name: (z, UNITS[name].forward(z)) for name in dict.fromkeys([*gradients, *UNITS])}
    lesson.plot("The units", graphs, xlabel="z", ylabel="g(z)")
    title = f"Gradients before training, {network}"
    lesson.plot(title, gradients, "o-", xlabel="layer", ylabel="norm", yscale="log")
    lesson.plot_losses(f"Training, {network}", deep_runs)
    return "The first layer's gradient over the last's, before training, and the accuracy after it.", table


def _first_gradients(run: Run, dataset: Dataset) -> list[float]:
    """The norm of each layer's weight gradient, at the weights that the run started from."""
    stack, rows = build_stack([run.config], dataset.problem), evenly_spaced(len(dataset.train), 256)
    x, y = (torch.from_numpy(values[None, rows]) for values in (dataset.train.x, dataset.train.y))
    _, grads = stack.gradients(x, y, Mode())
    return [float(grads[name].norm()) for name in stack.weights if name in stack.network.penalized()]


def restarts(lesson: Lesson) -> Table:
    """One network from many random starts: the loss is not convex, so they end in different places."""
    runs = lesson.order.sorted(lesson.runs)
    picks = {"best": runs[0], "median": runs[len(runs) // 2], "worst": runs[-1]}
    lesson.plot_losses(f"{len(runs)} restarts", {run.folder.name: run for run in runs})
    for place in ("best", "worst"):
        lesson.plot_plane(f"The {place}, seed {picks[place].value('seed')}", picks[place])
    table = [
        {"restart": place, "seed": run.value("seed")} | lesson.settings(run) | scores(run, "loss", "acc")
        for place, run in picks.items()
    ]
    return f"Of {len(runs)} restarts, ranked by validation.", table


def overfitting(lesson: Lesson) -> Table:
    """Each remedy for overfitting on its own, at the strength that validation chooses."""
    if lesson.order.split != "val":
        raise UserError("it needs validation rows")
    ranked = Order(lesson.runs, "loss").sorted(lesson.runs)
    alone: dict[str, list[Run]] = {remedy: [] for remedy in ("none", "early stopping", *REMEDIES)}
    for run in ranked:
        if len(used := [*_strengths(run)] or ["none"]) == 1:
            alone[used[0]].append(run)
    chosen = {remedy: runs[0] for remedy, runs in alone.items() if runs}

    if "none" in chosen:
        lines = {tag: curve(chosen["none"], tag) for tag in ("train/loss", "val/loss")}
        lesson.plot("With no remedy", lines, xlabel="epoch", ylabel="loss")
    for remedy, run in chosen.items():
        lesson.plot_plane(f"Remedy: {remedy}\n{_strengths(run).get(remedy, '')}", run)
    for remedy in (remedy for remedy in REMEDIES if remedy in chosen):  # each below its result
        key, scale = REMEDIES[remedy], "linear" if remedy == "dropout" else "log"
        x, y = zip(*sorted((run.value(key), run.metrics["val/loss"]) for run in alone[remedy]), strict=True)
        lesson.plot(f"Choosing {key}", {key: (x, y)}, "o-", xlabel=key, ylabel="val/loss", xscale=scale)
    table = [
        {"remedy": remedy, "chosen": " ".join(_strengths(run).values()) or "-", "epoch": run.best_epoch}
        | scores(run, "loss", "acc")
        for remedy, run in (chosen | {"any mix": ranked[0]}).items()
    ]
    return "Each remedy at the strength with the lowest validation loss.", table


def _strengths(run: Run) -> dict[str, str]:
    """The remedies that a run uses."""
    keys = {"early stopping": "trainer.patience", **REMEDIES}.items()
    return {name: f"{key.rpartition('.')[2]}={run.value(key):g}" for name, key in keys if run.value(key)}
