"""Timing each contender in a process of its own."""

import csv
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from workloads import Workload

HERE = Path(__file__).parent  # where the command finds nets.py
OURS = {
    "chainrule": ["trainer.compile=false"],
    "compiled": ["trainer.compile=true"],
    "autograd": ["trainer.compile=false", "backprop=autograd"],
    "one by one": ["trainer.compile=false", "trainer.max_stack=1"],
}
STARTS = {"loop": "import torch; torch.optim.SGD([torch.ones(1)])", "lightning": "import lightning"}
# chainrule has glibc keep freed memory, so the peers are given the same.
KEEP_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**30))


@dataclass(frozen=True)
class Timing:
    whole: float  # seconds
    epoch: float  # seconds per run and epoch
    accuracy: float
    run_epochs: int = 0  # that a command trained, over all its runs


class Contenders:
    def __init__(self, device: str, roots: dict[str, str | None], scratch: Path) -> None:
        self.device, self.roots, self.scratch = device, roots, scratch
        self._commands = 0

    def arguments(self, workload: Workload) -> list[str]:
        return [*workload.arguments(self.scratch, self.roots), f"trainer.accelerator={self.device}"]

    def _start(self, workload: Workload, epochs: int, *extra: str, **environment: str) -> subprocess.Popen:
        self._commands += 1
        where = [
            f"name=timed{self._commands}",
            f"output_dir='{self.scratch}'",
            f"trainer.max_epochs={epochs}",
        ]
        line = [sys.executable, "-m", "chainrule", "train", "-m", *self.arguments(workload), *extra, *where]
        return subprocess.Popen(
            line, stdout=subprocess.PIPE, text=True, env=os.environ | environment, cwd=HERE
        )

    def command(self, workload: Workload, epochs: int, *extra: str, **environment: str) -> Timing:
        """One whole `chainrule train`, with default logging and checkpoints, in a new folder."""
        process, started = self._start(workload, epochs, *extra, **environment), time.perf_counter()
        process.communicate()
        seconds = time.perf_counter() - started
        assert process.returncode == 0
        with (self.scratch / f"timed{self._commands}" / "results.csv").open() as file:
            rows = list(csv.DictReader(file))
        run_epochs = sum(int(row["epochs"]) for row in rows)
        return Timing(
            seconds, seconds / run_epochs, fmean(float(row["val/acc"]) for row in rows), run_epochs=run_epochs
        )

    def first_command(self, workload: Workload, epochs: int, *extra: str) -> Timing:
        cache = str(self.scratch / f"empty{self._commands}")
        return self.command(workload, epochs, *extra, TORCHINDUCTOR_CACHE_DIR=cache)

    def _ours(self, workload: Workload, extra: list[str], **environment: str) -> Timing:
        """By the events' own clock, from the end of the first epoch, which compiles, to that of the last."""
        timing = self.command(workload, max(4, workload.long // 5), *extra, **environment)
        ends = [
            event.wall_time
            for path in (self.scratch / f"timed{self._commands}").glob("*/*.training")
            for event in LegacyEventFileLoader(str(path)).Load()
            if any(value.tag == "train/loss" for value in event.summary.value)
        ]
        first = min(ends)
        return replace(timing, epoch=(max(ends) - first) / sum(end > first for end in ends))

    def script(self, name: str, workload: Workload, runs: int) -> Timing:
        """A peer's whole script, scaled up from one run of each architecture."""
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", STARTS[name]], check=True)
        start_up, job = time.perf_counter() - started, self.peer(name, workload, workload.short)
        seconds = start_up + runs * (job.whole + (workload.long - workload.short) * job.epoch)
        return Timing(seconds, job.epoch, job.accuracy)

    def peer(self, name: str, workload: Workload, epochs: int) -> Timing:
        script = HERE / "peers.py"
        line = [sys.executable, script, name, self.device, str(epochs), *self.arguments(workload)]
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | KEEP_MEMORY)
        if done.returncode:
            sys.exit(f"The {name} peer failed:\n{done.stderr}")
        return Timing(**json.loads(done.stdout.splitlines()[-1]))

    def steady(self, name: str, workload: Workload) -> Timing:
        if name in OURS:
            return self._ours(workload, OURS[name])
        return self.peer(name, workload, min(max(3, workload.long // 6), 15))
