"""Bringing a sweep's folder to hold a finished run for each that the command asks for."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from chainrule.config.data import OwnData
from chainrule.data import Dataset, data_label, dataset_for, write_split
from chainrule.errors import UserError
from chainrule.inference.serving import Starts, resolve_starts
from chainrule.phrases import counted
from chainrule.report.order import Order
from chainrule.runs.checkpoint import BEST, is_intact
from chainrule.runs.files import DamagedFile, read_json, write_json
from chainrule.runs.identity import KnownCode, digest, identify, one_for_each_dataset, set_aside_if_outdated
from chainrule.runs.results import write_results
from chainrule.runs.run import CURVES, Run, read_records
from chainrule.sweep.app import run_hydra
from chainrule.sweep.first_defaults import FIRST_DEFAULTS, keep_first_defaults
from chainrule.sweep.plan import FORMAT, Ledger, PendingStack, Plan, after_all
from chainrule.sweep.pool import Pool
from chainrule.sweep.portfolio import ensemble_lines
from chainrule.sweep.task import Task

log = logging.getLogger(__name__)

WAIT_SECONDS = 0.5


def train(argv: Sequence[str], data: object = None) -> list[Run] | None:
    """`chainrule train`: the command's runs as they have ended, or None for a flag such as --help."""
    sweeps: dict[Path, Sweep] = {}
    starts: Starts = {}

    def by_sweep(runs: list[Run]) -> dict["Sweep", list[Run]]:
        resolve_starts(runs, starts, sweep_folder)
        batches = defaultdict(list)
        for run in runs:
            if (path := sweep_folder(run)) not in sweeps:
                sweeps[path] = Sweep(path)
            batches[sweeps[path]].append(run)
        return batches

    def check_ahead(runs: list[Run]) -> None:
        for sweep, batch in by_sweep(runs).items():
            sweep.upcoming = batch

    def train_batch(runs: list[Run], until: int | None) -> list[Run]:
        batches = by_sweep(runs)
        for sweep, batch in batches.items():  # every folder's runs are checked before any trains
            sweep.prepare(batch, until)
        records: dict[int, Run] = {}
        for sweep, batch in batches.items():
            sweep.train()
            records |= {id(run): sweep.records[run.identity] for run in batch}
        return [records[id(run)] for run in runs]

    try:
        run_hydra(argv, Task(train_batch, check_ahead), data)
    except BaseException:
        for sweep in sweeps.values():
            if sweep.pool:
                with suppress(OSError, UserError):  # the first error is the one to show
                    sweep.close(summary=False)
        raise
    used = [sweep for sweep in sweeps.values() if sweep.runs]
    for sweep in used:
        sweep.close(summary=True)
    if len(used) > 1:
        print(f"These runs went to {len(used)} folders. To rank them together, give them one name=...")
    return [record for sweep in used for record in sweep.requested()] if used else None


def sweep_folder(run: Run) -> Path:
    config, experiment = run.config, run.choices.get("experiment")
    name = config.name or (Path(experiment).name if experiment else None)
    return Path(config.output_dir).expanduser() / (name or f"{data_label(config.data)}-{config.model.name}")


