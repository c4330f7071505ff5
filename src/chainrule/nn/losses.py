"""Losses, each with its gradient, and what a network's scores mean under each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.nn.layer import Saved, widen
from chainrule.problem import Task


def _each_run(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).view(-1, 1, 1)


class Loss(nn.Module):
    """Scores are (R, outputs, B). Targets are (S, B) classes, or else (S, outputs, B).

    A loss sums over a row's outputs. Two classes may share a single output, which means the second class.
    """

    class_weights: Tensor | None
    smoothing: Tensor | None

    def __init__(
        self,
        task: Task,
        *,
        balance: Sequence[Sequence[int]] = (),
        smoothing: Sequence[float] = (),
        midpoint: float = 0.0,
    ) -> None:
        """For each run: the rows of each class, to `balance` them, and the share of a label to spread."""
        super().__init__()
        self.task = task
        self.midpoint = midpoint  # a yes-or-no output above this means yes
        weights = None
        if balance:  # every class weighs the same in all, and the mean row weighs 1
            counts = torch.tensor(balance, dtype=torch.float64)
            weights = counts.sum(1, keepdim=True) / ((counts > 0).sum(1, keepdim=True) * counts.clamp(min=1))
        self.register_buffer("class_weights", weights, persistent=False)
        self.register_buffer("smoothing", _each_run(smoothing) if any(smoothing) else None, persistent=False)

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        """Each row's loss C, (R, B), for targets y of the same shape as the scores f."""
        raise NotImplementedError

    def backward(self, saved: Saved) -> Tensor:
        """∂C/∂f"""
        raise NotImplementedError

    def probabilities(self, scores: Tensor) -> Tensor | None:
        """(R, classes or labels, B), or None where the scores are no probabilities."""
        return None

    def _dense(self, scores: Tensor, target: Tensor, smooth: bool) -> Tensor:
        outputs = scores.shape[1]
        one_hot = self.task == "classification" and outputs > 1
        if self.task == "classification":
            target = target.unsqueeze(1)
        if one_hot:
            target = target == torch.arange(outputs, device=target.device).unsqueeze(1)
        y = widen(target.to(scores.dtype), len(scores))
        if smooth and self.smoothing is not None:
            return y + self.smoothing.to(y.dtype) * (1 / (outputs if one_hot else 2) - y)
        return y

    def _weights(self, scores: Tensor, target: Tensor, weights: Tensor | None) -> Tensor | None:
        """(R, B), or None where every row weighs 1."""
        weights = None if weights is None else widen(weights.to(scores.dtype), len(scores))
        if self.class_weights is None:
            return weights
        of_class = self.class_weights.to(scores.dtype).gather(1, widen(target, len(scores)))
        return of_class if weights is None else of_class * weights

    def values(
        self, scores: Tensor, target: Tensor, weights: Tensor | None = None, smooth: bool = False
    ) -> Tensor:
        """Each row's loss, times its (S, B) weight. Only training smooths, so validation losses compare."""
        values, _ = self.forward(scores, self._dense(scores, target, smooth))
        weights = self._weights(scores, target, weights)
        return values if weights is None else values * weights

    def values_and_gradient(
        self, scores: Tensor, target: Tensor, weights: Tensor | None = None, smooth: bool = False
    ) -> tuple[Tensor, Tensor]:
        values, saved = self.forward(scores, self._dense(scores, target, smooth))
        if (weights := self._weights(scores, target, weights)) is None:
            return values, self.backward(saved)
        return values * weights, self.backward(saved) * weights.unsqueeze(1)

    def decide(self, scores: Tensor) -> Tensor:
        """Classes (R, B), labels (R, labels, B), or for regression the scores."""
        if self.task == "regression":
            return scores
        if self.task == "multilabel":
            return scores > self.midpoint
        return scores.max(1).indices if scores.shape[1] > 1 else (scores[:, 0] > self.midpoint).long()


class Quadratic(Loss):
    """C = ½ ‖f − y‖², so ∂C/∂f = f − y."""

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        error = f - y
        return (error * error).sum(1) / 2, error

    def backward(self, saved: Saved) -> Tensor:
        return saved


