"""What a stack leaves for each of its runs: curves, TensorBoard events and the result."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as LateCallback

from chainrule.config.schema import Logging
from chainrule.report.events import EventLog, event_sizes, histogram_records, rewind_events, scalar_records
from chainrule.runs.checkpoint import BEST, Checkpoint
from chainrule.runs.run import Curves, Run, write_curves
from chainrule.training.datamodule import StackData
from chainrule.training.module import StackModule
from chainrule.training.probe import Measure, Probe, spread

FLUSH_SECONDS = 3


def looks_inside(logging: Logging, epoch: int, last: int) -> bool:
    """Whether an epoch ends with histograms, filters and dropout's statistics."""
    if logging.every == "auto":  # weights move most at the start
        return epoch in (1, 2, 5, 10, last) or epoch % max(10, last // 10) == 0
    return logging.every > 0 and (epoch == last or epoch % logging.every == 0)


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


class Recorder(LateCallback):
    """Lightning calls a Checkpoint after the module is done with the epoch.

    `folders` has None for a run that gets no files: they are there already, or another rank's to write.
    """

    def __init__(self, logging: Logging, data: StackData, folders: Sequence[Path | None]) -> None:
        self.logging, self.data, self.folders = logging, data, folders
        self.curves = StackCurves(len(folders))
        self.logs: dict[int, EventLog] = {}
        self._probes: list[tuple[Probe, set[int]]] = []  # each with the rows of the stack that it is for
        self._flushed = time.monotonic()

    def start(self, epoch: int, saved: Sequence[dict[str, Any]] | None) -> None:
        """Go on after `epoch`. What was logged since the state was saved is taken back."""
        for run, folder in enumerate(self.folders):
            if saved:
                self.curves[run].update(saved[run]["curves"])
            if folder is not None:
                rewind_events(folder, saved[run]["events"] if saved else {})
                if self.logging.tensorboard:
                    self.logs[run] = EventLog(folder, epoch + 1)

    def save(self) -> list[dict[str, Any]]:
        self._flush()
        return [
            {"curves": dict(self.curves[run]), "events": event_sizes(folder) if folder else {}}
            for run, folder in enumerate(self.folders)
        ]

    def _probes_of(self, module: StackModule) -> list[tuple[Probe, set[int]]]:
        """One, unless data sets are smaller than the probe and differ in size."""
        stack, train, counts = module.stack, self.data.train, self.data.counts
        if not self._probes or self._probes[0][0].stack is not stack:
            places = [spread(count, self.logging.probe_rows) for count in counts]
            sources, self._probes = np.arange(len(counts))[:, None], []
            for size in {len(places[source]) for source in stack.sources}:
                rows = np.stack([np.resize(own, size) for own in places])
                parts = [part for part in (train.x, train.y, train.weights) if part is not None]
                own = {row for row, source in enumerate(stack.sources) if len(places[source]) == size}
                probe = Probe(stack, *(stack.for_runs(part[sources, rows]) for part in parts))
                self._probes.append((probe, own))
        return self._probes

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(StackModule, pl_module)
        values, rows, epoch = dict(module.values), module.trained, module.epoch
        probes = self._probes_of(module) if self.logs else []
        with module.precision():
            if probes and "val/loss" in values:
                loss = probes[0][0].loss()
                for probe, own in probes[1:]:
                    loss[list(own)] = probe.loss()[list(own)]
                values["generalization/gap"] = values["val/loss"] - loss
            table = torch.stack([value.double() for value in values.values()], dim=1).cpu().numpy()[rows]
            runs = [module.order[row] for row in rows]
            self.curves.add(runs, tuple(values), table)
            if self.logs:
                self._append(runs, scalar_records(epoch, tuple(values), table))
            looks = {last: looks_inside(self.logging, epoch, last) for last in set(module.epochs)}
            due = {row for row in rows if looks[module.epochs[module.order[row]]]}
            for probe, own in probes:
                if due & own:
                    parameters = probe.parameters(self.data.batch_size)
                    self._log(module, [*parameters, *probe.activations(), *probe.filters()], due & own)
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self._flush()

    def _log(self, module: StackModule, measures: list[Measure], due: set[int]) -> None:
        for tag, rows, values in _by_tag(measures, due):
            runs = [module.order[row] for row in rows]
            if values.ndim == 1:
                self._append(runs, scalar_records(module.epoch, (tag,), values[:, None]))
            elif values.ndim == 2:
                self._append(runs, histogram_records(module.epoch, tag, values.astype(float)))
            else:
                for run, sheet in zip(runs, values, strict=True):
                    if run in self.logs:
                        self.logs[run].image(module.epoch, tag, sheet)

    def _append(self, runs: list[int], records: list[bytes]) -> None:
        for run, record in zip(runs, records, strict=True):
            if run in self.logs:
                self.logs[run].append(record)

    def _flush(self) -> None:
        for log in self.logs.values():
            log.flush()
        self._flushed = time.monotonic()

    def finish(self, number: int, run: Run, checkpoint: Checkpoint | None) -> None:
        """Write the files of a run that has ended or paused."""
        if self.folders[number] is None:
            return
        if checkpoint:
            checkpoint.write(run.folder)
        else:
            (run.folder / BEST).unlink(missing_ok=True)
        if log := self.logs.get(number):
            if tested := {tag: value for tag, value in run.metrics.items() if tag.startswith("test/")}:
                log.scalars(run.epochs, tested)
            log.flush()
        write_curves(run.folder, self.curves[number])
        run.write()  # last: a run is done only when all its files are there


def _by_tag(measures: list[Measure], due: set[int]) -> Iterator[tuple[str, list[int], np.ndarray]]:
    for tags, values in measures:
        on_host, rows = values.cpu().numpy(), defaultdict(list)
        for row in due & tags.keys():
            rows[tags[row]].append(row)
        yield from ((tag, own, on_host[own]) for tag, own in rows.items())