class Sweep:
    """Takes batches of runs: `prepare` checks a batch, then `train` trains what is missing of it.

    A grid is one batch. A search is many, of which only the first that trains is announced.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.ledger = path, Ledger(path)
        self.runs: dict[str, Run] = {}  # as the batches asked for them, by identity
        self.records: dict[str, Run] = {}  # as the folder has them
        self.upcoming: list[Run] = []  # like those of later batches, and checked with the first that trains
        self.pool: Pool | None = None
        self._batch: dict[str, Run] = {}
        self._until: int | None = None
        self._began = 0.0  # later than every record from before this command
        self._plan: Plan | None = None
        # Runs that are to be trained again, with when their old record began. It stays until they start.
        self._outdated: dict[str, float] = {}
        self._code: KnownCode = {}
        self._skipped = 0
        self._said: set[object] = set()

    def prepare(self, runs: Sequence[Run], until: int | None) -> None:
        """The runs are to pause after the epoch `until`. Torch is imported only if there is work."""
        self._refresh()
        if keep_first_defaults(runs, self.records.values(), self._code):
            self._say(FIRST_DEFAULTS)
        identify(runs, self._code)
        self._batch, self._until = {run.identity: run for run in runs}, until
        if not self.runs and (repeats := len(runs) - len(self._batch)):
            print(f"Skipping {counted(repeats, 'job')} with the same settings as another.")
        self._began = self._began or after_all(self.records.values())
        stored = [self.records[run] for run in self._batch if run in self.records and run not in self.runs]
        self.runs |= self._batch
        redone = stored if runs[0].config.rerun else filter(_needs_redoing, stored)
        self._outdated |= {record.identity: record.started for record in redone}
        if runs[0].config.rerun:
            with suppress(FileNotFoundError, DamagedFile):  # an interrupted rerun keeps what it has redone
                begun = read_json(self._rerun_marker, FORMAT)
                for record in stored:
                    if record.started != begun.get(record.identity) and not _needs_redoing(record):
                        del self._outdated[record.identity]
        self._skipped += sum(self._is_done(record.identity) for record in stored)
        self._plan = Plan(self._batch.values()) if self._pending() else None
        if self._plan and self.upcoming and not self.pool:
            identify(self.upcoming, self._code)
            Plan(self.upcoming)

    def train(self) -> None:
        if self._plan is None:
            return
        announce, self.pool = not self.pool, self.pool or Pool(self._plan.hardware)
        if announce:
            self._say_skipped()
        self._describe_data()
        ended: Counter[str] = Counter()
        while True:
            with self.ledger.locked():
                self._refresh()
                if not (pending := self._pending()):
                    self._rerun_marker.unlink(missing_ok=True)
                    return
                if any(ended[run] > 1 for run in pending):
                    raise UserError(
                        f"Runs that have trained do not stay recorded in {self.path}. Check that disk."
                    )
                stacks = self._plan.stacks(self.ledger, pending, self.records)
                if self.runs[next(iter(pending))].config.rerun:
                    write_json(self._rerun_marker, FORMAT, self._outdated)
            for stack in stacks:
                stack.until = self._until
                stack.outdated = {run: self._outdated[run] for run in stack.members if run in self._outdated}
            if stacks and announce:
                self._say(*self._plan.notes)
                self._say(_announcement(len(pending), stacks, self.pool.hardware.kind, self.path))
            outcomes = set(self.pool.train(stacks))
            if outcomes == {"ended"}:
                ended.update(run for stack in stacks for run in stack.members)
            elif outcomes <= {"busy"}:
                self._say("Waiting for another command, which is training some of these runs.")
                time.sleep(WAIT_SECONDS)

    def requested(self) -> list[Run]:
        return [self.records[run] for run in self.runs if run in self.records]

    def close(self, summary: bool) -> None:
        """Bring results.csv up to date, and with `summary` also the sweep's pictures and its ranking."""
        if self.pool:
            self.pool.close()
        self._say_skipped()
        with self.ledger.locked():
            self._refresh()
            records, requested = list(self.records.values()), self.requested()
            set_aside_if_outdated(records, self.runs)
            write_results(self.path, records)
            self.ledger.tidy(self._is_done)
            if summary and requested:
                from chainrule.report.summary import summarize

                config = next(iter(self.runs.values())).config
                _make_latest(requested, records, config.objective, checked=bool(self.pool))
                summarize(self.path, records, requested, bool(self.pool), config.logging, self._dataset_of)
                if config.search.name == "portfolio":
                    self._say(*ensemble_lines(self.path, config.objective))
                if config.logging.lesson:
                    from chainrule.presets import close_with_lesson

                    close_with_lesson(self.path, requested, config.logging, self._dataset_of)

    @property
    def _rerun_marker(self) -> Path:
        """Holds what `rerun=true` is to replace in this batch, until it has."""
        return self.ledger.folder / f"{digest(list(self._batch))[:32]}.rerun"

    def _refresh(self) -> None:
        """A run that is done is read only once, since a search comes here for every batch."""
        done = [record for run, record in self.records.items() if self._is_done(run)]
        records, damaged = read_records(self.path, known=done)
        for folder in set(damaged) - self._said:
            log.warning("The record of %s is damaged, so that run counts as not trained.", folder.name)
        self._said.update(damaged)
        self.records = {run.identity: run for run in records}

    def _current(self, run: str) -> Run | None:
        record = self.records.get(run)
        return record if record and record.started != self._outdated.get(run) else None

    def _is_done(self, run: str) -> bool:
        return bool((record := self._current(run)) and record.done)

    def _pending(self) -> dict[str, Run | None]:
        """In the batch's order, each with the record that it carries on from."""
        records = {run: self._current(run) for run in self._batch}
        return {run: record for run, record in records.items() if not record or self._has_work(record)}

    def _has_work(self, record: Run) -> bool:
        has_just_failed = record.status == "failed" and record.started >= self._began
        return not record.done and not has_just_failed and record.epochs < (self._until or math.inf)

    def _describe_data(self) -> None:
        """Say what was understood of it, and store which of the user's rows went where in each split."""
        runs = one_for_each_dataset(self._batch.values())
        for run in {(run.data, run.config.init_from): run for run in runs}.values():
            self._say(*dataset_for(run.config).notes)
        for run in runs:
            if isinstance(data := run.config.data, OwnData):
                name = f"split_seed={data.split_seed}" + (f",fold={data.fold}" if data.folds else "")
                path = self.path / "splits" / f"{name}-{digest([run.data, data.train_size])[:6]}.csv"
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_split(dataset_for(run.config), path)

    def _dataset_of(self, record: Run) -> Dataset:
        config = self.runs.get(record.identity, record).config  # the command's paths are today's
        if config.init_from and record.status == "finished":
            # It holds the same preparation, and the run that it started from may be gone.
            config = config.model_copy(update={"init_from": str(record.folder)})
        return dataset_for(config)

    def _say(self, *lines: str) -> None:
        if lines and lines not in self._said:
            self._said.add(lines)
            print(*lines, sep="\n", flush=True)

    def _say_skipped(self) -> None:
        if self._skipped:
            runs, self._skipped = counted(self._skipped, "run"), 0
            print(f"Skipping {runs} already finished in {self.path}; rerun=true redoes them.")


