"""`chainrule train`, from its arguments to its records."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from chainrule.errors import UserError
from chainrule.runs.run import Run
from chainrule.sweep.app import Task, run_hydra
from chainrule.sweep.job import Job
from chainrule.sweep.sweep import Sweep


def train(argv: Sequence[str]) -> list[Run] | None:
    """The records of the command's runs, or None for a flag such as --help."""
    sweeps: dict[Path, Sweep] = {}
    foreseen: dict[Path, list[Job]] = defaultdict(list)

    def foresee(jobs: list[Job]) -> None:
        for job in jobs:
            foreseen[job.sweep_folder].append(job)

    def run(jobs: list[Job]) -> list[Run]:
        batches: dict[Sweep, dict[int, Job]] = defaultdict(dict)
        for number, job in enumerate(jobs):
            folder = job.sweep_folder
            if folder not in sweeps:
                sweeps[folder] = Sweep(folder, foreseen[folder])
            batches[sweeps[folder]][number] = job
        # Every folder's jobs are checked before any trains.
        identities = {sweep: sweep.prepare(list(batch.values())) for sweep, batch in batches.items()}
        records: dict[int, Run] = {}
        for sweep, batch in batches.items():
            sweep.train()
            records |= {
                number: sweep.folder.records[run]
                for number, run in zip(batch, identities[sweep], strict=True)
            }
        return [records[number] for number in range(len(jobs))]

    try:
        run_hydra(argv, Task(run, foresee))
    except BaseException:
        for sweep in sweeps.values():
            if sweep.trained:
                with suppress(OSError, UserError):  # the first error is the one to show
                    sweep.close(summary=False)
        raise
    for sweep in sweeps.values():
        sweep.close(summary=True)
    if len(sweeps) > 1:
        print(f"These runs went to {len(sweeps)} folders. To rank them together, give them one name=...")
    return [record for sweep in sweeps.values() for record in sweep.requested()] if sweeps else None