class Huber(Loss):
    """Quadratic up to an error e = f − y of δ and linear beyond: ∂C/∂f is e held to ±δ, and C = s (e − s / 2)
    for that slope s."""

    delta: Tensor

    def __init__(self, task: Task, deltas: Sequence[float] = (1.0,), **options: Any) -> None:
        super().__init__(task, **options)
        self.register_buffer("delta", _each_run(deltas), persistent=False)

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        error, delta = f - y, self.delta.to(f.dtype)
        slope = error.clamp(-delta, delta)
        return (slope * (error - slope / 2)).sum(1), slope

    def backward(self, saved: Saved) -> Tensor:
        return saved


class CrossEntropy(Loss):
    """C = −Σ y ln p with p = softmax(f), so ∂C/∂f = p − y."""

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        log_p = F.log_softmax(f, dim=1)
        return -(y * log_p).sum(1), (log_p, y)

    def backward(self, saved: Saved) -> Tensor:
        log_p, y = saved
        return log_p.exp() - y

    def probabilities(self, scores: Tensor) -> Tensor | None:
        return scores.softmax(1)


class BinaryCrossEntropy(Loss):
    """C = −Σ y ln σ(f) + (1 − y) ln σ(−f), so ∂C/∂f = σ(f) − y. ln σ is taken whole, and cannot overflow."""

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        return -(y * F.logsigmoid(f) + (1 - y) * F.logsigmoid(-f)).sum(1), (f, y)

    def backward(self, saved: Saved) -> Tensor:
        f, y = saved
        return f.sigmoid() - y

    def probabilities(self, scores: Tensor) -> Tensor | None:
        if self.task == "multilabel":
            return scores.sigmoid()
        if scores.shape[1] == 1:
            scores = torch.cat([-scores, scores], dim=1)
        return F.logsigmoid(scores).softmax(1)  # one against the rest, scaled to sum to 1


class Hinge(Loss):
    """Yes or no, with t = ±1: C = Σ max(0, 1 − t f). Several classes: C = Σ max(0, 1 + fⱼ − f_y) over j ≠ y.

    Each margin that is not met pushes its scores apart with slope 1.
    """

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        if self._yes_or_no(f):
            shortfall = (1 - (2 * y - 1) * f).relu()
        else:
            shortfall = (1 + f - (y * f).sum(1, keepdim=True)).relu() * (1 - y)
        return shortfall.sum(1), (shortfall, y)

    def backward(self, saved: Saved) -> Tensor:
        shortfall, y = saved
        unmet = shortfall.sign()
        return (1 - 2 * y) * unmet if self._yes_or_no(y) else unmet - y * unmet.sum(1, keepdim=True)

    def _yes_or_no(self, scores: Tensor) -> bool:
        return self.task == "multilabel" or scores.shape[1] == 1


class Perceptron(Loss):
    """C = Σ (ŷ − y) f, with ŷ = 1 where f > 0. Descent on it is Rosenblatt's rule, w ← w + γ (y − ŷ) x."""

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        error = (f > 0).to(f.dtype) - y
        return (error * f).sum(1), error

    def backward(self, saved: Saved) -> Tensor:
        return saved


class OwnLoss(Loss):
    """A user's function from (B, outputs) scores and (B,) classes or (B, outputs) targets to (B,) losses.

    vmap calls it for each run apart, and autograd gives its gradient. Its scores are taken to be logits.
    """

    def __init__(self, task: Task, function: Callable[[Tensor, Tensor], Tensor], **options: Any) -> None:
        super().__init__(task, **options)
        self.function = function

    def _dense(self, scores: Tensor, target: Tensor, smooth: bool) -> Tensor:
        target = widen(target, len(scores))
        return target if self.task == "classification" else target.to(scores.dtype).mT

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        with torch.enable_grad():
            scores = f if f.requires_grad else f.detach().requires_grad_()
            values = torch.vmap(self.function)(scores.mT, y)
        return (values if f.requires_grad else values.detach()), (values, scores)

    def backward(self, saved: Saved) -> Tensor:
        values, scores = saved
        return torch.autograd.grad(values, scores, torch.ones_like(values))[0]

    def probabilities(self, scores: Tensor) -> Tensor | None:
        if self.task == "regression":
            return None
        return scores.sigmoid() if self.task == "multilabel" else scores.softmax(1)


LOSSES: dict[str, type[Loss]] = {
    "quadratic": Quadratic,
    "huber": Huber,
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "hinge": Hinge,
    "perceptron": Perceptron,
}
