"""A callback that makes things go wrong at a known moment, in whichever process trains the stack."""

import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from chainrule import interrupts


class Mishap(Callback):
    """Does what `folder`/mishap says, once, in the second epoch of the last rank that trains `seed`.

    It is told through a file, because its options are part of a run's identity.
    """

    def __init__(self, folder, seed):
        self.folder, self.seed = Path(folder), seed

    def on_train_epoch_start(self, trainer, module):
        seeds = [config.seed for config in module.configs]
        with (self.folder / "epochs").open("a") as log:
            print(os.getpid(), module.epoch, *seeds, file=log)
        order, last = self.folder / "mishap", trainer.global_rank == trainer.world_size - 1
        if not (module.epoch == 1 and self.seed in seeds and last and order.exists()):
            return
        what = order.read_text()
        order.unlink()
        if what == "out of memory":
            raise torch.OutOfMemoryError
        if what == "exception":
            raise ValueError("a bad layer")
        if what == "Ctrl-C":
            os.killpg(int(os.environ.get("SUBMITTED_BY_GROUP", 0)), signal.SIGINT)
        elif what == "kill the command":
            os.kill(os.getppid(), signal.SIGKILL)
        else:
            signal.raise_signal(signal.Signals[what])
        if what in ("Ctrl-C", "kill the command"):  # hold on until the command's answer reaches this process
            wait_for_signal()


def wait_for_signal():
    deadline = time.monotonic() + 60
    while not interrupts.received and time.monotonic() < deadline:
        time.sleep(0.01)
