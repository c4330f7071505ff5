"""Test errors beside the published ones. docs/published.md gives the sources, and how the recipes differ."""

from matplotlib.figure import Figure

from chainrule.presets.lesson import Evidence, Lesson, Row, scores
from chainrule.presets.panels import Line, by_epoch, curve, panel
from chainrule.runs.run import Run

# Test error in percent, by preset and recipe.
PUBLISHED = {
    ("nielsen", None): 4.58,
    ("lecun98", "linear"): 12.0,
    ("lecun98", "hidden_300"): 4.7,
    ("lecun98", "hidden_300_100"): 3.05,
    ("lecun98", "lenet5"): 0.95,
    ("dropout", "plain"): 1.60,
    ("dropout", "dropout"): 1.25,
    ("dropout", "max_norm"): 1.06,
    ("tying", "plain"): 5.91,
    ("tying", "hashed"): 3.17,
    ("fashion", "mlp"): 11.67,
    ("fashion", "cnn"): 8.4,
}
_OURS, _THEIRS = "test error %", "published %"


def teach(evidence: Evidence) -> Lesson:
    evidence.require_data("mnist", "fashion_mnist")
    best = [repeats[0] for repeats in evidence.configs]
    table = [
        (evidence.settings(run) or {"recipe": _recipe(run) or evidence.name(run)})
        | {"seed": run.value("seed"), "params": run.params, "epochs": run.epochs, "kept": run.best_epoch}
        | {
            f"{tag.partition('/')[0]} error %": round(100 * (1 - acc), 2)
            for tag, acc in scores(run, "acc").items()
        }
        | {_THEIRS: PUBLISHED.get((run.value("experiment"), _recipe(run)), float("nan"))}
        for run in best
    ]
    panels = [_bars([evidence.name(run) for run in best], table)]
    if "val/acc" in best[0].metrics:
        # With one config, its restarts are what there is to compare.
        named = {evidence.name(run): run for run in best} if len(best) > 1 else _by_seed(evidence.runs)
        lines = {name: _validation_error(run) for name, run in named.items()}
        panels.append(by_epoch("Validation error", lines, ylabel="%"))
    return Lesson(
        "Each recipe's best run by validation, beside the published result.", table, panels, across=2
    )


def _recipe(run: Run) -> str | None:
    return run.choices.get(f"experiment/{run.value('experiment')}")


def _by_seed(runs: list[Run]) -> dict[str, Run]:
    return {f"seed={run.value('seed')}": run for run in runs}


def _validation_error(run: Run) -> Line:
    epochs, accuracies = curve(run, "val/acc")
    return epochs, [100 * (1 - accuracy) for accuracy in accuracies]


def _bars(names: list[str], table: list[Row]) -> Figure:
    figure, axes = panel("Test error", ylabel="%")
    for label, column, side, color in (
        ("chainrule", _OURS, -0.2, "C0"),
        ("published", _THEIRS, 0.2, "darkgrey"),
    ):
        places = [place + side for place in range(len(table))]
        bars = axes.bar(places, [row[column] for row in table], 0.4, color=color, label=label)
        axes.bar_label(bars, fmt="%.2f", size=9)
    axes.set_xticks(range(len(names)), names)
    axes.margins(y=0.2)
    axes.legend(ncols=2)
    return figure
