"""`chainrule ensemble`: pick a sweep's ensemble, store it, and say what it gains."""

import math
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from chainrule.data import Split
from chainrule.errors import UserError
from chainrule.inference.held_out import HeldOut, held_out, pooled, stored_datasets
from chainrule.inference.predict import prediction_columns
from chainrule.inference.selection import Selection, scores_of, select
from chainrule.inference.serving import ensemble_path, passed_over, servable, write_ensemble
from chainrule.model import Model, Predictions
from chainrule.model.members import decide
from chainrule.phrases import counted
from chainrule.report.columns import on_one_line
from chainrule.report.ranking import left_out_lines, read_runs
from chainrule.report.table import aligned, as_score
from chainrule.runs.checkpoint import Checkpoint, read_checkpoint
from chainrule.runs.files import escape_formula, write_whole
from chainrule.runs.run import RECORD, Run


def pick_ensemble(sweep: Path, data: int = 1, metric: str | None = None) -> list[str]:
    """Returns the lines to print."""
    sweep = sweep.expanduser()
    if (sweep / RECORD).is_file():
        raise UserError(f"{sweep} is one run. Name its sweep's folder, {sweep.resolve().parent}.")
    (board, warnings), (records, damaged) = servable(sweep, data), read_runs(sweep)
    checkpoints: dict[str, Checkpoint] = {}
    tests: dict[str, Split] = {}

    def load(runs: list[Run]) -> tuple[list[Checkpoint], list[Split]]:
        stored = [read_checkpoint(run.folder) for run in runs]
        datasets = stored_datasets(runs, stored)
        for run, checkpoint, dataset in zip(runs, stored, datasets, strict=True):
            checkpoints[run.identity], tests[run.identity] = checkpoint, dataset.test
        return stored, [dataset.val for dataset in datasets]

    selection = select(board, load, metric)
    runs, best = selection.runs, selection.candidates[0]
    model = Model(
        [checkpoints[run.identity] for run in runs], [run.folder for run in runs], selection.weights
    )
    path = ensemble_path(sweep, board)
    write_whole(path.with_suffix(".csv"), _out_of_fold_table(selection.out_of_fold, model).encode())
    write_ensemble(sweep, board, {run.identity: n for run, n in zip(runs, selection.weights, strict=True)})

    def scores(split: str, rows: HeldOut) -> dict[str, float]:
        values = scores_of(rows.beliefs[None], rows, checkpoints[best[0].identity], selection.metric)
        return {f"{split}/{name}": float(value) for name, value in values.items()}

    def tested(runs: Sequence[Run], weights: list[int] | None = None) -> dict[str, float]:
        if not all(splits := [tests[run.identity] for run in runs]):
            return {}
        parts = held_out([checkpoints[run.identity] for run in runs], splits)
        # A run's record has the last word, but may lack a metric, as the first release's lack AUC.
        return scores("test", pooled(parts, weights)) | (runs[0].metrics if len(runs) == 1 else {})

    rows = {"ensemble": scores("val", selection.out_of_fold) | tested(runs, selection.weights)}
    single, winner = board.order.sorted(best)[0], scores("val", selection.validation[0]) | tested(best)
    if len(best) == 1:
        rows["best single run"] = winner
    else:  # one fold's validation score would be of other rows
        own = {tag: value for tag, value in tested([single]).items() if tag.startswith("test/")}
        rows |= {f"best config, on {len(best)} folds": winner, "best single run": own}
    kind = "out-of-fold" if len(best) > 1 else "validation"
    return [
        *_picks_lines(selection),
        "",
        *_comparison(rows, selection.metric),
        "",
        f"The best single run is {on_one_line(single.folder.name)}.",
        "The validation rows picked the ensemble, so they flatter it. The test rows took no part.",
        *selection.notes,
        *warnings,
        *passed_over(sweep, board, damaged),
        *left_out_lines(records, data),
        f"Wrote {path}, which predict, evaluate and export now take",
        f"Wrote {path.with_suffix('.csv')}, with its {kind} predictions",
    ]


def _picks_lines(selection: Selection) -> list[str]:
    picked, folds = selection.picked, len(selection.candidates[0])
    offered = counted(len(selection.candidates), "run" if folds == 1 else "candidate")
    title = (
        f"Picked {len(picked)} of {offered}{f', each on {folds} folds,' * (folds > 1)} "
        f"by val/{selection.metric} on {len(selection.validation[0].rows):,} rows"
    )
    weights = [f"{count / sum(selection.counts):.2f}" for _, count in picked]
    names = [on_one_line(runs[0].folder.name) for runs, _ in picked]
    return [
        title,
        "",
        *aligned([["weight", *weights], ["run" if folds == 1 else "first fold's run", *names]]),
    ]


def _comparison(rows: dict[str, dict[str, float]], metric: str) -> list[str]:
    others = [tag for tag in rows["ensemble"] if tag.startswith("test/") and tag != "test/loss"]
    tags = [
        tag for tag in dict.fromkeys([f"val/{metric}", f"test/{metric}", *others]) if tag in rows["ensemble"]
    ]
    columns = [[tag, *(as_score(row.get(tag, math.nan)) for row in rows.values())] for tag in tags]
    return aligned([["", *rows], *columns])


def _out_of_fold_table(rows: HeldOut, model: Model) -> str:
    probabilities = rows.beliefs if model.has_probabilities else None
    predictions = Predictions(decide(rows.beliefs, model.targets), rows.beliefs, probabilities)
    is_file = rows.rows.dtype.kind == "U"
    names = {"file": list(map(escape_formula, rows.rows.tolist()))} if is_file else {"row": rows.rows}
    return pl.DataFrame(names).hstack(prediction_columns(predictions, model.targets)).write_csv()
