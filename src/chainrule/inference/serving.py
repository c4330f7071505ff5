"""What a folder stands for: its stored ensemble, else its winner."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from chainrule.config.classes import named_code
from chainrule.errors import UserError
from chainrule.phrases import counted, listed
from chainrule.report.leaderboard import Leaderboard, finished
from chainrule.report.ranking import best_runs, group_by_data, left_out_lines, read_leaderboard, read_runs
from chainrule.runs.checkpoint import BEST, read_checkpoint
from chainrule.runs.files import DamagedFile, read_json, write_json
from chainrule.runs.identity import digest
from chainrule.runs.run import RECORD, Run

if TYPE_CHECKING:
    from chainrule.model import Model

log = logging.getLogger(__name__)

FORMAT = 1

Starts = dict[tuple[str, bool], str]  # the run for each `init_from`, and for whether the command adds to it


class StoredEnsemble(BaseModel):
    picks: dict[str, PositiveInt] = Field(min_length=1)  # by a run's identity
    finished: list[str]  # a digest of each run that had finished, with its time and its result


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
    (board, warnings), weights = servable(path, data), None
    records, damaged = read_runs(path)
    if ensemble:
        runs, kind = best_runs(board, ensemble), f"The mean of {ensemble} runs"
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


def servable(path: Path, data: int) -> tuple[Leaderboard, list[str]]:
    """The ranking without the runs whose network has since been edited and trained anew, and a warning."""
    board = read_leaderboard(path, data)
    if not (edited := _of_edited_networks(finished(board.runs))):
        return board, []
    kept = Leaderboard([run for run in board.runs + board.pruned if run.identity not in edited])
    return kept, [f"Passed over {counted(len(edited), 'run')} from before your network's code changed."]


def _of_edited_networks(runs: Sequence[Run]) -> set[str]:
    """Where no version is today's, all stay: loading one then says what has changed."""
    versions: dict[tuple[str, ...], dict[str, list[Run]]] = {}
    for run in runs:
        if run.code and (names := named_code(run.values, ["model"])):
            versions.setdefault(names, {}).setdefault(run.code, []).append(run)
    edited = set()
    for groups in (each.values() for each in versions.values() if len(each) > 1):
        with suppress(UserError):  # not imported, or damaged, which matters only if it is served
            changed = [group for group in groups if read_checkpoint(group[0].folder).changed_code()]
            if len(changed) < len(groups):
                edited |= {run.identity for group in changed for run in group}
    return edited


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


def has_current_ensemble(sweep: Path) -> bool:
    return bool(_stored_picks(sweep, servable(sweep, 1)[0], []))


def _results(runs: Sequence[Run]) -> list[str]:
    return [digest([run.identity, run.trained, run.metrics])[:12] for run in runs]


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


def resolve_starts(runs: Iterable[Run], known: Starts, into: Callable[[Run], Path] | None = None) -> None:
    """Where `init_from` is a sweep, put its winner's best run in its place. A command asks once for each.

    `into` gives the sweep that a run is written to.
    """
    for run in runs:
        if start := run.config.init_from:
            key = start, into is not None and into(run).resolve() == Path(start).expanduser().resolve()
            if key not in known:
                known[key] = _starting_run(*key)
            run.values["init_from"] = known[key]
            run.config = run.config.model_copy(update={"init_from": known[key]})


def _starting_run(init_from: str, is_own_sweep: bool) -> str:
    path = Path(init_from).expanduser()
    if (path / RECORD).is_file() or not any(path.glob(f"*/{RECORD}")):
        return init_from
    runs, damaged = read_runs(path)
    # What the command adds to its own sweep must not win, or it would start elsewhere the next time.
    names = {run.folder.name for run in runs}
    first = [run for run in runs if names.isdisjoint(Path(run.value("init_from") or "").parts[-2:])]
    groups = [group for group in group_by_data(first) if finished(group)]
    board = Leaderboard(groups[0]) if is_own_sweep and groups else read_leaderboard(path)
    folder = board.winner()[0].folder
    among = " among those that did not start in this sweep" * (is_own_sweep and len(first) < len(runs))
    log.warning("init_from: %s, the winner by %s%s", folder, board.metric, among)
    for line in passed_over(path, board, damaged):
        log.warning("%s", line)
    return str(folder)
