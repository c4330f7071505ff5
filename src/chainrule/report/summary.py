"""What the end of `train` adds to a sweep's folder, and the ranking that it prints."""

import hashlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from chainrule.config.schema import Logging
from chainrule.data.dataset import Dataset
from chainrule.report.compare import print_ranking
from chainrule.report.layout import SUMMARY
from chainrule.report.ranking import finished, on_latest_data
from chainrule.report.standings import Standings
from chainrule.runs.files import write_whole
from chainrule.runs.run import Run

DatasetOf = Callable[[Run], Dataset]

SAMPLED_CONFIGS = 3
_STAMP = ".complete"


def summarize(
    sweep: Path,
    records: list[Run],
    requested: list[Run],
    trained: bool,
    logging: Logging,
    dataset_of: DatasetOf,
) -> None:
    """`records` are all of the folder's runs, and `requested` are this command's, whose data is ranked.

    The caller keeps other commands out of the folder meanwhile.
    """
    comparable = on_latest_data(records, among=requested)
    standings = Standings(comparable) if finished(comparable) else None
    stamp, digest = sweep / SUMMARY / _STAMP, _digest(records, comparable[0].data, logging)
    parts = _parts(sweep, records, standings, logging, dataset_of)
    if parts and (trained or not stamp.is_file() or stamp.read_bytes() != digest):
        _attempt("the summary", partial(_write, parts, stamp, digest))
    print_ranking(sweep, records, standings)


def _digest(records: list[Run], ranked_data: str, logging: Logging) -> bytes:
    """Of all that a summary depends on."""
    runs = sorted((record.folder.name, record.status, record.started) for record in records)
    wanted = logging.tensorboard, logging.monte_carlo, logging.figures
    return hashlib.sha256(repr((runs, ranked_data, wanted)).encode()).hexdigest().encode()


def _write(parts: dict[str, Callable[[], None]], stamp: Path, digest: bytes) -> None:
    """The stamp is written last, so the next command completes a summary that was cut short."""
    stamp.parent.mkdir(exist_ok=True)
    stamp.unlink(missing_ok=True)
    written = [_attempt(name, write) for name, write in parts.items()]
    if all(written):
        write_whole(stamp, digest)


def _attempt(name: str, write: Callable[[], None]) -> bool:
    """The runs are safe by now, and nothing that goes wrong here should cost the user the ranking."""
    try:
        write()
    except Exception as error:
        print(f"Could not write {name}: {str(error) or type(error).__name__}", file=sys.stderr)
        return False
    return True


def _parts(
    sweep: Path, records: list[Run], standings: Standings | None, logging: Logging, dataset_of: DatasetOf
) -> dict[str, Callable[[], None]]:
    """Each imports what it needs, so that a summary that is up to date loads no torch or matplotlib."""
    parts: dict[str, Callable[[], None]] = {}
    if logging.tensorboard:
        parts["HParams and the mean curves"] = partial(_write_boards, sweep, records)
    if standings and logging.tensorboard and logging.monte_carlo != "none":
        parts["Monte Carlo dropout"] = partial(_sample_networks, standings, logging, dataset_of)
    if standings and logging.figures:
        parts["the sweep's pictures"] = partial(_draw_sweep, sweep / SUMMARY, standings, logging)
        parts["the best run's pictures"] = partial(
            _draw_best, sweep / SUMMARY, standings, logging, dataset_of
        )
    return parts


def _write_boards(sweep: Path, records: list[Run]) -> None:
    from chainrule.report.bands import write_bands
    from chainrule.report.hparams import write_hparams

    write_hparams(sweep, records)
    write_bands(sweep, records)


def _uses_dropout(record: Run) -> bool:
    return bool(record.value("model.dropout") or record.value("model.input_dropout"))


def _sample_networks(standings: Standings, logging: Logging, dataset_of: DatasetOf) -> None:
    from chainrule.report.monte_carlo import has_monte_carlo, write_monte_carlo
    from chainrule.report.trained import TrainedRun

    configs = [config for config in standings.configs if config.finished and _uses_dropout(config.runs[0])]
    if logging.monte_carlo == "all":
        runs = [run for config in configs for run in config.finished]
    else:
        runs = [standings.best_run(config) for config in configs[:SAMPLED_CONFIGS]]
    for run in runs:
        if not has_monte_carlo(run):
            write_monte_carlo(TrainedRun.of(run, dataset_of(run)), logging.probe_rows)


def _draw_sweep(folder: Path, standings: Standings, logging: Logging) -> None:
    from chainrule.report.figures import save_figures
    from chainrule.report.sweep_figures import sweep_figures

    save_figures(folder, "sweep", dict(sweep_figures(standings)), logging.tensorboard)


def _draw_best(folder: Path, standings: Standings, logging: Logging, dataset_of: DatasetOf) -> None:
    from chainrule.report.figures import save_figures
    from chainrule.report.run_figures import run_figures
    from chainrule.report.trained import TrainedRun

    best = min(finished(standings.records), key=lambda run: standings.order.key(run.metrics))
    figures = dict(run_figures(TrainedRun.of(best, dataset_of(best))))
    save_figures(folder, "best_run", figures, logging.tensorboard)
