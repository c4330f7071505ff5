"""One attempt at training a stack: its claim, its runs' records, and what becomes of an error."""

import traceback
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from chainrule import interrupts
from chainrule.data import Dataset, dataset_for
from chainrule.errors import UserError, describe, disk_is_full, first_line
from chainrule.memory import out_of_memory
from chainrule.progress import Progress
from chainrule.runs.files import DamagedFile
from chainrule.runs.identity import dataset_key, one_for_each_dataset, require_same_code, require_same_data
from chainrule.runs.run import Run, read_record
from chainrule.sweep.composer import write_hydra_files
from chainrule.sweep.plan import Ledger, PendingStack

if TYPE_CHECKING:
    from chainrule.training.hardware import Hardware

# "busy": another process has it. "split": it did not fit in memory, and its halves are in the ledger.
Outcome = Literal["ended", "busy", "split"]
Datasets = dict[Hashable, Dataset]
Report = Callable[[PendingStack, Progress], None]


def load_datasets(runs: Sequence[Run]) -> Datasets:
    return {dataset_key(run): dataset_for(run.config) for run in one_for_each_dataset(runs)}


def fit_stack(
    stack: PendingStack,
    hardware: "Hardware",
    report: Callable[[Progress], None],
    datasets: Datasets | None = None,
) -> None:
    from chainrule.training.fit import train_stack

    distinct = one_for_each_dataset(stack.runs)
    require_same_code(stack.runs[0])
    require_same_data(distinct)
    datasets = datasets or load_datasets(distinct)
    with replace(hardware, threads=1).using_threads() if stack.one_thread else nullcontext():
        train_stack(
            stack.runs,
            [datasets[dataset_key(run)] for run in stack.runs],
            state=stack.state,
            until=stack.until,
            compile=stack.compiled,
            devices=hardware.devices,
            report=report,
        )


def _unfinished(stack: PendingStack) -> list[Run]:
    """By the disk, which another process may have changed since the stack was planned."""
    for run in stack.runs:
        with suppress(FileNotFoundError, DamagedFile):
            stored = read_record(run.folder)
            if stored.done and stored.started != stack.outdated.get(run.identity):
                run.status = stored.status
    return [run for run in stack.runs if not run.done]


def attempt(stack: PendingStack, train: Callable[[], None]) -> Outcome:
    """Call `train` if the stack is free. Only a signal or a full disk gets past this."""
    interrupts.check()
    with stack.claim() as ours:
        if not ours:
            return "busy"
        for run in _unfinished(stack):
            write_hydra_files(run)
            run.begin()
        try:
            train()
        except Exception as error:
            if isinstance(error, interrupts.Interrupted) or disk_is_full(error):
                raise
            if out_of_memory(error) and len(stack.runs) > 1:
                members, half = list(stack.members), len(stack.runs) // 2
                with Ledger(stack.path.parents[1]).locked():
                    stack.split([members[:half], members[half:]])
                return "split"
            reason = first_line(error) if isinstance(error, UserError) else describe(error)
            for run in _unfinished(stack):
                run.fail(reason, traceback.format_exc())
        else:
            stack.complete()
    return "ended"
