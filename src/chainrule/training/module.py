"""A stack of runs as a LightningModule."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from chainrule.build import build_stack
from chainrule.config.schema import PER_RUN, Config
from chainrule.engine.backends.precision import ONEDNN_FROM_PRODUCTS, float32_precision, onednn_is_exact
from chainrule.engine.cost import cost_of
from chainrule.engine.runner import Runner
from chainrule.engine.stack import as_columns
from chainrule.errors import UserError
from chainrule.nn import Mode, noise
from chainrule.nn.optimizers import schedule
from chainrule.problem import Problem
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.training.datamodule import Block
from chainrule.training.distributed import ranks_of
from chainrule.training.early_stopping import EarlyStopping
from chainrule.training.metrics import RunMetrics

State = dict[str, Tensor]  # every tensor has a leading run axis


class Observer(Protocol):
    """Adds to an epoch's one read from the device, and is given the result."""

    def measure(self, module: "StackModule") -> dict[str, Tensor]: ...

    def record(self, module: "StackModule", runs: list[int], values: dict[str, np.ndarray]) -> None: ...


class StepCounter(torch.optim.Optimizer):
    """The stack updates its own weights. Lightning counts a step only when it goes through an optimizer."""

    def __init__(self) -> None:
        super().__init__([torch.empty(0)], {})

    def step(self, closure: Callable[[], Any]) -> None:  # type: ignore[override]
        closure()


