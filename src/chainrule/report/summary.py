"""What the end of `train` adds to a sweep's folder, and the ranking that it prints."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from chainrule.config.schema import Logging
from chainrule.data import Dataset
from chainrule.report import SUMMARY
from chainrule.report.compare import print_ranking
from chainrule.report.leaderboard import Leaderboard, finished
from chainrule.report.ranking import group_by_data, source_of
from chainrule.runs.files import write_whole
from chainrule.runs.identity import digest
from chainrule.runs.run import Run

DatasetOf = Callable[[Run], Dataset]


def summarize(
    sweep: Path, runs: list[Run], requested: list[Run], trained: bool, logging: Logging, dataset_of: DatasetOf
) -> None:
    """`runs` are all of the folder's, and `requested` are this command's, whose data is ranked.

    The caller keeps other commands out of the folder meanwhile.
    """
    latest, groups = max(requested, key=lambda run: run.started), group_by_data(runs)
    place = [(group[0].data, group[0].task) for group in groups].index((latest.data, latest.task))
    board = Leaderboard(groups[place]) if finished(groups[place]) else None

    stamp = sweep / SUMMARY / ".complete"  # holds a digest of all that the summary depends on
    states = sorted((run.folder.name, run.status, run.started) for run in runs)
    current = digest([states, latest.data, board and board.metric, logging.model_dump()]).encode()
    is_stale = trained or not stamp.is_file() or stamp.read_bytes() != current
    if is_stale and (logging.tensorboard or logging.figures):
        with _attempt("the summary", []):
            stamp.parent.mkdir(exist_ok=True)
            stamp.unlink(missing_ok=True)  # so the next command completes a summary that was cut short
            if _write(sweep, runs, board, logging, dataset_of):
                write_whole(stamp, current)
    print_ranking(sweep, runs, board, place + 1)


def _write(
    sweep: Path, runs: list[Run], board: Leaderboard | None, logging: Logging, dataset_of: DatasetOf
) -> bool:
    """Whether all was written. Each part imports what it needs, so no other waits for torch or matplotlib."""
    failed: list[str] = []
    if logging.tensorboard:
        with _attempt("HParams and the mean curves", failed):
            from chainrule.report.dashboards import write_bands, write_hparams

            write_hparams(sweep, runs)
            write_bands(sweep, runs)
    if board and logging.tensorboard and logging.monte_carlo != "none":
        with _attempt("Monte Carlo dropout", failed):
            from chainrule.report.monte_carlo import chosen_runs, write_monte_carlo

            for run in chosen_runs(board, every=logging.monte_carlo == "all"):
                write_monte_carlo(run, dataset_of(run), logging.probe_rows)
    if board and logging.figures:
        folder, source = sweep / SUMMARY, source_of(board.runs)
        with _attempt("the sweep's pictures", failed):
            from chainrule.report.figures import save_figures
            from chainrule.report.sweep_figures import sweep_figures

            save_figures(folder, "sweep", dict(sweep_figures(board)), logging, source)
        with _attempt("the best run's pictures", failed):
            from chainrule.report.run_figures import run_figures

            best = [runs[0] for runs in board.by_fold(board.configs[0])]  # one run, where there are no folds
            save_figures(folder, "best_run", dict(run_figures(best, dataset_of)), logging, source)
    return not failed


@contextmanager
def _attempt(part: str, failed: list[str]) -> Iterator[None]:
    """The runs are safe by now, and nothing that goes wrong here should cost the user the ranking."""
    try:
        yield
    except Exception as error:
        print(f"Could not write {part}: {str(error) or type(error).__name__}", file=sys.stderr)
        failed.append(part)
