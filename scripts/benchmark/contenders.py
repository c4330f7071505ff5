"""Timing each contender in a process of its own."""

import csv
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from workloads import Workload

OURS = {"chainrule": [], "autograd": ["backprop=autograd"], "one by one": ["trainer.max_stack=1"]}
# chainrule has glibc keep freed memory, so the peers are given the same.
KEEP_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**30))


@dataclass(frozen=True)
class Timing:
    whole: float  # seconds
    epoch: float  # seconds per run and epoch
    accuracy: float
    compiled: bool = False
    run_epochs: int = 0  # that a command trained, over all its runs


class Contenders:
    def __init__(self, device: str, roots: dict[str, str | None], scratch: Path) -> None:
        self.device, self.roots, self.scratch = device, roots, scratch
        self._compiles: dict[tuple[str, ...], bool] = {}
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
        return subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=os.environ | environment)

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

    def _auto_compiles(self, workload: Workload, extra: list[str]) -> bool:
        """What `auto` picks for the long training, from the line that announces it."""
        with self._start(workload, workload.long, *extra) as process:
            announcement = next(line for line in process.stdout if line.startswith("Training"))
            process.kill()
        return "compiled" in announcement

    def _ours(self, workload: Workload, extra: list[str]) -> Timing:
        key = (*self.arguments(workload), *extra)
        if key not in self._compiles:
            self._compiles[key] = self._auto_compiles(workload, extra)
            if self._compiles[key]:  # warm the cache
                self.command(workload, 1, *extra, "trainer.compile=true")
        lengths, fixed = (workload.short, workload.long), f"trainer.compile={self._compiles[key]}"
        short, long = (self.command(workload, epochs, *extra, fixed) for epochs in lengths)
        epoch = (long.whole - short.whole) / (long.run_epochs - short.run_epochs)
        return Timing(long.whole, epoch, long.accuracy, self._compiles[key])

    def peer(self, name: str, workload: Workload, epochs: int) -> Timing:
        script = Path(__file__).with_name("peers.py")
        line = [sys.executable, script, name, self.device, str(epochs), *self.arguments(workload)]
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | KEEP_MEMORY)
        if done.returncode:
            sys.exit(f"The {name} peer failed:\n{done.stderr}")
        return Timing(**json.loads(done.stdout.splitlines()[-1]))

    def steady(self, name: str, workload: Workload) -> Timing:
        if name in OURS:
            return self._ours(workload, OURS[name])
        return self.peer(name, workload, min(max(3, workload.long // 6), 15))