def _needs_redoing(record: Run) -> bool:
    """Whether it has lost its weights, or the curves that a search ranks it by."""
    curves = record.folder / CURVES
    if record.status == "finished" and not is_intact(record.folder / BEST):
        return True
    return bool(record.epochs) and not (curves.is_file() and curves.stat().st_size)


def _make_latest(requested: list[Run], records: Collection[Run], objective: str, checked: bool) -> None:
    """`compare` and `predict` go by the last command's data and objective, even if it only skipped."""
    by_start = sorted(records, key=attrgetter("started"))
    latest_on = {record.data: record for record in by_start}
    moved_on = by_start[-1].data not in {record.data for record in requested}
    now = after_all(records)
    for data, record in {record.data: record for record in requested if record.done}.items():
        if record.folder.is_symlink():  # it lies in another sweep
            continue
        if not checked and (ranked := [run for run in records if run.data == data and run.metrics]):
            Order(ranked, objective)  # refuses one that cannot rank them
        if moved_on or (latest_on[data].value("objective") or "auto") != objective:
            record.started = now = now + 1e-3
            record.values = {**record.values, "objective": objective}
            record.write()


def _announcement(runs: int, stacks: Sequence[PendingStack], device: str, path: Path) -> str:
    kind = "compiled stack" if any(stack.compiled for stack in stacks) else "stack"
    resumed = sum(stack.state.exists() for stack in stacks)
    line = f"Training {counted(runs, 'run')} as {counted(len(stacks), kind)} on {device}, into {path}"
    return f"{line} (resuming {resumed})" if resumed else line
