"""What a stack leaves for each of its runs: curves, TensorBoard events and the result."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chainrule.config.schema import Config
from chainrule.report.events import EventLog, event_sizes, histogram_records, rewind_events, scalar_records
from chainrule.runs.checkpoint import BEST, Checkpoint
from chainrule.runs.run import Curves, Run, write_curves
from chainrule.training.datamodule import StackData
from chainrule.training.module import StackModule
from chainrule.training.probe import Probe, filters


class StackCurves:
    """An epoch arrives as one array, and is dealt out to the runs only when they are read."""

    def __init__(self, runs: int) -> None:
        self._dealt: list[Curves] = [defaultdict(list) for _ in range(runs)]
        self._waiting: list[tuple[list[int], tuple[str, ...], np.ndarray]] = []

    def add(self, runs: list[int], tags: tuple[str, ...], values: np.ndarray) -> None:
        """`values` is (runs, tags)."""
        self._waiting.append((runs, tags, values))

    def __getitem__(self, run: int) -> Curves:
        for (runs, tags), epochs in groupby(self._waiting, key=lambda epoch: epoch[:2]):
            table = np.stack([values for _, _, values in epochs], axis=2)  # (runs, tags, epochs)
            for each, own in zip(runs, table.tolist(), strict=True):
                for tag, values in zip(tags, own, strict=True):
                    self._dealt[each][tag] += values
        self._waiting.clear()
        return self._dealt[run]


FLUSH_SECONDS = 3


def looks_inside(config: Config, epoch: int) -> bool:
    """Whether an epoch ends with histograms, filters and dropout's statistics."""
    every, last = config.logging.every, config.trainer.max_epochs
    if every == "auto":  # weights move most at the start
        return epoch in (1, 2, 5, 10, last) or epoch % max(10, last // 10) == 0
    return every > 0 and (epoch == last or epoch % every == 0)


class Recorder:
    """`folders` has None for a run whose files are there already, or are another rank's to write."""

    def __init__(self, config: Config, data: StackData, folders: Sequence[Path | None]) -> None:
        self.config, self.data, self.folders = config, data, folders
        self.curves = StackCurves(len(folders))
        self.logs: dict[int, EventLog] = {}
        self._probe: Probe | None = None
        self._flushed = time.monotonic()

    def start(self, epoch: int, saved: Sequence[dict[str, Any]] | None) -> None:
        """Go on after `epoch`. What was logged since the state was saved is taken back."""
        for run, folder in enumerate(self.folders):
            if saved:
                self.curves[run].update(saved[run]["curves"])
            if folder is not None:
                rewind_events(folder, saved[run]["events"] if saved else {})
                if self.config.logging.tensorboard:
                    self.logs[run] = EventLog(folder, epoch + 1)

    def save(self) -> list[dict[str, Any]]:
        self.flush()
        return [
            {"curves": dict(self.curves[run]), "events": event_sizes(folder) if folder else {}}
            for run, folder in enumerate(self.folders)
        ]

    @torch.no_grad()
    def measure(self, module: StackModule) -> dict[str, Tensor]:
        if not self.logs:
            return {}
        if self._probe is None:
            x, y = self.data.tensors("train")
            self._probe = Probe(x, y, self.config.logging.probe_rows)
        stack, values = module.stack, {}
        if "val/loss" in module.latest:
            values["generalization/gap"] = module.latest["val/loss"] - self._probe.loss(stack)
        if looks_inside(self.config, module.epoch):
            values |= self._probe.parameters(stack, self.data.batch_size)
            values |= self._probe.activations(stack) | filters(stack)
        return values

    def record(self, module: StackModule, runs: list[int], values: dict[str, np.ndarray]) -> None:
        epoch, logs = module.epoch, [self.logs.get(run) for run in runs]
        scalars = [tag for tag, value in values.items() if value.ndim == 1]
        curves = tuple(tag for tag in scalars if not tag.startswith("dropout/"))
        table = np.stack([values[tag] for tag in scalars], axis=1)
        self.curves.add(runs, curves, table[:, [scalars.index(tag) for tag in curves]])
        if not self.logs:
            return
        columns = [scalar_records(epoch, tuple(scalars), table)]
        columns += [histogram_records(epoch, tag, value) for tag, value in values.items() if value.ndim == 2]
        for column in columns:
            for log, records in zip(logs, column, strict=True):
                if log:
                    log.append(records)
        for tag in (tag for tag, value in values.items() if value.ndim == 4):
            for log, sheet in zip(logs, values[tag].astype(np.uint8), strict=True):
                if log:
                    log.image(epoch, tag, sheet)
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        for log in self.logs.values():
            log.flush()
        self._flushed = time.monotonic()

    def finish(self, place: int, run: Run, checkpoint: Checkpoint | None) -> None:
        """Write the files of a run that has ended."""
        if self.folders[place] is None:
            return
        if checkpoint:
            checkpoint.write(run.folder)
        else:
            (run.folder / BEST).unlink(missing_ok=True)
        if log := self.logs.get(place):
            if tested := {tag: value for tag, value in run.metrics.items() if tag.startswith("test/")}:
                log.scalars(run.epochs, tested)
            log.flush()
        write_curves(run.folder, self.curves[place])
        run.write()  # last: a run is done only when all its files are there
