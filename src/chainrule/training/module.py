"""A stack of runs as a LightningModule."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from chainrule.build import Problems, build_stack, optim_settings, stack_order
from chainrule.config.schema import PER_RUN, Config
from chainrule.engine.backends.precision import float32_precision, suits_onednn
from chainrule.engine.backends.replay import suits_replay
from chainrule.engine.cost import cost_of
from chainrule.engine.runner import Runner
from chainrule.engine.stack import as_columns
from chainrule.errors import UserError
from chainrule.nn import Mode, noise
from chainrule.nn.schedules import Schedules
from chainrule.problem import Problem, higher_is_better
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.training.callbacks import require_fitting
from chainrule.training.datamodule import Block, Scored
from chainrule.training.distributed import ranks_of
from chainrule.training.early_stopping import EarlyStopping
from chainrule.training.estimates import RESEAT_SECONDS, likely_epochs, step_seconds
from chainrule.training.metrics import Scorer
from chainrule.training.state import Part, chosen, load_parts, parts_of


class StepCounter(torch.optim.Optimizer):
    """The stack updates its own weights. Lightning counts a step only when it goes through an optimizer."""

    def __init__(self) -> None:
        super().__init__([torch.empty(0)], {})

    def step(self, closure: Callable[[], Any]) -> None:  # type: ignore[override]
        closure()


class StackModule(LightningModule):
    """Trains on StackData's blocks, or on the (x, y) batches of any DataLoader, which all runs then share.

    Runs are numbered as `configs` are. Those that have stopped leave the stack, and `seats` lists the rest.
    After `fit` all are back, with their best weights.
    """

    def __init__(
        self,
        configs: Sequence[Config],
        problem: Problems,
        *,
        sources: Sequence[int] | None = None,
        compile: bool = False,
        log_means: bool = True,
    ) -> None:
        """With several data sets each run has a `problem`, and `sources` has its data set's number."""
        super().__init__()
        if len({config.stack_key() for config in configs}) != 1:
            raise UserError(f"The runs of one stack may differ only in {', '.join(sorted(PER_RUN))}.")
        self.automatic_optimization = False
        self.configs, self.compiled, self.log_means = list(configs), compile, log_means
        self.problems = [problem] * len(configs) if isinstance(problem, Problem) else list(problem)
        self.sources = sources or [0] * len(configs)
        self.epochs = [config.trainer.max_epochs for config in configs]  # the most that each run trains
        self.epoch = self.batch = 0  # epochs finished, and mini-batches finished in the next
        self.values: dict[str, Tensor] = {}  # the newest metrics, by row of the stack
        self.tested_split = "test"  # what `trainer.test` is given, for the metrics' tags
        self._rows = 0  # of a DataLoader, in this epoch
        self._left: list[Part] = []  # the state of the runs that have left
        self._seat(list(range(len(configs))))
        if start := configs[0].init_from:
            self.stack.load_runs([read_checkpoint(Path(start)).weights] * len(configs))

    def _seat(self, seats: list[int]) -> None:
        """Build the stack for these of the runs."""
        places = stack_order([self.configs[run] for run in seats], [self.sources[run] for run in seats])
        self.seats, self.order = seats, [seats[place] for place in places]  # `order` has each row's run
        self._seat_rows = None if self.order == seats else torch.tensor(places).argsort()
        configs = [self.configs[run] for run in self.order]
        problems = [self.problems[run] for run in self.order]
        self.stack = build_stack(configs, problems, [self.sources[run] for run in self.order]).to(self.device)
        self.stack.padded_shape = max(problem.input_shape for problem in self.problems)
        self.scorer = Scorer(problems, configs[0].metrics).to(self.device)
        monitor, patience = configs[0].trainer.monitor, [config.trainer.patience for config in configs]
        stopping = EarlyStopping(monitor, self.maximizes(monitor), patience, self.stack.scoring_weights)
        self.early_stopping = stopping.to(self.device)
        self.stopped = np.zeros(len(seats), bool)  # by row: whether it has run out of patience, or diverged
        self._runner: Runner | None = None
        self._onednn = False

    def maximizes(self, tag: str) -> bool:
        return self.scorer.directions().get(tag.partition("/")[2], higher_is_better(tag))

    @property
    def latest(self) -> dict[str, Tensor]:
        """The newest metrics, with one value for each run that `seats` lists."""
        return {tag: self._by_seat(values) for tag, values in self.values.items()}

    def _by_seat(self, by_row: Tensor) -> Tensor:
        return by_row if self._seat_rows is None else by_row[self._seat_rows]

    @property
    def _trains(self) -> np.ndarray:
        return ~self.stopped & (self.epoch < np.array(self.epochs)[self.order])

    @property
    def running(self) -> list[int]:
        """The rows of the stack whose runs have more epochs to train."""
        return self._trains.nonzero()[0].tolist()

    def _state(self) -> dict[str, Tensor]:
        return self.stack.state() | self.early_stopping.state()

    def full_state(self) -> list[Part]:
        """Of all runs, seated or not."""
        return [*parts_of(self._state(), self.stack.members, self.order), *self._left]

    def restore(self, parts: list[Part], seats: list[int]) -> None:
        """Go on from a `full_state`, with these of the runs in the stack."""
        self._left = chosen(parts, {run: run for run in set(range(len(self.configs))) - set(seats)})
        if seats != self.seats:
            self._seat(seats)
        load_parts(self._state(), self.stack.members, self.order, parts)
        self.stopped = ~self.early_stopping.running.cpu().numpy()

    def parts_in(self, checkpoint: dict[str, Any]) -> list[Part]:
        """Format 1 has the state_dict of runs of one architecture, whose early stopping is named `keeper`."""
        if "parts" in checkpoint["stack"]:
            return checkpoint["stack"]["parts"]
        names, stored = {id(tensor): name for name, tensor in self._state().items()}, checkpoint["state_dict"]
        keys = {names[id(tensor)]: key for key, tensor in self.state_dict(keep_vars=True).items()}
        tensors = {name: stored[key.replace("early_stopping.", "keeper.")] for name, key in keys.items()}
        return [Part(runs=list(range(len(tensors["running"]))), tensors=tensors)]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = {"seats": self.seats, "epoch": self.epoch, "batch": self.batch, "rows": self._rows}
        # A checkpoint may fall between an epoch's validation and its end, which needs these metrics.
        checkpoint["stack"] = progress | {"latest": self.latest, "parts": self.full_state()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = checkpoint["stack"]
        self.restore(self.parts_in(checkpoint), progress["seats"])
        self.epoch, self.batch, self._rows = progress["epoch"], progress["batch"], progress["rows"]
        rows = [self.seats.index(run) for run in self.order] if progress["latest"] else []
        self.values = {tag: values[rows] for tag, values in progress["latest"].items()}
        checkpoint["state_dict"] = self.state_dict()  # Lightning loads this next

    def forward(self, rows: Tensor) -> Tensor:
        """(B, *shape) → (R, B, outputs)"""
        with self.precision():
            return self._by_seat(self.stack.scores(rows)).mT

    def precision(self) -> AbstractContextManager[None]:
        return float32_precision(self.configs[0].trainer.tf32, self._onednn)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return StepCounter()

    def configure_callbacks(self) -> list[Callback]:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            require_fitting(type(callback), type(callback).__name__, own_trainer=True)
        return []

    def on_train_start(self) -> None:
        # The Trainer's number of epochs takes the place of the longest training's, and limits the others.
        own, limit = [config.trainer.max_epochs for config in self.configs], self.trainer.max_epochs or -1
        if limit < 0:  # no end, though the schedules keep theirs
            self._horizons, self.epochs = own, [2**62] * len(own)
        else:
            longest = max(own)
            self._horizons = self.epochs = [limit if each == longest else min(each, limit) for each in own]
        self.values = {tag: value.to(self.device) for tag, value in self.values.items()}
        self._schedules: Schedules | None = None
        self._steps_per_epoch: np.ndarray | float = self.trainer.num_training_batches
        self._set_rate()  # Lightning may resume within an epoch

    def _set_rate(self) -> None:
        self.stack.optimizer.rate.copy_(self._rates(self.epoch, range(self.batch, self.batch + 1))[0])

    def _rates(self, epoch: int, steps: range) -> Tensor:
        """(steps, R). A run that has stopped, and not yet left, stands still."""
        if self._schedules is None:
            settings = optim_settings([self.configs[run] for run in self.order])
            self._schedules = Schedules(settings, [self._horizons[run] for run in self.order])
        factors = self._schedules.factors(epoch, steps, self._steps_per_epoch) * self._trains
        return self.stack.optimizer.lr * torch.from_numpy(factors).to(self.device, self.stack.dtype)

    def on_train_epoch_start(self) -> None:
        if (running := self.running) and self._leaving_pays(len(self.seats) - len(running)):
            self.restore(self.full_state(), sorted(self.order[row] for row in running))
            self._schedules, self._steps_per_epoch = None, self.trainer.num_training_batches
        self._set_rate()
        self.values = {}

    def _leaving_pays(self, stopped: int) -> bool:
        """The smaller stack is a new shape, and runs uncompiled."""
        if stopped < len(self.seats) * (0.75 if self._compiles else 0.25):
            return False
        size, rows = self.configs[0].data.batch_size, self.problems[0].rows
        each_epoch = rows / size * sum(step_seconds(cost_of(self.stack, size), self.device.type))
        return not rows or stopped * self._epochs_ahead() * each_epoch >= RESEAT_SECONDS

    def _epochs_ahead(self) -> int:
        runs = [self.order[row] for row in self.running]
        left = ((self.epochs[run] - self.epoch, self.configs[run].trainer.patience) for run in runs)
        return max(starmap(likely_epochs, left), default=0)

    @property
    def _compiles(self) -> bool:
        return self.compiled and len(self.seats) == len(self.configs)

    def training_step(self, batch: Block | Sequence[Tensor], batch_idx: int) -> None:
        optimizer: Any = self.optimizers()
        optimizer.step(lambda: self._train_block(batch) if isinstance(batch, Block) else self._train(*batch))

    def _new_runner(self, block: Block) -> Runner:
        config, stack, size = self.configs[0], self.stack, block.batch_size
        self._onednn = config.trainer.onednn and suits_onednn(stack, block.rows.x, block.rows.y, size)
        # Only the eager step sees a value in the user's code that a callback changes.
        is_fixed = not (config.callbacks and stack.has_own_code)
        replays = is_fixed and suits_replay(stack, size)
        assert self._schedules
        return Runner(
            stack,
            block.rows,
            size,
            compile=self._compiles and is_fixed,
            captures=is_fixed,
            fuse=config.trainer.fused_update,
            replays_for=self._epochs_ahead() if replays else 0,
            rates=self._rates if self._schedules.move_within_epochs else None,
            ranks=ranks_of(self.trainer),
        )

    def _train_block(self, block: Block) -> None:
        self._runner = self._runner or self._new_runner(block)
        counts = np.array(block.rows.counts)[self.stack.sources]
        self._steps_per_epoch = np.ceil(counts / block.batch_size)
        with self.precision():  # after a resume, the blocks before `self.batch` are done already
            self._runner.run(self.epoch, max(block.first, self.batch), block.stop)
        self.batch = max(self.batch, block.stop)
        self._counts = torch.from_numpy(np.minimum(self.batch * block.batch_size, counts))

    @torch.no_grad()
    def _train(self, x: Tensor, y: Tensor) -> None:
        if self._schedules and self._schedules.move_within_epochs:
            self._set_rate()
        keys = noise.hashes(noise.derive(self.stack.streams, self.epoch), len(x), first=self._rows)
        with self.precision():
            self.stack.step(x[None], y[None], Mode(training=True, keys=keys))
        self.batch, self._rows = self.batch + 1, self._rows + len(x)

    def validation_step(self, batch: Scored | Sequence[Tensor], batch_idx: int) -> None:
        stack = self.stack
        if isinstance(batch, Scored):
            x, y = stack.for_runs(batch.x), stack.for_runs(batch.y)
            weights = None if batch.weights is None else stack.for_runs(batch.weights)
        else:
            x, y, weights = batch[0][None], batch[1][None], None
        with self.precision():
            self.scorer.update(stack.loss, stack(x), as_columns(y), weights)

    def test_step(self, batch: Scored | Sequence[Tensor], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._publish(self.scorer.collect("val"))

    def on_test_epoch_end(self) -> None:
        self._publish(self.scorer.collect(self.tested_split))

    def _publish(self, values: dict[str, Tensor]) -> None:
        self.values |= values
        if self.log_means:  # Lightning's loggers and callbacks take scalars only
            self.log_dict({tag: value.mean() for tag, value in values.items()})

    def on_train_epoch_end(self) -> None:
        stack, rows = self.stack, self._rows or self._counts.to(self.device)
        self._publish({"train/loss": stack.loss_sum / rows, "optim/lr": stack.optimizer.rate.clone()})
        stack.loss_sum.zero_()
        self.trained = self.running  # the rows that this epoch counts for
        trained, validates = torch.from_numpy(self._trains).to(self.device), self.trainer.enable_validation
        self.epoch, self.batch, self._rows = self.epoch + 1, 0, 0
        self.early_stopping.update(self.epoch, self.values, stack.scoring_weights, trained, validates)
        self.stopped = ~self.early_stopping.running.cpu().numpy()
        if not self.running:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self.keep_best()

    def keep_best(self) -> None:
        """Seat every run again, with its best weights."""
        if len(self.seats) < len(self.configs):
            self.restore(self.full_state(), list(range(len(self.configs))))
        self._runner, self.values = None, {}
        for weights in (self.stack.network.state_dict(), self.stack.scoring_weights):
            self.early_stopping.restore(weights)

    # A Mode tells the layers what to do, so Lightning need not walk them at every validation.
    def on_validation_model_eval(self) -> None: ...

    def on_validation_model_zero_grad(self) -> None: ...
