"""From the jobs that a folder still owes to stacks in its ledger."""

import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from chainrule.config.keys import lookup
from chainrule.config.schema import INCIDENTAL
from chainrule.data import dataset_for
from chainrule.runs.identity import Identity, folder_name, label
from chainrule.runs.run import Run
from chainrule.sweep.attempt import Plan
from chainrule.sweep.folder import Folder
from chainrule.sweep.job import Job
from chainrule.sweep.ledger import Entry
from chainrule.training import plan
from chainrule.training.hardware import find_hardware


class Planner:
    """Building one checks every job against its data and the machine, and writes nothing."""

    def __init__(self, sweep: Path, jobs: dict[Identity, Job]) -> None:
        self.sweep = sweep
        self.jobs = {identity.run: (identity, job) for identity, job in jobs.items()}
        self.hardware = find_hardware(next(iter(jobs.values())).config)
        # What was understood of each body of data, under each `init_from`.
        self.notes: dict[tuple[str, str | None], tuple[str, ...]] = {}
        for identity, job in {(i.data, job.config.init_from): (i, job) for i, job in jobs.items()}.values():
            self.notes[identity.data, job.config.init_from] = dataset_for(job.config).notes
        self._runs = {identity.run: _new_run(identity, job) for identity, job in jobs.items()}
        self._stacker = plan.Planner(list(self._runs.values()), dataset_for, self.hardware)
        given: dict[str, set[str]] = defaultdict(set)
        for job in jobs.values():
            for key, override in zip(job.overridden, job.overrides, strict=False):
                given[key].add(override)
        self._varying = {key for key, overrides in given.items() if len(overrides) > 1}

    def _run(self, run: str, folder: str | None, taken: set[str]) -> Run:
        job, config = self.jobs[run][1], self._runs[run].values
        if folder is None:
            named = [key for key in job.overridden if INCIDENTAL.isdisjoint({key, key.partition(".")[0]})]
            values = {
                key: job.choices.get(key) or lookup(config, key)
                for key in named
                if key != "experiment" or key in self._varying
            }
            folder = folder_name(label(values, self._varying), run, taken)
            taken.add(folder.lower())
        return replace(self._runs[run], folder=self.sweep / folder, started=time.time())

    def _ours(self, entry: Entry) -> list[Entry]:
        """The parts of a stack from an earlier command that this one trains; none while another holds it."""
        wanted = [run for run in entry.members if run in self.jobs]
        most = self.jobs[wanted[0]][1].config.trainer.max_stack
        size = len(wanted) if most == "auto" else most
        parts = [wanted[first : first + size] for first in range(0, len(wanted), size)]
        if parts == [list(entry.members)]:
            return [entry]
        rest = [run for run in entry.members if run not in self.jobs]
        with entry.claim() as ours:
            return entry.split(parts + ([rest] if rest else []))[: len(parts)] if ours else []

    def plan(self, folder: Folder, owed: Collection[str]) -> list[Plan]:
        """The stacks that hold the `owed` runs: first those in the ledger, then new ones."""
        entries = folder.ledger.entries()
        folders = {run: name for entry in entries for run, name in entry.members.items()}
        unplanned = [run for run in owed if run not in folders]
        folders |= {record.identity: record.folder.name for record in folder.records.values()}
        taken = {name.lower() for name in folders.values()}

        plans = []
        for entry in entries:
            if any(run in owed for run in entry.members):
                for part in self._ours(entry):
                    plans.append(
                        self._plan(part, [self._run(run, folders[run], taken) for run in part.members])
                    )
        stacks = self._stacker.stacks([self._run(run, folders.get(run), taken) for run in unplanned])
        with folder.ledger.adding() as add:
            for runs, compiled in stacks:
                members = {run.identity: run.folder.name for run in runs}
                plans.append(self._plan(add(members, compiled), runs))
        for each in plans:
            for run in each.runs:
                run.replaces = folder.outdated.get(run.identity)
        return plans

    def _plan(self, entry: Entry, runs: list[Run]) -> Plan:
        """Under `auto` a stack goes on as it began, whatever else this command trains."""
        return Plan(entry, runs, self._stacker.compiles(runs, entry.compiled))


def _new_run(identity: Identity, job: Job) -> Run:
    return Run(
        Path(),
        identity.run,
        identity.setting,
        identity.data,
        job.config.model_dump(),
        job.choices,
        job.overridden,
        content=identity.content,
        hydra_files=job.hydra_files,
    )
