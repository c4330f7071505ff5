"""Using stored runs: which ones a folder stands for, predicting files with them, and exporting them."""

from pathlib import Path

from chainrule.errors import UserError
from chainrule.model import Model
from chainrule.phrases import listed
from chainrule.report.ranking import best_runs, left_out_note
from chainrule.runs.checkpoint import read_checkpoint


def load(path: str | Path, ensemble: int = 1) -> Model:
    """The run in a run's folder, or the best of a sweep's. With `ensemble`, the mean of that many."""
    if ensemble < 1:
        raise UserError(f"An ensemble needs 1 run or more, not {ensemble}.")
    runs = [record.folder for record in best_runs(Path(path).expanduser(), ensemble)]
    if len(runs) < ensemble:
        raise UserError(f"{path} has {len(runs)} of the {ensemble} finished runs asked for. Ask for fewer.")
    return Model([read_checkpoint(folder) for folder in runs], runs)


def describe_runs(path: Path, model: Model) -> list[str]:
    names = listed((run.name for run in model.runs), 4)
    used = f"Run: {names}" if len(model.runs) == 1 else f"The mean of {len(model.runs)} runs: {names}"
    return [line for line in (used, left_out_note(path)) if line]
