"""Stand-ins for sbatch, srun, squeue, scancel and scontrol, which run a job's tasks on this machine.

The program acts by the name that it is called under. Each task in the queue is a file beside it, which holds
the task's state and its process.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

HERE = Path(sys.argv[0]).parent


def sbatch(script):
    text = Path(script).read_text()
    (HERE / "script").write_text(text)
    (HERE / "variables").write_text("\n".join(os.environ))
    if "--partition=closed" in text:
        sys.exit("sbatch: error: invalid partition")
    job, array = str(os.getpid()), re.search(r"--array=0-(\d+)", text)
    for number in range(int(array[1]) + 1) if array else [None]:
        name = f"{job}_{number}" if array else job
        variables = {"SLURM_JOB_ID": name, "SLURM_PROCID": "0", "SUBMITTED_BY_GROUP": str(os.getpgrp())}
        if array:
            variables |= {"SLURM_ARRAY_JOB_ID": job, "SLURM_ARRAY_TASK_ID": str(number)}
        (HERE / f"{name}.task").write_text("PENDING 0")
        if os.fork() == 0:
            supervise(name, text, variables)
    print(f"Submitted batch job {job}")


def supervise(name, script, variables):
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    folder, requeued = Path.cwd(), HERE / f"{name}.requeue"
    os.chdir("/")
    time.sleep(0.1)  # a queue is never instant
    requeued.touch()
    while requeued.exists():
        requeued.unlink()
        subprocess.run(["bash", "-c", script], env=os.environ | variables, cwd=folder)
    (HERE / f"{name}.task").unlink()
    os._exit(0)


def srun(*arguments):
    name = os.environ["SLURM_JOB_ID"]
    log = re.sub("%A_%a|%j", name, arguments[arguments.index("--output") + 1]).replace("%t", "0")
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    (HERE / f"{name}.task").write_text(f"RUNNING {os.getpid()}")
    command = arguments[arguments.index(sys.executable) :]
    os.execv(command[0], command)


def squeue(*options):
    if "--format=%T" in options:
        print((HERE / f"{os.environ['SLURM_JOB_ID']}.task").read_text().split()[0])
    else:
        print(*(task.stem for task in HERE.glob("*.task")), sep="\n")


def scancel(job):
    for task in HERE.glob(f"{job}*.task"):
        with suppress(OSError):
            state, process = task.read_text().split()
            if state == "RUNNING":
                task.write_text(f"COMPLETING {process}")
                os.kill(int(process), signal.SIGTERM)


def scontrol(action, job):
    (HERE / f"{job}.{action}").touch()


if __name__ == "__main__":
    globals()[Path(sys.argv[0]).name](*sys.argv[1:])
