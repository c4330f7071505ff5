"""The units, and how much of the gradient each lets through to the first layer of a deep network."""

import torch

from chainrule.build import build_stack
from chainrule.nn import Mode
from chainrule.nn.activations import UNITS
from chainrule.nn.optimizers import is_weight
from chainrule.presets.lesson import Evidence, Lesson, scores
from chainrule.presets.panels import Line, line_plot, loss_curves
from chainrule.report.trained import TrainedRun, evenly_spaced

_ROWS = 256


def teach(evidence: Evidence) -> Lesson:
    table, gradients, deep_runs = [], {}, {}
    all_norms = [_first_gradients(run) for run in evidence.best_of_each]
    deepest = max(map(len, all_norms))
    for run, norms in zip(evidence.best_of_each, all_norms, strict=True):
        record = run.record
        table.append(
            evidence.settings(record) | {"first/last gradient": norms[0] / norms[-1]} | scores(record, "acc")
        )
        if len(norms) == deepest:
            unit = record.value("model.activation")
            gradients[unit], deep_runs[unit] = (range(1, deepest + 1), norms), record

    network = f"{deepest - 1} hidden layers"
    panels = [
        line_plot("The units", _graphs(first=list(gradients)), xlabel="z", ylabel="g(z)"),
        line_plot(
            f"Gradients before training, {network}",
            gradients,
            "o-",
            xlabel="layer",
            ylabel="norm",
            yscale="log",
        ),
        loss_curves(f"Training, {network}", deep_runs),
    ]
    caption = "The first layer's gradient over the last layer's, before training, and the accuracy after it."
    return Lesson(caption, table, panels, across=3)


def _first_gradients(run: TrainedRun) -> list[float]:
    """The norm of each layer's weight gradient, at the weights that the run started from."""
    stack = build_stack([run.record.config], run.dataset.problem)
    train = run.dataset.train
    rows = evenly_spaced(len(train), _ROWS)
    _, grads = stack.gradients(
        torch.from_numpy(train.x[None, rows]), torch.from_numpy(train.y[None, rows]), Mode()
    )
    return [float(grads[name].norm()) for name in stack.weights if is_weight(name)]


def _graphs(first: list[str]) -> dict[str, Line]:
    """Of all units. Those that were trained come first, so each has one colour in every panel."""
    z = torch.linspace(-2.5, 2.5, 501)
    return {name: (z.numpy(), UNITS[name].forward(z).numpy()) for name in dict.fromkeys([*first, *UNITS])}
