"""Training each stack as a task of a Slurm array. Command and tasks share nothing but the sweep's folder."""

import io
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import submitit
import torch
from submitit.core.utils import FailedJobError, pickle_load

from chainrule import interrupts
from chainrule.config.cluster import Slurm
from chainrule.errors import UserError
from chainrule.process import tune_process
from chainrule.progress import Progress
from chainrule.sweep.execute import Outcome, Report, attempt
from chainrule.sweep.plan import PendingStack
from chainrule.sweep.pool import Pool
from chainrule.training.hardware import Hardware

Job = submitit.Job[Any]

POLL_SECONDS = 1.0
FILE_LAG_SECONDS = 15.0  # how long after a task has ended its result may appear here
WARNING_SECONDS = 90  # before the time limit, for a task to save its state
CANCEL_SECONDS = 120  # the longest wait for cancelled tasks to leave
LONGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
CANCELLED = "cancelled"  # a file by which the command says that it was the one to send SIGTERM


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    # A user's defaults, such as SQUEUE_STATES, would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(command, capture_output=True, text=True, env=env)


@contextmanager
def _own_settings(cluster: Slurm) -> Iterator[None]:
    """sbatch and srun let variables overrule a script, and inside an allocation there are dozens. Those stay
    that say how to reach Slurm, or that give a site's default for something that no key sets."""
    ours = {name.upper() for name in cluster.options} | {key.upper() for key, value in cluster if value}
    defaults = {"ACCOUNT", "PARTITION", "QOS", "RESERVATION", "CONSTRAINT"} - ours
    needed = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", *(f"SBATCH_{name}" for name in defaults)}
    kept = {name: os.environ[name] for name in needed & os.environ.keys()}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


class StackTask(submitit.helpers.Checkpointable):
    """What one task does. A requeued one is simply called again, since its stack's state is in the ledger."""

    def __init__(self, stack: PendingStack, hardware: Hardware, logs: Path) -> None:
        self.stack, self.hardware = stack, hardware
        self.progress, self.cancelled = logs / f"{stack.path.stem}.progress", logs / CANCELLED
        self._reported = 0.0

    def __call__(self) -> Outcome | Exception:
        tune_process()
        torch.set_num_threads(self.hardware.threads)
        job = submitit.JobEnvironment()
        warning = signal.Signals[f"SIG{job.USR_SIG}"]  # of a time-out or a pre-emption
        while not self.cancelled.exists():
            try:
                with interrupts.deferred(), closing(Pool(self.hardware)) as pool:
                    return attempt(self.stack, partial(pool.fit, self.stack, self._report))
            except interrupts.Interrupted:  # the state is saved
                if warning in interrupts.received and not self.cancelled.exists():
                    signal.raise_signal(warning)  # to submitit's handler, which requeues and exits
                # To exit during a pre-emption's grace time could pass for completing, so train on until
                # Slurm has cancelled or requeued the task.
                state = _slurm("squeue", "--noheader", "--format=%T", f"--jobs={job.job_id}").stdout.strip()
                if state not in ("", "RUNNING"):
                    sys.exit(1)
            except (UserError, OSError) as error:  # the command shows these without a traceback
                return error
        return interrupts.Interrupted()

    def _report(self, stack: PendingStack, now: Progress) -> None:
        if time.time() - self._reported >= POLL_SECONDS:
            self._reported = time.time()
            self.progress.write_text(json.dumps(now))


