"""Saving a stack's whole training state, on a timer and on a signal, and going on from it."""

import io
import logging
import pickle
import time
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from chainrule import interrupts
from chainrule.runs.checkpoint import load_tensors, save_tensors
from chainrule.runs.files import DamagedFile
from chainrule.training.datamodule import Block
from chainrule.training.module import StackModule
from chainrule.training.recorder import Recorder

log = logging.getLogger(__name__)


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
        identities: list[str],
        recorder: Recorder,
        callbacks: list[Callback],
        seconds: float,
    ) -> None:
        self.path, self.identities, self.recorder = path, identities, recorder
        self.callbacks, self.seconds = callbacks, seconds
        self._saved = time.monotonic()

    def load(self, trainer: Trainer, module: StackModule) -> None:
        if self.path is None:
            return self.recorder.start(0, None)
        try:
            stored = load_tensors(self.path)
        except FileNotFoundError:
            return self.recorder.start(0, None)
        except DamagedFile as error:
            log.warning("%s Its unfinished runs start again.", error)
            return self.recorder.start(0, None)
        places = [stored["identities"].index(identity) for identity in self.identities]
        seats = [run for run, place in enumerate(places) if place in stored["stack"]["seats"]]
        state = {name: tensor[places] for name, tensor in stored["state_dict"].items()}
        module.on_load_checkpoint(
            {"state_dict": state, "stack": stored["stack"] | {"seats": seats or module.seats}}
        )
        self.recorder.start(module.epoch, [stored["recorder"][place] for place in places])
        for callback, state in zip(self.callbacks, stored["callbacks"], strict=True):
            if state is not None:
                callback.load_state_dict(state)
        epochs: Any = trainer.fit_loop.epoch_progress.current
        epochs.ready = epochs.started = epochs.processed = epochs.completed = module.epoch
        trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = stored["steps"]
        return None

    def _save(self, trainer: Trainer, module: StackModule, path: Path) -> None:
        content = {
            "identities": self.identities,
            "steps": trainer.global_step,
            "recorder": self.recorder.save(),
            "callbacks": [_loadable_state(callback) for callback in self.callbacks],
        }
        module.on_save_checkpoint(content)
        save_tensors(path, content)
        self._saved = time.monotonic()

    def _at_boundary(self, trainer: Trainer, module: LightningModule) -> None:
        stop = trainer.strategy.reduce_boolean_decision(bool(interrupts.received), all=False)
        if self.path and trainer.is_global_zero and (stop or time.monotonic() - self._saved >= self.seconds):
            self._save(trainer, cast(StackModule, module), self.path)
        if stop:
            raise interrupts.Interrupted

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        interrupts.listen()  # in place of Lightning's SIGTERM handler, which saves nothing and exits with 0

    on_test_start = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Block, batch_idx: int
    ) -> None:
        if cast(StackModule, pl_module).batch < batch.batches:
            self._at_boundary(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._at_boundary(trainer, pl_module)
