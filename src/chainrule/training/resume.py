"""Saving a stack's whole training state, on a timer and on a signal, and going on from it."""

import io
import logging
import pickle
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from chainrule import interrupts
from chainrule.runs.checkpoint import LAST, load_tensors, save_tensors
from chainrule.runs.files import DamagedFile
from chainrule.runs.run import Run
from chainrule.training.datamodule import Block
from chainrule.training.module import StackModule
from chainrule.training.recorder import Recorder
from chainrule.training.state import chosen

log = logging.getLogger(__name__)

FORMAT = 2

Saved = dict[str, Any]


def _loadable_state(callback: Callback) -> dict[str, Any] | None:
    """One value that `weights_only` refuses would cost the whole stack its saved state."""
    state, buffer = callback.state_dict(), io.BytesIO()
    try:
        torch.save(state, buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        log.warning("%s's state is not saved: it must hold only tensors and plain data.", callback.state_key)
        return None


class Resume(Checkpoint):
    """Lightning calls a Checkpoint last, when the module and the other callbacks are done with the epoch.

    The state is stored under its runs' identities, so any part of a stack can go on from it.
    """

    def __init__(
        self,
        path: Path | None,
        runs: Sequence[Run],
        recorder: Recorder,
        callbacks: list[Callback],
        until: int | None,
    ) -> None:
        """With no `path`, nothing is saved. After the epoch `until`, training pauses."""
        self.path, self.runs, self.until = path, runs, until
        self.recorder, self.callbacks = recorder, callbacks
        self.paused: Saved | None = None
        self._saved = time.monotonic()

    def _stored(self) -> list[Saved]:
        """The stack's state, or else that of each run, if all have paused at one epoch."""
        if self.path is None:
            return []
        paths = [self.path] if self.path.exists() else [run.folder / LAST for run in self.runs if run.epochs]
        try:
            stored = [load_tensors(path, FORMAT) for path in paths]
        except FileNotFoundError:
            return []
        except DamagedFile as error:
            log.warning("%s Its unfinished runs start again.", error)
            return []
        known = {identity for each in stored for identity in each["identities"]}
        in_step = len({each["stack"]["epoch"] for each in stored}) == 1
        return stored if in_step and known >= {run.identity for run in self.runs} else []

    def load(self, trainer: Trainer, module: StackModule) -> None:
        if not (stored := self._stored()):
            self.recorder.start(0, None)
            return
        ours = {run.identity: number for number, run in enumerate(self.runs)}
        parts, seats, logged = [], [], dict[int, Saved]()
        for each in stored:
            numbers = {place: ours[run] for place, run in enumerate(each["identities"]) if run in ours}
            parts += chosen(module.parts_in(each), numbers)
            seats += [numbers[place] for place in each["stack"]["seats"] if place in numbers]
            logged |= {number: each["recorder"][place] for place, number in numbers.items()}
        first = stored[0]
        own = {"parts": parts, "seats": sorted(seats) or module.seats, "latest": {}, "rows": 0}
        module.on_load_checkpoint({"stack": first["stack"] | own})
        self.recorder.start(module.epoch, [logged[number] for number in range(len(self.runs))])
        for callback, state in zip(self.callbacks, first["callbacks"], strict=True):
            if state is not None:
                callback.load_state_dict(state)
        epochs: Any = trainer.fit_loop.epoch_progress.current
        epochs.ready = epochs.started = epochs.processed = epochs.completed = module.epoch
        trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = first["steps"]
        if self.path and not self.path.exists():  # the runs' own files are replaced one by one at the end
            self._save(trainer, self.state(trainer, module))

    def state(self, trainer: Trainer, module: StackModule) -> Saved:
        content = {
            "format": FORMAT,
            "identities": [run.identity for run in self.runs],
            "steps": trainer.global_step,
            "recorder": self.recorder.save(),
            "callbacks": [_loadable_state(callback) for callback in self.callbacks],
        }
        module.on_save_checkpoint(content)
        return content

    def _save(self, trainer: Trainer, content: Saved) -> None:
        if self.path and trainer.is_global_zero:
            save_tensors(self.path, content)
        self._saved = time.monotonic()

    def save_paused(self, number: int) -> None:
        """Leave one run its own state."""
        assert self.paused
        whole, run = self.paused, self.runs[number]
        stack = whole["stack"] | {
            "seats": [0],
            "latest": {},
            "parts": chosen(whole["stack"]["parts"], {number: 0}),
        }
        own = {"identities": [run.identity], "recorder": [whole["recorder"][number]], "stack": stack}
        save_tensors(run.folder / LAST, whole | own)

    def _at_boundary(self, trainer: Trainer, module: StackModule) -> None:
        stop = trainer.strategy.reduce_boolean_decision(bool(interrupts.received), all=False)
        is_due = time.monotonic() - self._saved >= module.configs[0].trainer.checkpoint_seconds
        if self.path and trainer.is_global_zero and (stop or is_due):
            self._save(trainer, self.state(trainer, module))
        if stop:
            raise interrupts.Interrupted

    def pauses(self, trainer: Trainer, module: StackModule) -> bool:
        """If it is time, keeps the state, since the best weights are about to take the place of the last.

        That is only between epochs, where the runs can later join those of any other stack.
        """
        if self.until is not None and module.epoch >= self.until and not module.batch and module.running:
            self.paused = self.state(trainer, module)
        return self.paused is not None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        interrupts.listen()  # in place of Lightning's SIGTERM handler, which saves nothing and exits with 0

    on_test_start = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Block, batch_idx: int
    ) -> None:
        if (module := cast(StackModule, pl_module)).batch < batch.batches:
            self._at_boundary(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._at_boundary(trainer, module := cast(StackModule, pl_module))
        if self.pauses(trainer, module):
            trainer.should_stop = True
