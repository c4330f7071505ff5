"""Training stacks on this machine: in this process, or in a worker for each device or core."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from chainrule import interrupts
from chainrule.errors import UserError
from chainrule.process import heavy_imports, tune_process, working_directory_on_path
from chainrule.progress import Progress, progress
from chainrule.sweep.execute import Datasets, Outcome, Report, attempt, fit_stack, load_datasets
from chainrule.sweep.plan import PendingStack

if TYPE_CHECKING:
    from chainrule.training.hardware import Hardware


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
        runs = sum(len(stack.runs) for stack in stacks)
        # They fork before the progress bar has a thread, whose locks they would inherit.
        with interrupts.deferred(), self._forked(stacks) as forks, progress(runs) as show:

            def report(stack: PendingStack, now: Progress) -> None:
                show(stack.path, len(stack.runs), now)

            if cluster == "slurm":
                from chainrule.sweep.slurm import Submission

                return Submission(stacks, self.hardware, report).run()
            if forks:
                return _share_out(stacks, forks, report)
            # A card that this process has used might admit no worker for a later batch.
            several = self.hardware.lanes > 1 and (len(stacks) > 1 or self.hardware.kind == "cuda")
            shared_out = several or cluster == "local"
            if shared_out and not self.hardware.splits_batches:
                return _share_out(stacks, self._start(min(len(stacks), self.hardware.lanes)), report)
            return [attempt(stack, partial(self.fit, stack, report)) for stack in stacks]

    def fit(self, stack: PendingStack, report: Report) -> None:
        """In this process, or with all workers as the ranks of one DDP group."""
        if not self.hardware.splits_batches:
            if self._has_trained:
                gc.collect()  # a Trainer and its module refer to each other, and hold the last stack's memory
            self._has_trained = True
            with self.hardware.using_threads(len(self.hardware.devices)):
                return fit_stack(stack, self.hardware.lane(0), partial(report, stack))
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

    @contextmanager
    def _forked(self, stacks: Sequence[PendingStack]) -> Iterator[list["Worker"]]:
        """A worker for each core, if the stacks were planned to train side by side."""
        lanes = min(len(stacks), self.hardware.threads)
        with ExitStack() as context:
            forks: list[Worker] = []
            is_planned = all(stack.one_thread and not stack.compiled for stack in stacks)
            if lanes > 1 and is_planned and self.hardware.may_fork(stacks[0].runs[0].config):
                datasets = load_datasets([run for stack in stacks for run in stack.runs])
                for _ in range(lanes):
                    forks.append(Fork(self.hardware, datasets))
                    context.callback(forks[-1].kill)
            yield forks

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

    process: Any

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

    def wait(self) -> int:
        return self.process.wait()

    def give(self, stack: PendingStack) -> "Worker":
        self.stack = stack
        with suppress(ConnectionError):
            self.pipe.send(stack)
        return self

    def receive(self) -> Progress | Outcome | Exception:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            code = self.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            return UserError(f"A worker {how}. Finished runs are safe: run the same command again.")

    def kill(self) -> None:
        """Every file is written whole, so any moment will do."""
        self.process.kill()
        self.process.communicate()
        self.pipe.close()


class Fork(Worker):
    """A copy of this process, which starts in milliseconds. The libraries' threads are not copied, so it
    computes on one thread, and is given the data that it would need polars to read."""

    def __init__(self, hardware: "Hardware", datasets: Datasets) -> None:
        self.pipe, theirs = Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve_fork, args=(theirs, hardware, datasets)
        )
        with theirs, interrupts.hidden_from_children():
            self.process.start()

    def wait(self) -> int:
        self.process.join()
        return self.process.exitcode

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _share_out(stacks: Sequence[PendingStack], workers: Sequence[Worker], report: Report) -> list[Outcome]:
    """Each worker takes the next stack when it is free. One that dies leaves the rest to the others."""
    waiting, outcomes, errors = list(reversed(stacks)), [], []
    busy = [worker.give(waiting.pop()) for worker in workers]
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


def _exit_with_parent(descriptor: int) -> None:
    """The parent holds the pipe's other end, which closes however it dies."""

    def watch() -> None:
        os.read(descriptor, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def serve(descriptor: int) -> None:
    """A fresh worker's program."""
    tune_process()
    interrupts.listen()
    _exit_with_parent(sys.stdin.fileno())
    with heavy_imports():
        import torch

        from chainrule.training.distributed import join_ranks

    with suppress(EOFError, ConnectionError), Connection(descriptor) as pipe, working_directory_on_path():
        hardware, rank, meeting_place = pipe.recv()
        torch.set_num_threads(hardware.threads)
        if hardware.splits_batches:
            join_ranks(hardware.devices, rank, meeting_place)
        _answer(pipe, hardware.lane(rank))


def _serve_fork(pipe: Connection, hardware: "Hardware", datasets: Datasets) -> None:
    import torch

    torch.set_num_threads(1)
    parent: Any = multiprocessing.parent_process()
    _exit_with_parent(parent.sentinel)
    gc.freeze()  # a collection would copy the parent's pages, by writing to them
    with suppress(EOFError, ConnectionError):
        _answer(pipe, hardware, datasets)


def _answer(pipe: Connection, hardware: "Hardware", datasets: Datasets | None = None) -> None:
    """Answer each stack with its progress, then with an outcome or an exception."""
    import torch

    while stack := pipe.recv():
        train = partial(fit_stack, stack, hardware, pipe.send, datasets)
        try:
            if hardware.splits_batches:  # the parent makes the attempt, for all ranks
                train()
            pipe.send("ended" if hardware.splits_batches else attempt(stack, train))
        except (interrupts.Interrupted, UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            pipe.send(error)
        except Exception as error:  # any other kind might not survive pickling
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"))
        gc.collect()
