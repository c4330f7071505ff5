"""Submitting, watching and cancelling tasks: through Slurm, or through submitit's local executor."""

import io
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, Protocol

import submitit
from submitit.core.utils import FailedJobError

from chainrule import interrupts
from chainrule.config.cluster import Slurm
from chainrule.errors import UserError
from chainrule.training.hardware import Hardware

Job = submitit.Job[Any]
Task = Callable[[], Any]

WARNING_SECONDS = 90  # before the time limit, for a task to save its state
LONGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
YEAR_MINUTES = 365 * 24 * 60
PYTHON = [sys.executable, "-P"]  # so that a file in the working directory cannot shadow a module


class Queue(Protocol):
    poll_seconds: float
    file_lag_seconds: float  # how long after a task has ended its result may appear here

    def room(self, busy: int) -> int:
        """How many more tasks to submit now, when `busy` have not ended."""

    def submit(self, tasks: Sequence[Task]) -> list[Job]: ...

    def alive(self, jobs: Collection[Job]) -> list[Job]:
        """Those that run or are yet to run. It may count a job that has just ended."""

    def cancel(self, jobs: Collection[Job]) -> None: ...


class LocalQueue:
    """The local executor starts whatever it is given, so it is given one task for each lane."""

    poll_seconds, file_lag_seconds = 0.1, 0.0

    def __init__(self, folder: Path, hardware: Hardware) -> None:
        # The executor would overwrite the user's CUDA_VISIBLE_DEVICES, which a task's devices count within.
        name = "CUDA_VISIBLE_DEVICES"
        visible = [f"{name}={os.environ[name]}"] if name in os.environ else []
        path = f"PYTHONPATH={os.pathsep.join(sys.path)}"
        python = shlex.join(["env", "-u", name, *visible, path, *PYTHON])
        self._executor, self._lanes = submitit.LocalExecutor(folder, python=python), hardware.lanes
        self._executor.update_parameters(timeout_min=YEAR_MINUTES, stderr_to_stdout=True)

    def room(self, busy: int) -> int:
        return self._lanes - busy

    def submit(self, tasks: Sequence[Task]) -> list[Job]:
        with interrupts.hidden_from_children():
            return [self._executor.submit(task) for task in tasks]

    def alive(self, jobs: Collection[Job]) -> list[Job]:
        return [job for job in jobs if not job.done()]

    def cancel(self, jobs: Collection[Job]) -> None:
        # A job's id is the pid of its controller, which passes SIGTERM on. `job.cancel` allows no save.
        for job in self.alive(jobs):
            os.kill(int(job.job_id), signal.SIGTERM)


class SlurmQueue:
    poll_seconds, file_lag_seconds = 1.0, 15.0

    def __init__(self, folder: Path, hardware: Hardware, cluster: Slurm, name: str) -> None:
        self._executor = submitit.SlurmExecutor(folder, cluster.max_timeouts, python=shlex.join(PYTHON))
        self._executor.update_parameters(
            job_name=name,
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
        self._listed: set[str] | None = None
        self._changed = self._asked = time.monotonic()

    def room(self, busy: int) -> int:
        return 0 if busy else LONGEST_ARRAY

    def submit(self, tasks: Sequence[Task]) -> list[Job]:
        try:
            # submitit prints what sbatch says of a refusal, and then raises it.
            with redirect_stderr(io.StringIO()), interrupts.hidden_from_children():
                jobs = self._executor.submit_array(tasks)
        except FailedJobError as error:
            reason = re.sub(r"sbatch: (error: )?", "", " ".join(str(error).splitlines()))
            raise UserError(
                f"Slurm refused the job: {reason}\n"
                "Check cluster.partition, account, gpus (0 trains on the CPU), cpus, mem_gb and timeout_min."
            ) from None
        self._listed, self._changed = None, time.monotonic()
        logs = os.path.relpath(jobs[0].paths.folder)
        print(f"Queued as Slurm job {_array(jobs[0])}, with logs in {logs}", flush=True)
        return jobs

    def alive(self, jobs: Collection[Job]) -> list[Job]:
        """By squeue. submitit asks sacct, and with no accounting it would wait for a dead job for ever."""
        now = time.monotonic()
        if now - self._asked >= min(30, (now - self._changed) / 10):  # the scheduler serves everyone
            self._asked = now
            listing = _slurm("squeue", "--me", "--all", "--array", "--noheader", "--format=%i")
            if listing.returncode == 0:
                self._listed = set(listing.stdout.split())
        return [job for job in jobs if self._listed is None or job.job_id in self._listed]

    def cancel(self, jobs: Collection[Job]) -> None:
        self._changed = time.monotonic()
        _slurm("scancel", *set(map(_array, jobs)))


def being_evicted() -> bool:
    """Inside a task: whether Slurm has cancelled or requeued it, and only waits for it to exit."""
    job = submitit.JobEnvironment()
    if job.cluster != "slurm":
        return False
    state = _slurm("squeue", "--noheader", "--format=%T", f"--jobs={job.job_id}").stdout.strip()
    return state not in ("", "RUNNING")


def _array(job: Job) -> str:
    return job.job_id.partition("_")[0]


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    # A user's defaults, such as SQUEUE_STATES, would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(command, capture_output=True, text=True, env=env)
