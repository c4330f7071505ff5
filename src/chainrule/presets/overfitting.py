"""Each remedy for overfitting on its own, at the strength that validation chooses."""

from matplotlib.figure import Figure

from chainrule.errors import UserError
from chainrule.presets.lesson import Evidence, Lesson, ranked, scores
from chainrule.presets.panels import by_epoch, curve, line_plot, plane
from chainrule.runs.run import Run

# Each remedy's key. It is off where that is 0 or null.
_REMEDIES = {
    "early stopping": "trainer.patience",
    "L1": "optim.l1",
    "L2": "optim.l2",
    "dropout": "model.dropout",
}
_TUNED = ("L1", "L2", "dropout")


def teach(evidence: Evidence) -> Lesson:
    if "val/loss" not in evidence.runs[0].metrics:
        raise UserError("it needs validation rows")
    alone: dict[str, list[Run]] = {remedy: [] for remedy in ("none", *_REMEDIES)}
    for run in evidence.runs:
        if len(used := list(_strengths(run)) or ["none"]) == 1:
            alone[used[0]].append(run)
    chosen = {remedy: ranked(runs, "loss")[0] for remedy, runs in alone.items() if runs}

    table = [
        {"remedy": remedy, "chosen": _spelled(run) or "-", "epoch": run.best_epoch}
        | scores(run, "loss", "acc")
        for remedy, run in (chosen | {"any mix": ranked(evidence.runs, "loss")[0]}).items()
    ]
    planes = {
        remedy: plane(f"Remedy: {remedy}\n{_spelled(run)}", evidence.trained(run))
        for remedy, run in chosen.items()
    }
    # The problem and early stopping; then the choice of each strength, above the result of that choice.
    tuned = [remedy for remedy in _TUNED if remedy in chosen]
    panels = [_learning_curves(chosen["none"])] if "none" in chosen else []
    panels += [figure for remedy, figure in planes.items() if remedy not in tuned]
    panels += [_choice(remedy, alone[remedy]) for remedy in tuned] + [planes[remedy] for remedy in tuned]
    return Lesson("Each remedy at the strength with the lowest validation loss.", table, panels, across=3)


def _strengths(run: Run) -> dict[str, str]:
    """The remedies that a run uses."""
    values = {remedy: (key.rpartition(".")[2], run.value(key)) for remedy, key in _REMEDIES.items()}
    return {remedy: f"{name}={value:g}" for remedy, (name, value) in values.items() if value}


def _spelled(run: Run) -> str:
    return " ".join(_strengths(run).values())


def _learning_curves(run: Run) -> Figure:
    lines = {tag: curve(run, tag) for tag in ("train/loss", "val/loss")}
    return by_epoch("With no remedy", lines, ylabel="loss")


def _choice(remedy: str, runs: list[Run]) -> Figure:
    key = _REMEDIES[remedy]
    runs = sorted(runs, key=lambda run: run.value(key))
    line = [run.value(key) for run in runs], [run.metrics["val/loss"] for run in runs]
    scale = "linear" if remedy == "dropout" else "log"
    return line_plot(f"Choosing {key}", {key: line}, "o-", xlabel=key, ylabel="val/loss", xscale=scale)