class Submission:
    def __init__(self, stacks: Sequence[PendingStack], hardware: Hardware, report: Report) -> None:
        self.stacks, self.hardware, self.report = stacks, hardware, report
        sweep, cluster = stacks[0].runs[0].folder.parent.absolute(), stacks[0].runs[0].config.cluster
        assert isinstance(cluster, Slurm)
        self._cluster = cluster
        # The path goes into #SBATCH lines, and both submitit and Slurm read it as a pattern.
        if not str(sweep).isprintable() or re.search(r"[%\\]", str(sweep)):
            raise UserError(
                f"A cluster cannot log to {str(sweep)!r}. Choose a name and an output_dir with no %, "
                "backslash or control character."
            )
        self.logs = sweep / ".cluster" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        python = shlex.join([sys.executable, "-P"])  # a file in the working directory must shadow no module
        self._executor = submitit.SlurmExecutor(self.logs, cluster.max_timeouts, python=python)
        self._executor.update_parameters(
            job_name=sweep.name,
            partition=cluster.partition,
            account=cluster.account,
            gpus_per_node=len(hardware.devices) if hardware.kind == "cuda" else None,
            ntasks_per_node=1,
            cpus_per_task=cluster.cpus,
            srun_args=[f"--cpus-per-task={cluster.cpus}"],  # from Slurm 22.05 on, srun does not inherit it
            mem=f"{math.ceil(1024 * cluster.mem_gb)}M",
            time=cluster.timeout_min,
            signal_delay_s=min(WARNING_SECONDS, 60 * cluster.timeout_min // 4),
            array_parallelism=cluster.tasks,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True, **cluster.options},
        )
        self._tasks: dict[Job, StackTask] = {}  # that have not answered
        self._listed: set[str] | None = None
        self._changed = self._asked = time.monotonic()

    def run(self) -> list[Outcome]:
        """A task that dies is not tried again, since it might die every time. The others go on."""
        free = []
        for stack in self.stacks:
            with stack.claim() as ours:  # tasks of an earlier command may still hold some
                free += [stack] if ours else []
        answers: list[Outcome | Exception] = ["busy"] * (len(self.stacks) - len(free))
        try:
            for first in range(0, len(free), LONGEST_ARRAY):
                self._submit(free[first : first + LONGEST_ARRAY])
                answers += self._wait()
        finally:
            self._cancel()
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return [answer for answer in answers if isinstance(answer, str)]

    def _submit(self, stacks: Sequence[PendingStack]) -> None:
        tasks = [StackTask(stack, self.hardware.lane(0), self.logs) for stack in stacks]
        try:
            # submitit prints what sbatch says of a refusal, and then raises it.
            with (
                redirect_stderr(io.StringIO()),
                interrupts.hidden_from_children(),
                _own_settings(self._cluster),
            ):
                jobs = self._executor.submit_array(tasks)
        except FailedJobError as error:
            reason = re.sub(r"sbatch: (error: )?", "", " ".join(str(error).splitlines()))
            raise UserError(
                f"Slurm refused the job: {reason}\n"
                "Check cluster.partition, account, gpus (0 trains on the CPU), cpus, mem_gb and timeout_min."
            ) from None
        self._tasks, self._listed, self._changed = dict(zip(jobs, tasks, strict=True)), None, time.monotonic()
        self._array = jobs[0].job_id.partition("_")[0]
        print(f"Queued as Slurm job {self._array}, with logs in {os.path.relpath(self.logs)}", flush=True)

    def _alive(self) -> set[Job]:
        """By squeue. submitit asks sacct, and with no accounting it would wait for a dead job for ever."""
        now = time.monotonic()
        if now - self._asked >= min(30, (now - self._changed) / 10):  # the scheduler serves everyone
            self._asked = now
            listing = _slurm("squeue", "--me", "--all", "--array", "--noheader", "--format=%i")
            if listing.returncode == 0:
                self._listed = set(listing.stdout.split())
        return {job for job in self._tasks if self._listed is None or job.job_id in self._listed}

    def _wait(self) -> list[Outcome | Exception]:
        answers, gone_since, shares = [], dict[Job, float](), dict[Job, str]()
        while self._tasks:
            interrupts.check()
            time.sleep(POLL_SECONDS)
            started, alive = set(self.logs.iterdir()), self._alive()
            for job, task in list(self._tasks.items()):
                # The file is empty while it is being written, and a wait in the queue prints nothing.
                share = task.progress.read_text() if task.progress in started else ""
                if share and share != shares.get(job):
                    shares[job] = share
                    self.report(task.stack, Progress(*json.loads(share)))
                if job in alive:
                    continue
                gone_for = time.monotonic() - gone_since.setdefault(job, time.monotonic())
                if job.paths.result_pickle.exists() or gone_for >= FILE_LAG_SECONDS:
                    answers.append(_answer(job))
                    self.report(self._tasks.pop(job).stack, Progress(1.0))
                    job.paths.submitted_pickle.unlink(missing_ok=True)
                    task.progress.unlink(missing_ok=True)
        return answers

    def _cancel(self) -> None:
        """Running tasks save their state first. One that was just starting may miss a signal."""
        if self._tasks:
            with suppress(OSError):  # a full disk must not keep tasks from being cancelled
                (self.logs / CANCELLED).touch()
        deadline = time.monotonic() + CANCEL_SECONDS
        while self._tasks and self._alive() and time.monotonic() < deadline:
            self._changed = time.monotonic()
            _slurm("scancel", self._array)
            time.sleep(POLL_SECONDS)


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
