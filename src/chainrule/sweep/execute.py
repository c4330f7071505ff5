"""Training stacks on this machine: in this process, or in a worker process for each device."""

import gc
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal

from chainrule import interrupts
from chainrule.data import dataset_for
from chainrule.errors import UserError, describe, disk_is_full, first_line
from chainrule.memory import out_of_memory
from chainrule.process import heavy_imports, tune_process, working_directory_on_path
from chainrule.progress import Progress, progress
from chainrule.runs.files import DamagedFile
from chainrule.runs.identity import dataset_key, one_for_each_dataset, require_same_code, require_same_data
from chainrule.runs.run import Run, read_record
from chainrule.sweep.composer import write_hydra_files
from chainrule.sweep.plan import Ledger, PendingStack

if TYPE_CHECKING:
    from chainrule.training.hardware import Hardware

# "busy": another process has it. "split": it did not fit in memory, and its halves are in the ledger.
Outcome = Literal["ended", "busy", "split"]
Report = Callable[[PendingStack, Progress], None]


def _fit(stack: PendingStack, hardware: "Hardware", report: Callable[[Progress], None]) -> None:
    from chainrule.training.fit import train_stack

    distinct = one_for_each_dataset(stack.runs)
    require_same_code(stack.runs[0])
    require_same_data(distinct)
    datasets = {dataset_key(run): dataset_for(run.config) for run in distinct}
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


class Pool:
    """Workers take seconds to start, so they start when first needed, and serve all batches until `close`."""

    def __init__(self, hardware: "Hardware") -> None:
        self.hardware = hardware
        self._workers: list[Worker] = []
        self._scratch: TemporaryDirectory[str] | None = None
        self._has_trained = False

    def train(self, stacks: Sequence[PendingStack]) -> list[Outcome]:
        if not stacks:
            return []
        cluster = stacks[0].runs[0].config.cluster.name
        with interrupts.deferred(), progress(sum(len(stack.runs) for stack in stacks)) as show:

            def report(stack: PendingStack, now: Progress) -> None:
                show(stack.path, len(stack.runs), now)

            if cluster == "slurm":
                from chainrule.sweep.slurm import Submission

                return Submission(stacks, self.hardware, report).run()
            # A card that this process has used might admit no worker for a later batch.
            several = self.hardware.lanes > 1 and (len(stacks) > 1 or self.hardware.kind == "cuda")
            shared_out = several or cluster == "local"
            if shared_out and not self.hardware.splits_batches:
                return self._share_out(stacks, report)
            return [attempt(stack, partial(self.fit, stack, report)) for stack in stacks]

    def fit(self, stack: PendingStack, report: Report) -> None:
        """In this process, or with all workers as the ranks of one DDP group."""
        if not self.hardware.splits_batches:
            if self._has_trained:
                gc.collect()  # a Trainer and its module refer to each other, and hold the last stack's memory
            self._has_trained = True
            with self.hardware.using_threads(len(self.hardware.devices)):
                return _fit(stack, self.hardware.lane(0), partial(report, stack))
        interrupted, ranks = False, self._start(len(self.hardware.devices))
        for _, answer in _answers([rank.give(stack) for rank in ranks], report):
            if isinstance(answer, interrupts.Interrupted):  # wait for rank 0, which is saving
                interrupted = True
            elif isinstance(answer, Exception):
                self.close()  # the other ranks would wait for this one for ever
                interrupts.check()
                raise answer
        if interrupted:
            raise interrupts.Interrupted

    def _share_out(self, stacks: Sequence[PendingStack], report: Report) -> list[Outcome]:
        """Each worker takes the next stack when it is free. One that dies leaves the rest to the others."""
        waiting, outcomes, errors = list(reversed(stacks)), [], []
        busy = [worker.give(waiting.pop()) for worker in self._start(min(len(stacks), self.hardware.lanes))]
        for worker, answer in _answers(busy, report):
            if isinstance(answer, Exception):
                errors.append(answer)
                continue
            outcomes.append(answer)
            if waiting and not interrupts.received:
                busy.append(worker.give(waiting.pop()))
        interrupts.check()
        if errors:
            raise errors[0]
        return outcomes

    def _start(self, count: int) -> list["Worker"]:
        self._scratch = self._scratch or TemporaryDirectory(prefix="chainrule-")
        for rank in range(len(self._workers), count):
            self._workers.append(Worker(self.hardware, rank, Path(self._scratch.name) / "ranks"))
        return self._workers[:count]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()
        if self._scratch:
            self._scratch.cleanup()
            self._scratch = None
        if self._has_trained and self.hardware.kind == "cuda":
            gc.collect()  # the caller gets its card's memory back


class Worker:
    """A fresh interpreter. Forking would break CUDA, and `multiprocessing` would rerun the user's script."""

    def __init__(self, hardware: "Hardware", rank: int, meeting_place: Path) -> None:
        self.pipe, theirs = Pipe()
        with theirs, interrupts.hidden_from_children():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        with suppress(ConnectionError):  # it has died, which `receive` reports
            self.pipe.send((hardware, rank, meeting_place))

    def give(self, stack: PendingStack) -> "Worker":
        self.stack = stack
        with suppress(ConnectionError):
            self.pipe.send(stack)
        return self

    def receive(self) -> Progress | Outcome | Exception:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            code = self.process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            return UserError(f"A worker {how}. Finished runs are safe: run the same command again.")

    def kill(self) -> None:
        """Every file is written whole, so any moment will do."""
        self.process.kill()
        self.process.communicate()
        self.pipe.close()


def _answers(busy: list[Worker], report: Report) -> Iterator[tuple[Worker, Outcome | Exception]]:
    """Each busy worker's outcome or exception, as it comes. A signal is passed on to them."""
    told = False
    while busy:
        if interrupts.received and not told:
            told = True
            for worker in busy:
                worker.process.terminate()
        ready = wait([worker.pipe for worker in busy], timeout=0.2)
        for worker in [worker for worker in busy if worker.pipe in ready]:
            if isinstance(answer := worker.receive(), Progress):
                report(worker.stack, answer)
            else:
                busy.remove(worker)
                yield worker, answer


def _exit_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def serve(descriptor: int) -> None:
    """A worker's program: answer each stack with its progress, then with an outcome or an exception."""
    tune_process()
    interrupts.listen()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with heavy_imports():
        import torch

        from chainrule.training.distributed import join_ranks

    with suppress(EOFError, ConnectionError), Connection(descriptor) as pipe, working_directory_on_path():
        hardware, rank, meeting_place = pipe.recv()
        torch.set_num_threads(hardware.threads)
        if hardware.splits_batches:
            join_ranks(hardware.devices, rank, meeting_place)
        while stack := pipe.recv():
            train = partial(_fit, stack, hardware.lane(rank), pipe.send)
            try:
                if hardware.splits_batches:  # the parent makes the attempt, for all ranks
                    train()
                pipe.send("ended" if hardware.splits_batches else attempt(stack, train))
            except (interrupts.Interrupted, UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:
                pipe.send(error)
            except Exception as error:  # any other kind might not survive pickling
                pipe.send(RuntimeError(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"))
            gc.collect()