class StackModule(LightningModule):
    """Trains on StackData's blocks, or on the (x, y) batches of any DataLoader, which all runs then share.

    After `fit`, every run holds its best weights. `latest` has the newest metrics, with one value
    for each run that `seats` lists.
    """

    def __init__(
        self,
        configs: Sequence[Config],
        problem: Problem,
        *,
        compile: bool = False,
        observer: Observer | None = None,
        log_means: bool = True,
    ) -> None:
        super().__init__()
        if len({config.stack_key() for config in configs}) != 1:
            raise UserError(f"The runs of one stack may differ only in {', '.join(sorted(PER_RUN))}.")
        self.automatic_optimization = False
        self.configs, self.problem = list(configs), problem
        self.compiled, self.observer, self.log_means = compile, observer, log_means
        self.epoch = self.batch = 0  # epochs finished, and mini-batches finished in the next
        self.latest: dict[str, Tensor] = {}
        self.tested_split = "test"  # what `trainer.test` is given, for the metrics' tags
        self._rows = 0
        self._parked: State = {}
        self._seat(list(range(len(configs))))
        if start := configs[0].init_from:
            self.stack.load_runs([read_checkpoint(Path(start)).weights] * len(configs))

    def _seat(self, seats: list[int]) -> None:
        """Build the stack for these of the runs."""
        configs = [self.configs[run] for run in seats]
        self.seats, self.running = seats, seats
        self.stack = build_stack(configs, self.problem).to(self.device)
        self.keeper = EarlyStopping(
            configs[0].trainer.monitor, [config.trainer.patience for config in configs], self.stack.network
        ).to(self.device)
        self.metrics = RunMetrics(self.problem, len(seats)).to(self.device)
        self._runner: Runner | None = None
        self._onednn = False

    def full_state(self) -> State:
        """Of all runs, seated or not, on the CPU."""
        state = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        if len(self.seats) == len(self.configs):
            return state
        return {
            name: self._parked[name].index_copy(0, torch.tensor(self.seats), state[name]) for name in state
        }

    def restore(self, state: State, seats: list[int]) -> None:
        """Go on from a `full_state`, with these of the runs in the stack."""
        self._parked = state if len(seats) < len(self.configs) else {}
        if seats != self.seats:
            self._seat(seats)
        self.load_state_dict({name: tensor[seats] for name, tensor in state.items()})
        self.running = [run for run in seats if state["keeper.running"][run]]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = {"seats": self.seats, "epoch": self.epoch, "batch": self.batch, "rows": self._rows}
        # A checkpoint may fall between an epoch's validation and its end, which needs these metrics.
        checkpoint.update(state_dict=self.full_state(), stack=progress | {"latest": self.latest})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = checkpoint["stack"]
        self.restore(checkpoint["state_dict"], progress["seats"])
        self.epoch, self.batch, self._rows = progress["epoch"], progress["batch"], progress["rows"]
        self.latest = progress["latest"]
        checkpoint["state_dict"] = self.state_dict()  # Lightning loads this next, into the seated runs

    def forward(self, rows: Tensor) -> Tensor:
        """(B, *shape) → (R, B, outputs)"""
        return self.stack.scores(rows).mT

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return StepCounter()

    def on_train_start(self) -> None:
        self.latest = {tag: value.to(self.device) for tag, value in self.latest.items()}

    def on_train_epoch_start(self) -> None:
        # Stopped runs leave once that pays. The smaller stack is a new shape, and runs uncompiled.
        if 0 < len(self.running) <= len(self.seats) * (0.25 if self._compiles else 0.75):
            self.restore(self.full_state(), self.running)
        config, optimizer = self.configs[0], self.stack.optimizer
        factor = schedule(
            config.optim.schedule,
            self.epoch,
            self.max_epochs,
            config.optim.step_epochs,
            config.optim.step_factor,
        )
        optimizer.rate.copy_(optimizer.lr * factor * self.keeper.running)
        self.latest = {}

    @property
    def max_epochs(self) -> int:
        """The Trainer's, where it has a limit."""
        return max(self.trainer.max_epochs or 0, 0) or self.configs[0].trainer.max_epochs

    @property
    def _compiles(self) -> bool:
        return self.compiled and len(self.seats) == len(self.configs)

    def _precision(self) -> AbstractContextManager[None]:
        return float32_precision(self.configs[0].trainer.tf32, self._onednn)

    def _suits_onednn(self, block: Block) -> bool:
        stack, x, y = self.stack, block.x[: block.batch_size], block.y[: block.batch_size]
        cost = cost_of(stack, len(x))
        large = cost.products * stack.runs >= ONEDNN_FROM_PRODUCTS * cost.matrices
        if not (self.configs[0].trainer.onednn and large and x.is_cpu and stack.dtype == torch.float32):
            return False

        def products() -> list[Tensor]:
            x_of, y_of = (part.expand(len(stack.streams), *part.shape) for part in (x, y))
            grads = stack.gradients(x_of.contiguous(), y_of, Mode())[1]
            return [stack.scores(block.x[: stack.chunk_rows]), *(g for g in grads.values() if g.ndim > 2)]

        return onednn_is_exact(products)

    def training_step(self, batch: Block | Sequence[Tensor], batch_idx: int) -> None:
        optimizer: Any = self.optimizers()
        optimizer.step(lambda: self._train_block(batch) if isinstance(batch, Block) else self._train(*batch))

    def _train_block(self, block: Block) -> None:
        if self._runner is None:
            ranks = ranks_of(self.trainer)
            self._onednn = self._suits_onednn(block)
            self._runner = Runner(
                self.stack, block.x, block.y, block.batch_size, compile=self._compiles, ranks=ranks
            )
        # After a resume, the blocks before `self.batch` are done already.
        with self._precision():
            self._runner.run(self.epoch, max(block.first, self.batch), block.stop)
        self.batch = max(self.batch, block.stop)
        self._rows = min(self.batch * block.batch_size, len(block.x))

    @torch.no_grad()
    def _train(self, x: Tensor, y: Tensor) -> None:
        keys = noise.hashes(noise.derive(self.stack.streams, self.epoch), len(x), first=self._rows)
        with self._precision():
            self.stack.step(x[None], y[None], Mode(training=True, keys=keys))
        self.batch, self._rows = self.batch + 1, self._rows + len(x)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        x, y = batch
        with self._precision():
            scores, target = self.stack.scores(x), as_columns(y[None])
        self.metrics.update(self.stack.loss.values(scores, target), self.stack.loss.decide(scores), target)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._publish(self.metrics.collect("val"))

    def on_test_epoch_end(self) -> None:
        self._publish(self.metrics.collect(self.tested_split))

    def _publish(self, values: dict[str, Tensor]) -> None:
        self.latest |= values
        if self.log_means:  # Lightning's loggers and callbacks take scalars only
            self.log_dict({tag: value.mean() for tag, value in values.items()})

    def on_train_epoch_end(self) -> None:
        self._publish({"train/loss": self.stack.loss_sum / self._rows, "optim/lr": self.stack.optimizer.rate})
        self.stack.loss_sum.zero_()
        self.epoch, self.batch, self._rows = self.epoch + 1, 0, 0
        self.keeper.update(self.epoch, self.latest, self.stack.network, self.trainer.enable_validation)

        measured = self.latest | self.observer.measure(self) if self.observer else {}
        places = {run: place for place, run in enumerate(self.seats)}
        values = _read_once(
            measured | {"running": self.keeper.running}, [places[run] for run in self.running]
        )
        ran, going_on = self.running, values.pop("running")
        self.running = [run for run, goes_on in zip(ran, going_on, strict=True) if goes_on]
        if self.observer:
            self.observer.record(self, ran, values)
        if not self.running:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self.keep_best()

    def keep_best(self) -> None:
        """Seat every run again, with its best weights."""
        if len(self.seats) < len(self.configs):
            self.restore(self.full_state(), list(range(len(self.configs))))
        self._runner, self.latest = None, {}
        self.keeper.restore(self.stack.network)

    # A Mode tells the layers what to do, so Lightning need not walk them at every validation.
    def on_validation_model_eval(self) -> None: ...

    def on_validation_model_zero_grad(self) -> None: ...


def _read_once(tensors: dict[str, Tensor], places: list[int]) -> dict[str, np.ndarray]:
    """These runs' values on the host, through a single copy from the device."""
    columns = [tensor.reshape(len(tensor), -1).double() for tensor in tensors.values()]
    parts = torch.cat(columns, dim=1).cpu()[places].split([column.shape[1] for column in columns], dim=1)
    return {
        tag: part.reshape(len(places), *tensor.shape[1:]).numpy()
        for (tag, tensor), part in zip(tensors.items(), parts, strict=True)
    }
