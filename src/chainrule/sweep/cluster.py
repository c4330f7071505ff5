"""Training each stack as a task of a cluster. Command and tasks share nothing but the sweep's folder."""

import itertools
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from submitit.core.utils import pickle_load

from chainrule import interrupts
from chainrule.config.cluster import Slurm
from chainrule.errors import UserError
from chainrule.sweep.attempt import Outcome, Plan
from chainrule.sweep.queues import Job, LocalQueue, Queue, SlurmQueue
from chainrule.sweep.task import CANCELLED, StackTask, progress_file
from chainrule.sweep.workers import Reports
from chainrule.training.hardware import Hardware

CANCEL_SECONDS = 120  # the longest wait for cancelled tasks to leave


def submit_and_wait(plans: Sequence[Plan], hardware: Hardware, report: Reports) -> list[Outcome]:
    free = [plan for plan in plans if _is_free(plan)]  # tasks of an earlier command may still hold some
    outcomes: list[Outcome] = ["busy"] * (len(plans) - len(free))
    return outcomes + (Submission(free, hardware, report).run() if free else [])


def _is_free(plan: Plan) -> bool:
    with plan.entry.claim() as free:
        return free


def _log_folder(sweep: Path) -> Path:
    # The path goes into #SBATCH lines, and both submitit and Slurm read it as a pattern.
    if not str(sweep).isprintable() or re.search(r"[%\\]", str(sweep)):
        raise UserError(
            f"A cluster cannot log to {str(sweep)!r}. Choose a name and an output_dir with no %, "
            "backslash or control character."
        )
    return sweep / ".cluster" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


class Submission:
    def __init__(self, plans: Sequence[Plan], hardware: Hardware, report: Reports) -> None:
        self.hardware, self.report = hardware, report
        first = plans[0].runs[0]
        sweep, cluster = first.folder.parent.absolute(), first.config.cluster
        self.folder = _log_folder(sweep)
        self.queue: Queue = (
            SlurmQueue(self.folder, hardware, cluster, sweep.name)
            if isinstance(cluster, Slurm)
            else LocalQueue(self.folder, hardware)
        )
        self._waiting = list(plans)
        self._busy: dict[Job, tuple[int, Plan]] = {}  # with its lane
        self._gone_since: dict[Job, float] = {}
        self._shares: dict[Path, str] = {}
        self._outcomes: list[Outcome] = []
        self._errors: list[Exception] = []

    def run(self) -> list[Outcome]:
        """A task that dies is not tried again, since it might die every time. The others go on."""
        try:
            while self._waiting or self._busy:
                interrupts.check()
                self._submit()
                time.sleep(self.queue.poll_seconds)
                self._show_progress()
                self._collect()
        finally:
            self._cancel()
        if self._errors:
            raise self._errors[0]
        return self._outcomes

    def _submit(self) -> None:
        room, taken = self.queue.room(len(self._busy)), {lane for lane, _ in self._busy.values()}
        free = (lane for lane in itertools.count() if lane not in taken)
        if placed := list(zip(free, self._waiting[:room], strict=False)):
            del self._waiting[:room]
            tasks = [StackTask(plan, self.hardware.lane(lane), self.folder) for lane, plan in placed]
            self._busy.update(zip(self.queue.submit(tasks), placed, strict=True))

    def _show_progress(self) -> None:
        started = set(self.folder.iterdir())
        for _, plan in self._busy.values():
            if (path := progress_file(self.folder, plan)) in started:
                share = path.read_text()  # empty while it is being written
                if share and share != self._shares.get(path):  # a wait in the queue prints nothing
                    self._shares[path] = share
                    self.report(plan, float(share))

    def _collect(self) -> None:
        for job in self._busy.keys() - self.queue.alive(self._busy):
            gone_for = time.monotonic() - self._gone_since.setdefault(job, time.monotonic())
            if job.paths.result_pickle.exists() or gone_for >= self.queue.file_lag_seconds:
                _, plan = self._busy.pop(job)
                if isinstance(answer := _answer(job), Exception):
                    self._errors.append(answer)
                else:
                    self._outcomes.append(answer)
                    self.report(plan, 1.0)
                for spent in (job.paths.submitted_pickle, progress_file(self.folder, plan)):
                    spent.unlink(missing_ok=True)

    def _cancel(self) -> None:
        """Running tasks save their state first. One that was just starting may miss a signal."""
        if self._busy:
            with suppress(OSError):  # a full disk must not keep tasks from being cancelled
                (self.folder / CANCELLED).touch()
        deadline = time.monotonic() + CANCEL_SECONDS
        while self._busy and (jobs := self.queue.alive(self._busy)) and time.monotonic() < deadline:
            self.queue.cancel(jobs)
            time.sleep(self.queue.poll_seconds)


def _answer(job: Job) -> Outcome | Exception:
    cause = "It was cancelled or killed, as for lack of memory"
    if job.paths.result_pickle.exists():
        kind, content = pickle_load(job.paths.result_pickle)  # `job.result` would ask sacct
        if kind == "success":
            return content
        cause = content.strip().splitlines()[-1].rpartition("Error: ")[2].rstrip(".")
    return UserError(
        f"Task {job.job_id} did not finish. {cause}; see {job.paths.stdout}\n"
        "Finished runs are safe: run the same command again."
    )
