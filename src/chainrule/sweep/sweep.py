"""Bringing a sweep's folder to hold a finished run for every job."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from chainrule.data import Dataset, dataset_for
from chainrule.phrases import counted
from chainrule.process import heavy_imports
from chainrule.runs.files import write_whole
from chainrule.runs.identity import Identifier, Identity, digest
from chainrule.runs.run import Run
from chainrule.sweep.folder import Folder
from chainrule.sweep.job import Job

if TYPE_CHECKING:
    from chainrule.sweep.attempt import Plan
    from chainrule.sweep.dispatch import Dispatcher
    from chainrule.sweep.planner import Planner

WAIT_SECONDS = 0.5


class Sweep:
    """Takes batches of jobs: `prepare` checks a batch, then `train` trains what is missing of it.

    A grid is one batch. A search is many, of which only the first that trains is announced.
    """

    def __init__(self, path: Path, foreseen: Sequence[Job] = ()) -> None:
        self.folder = Folder(path)
        self.jobs: dict[str, Job] = {}  # of all batches, by identity
        self._foreseen = foreseen  # like those of later batches, and checked with the first that trains
        self._batch: dict[Identity, Job] = {}
        self._planner: Planner | None = None
        self._dispatch: Dispatcher | None = None
        self._rerun_since = 0.0  # results from before this time are replaced
        self._skipped = 0
        self._said: set[object] = set()

    @property
    def trained(self) -> bool:
        return self._dispatch is not None

    @property
    def _rerun_marker(self) -> Path:
        """Holds when `rerun=true` began on this batch, until it ends, so that the same command carries on."""
        return self.folder.ledger.folder / f"{digest([identity.run for identity in self._batch])[:32]}.rerun"

    def prepare(self, jobs: Sequence[Job]) -> list[str]:
        """Check the jobs, and return their identities. Torch is imported only if there is work."""
        identify = Identifier()
        identities = [identify(job.config) for job in jobs]
        self._batch = dict(zip(identities, jobs, strict=True))
        if not self.jobs and (repeats := len(jobs) - len(self._batch)):
            print(f"Skipping {counted(repeats, 'job')} with the same settings as another.")
        new = {identity.run: job for identity, job in self._batch.items() if identity.run not in self.jobs}
        self.jobs |= new

        folder, marker = self.folder, self._rerun_marker
        folder.refresh()
        self._rerun_since = 0.0
        if jobs[0].config.rerun:
            self._rerun_since = float(marker.read_text()) if marker.exists() else time.time()
        for run in filter(folder.is_done, new):
            if folder.records[run].started < self._rerun_since or folder.lost_its_weights(run):
                folder.outdated[run] = folder.records[run].started
            else:
                self._skipped += 1
        self._planner = None
        if self._owed(since=time.time()):
            with heavy_imports():
                from chainrule.sweep.planner import Planner
            self._planner = Planner(self.folder.path, self._batch)
            if self._foreseen and not self.trained:
                Planner(self.folder.path, {identify(job.config): job for job in self._foreseen})
        return [identity.run for identity in identities]

    def _owed(self, since: float) -> dict[str, None]:
        """In the order of the jobs. A run that has failed `since` is not tried again."""
        records = self.folder.records
        failed = {
            run for run, record in records.items() if record.status == "failed" and record.started >= since
        }
        runs = (identity.run for identity in self._batch)
        return dict.fromkeys(run for run in runs if run not in failed and not self.folder.is_done(run))

    def train(self) -> None:
        if self._planner is None:
            return
        from chainrule.sweep.dispatch import Dispatcher

        planner, folder, began, announce = self._planner, self.folder, time.time(), not self.trained
        self._dispatch = self._dispatch or Dispatcher(planner.hardware)
        if announce:
            self._say_skipped()
        for identity, job in {
            (job.config.data.model_dump_json(), job.config.init_from): (i, job)
            for i, job in self._batch.items()
        }.values():
            self._say(*planner.notes[identity.data, job.config.init_from])
            folder.record_split(job.config, identity.data)
        while True:
            with folder.ledger.locked():
                folder.refresh()
                if not (owed := self._owed(since=began)):
                    self._rerun_marker.unlink(missing_ok=True)
                    return
                plans = planner.plan(folder, owed)
                if self._rerun_since:
                    write_whole(self._rerun_marker, repr(self._rerun_since).encode())
            if plans and announce:
                self._say(_announcement(len(owed), plans, planner.hardware.kind, folder.path))
            if all(outcome == "busy" for outcome in self._dispatch(plans)):
                self._say("Waiting for another command, which is training some of these runs.")
                time.sleep(WAIT_SECONDS)

    def requested(self) -> list[Run]:
        return [self.folder.records[run] for run in self.jobs if run in self.folder.records]

    def close(self, summary: bool) -> None:
        """Bring results.csv up to date, and with `summary` also the sweep's pictures and its ranking."""
        if self._dispatch:
            self._dispatch.close()
        self._say_skipped()
        with self.folder.ledger.locked():
            records, requested = self.folder.settle(), self.requested()
            if summary and requested:
                from chainrule.report.summary import summarize

                self.folder.make_latest(requested)
                logging = next(iter(self.jobs.values())).config.logging
                summarize(self.folder.path, records, requested, self.trained, logging, self._dataset_of)
                if logging.lesson:
                    from chainrule.presets import close_with_lesson

                    close_with_lesson(self.folder.path, requested, logging, self._dataset_of)

    def _dataset_of(self, record: Run) -> Dataset:
        job = self.jobs.get(record.identity)  # its paths are today's
        config = job.config if job else record.config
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
            print(f"Skipping {runs} already finished in {self.folder.path}; rerun=true redoes them.")


def _announcement(runs: int, plans: "Sequence[Plan]", device: str, path: Path) -> str:
    stacks = counted(len(plans), "compiled stack" if any(plan.compiles for plan in plans) else "stack")
    resumed = sum(plan.entry.state.exists() for plan in plans)
    line = f"Training {counted(runs, 'run')} as {stacks} on {device}, into {path}"
    return f"{line} (resuming {resumed})" if resumed else line
