"""A stack of runs: from rows to scores, and the training step of forward, loss, backward and update."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chainrule.nn import Grads, Mode, Network, noise
from chainrule.nn.layer import per_run
from chainrule.nn.losses import Loss
from chainrule.nn.optimizers import Optimizer
from chainrule.problem import Problem

# Evaluation takes rows in chunks whose widest layer has about this many values: on a CPU they stay in cache.
CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**27}


def as_columns(rows: Tensor) -> Tensor:
    """(S, B, ...) → (S, ..., B)"""
    return rows.movedim(1, -1)


class Predictor(nn.Module):
    """A network with its loss, which says what the scores mean."""

    pixel_scale: Tensor
    pixel_shift: Tensor
    streams: Tensor

    def __init__(
        self,
        network: Network,
        loss: Loss,
        problem: Problem,
        seeds: Sequence[int],
        dtype: torch.dtype,
        bfloat16: bool = False,
    ) -> None:
        """With `bfloat16` the layers compute in that type, and the weights stay in `dtype`."""
        super().__init__()
        self.network, self.loss, self.problem = network, loss, problem
        self.runs, self.in_bfloat16 = len(seeds), bfloat16
        self.register_buffer(
            "pixel_scale", torch.tensor([problem.pixel_scale], dtype=dtype), persistent=False
        )
        self.register_buffer(
            "pixel_shift", torch.tensor([problem.pixel_shift], dtype=dtype), persistent=False
        )
        # Neighbours with one seed share a stream of batches and noise. Every stream serves equally many.
        changes = [run for run in range(1, len(seeds)) if seeds[run] != seeds[run - 1]]
        self.register_buffer(
            "streams", noise.seed_keys(seeds[:: math.gcd(len(seeds), *changes)]), persistent=False
        )

    def load_runs(self, weights: Sequence[dict[str, Tensor]]) -> None:
        self.network.load_state_dict(
            {name: torch.stack([run[name] for run in weights]) for name in weights[0]}
        )

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights, the loss and the metrics."""
        return self.pixel_scale.dtype

    @property
    def chunk_rows(self) -> int:
        widest = max((math.prod(layer.shape) + layer.workspace for layer in self.network.learning), default=1)
        per_row = self.runs * widest + math.prod(self.problem.input_shape)
        return max(32, CHUNK_VALUES.get(self.streams.device.type, 2**21) // per_row // 16 * 16)

    def features(self, rows: Tensor) -> Tensor:
        """(S, B, *shape) prepared rows, or the bytes of images → the network's input, (S, *shape, B)."""
        if rows.dtype == torch.uint8 and self.problem.pixel_scale:
            shift, scale = (per_run(values[None], rows) for values in (self.pixel_shift, self.pixel_scale))
            rows = torch.addcmul(shift, rows.to(self.dtype), scale)
        return as_columns(rows.to(torch.bfloat16 if self.in_bfloat16 else self.dtype))

    @torch.no_grad()
    def scores(self, rows: Tensor) -> Tensor:
        """(B, *shape) rows → (R, outputs, B)"""
        chunks = rows[None].split(self.chunk_rows, dim=1)
        scores = [self.network.forward(self.features(chunk), Mode())[0] for chunk in chunks]
        return (torch.cat(scores, dim=-1) if len(scores) > 1 else scores[0]).to(self.dtype)

    def forward(self, rows: Tensor) -> Tensor:
        return self.scores(rows)


class Stack(Predictor):
    """Every tensor in the state_dict has a leading run axis, so a slice of it is those runs' whole state."""

    loss_sum: Tensor

    def __init__(self, optimizer: Optimizer, by_hand: bool = True, **parts: Any) -> None:
        super().__init__(**parts)
        self.optimizer, self.by_hand = optimizer, by_hand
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
