"""`search=portfolio`: the built-in configs for tables, each on folds, and then their ensemble."""

from collections.abc import Iterator
from pathlib import Path

from chainrule.config import portfolio
from chainrule.config.cluster import Portfolio
from chainrule.data import dataset_for
from chainrule.errors import UserError
from chainrule.inference.serving import has_current_ensemble
from chainrule.report.leaderboard import finished
from chainrule.report.ranking import on_data, read_runs
from chainrule.runs.run import Run


def portfolio_jobs(job: list[str], run: Run) -> Iterator[list[str]]:
    """From one of the command's own jobs and its run. A key that the command sets holds for every config."""
    config, given = run.config, set(run.overridden)
    assert isinstance(config.search, Portfolio)
    if config.model.name != "mlp":
        raise UserError(f"search=portfolio trains MLPs, not model={config.model.name}. Leave that key out.")
    if config.init_from:
        raise UserError("search=portfolio trains networks of many shapes, so leave init_from out.")
    shared = [] if "optim" in given or config.optim.name == "adamw" else ["optim=adamw"]

    folds = config.data.folds
    if not folds and "data.folds" not in given and not run.value("data.val_path"):
        folds = portfolio.FOLDS
        shared.append(f"data.folds={folds}")
    repeats = [[f"data.fold={fold}"] for fold in range(folds)] if folds and "data.fold" not in given else [[]]
    # The last fold, since by time the first ones have fewer rows.
    last = config.data.model_copy(update={"folds": folds, "fold": (folds or 1) - 1})
    rows = len(dataset_for(config.model_copy(update={"data": last})).train)

    for recipe in portfolio.first(config.search.trials, rows, config.seed, without=given):
        lines = [f"{key}={value}" for key, value in recipe.items()]
        yield from ([*job, *shared, *lines, *repeat] for repeat in repeats)


def ensemble_lines(sweep: Path, objective: str) -> list[str]:
    """Picks the ensemble, unless no run has finished since that was done."""
    runs = finished(on_data(read_runs(sweep)[0], 1))
    if not any("val/loss" in run.metrics for run in runs):
        return []
    if has_current_ensemble(sweep):
        return ["", f"predict, evaluate and export take the ensemble that is stored in {sweep}"]
    from chainrule.inference.ensemble import pick_ensemble

    return ["", *pick_ensemble(sweep, metric=portfolio.picked_by(objective))]
