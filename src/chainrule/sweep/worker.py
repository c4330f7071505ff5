"""The program that a worker process runs: `python -m chainrule.sweep.worker FD`."""

import gc
import os
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from chainrule import interrupts
from chainrule.errors import UserError
from chainrule.process import heavy_imports, tune_process


def _exit_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def serve(pipe: Connection) -> None:
    """Answer each plan with shares of progress, then with an outcome or an exception."""
    with heavy_imports():
        import torch

        from chainrule.sweep.attempt import attempt, train_plan
        from chainrule.training.distributed import join_ranks

    hardware, rank, meeting_place = pipe.recv()
    devices = hardware.lane(rank).devices
    torch.set_num_threads(hardware.threads)
    if hardware.splits_batches:
        join_ranks(devices, rank, meeting_place)
    while True:
        plan = pipe.recv()
        train = partial(train_plan, plan, devices, pipe.send)
        try:
            if hardware.splits_batches:  # the parent makes the attempt, for all ranks
                train()
                gc.collect()
                pipe.send("ended")
            else:
                pipe.send(attempt(plan, train))
        except (interrupts.Interrupted, UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            pipe.send(error)
        except Exception as error:  # any other kind might not survive pickling
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"))


if __name__ == "__main__":
    tune_process()
    interrupts.listen()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent has died
        serve(Connection(int(sys.argv[1])))
