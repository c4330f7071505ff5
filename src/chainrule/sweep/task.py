"""What one task of a cluster does: train one stack, and have itself requeued when it is cut short."""

import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import torch
from submitit import JobEnvironment
from submitit.helpers import Checkpointable

from chainrule import interrupts
from chainrule.errors import UserError
from chainrule.sweep.attempt import Outcome, Plan
from chainrule.sweep.queues import being_evicted
from chainrule.sweep.workers import Workers
from chainrule.training.hardware import Hardware

CANCELLED = "cancelled"  # a file by which the command says that it was the one to send SIGTERM
REPORT_SECONDS = 1


def progress_file(folder: Path, plan: Plan) -> Path:
    return folder / f"{plan.entry.path.stem}.progress"


class StackTask(Checkpointable):
    """A requeued task is simply called again, since the stack's state is in the ledger."""

    def __init__(self, plan: Plan, hardware: Hardware, folder: Path) -> None:
        self.plan, self.hardware, self.folder = plan, hardware, folder
        self._reported = 0.0

    def __call__(self) -> Outcome | Exception:
        torch.set_num_threads(self.hardware.threads)
        warning = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]  # of a time-out or a pre-emption
        cancelled = self.folder / CANCELLED
        while not cancelled.exists():
            try:
                return self._train()
            except interrupts.Interrupted:  # the state is saved
                if warning in interrupts.received and not cancelled.exists():
                    signal.raise_signal(warning)  # to submitit's handler, which requeues and exits
                # Otherwise train on. To exit during a pre-emption's grace time could pass for completing.
                if being_evicted():
                    sys.exit(1)
            except (UserError, OSError) as error:  # the command shows these without a traceback
                return error
        return interrupts.Interrupted()

    def _train(self) -> Outcome:
        with interrupts.deferred(), closing(Workers(self.hardware)) as workers:
            return workers.train([self.plan], self._report)[0]

    def _report(self, plan: Plan, share: float) -> None:
        if time.time() - self._reported >= REPORT_SECONDS:
            self._reported = time.time()
            progress_file(self.folder, plan).write_text(f"{share:.4f}")
