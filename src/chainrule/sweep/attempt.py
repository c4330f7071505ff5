"""One try at one stack. Whatever goes wrong with it stays with it."""

import gc
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch

from chainrule import interrupts
from chainrule.data import dataset_for, fingerprint
from chainrule.errors import UserError, disk_is_full, first_line
from chainrule.memory import out_of_memory
from chainrule.runs.files import DamagedFile
from chainrule.runs.run import Run, read_record
from chainrule.sweep.ledger import Entry, Ledger
from chainrule.training.fit import train_stack

# "busy": another process has it. "split": it did not fit in memory, and its halves are in the ledger.
Outcome = Literal["ended", "busy", "split"]
Report = Callable[[float], None]  # takes the share of a stack's training that is done


@dataclass(frozen=True)
class Plan:
    entry: Entry
    runs: list[Run]
    compiles: bool


def train_plan(plan: Plan, devices: Sequence[torch.device], report: Report) -> None:
    config = plan.runs[0].config
    if fingerprint(config.data) != plan.runs[0].content:
        raise UserError("The data changed after the sweep began. Run the command again.")
    train_stack(
        plan.runs,
        [dataset_for(config)] * len(plan.runs),
        state=plan.entry.state,
        compile=plan.compiles,
        devices=devices,
        report=report,
    )


def _not_done(runs: Sequence[Run]) -> list[Run]:
    """By the disk, which another process may have changed since the runs were planned."""
    for run in runs:
        with suppress(FileNotFoundError, DamagedFile):
            if (stored := read_record(run.folder)).done and stored.started != run.replaces:
                vars(run).update(status=stored.status)
    return [run for run in runs if not run.done]


def attempt(plan: Plan, train: Callable[[], None]) -> Outcome:
    """Call `train` if the stack is free. Only a signal or a full disk gets past this."""
    interrupts.check()
    entry = plan.entry
    with entry.claim() as ours:
        if not ours:
            return "busy"
        for run in _not_done(plan.runs):
            run.open_folder()
        try:
            train()
        except interrupts.Interrupted:
            raise
        except Exception as error:
            if disk_is_full(error):
                raise
            if out_of_memory(error) and len(plan.runs) > 1:
                members, half = list(entry.members), len(plan.runs) // 2
                with Ledger(entry.path.parents[1]).locked():
                    entry.split([members[:half], members[half:]])
                return "split"
            reason = first_line(error)
            for run in _not_done(plan.runs):
                run.fail(
                    reason if isinstance(error, UserError) else f"{type(error).__name__}: {reason}",
                    traceback.format_exc(),
                )
        else:
            entry.strike_out()
        finally:
            gc.collect()  # a Trainer and its module refer to each other, and hold the stack's memory
    return "ended"
