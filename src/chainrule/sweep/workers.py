"""One worker process for each device, started when it is first needed and kept until `close`."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from tempfile import TemporaryDirectory

from chainrule import interrupts
from chainrule.errors import UserError
from chainrule.sweep.attempt import Outcome, Plan, attempt, train_plan
from chainrule.training.hardware import Hardware

Reports = Callable[[Plan, float], None]  # takes a stack, and the share of its training that is done


class Worker:
    """A fresh interpreter. Forking would break CUDA, and `multiprocessing` would rerun the user's script."""

    def __init__(self, hardware: Hardware, rank: int, meeting_place: Path) -> None:
        self.pipe, theirs = Pipe()
        with theirs, interrupts.hidden_from_children():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "chainrule.sweep.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.send((hardware, rank, meeting_place))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # it has died, which `receive` reports
            self.pipe.send(message)

    def receive(self) -> float | Outcome | Exception:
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


class Workers:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._workers: list[Worker] = []
        self._scratch: TemporaryDirectory[str] | None = None

    def _start(self, count: int) -> list[Worker]:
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

    def train(self, plans: Sequence[Plan], report: Reports) -> list[Outcome]:
        """Work that needs only one device stays in this process."""
        if self.hardware.splits_batches:
            return [attempt(plan, partial(self._train_together, plan, report)) for plan in plans]
        if self.hardware.lanes > 1 and len(plans) > 1:
            return self._share_out(plans, report)
        devices = self.hardware.devices[:1]
        return [attempt(plan, partial(train_plan, plan, devices, partial(report, plan))) for plan in plans]

    def _share_out(self, plans: Sequence[Plan], report: Reports) -> list[Outcome]:
        """Each worker takes the next stack when it is free. One that dies leaves the rest to the others."""
        waiting, outcomes, errors = list(reversed(plans)), [], []
        busy: dict[Worker, Plan] = {}
        for worker in self._start(min(len(plans), self.hardware.lanes)):
            _give(worker, waiting.pop(), busy)
        for worker, answer in _answers(busy, report):
            if isinstance(answer, Exception):
                errors.append(answer)
                continue
            outcomes.append(answer)
            if waiting and not interrupts.received:
                _give(worker, waiting.pop(), busy)
        interrupts.check()
        if errors:
            raise errors[0]
        return outcomes

    def _train_together(self, plan: Plan, report: Reports) -> None:
        """All workers train the stack, as the ranks of one DDP group."""
        busy: dict[Worker, Plan] = {}
        for worker in self._start(len(self.hardware.devices)):
            _give(worker, plan, busy)
        interrupted = False
        for _, answer in _answers(busy, report):
            if isinstance(answer, interrupts.Interrupted):  # wait for rank 0, which is saving
                interrupted = True
            elif isinstance(answer, Exception):
                self.close()  # the other ranks would wait for this one for ever
                interrupts.check()
                raise answer
        if interrupted:
            raise interrupts.Interrupted


def _give(worker: Worker, plan: Plan, busy: dict[Worker, Plan]) -> None:
    busy[worker] = plan
    worker.send(plan)


def _answers(busy: dict[Worker, Plan], report: Reports) -> Iterator[tuple[Worker, Outcome | Exception]]:
    """Each busy worker's outcome or exception, as it comes. A signal is passed on to them."""
    told = False
    while busy:
        if interrupts.received and not told:
            told = True
            for worker in busy:
                worker.process.terminate()
        ready = wait([worker.pipe for worker in busy], timeout=0.2)
        for worker in [worker for worker in busy if worker.pipe in ready]:
            if isinstance(answer := worker.receive(), float):
                report(busy[worker], answer)
            else:
                del busy[worker]
                yield worker, answer
