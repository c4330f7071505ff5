"""From the jobs that a folder still owes to stacks in its ledger."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from chainrule.config.keys import INCIDENTAL, lookup
from chainrule.data import dataset_for
from chainrule.engine.compiler import compiler_available, compiles_safely
from chainrule.runs.record import Record
from chainrule.runs.run import Run
from chainrule.sweep.attempt import Plan
from chainrule.sweep.folder import Folder
from chainrule.sweep.hardware import find_hardware
from chainrule.sweep.identity import Identity, digest, folder_name, label
from chainrule.sweep.job import Job
from chainrule.sweep.ledger import Entry
from chainrule.sweep.preflight import Shape, check_shape
from chainrule.sweep.stacking import compiling_pays, divide


class Planner:
    """Building one checks every job against its data and the machine, and writes nothing."""

    def __init__(self, sweep: Path, jobs: dict[Identity, Job]) -> None:
        self.sweep = sweep
        self.jobs = {identity.run: (identity, job) for identity, job in jobs.items()}
        self.hardware = find_hardware(next(iter(jobs.values())).config)
        # What was understood of each body of data, under each `init_from`.
        self.notes: dict[tuple[str, str | None], tuple[str, ...]] = {}
        self._keys = {identity.run: digest(job.config.stack_key()) for identity, job in jobs.items()}
        self._shapes: dict[str, Shape] = {}
        alike: dict[str, list[Identity]] = defaultdict(list)
        for identity in jobs:
            alike[self._keys[identity.run]].append(identity)
        for key, identities in alike.items():
            configs = [jobs[identity].config for identity in identities]
            dataset = dataset_for(configs[0])
            self._shapes[key] = check_shape(configs, dataset, self.hardware)
            self.notes.setdefault((identities[0].data, configs[0].init_from), dataset.notes)
        given: dict[str, set[str]] = defaultdict(set)
        for job in jobs.values():
            for key, override in zip(job.overridden, job.overrides, strict=False):
                given[key].add(override)
        self._varying = {key for key, overrides in given.items() if len(overrides) > 1}

    def _run(self, run: str, folder: str | None, taken: set[str]) -> Run:
        identity, job = self.jobs[run]
        shape, config = self._shapes[self._keys[run]], job.config.model_dump()
        if folder is None:
            named = [key for key in job.overridden if INCIDENTAL.isdisjoint({key, key.partition(".")[0]})]
            values = {
                key: job.choices.get(key) or lookup(config, key)
                for key in named
                if key != "experiment" or key in self._varying
            }
            folder = folder_name(label(values, self._varying), run, taken)
            taken.add(folder.lower())
        record = Record(
            self.sweep / folder,
            run,
            identity.setting,
            identity.data,
            config,
            job.choices,
            job.overridden,
            shape.problem.task,
            shape.loss,
            params=shape.cost.parameters,
            started=time.time(),
        )
        return Run(job.config, record, identity.content, job.hydra_files)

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
        stacks = self._new_stacks([self._run(run, folders.get(run), taken) for run in unplanned])
        with folder.ledger.adding() as add:
            for runs, compiled in stacks:
                members = {run.record.identity: run.record.folder.name for run in runs}
                plans.append(self._plan(add(members, compiled), runs))
        for plan in plans:
            for run in plan.runs:
                run.replaces = folder.outdated.get(run.record.identity)
        return plans

    def _new_stacks(self, runs: list[Run]) -> Iterator[tuple[list[Run], bool]]:
        """Each stack's runs, and whether `auto` compiles it."""
        groups, kind = defaultdict(list), self.hardware.kind
        for run in runs:
            groups[self._keys[run.record.identity]].append(run)
        for key, group in groups.items():
            shape = self._shapes[key]
            stacks = divide(group, shape, kind, at_least=math.ceil(self.hardware.lanes / len(groups)))
            sizes = Counter(map(len, stacks))
            for stack in stacks:
                pays = compiling_pays(
                    stack[0].config, shape, kind, len(stack), sizes[len(stack)], len(groups)
                )
                yield stack, pays and compiler_available(self.hardware.devices[0])

    def _plan(self, entry: Entry, runs: list[Run]) -> Plan:
        """Under `auto` a stack goes on as it began, whatever else this command trains."""
        asked = runs[0].config.trainer.compile
        compiles = entry.compiled if asked == "auto" else asked
        possible = (
            compiles_safely(runs[0].config, self.hardware.devices[0]) and not self.hardware.splits_batches
        )
        return Plan(entry, runs, compiles and possible)
