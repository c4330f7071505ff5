"""What a folder stands for: its stored ensemble, else its winner. Choosing imports no torch."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from chainrule.errors import UserError
from chainrule.phrases import counted, listed
from chainrule.report.leaderboard import Leaderboard, finished
from chainrule.report.ranking import best_runs, left_out_lines, read_leaderboard, read_runs
from chainrule.runs.checkpoint import BEST, read_checkpoint
from chainrule.runs.files import DamagedFile, read_json, write_json
from chainrule.runs.identity import digest
from chainrule.runs.run import RECORD, Run

if TYPE_CHECKING:
    from chainrule.model import Model

log = logging.getLogger(__name__)

FORMAT = 1


class StoredEnsemble(BaseModel):
    picks: dict[str, PositiveInt] = Field(min_length=1)  # by a run's identity
    finished: list[str]  # a digest of each run that had finished, with its result


@dataclass(frozen=True)
class Served:
    runs: list[Run]
    description: str
    board: Leaderboard
    weights: list[int] | None = None
    left_out: list[str] = field(default_factory=list)  # on the runs of other data
    warnings: list[str] = field(default_factory=list)  # on what might have been served instead

    @cached_property
    def model(self) -> "Model":
        from chainrule.model import Model

        folders = [run.folder for run in self.runs]
        return Model(list(map(read_checkpoint, folders)), folders, self.weights, self.description)

    @property
    def lines(self) -> list[str]:
        return [self.description, *self.warnings, *self.left_out]


def serve(path: str | Path, ensemble: int | None = None, data: int = 1) -> Served:
    """With `ensemble`, the mean of that many of the best runs, whatever else the folder has."""
    path = Path(path).expanduser()
    if ensemble is not None and ensemble < 1:
        raise UserError(f"An ensemble needs 1 run or more, not {ensemble}.")
    board, weights, warnings = read_leaderboard(path, data), None, list[str]()
    records, damaged = read_runs(path)
    if ensemble:
        runs, kind = best_runs(path, ensemble, data), f"The mean of {ensemble} runs"
        if len(runs) < ensemble:
            raise UserError(
                f"{path} has {len(runs)} of the {ensemble} finished runs asked for. Ask for fewer."
            )
    elif picks := _stored_picks(path, board, warnings):
        runs = [run for run in finished(board.runs) if run.identity in picks]
        runs.sort(key=lambda run: list(picks).index(run.identity))
        weights, kind = [picks[run.identity] for run in runs], f"The ensemble of {len(runs)} runs"
    else:
        runs = board.winner()
        kind = f"The winner by {board.metric}, as the mean of the {len(runs)} runs on its folds"
    description = f"{kind if len(runs) > 1 else 'Run'}: {listed((run.folder.name for run in runs), 3)}"
    warnings += passed_over(path, board, damaged)
    return Served(runs, description, board, weights, left_out_lines(records, data), warnings)


def passed_over(path: Path, board: Leaderboard, damaged: list[Path]) -> list[str]:
    """Any of these runs might have been the best."""
    lost = [found.parent for found in path.glob(f"*/{BEST}") if not found.with_name(RECORD).is_file()]
    reasons = {
        f"whose {RECORD} is damaged or missing": sorted(damaged + lost),
        "interrupted or still training": [run.folder for run in board.runs if run.status == "interrupted"],
    }
    return [
        f"Passed over {counted(len(folders), 'run')} {reason}: {listed((each.name for each in folders), 3)}. "
        "The sweep's command trains what is missing."
        for reason, folders in reasons.items()
        if folders
    ]


def ensemble_path(sweep: Path, board: Leaderboard) -> Path:
    """Each of a folder's data sets has an ensemble of its own."""
    return sweep / f"ensemble-{digest(board.runs[0].data)[:6]}.json"


def write_ensemble(sweep: Path, board: Leaderboard, picks: Mapping[str, int]) -> None:
    stored = StoredEnsemble(picks=dict(picks), finished=_results(finished(board.runs)))
    write_json(ensemble_path(sweep, board), FORMAT, stored.model_dump())


def _results(runs: Sequence[Run]) -> list[str]:
    return [digest([run.identity, run.metrics])[:12] for run in runs]


def _stored_picks(sweep: Path, board: Leaderboard, warnings: list[str]) -> dict[str, int]:
    """Empty unless the ensemble was picked since the last run finished."""
    path, runs = ensemble_path(sweep, board), finished(board.runs)
    if not path.is_file():
        return {}
    try:
        stored = StoredEnsemble.model_validate(read_json(path, FORMAT))
    except (DamagedFile, ValidationError):
        raise DamagedFile(f"{path} is damaged. Run chainrule ensemble again, or delete it.") from None
    if newer := set(_results(runs)) - set(stored.finished):
        reason = f"it was picked before {counted(len(newer), 'run')} finished"
    elif gone := stored.picks.keys() - {run.identity for run in runs}:
        reason = f"it lacks {counted(len(gone), 'run')}"
    else:
        return stored.picks
    warnings.append(f"Passed over the stored ensemble, since {reason}. chainrule ensemble picks a new one.")
    return {}


def resolve_starts(runs: Iterable[Run], known: dict[str, str]) -> None:
    """Where `init_from` is a sweep, put its winner's best run in its place. A command asks once for each."""
    for run in runs:
        if start := run.config.init_from:
            if start not in known:
                known[start] = _starting_run(start)
            run.values["init_from"] = known[start]
            run.config = run.config.model_copy(update={"init_from": known[start]})


def _starting_run(init_from: str) -> str:
    path = Path(init_from).expanduser()
    if (path / RECORD).is_file() or not any(path.glob(f"*/{RECORD}")):
        return init_from
    board = read_leaderboard(path)
    folder = board.winner()[0].folder
    log.warning("init_from: %s, the winner by %s", folder, board.metric)
    for line in passed_over(path, board, read_runs(path)[1]):
        log.warning("%s", line)
    return str(folder)
