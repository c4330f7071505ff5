"""The training step: forward, loss, backward and update, for every run at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chainrule.config.schema import Config
from chainrule.engine.predictor import Predictor, as_columns
from chainrule.nn import Grads, Mode
from chainrule.nn.optimizers import OPTIMIZERS
from chainrule.problem import Problem


class Stack(Predictor):
    """Every tensor in the state_dict has a leading run axis, so a slice of it is those runs' whole state."""

    loss_sum: Tensor

    def __init__(self, configs: Sequence[Config], problem: Problem) -> None:
        super().__init__(configs, problem)
        self.by_hand = configs[0].backprop == "manual"
        settings: list[Any] = [config.optim for config in configs]
        self.optimizer = OPTIMIZERS[configs[0].optim.name](settings, self.weights, self.dtype)
        self.register_buffer("loss_sum", torch.zeros(self.runs, dtype=torch.float64))

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self.network.named_parameters())

    def manual_gradients(self, x: Tensor, target: Tensor, mode: Mode) -> tuple[Tensor, Grads]:
        """Each row's loss (R, B), and the gradients of each run's mean loss."""
        scores, tape = self.network.forward(x, mode)
        losses, dscores = self.loss.values_and_gradient(scores.to(self.dtype), target)
        _, grads = self.network.backward((dscores / _rows(x, mode)).to(x.dtype), tape, need_dx=False)
        return losses, {name: grad.to(self.dtype) for name, grad in grads.items()}

    @torch.enable_grad()
    def autograd_gradients(self, x: Tensor, target: Tensor, mode: Mode) -> tuple[Tensor, Grads]:
        """The same, with autograd in place of every backward."""
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        scores, _ = torch.func.functional_call(self.network, leaves, (x, mode))
        losses = self.loss.values(scores.to(self.dtype), target)
        # No run's loss depends on another's weights, so the gradient of their sum is each one's own.
        total = losses.sum() / _rows(x, mode)
        grads = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True) if leaves else ()
        return losses.detach(), dict(zip(leaves, grads, strict=True))

    def gradients(self, rows: Tensor, targets: Tensor, mode: Mode) -> tuple[Tensor, Grads]:
        """For a batch of (S, B, ...) rows and targets."""
        differentiate = self.manual_gradients if self.by_hand else self.autograd_gradients
        return differentiate(self.features(rows), as_columns(targets), mode)

    def step(self, rows: Tensor, targets: Tensor, mode: Mode) -> None:
        losses, grads = self.gradients(rows, targets, mode)
        self.optimizer.step(self.weights, {name: mode.total(grad) for name, grad in grads.items()})
        self.loss_sum.add_(mode.total(losses.sum(1)))


def _rows(x: Tensor, mode: Mode) -> int:
    return mode.rows or x.shape[-1]
