"""A stack of runs: from rows to scores, and the training step of forward, loss, backward and update."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chainrule.nn import Grads, Mode, Network, noise
from chainrule.nn.losses import Loss, OwnLoss
from chainrule.nn.mixed import Member
from chainrule.nn.optimizers import Average, Optimizer
from chainrule.problem import Problem

# Evaluation takes rows in chunks whose widest layer has about this many values: on a CPU they stay in cache.
CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**27}


def as_columns(rows: Tensor) -> Tensor:
    """(S, B, ...) → (S, ..., B)"""
    return rows.movedim(1, -1)


def neighbours(values: Sequence[Hashable]) -> int:
    """The most runs that can share one input, if equally many are to and all of them have the same value."""
    return math.gcd(len(values), *(run for run in range(1, len(values)) if values[run] != values[run - 1]))


class Predictor(nn.Module):
    """A network with its loss, which says what the scores mean."""

    pixel_scale: Tensor
    pixel_shift: Tensor
    streams: Tensor

    def __init__(
        self,
        network: Network,
        members: Sequence[Member],
        loss: Loss,
        problems: Sequence[Problem],
        seeds: Sequence[int],
        sources: Sequence[int],
        dtype: torch.dtype,
        bfloat16: bool = False,
    ) -> None:
        """Each run has a problem, a seed and the number of its data set. With `bfloat16` the layers compute
        in that type, and the weights stay in `dtype`."""
        super().__init__()
        self.network, self.members, self.loss = network, members, loss
        self.problems, self.sources = problems, list(sources)
        self.problem = max(problems, key=lambda problem: problem.input_shape)  # the others' rows are padded
        self.padded_shape = self.problem.input_shape  # of the rows: more, once the widest runs have left
        self.runs, self.in_bfloat16 = len(seeds), bfloat16
        for name in ("pixel_scale", "pixel_shift"):
            values = torch.tensor([getattr(problem, name) for problem in problems], dtype=dtype)
            self.register_buffer(name, values, persistent=False)
        # Neighbours with one seed and one data set share a stream of batches and noise.
        shared = neighbours(list(zip(seeds, sources, strict=True)))
        self.register_buffer("streams", noise.seed_keys(seeds[::shared]), persistent=False)
        values_of = (math.prod(layer.shape) + layer.workspace for layer in network.learning)
        self._row_values = self.runs * max(values_of, default=1) + math.prod(self.problem.input_shape)

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights, the loss and the metrics."""
        return self.pixel_scale.dtype

    @property
    def chunk_rows(self) -> int:
        return max(32, CHUNK_VALUES.get(self.streams.device.type, 2**21) // self._row_values // 16 * 16)

    def state(self) -> dict[str, Tensor]:
        """Under the names that `Member.views` takes."""
        return {f"network/{name}": tensor for name, tensor in self.network.state_dict(keep_vars=True).items()}

    def _own_weights(self, member: Member) -> dict[str, Tensor]:
        return {key.partition("/")[2]: view for key, view in member.views(Predictor.state(self)).items()}

    def load_runs(self, weights: Sequence[Mapping[str, Tensor]]) -> None:
        """Each run's tensors, in its own names and shapes."""
        for member in self.members:
            for name, view in self._own_weights(member).items():
                view[member.rows] = torch.stack([weights[row][name] for row in member.rows]).to(view)

    def run_weights(self) -> list[dict[str, Tensor]]:
        """What `load_runs` takes, on the CPU. They are copies, since saving a view saves the whole stack."""
        weights: list[dict[str, Tensor]] = [{} for _ in range(self.runs)]
        for member in self.members:
            for name, view in self._own_weights(member).items():
                for row, tensor in zip(member.rows, view[member.rows].cpu(), strict=True):
                    weights[row][name] = tensor.clone()
        return weights

    def for_runs(self, by_source: Tensor) -> Tensor:
        """(data sets, ...) → (S, ...): for each group of neighbours, the part of their own data set."""
        sources = self.sources[:: neighbours(self.sources)]
        return by_source if sources == list(range(len(by_source))) else by_source[sources]

    def features(self, rows: Tensor) -> Tensor:
        """(S, B, *shape) prepared rows, or the bytes of images → the network's input, (S, *shape, B)."""
        if rows.shape[2:] == self.padded_shape != self.problem.input_shape:
            rows = rows[..., : self.problem.input_shape[-1]]
        if rows.dtype == torch.uint8 and self.problem.pixel_scale:
            groups = slice(None, None, self.runs // len(rows))
            shift, scale = (
                part[groups, None, :, None, None] for part in (self.pixel_shift, self.pixel_scale)
            )
            rows = torch.addcmul(shift, rows.to(self.dtype), scale)
        return as_columns(rows.to(torch.bfloat16 if self.in_bfloat16 else self.dtype))

    def _evaluate(self, x: Tensor) -> Tensor:
        return self.network.forward(x, Mode())[0]

    @torch.no_grad()
    def forward(self, rows: Tensor) -> Tensor:
        """(S, B, *shape) rows → (R, outputs, B) scores"""
        scores = [self._evaluate(self.features(chunk)) for chunk in rows.split(self.chunk_rows, dim=1)]
        return (torch.cat(scores, dim=-1) if len(scores) > 1 else scores[0]).to(self.dtype)

    def scores(self, rows: Tensor) -> Tensor:
        """For (B, *shape) rows that all runs share."""
        return self.forward(rows[None])


class Stack(Predictor):
    """Every tensor of the state has a leading run axis, so a run's slices of them are its whole state."""

    loss_sum: Tensor

    def __init__(
        self, optimizer: Optimizer, average: Average | None = None, by_hand: bool = True, **parts: Any
    ) -> None:
        """With an `average` of the weights, that is what gives the scores."""
        super().__init__(**parts)
        self.optimizer, self.average, self.by_hand = optimizer, average, by_hand
        self.register_buffer("loss_sum", torch.zeros(self.runs, dtype=torch.float64))

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self.network.named_parameters())

    @property
    def has_own_code(self) -> bool:
        """Whether a step calls a user's layer, module or loss."""
        return isinstance(self.loss, OwnLoss) or any(each.is_foreign for each in self.network.walk().values())

    @property
    def scoring_weights(self) -> dict[str, Tensor]:
        return self.average.weights.tensors() if self.average else self.network.state_dict(keep_vars=True)

    def state(self) -> dict[str, Tensor]:
        state = super().state() | self.optimizer.state() | {"loss_sum": self.loss_sum}
        if self.average:
            state |= {f"average/{name}": tensor for name, tensor in self.scoring_weights.items()}
            state["average_mass"] = self.average.mass
        return state

    def _evaluate(self, x: Tensor) -> Tensor:
        if self.average:
            return torch.func.functional_call(self.network, self.scoring_weights, (x, Mode()))[0]
        return super()._evaluate(x)

    def manual_gradients(
        self, x: Tensor, target: Tensor, mode: Mode, weights: Tensor | None = None
    ) -> tuple[Tensor, Grads]:
        """Each row's loss (R, B), and the gradients of each run's mean loss. `weights` are the rows'."""
        scores, tape = self.network.forward(x, mode)
        losses, dscores = self.loss.values_and_gradient(scores.to(self.dtype), target, weights, mode.training)
        _, grads = self.network.backward((dscores / _rows(x, mode)).to(x.dtype), tape, need_dx=False)
        return losses, {name: grad.to(self.dtype) for name, grad in grads.items()}

    @torch.enable_grad()
    def autograd_gradients(
        self, x: Tensor, target: Tensor, mode: Mode, weights: Tensor | None = None
    ) -> tuple[Tensor, Grads]:
        """The same, with autograd in place of every backward."""
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        scores, _ = torch.func.functional_call(self.network, leaves, (x, mode))
        losses = self.loss.values(scores.to(self.dtype), target, weights, mode.training)
        # No run's loss depends on another's weights, so the gradient of their sum is each one's own.
        total = losses.sum() / _rows(x, mode)
        grads = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True) if leaves else ()
        return losses.detach(), dict(zip(leaves, grads, strict=True))

    def gradients(
        self, rows: Tensor, targets: Tensor, mode: Mode, weights: Tensor | None = None
    ) -> tuple[Tensor, Grads]:
        """For a batch of (S, B, ...) rows, targets and weights."""
        differentiate = self.manual_gradients if self.by_hand else self.autograd_gradients
        return differentiate(self.features(rows), as_columns(targets), mode, weights)

    def step(self, rows: Tensor, targets: Tensor, mode: Mode, weights: Tensor | None = None) -> None:
        losses, grads = self.gradients(rows, targets, mode, weights)
        self.optimizer.step(self.weights, {name: mode.total(grad) for name, grad in grads.items()})
        if self.average:
            self.average.update(self.network)
        self.loss_sum.add_(mode.total(losses.sum(1)))


def _rows(x: Tensor, mode: Mode) -> int:
    return mode.rows or x.shape[-1]
