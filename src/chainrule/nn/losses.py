"""Losses, each with its gradient, and what a network's scores mean under each."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.nn.layer import Saved, widen
from chainrule.problem import Problem


class Loss(nn.Module):
    """Scores are (R, outputs, B). Targets are (S, B) classes, or else (S, outputs, B).

    A loss sums over a row's outputs. Two classes may share a single output, which means the second class.
    """

    class_weights: Tensor | None

    def __init__(self, problem: Problem, *, balanced: bool = False, midpoint: float = 0.0) -> None:
        super().__init__()
        self.task = problem.task
        self.midpoint = midpoint  # a yes-or-no output above this means yes
        weights = None
        if balanced:  # every class weighs the same in all, and the mean row weighs 1
            counts = torch.tensor(problem.class_counts, dtype=torch.float64)
            weights = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
        self.register_buffer("class_weights", weights, persistent=False)

    def forward(self, f: Tensor, y: Tensor) -> tuple[Tensor, Saved]:
        """Each row's loss C, (R, B), for targets y of the same shape as the scores f."""
        raise NotImplementedError

    def backward(self, saved: Saved) -> Tensor:
        """∂C/∂f"""
        raise NotImplementedError

    def probabilities(self, scores: Tensor) -> Tensor | None:
        """(R, classes or labels, B), or None where the scores are no probabilities."""
        return None

    def _dense(self, scores: Tensor, target: Tensor) -> Tensor:
        if self.task == "classification":
            target = target.unsqueeze(1)
            if scores.shape[1] > 1:
                target = target == torch.arange(scores.shape[1], device=target.device).unsqueeze(1)
        return widen(target.to(scores.dtype), len(scores))

    def _weighted(self, rows: Tensor, target: Tensor) -> Tensor:
        """`rows` is (R, ..., B)."""
        if self.class_weights is None:
            return rows
        weights = widen(self.class_weights[target].to(rows.dtype), len(rows))
        return rows * (weights if rows.ndim == 2 else weights.unsqueeze(1))

    def values(self, scores: Tensor, target: Tensor) -> Tensor:
        return self._weighted(self.forward(scores, self._dense(scores, target))[0], target)

    def values_and_gradient(self, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        values, saved = self.forward(scores, self._dense(scores, target))
        return self._weighted(values, target), self._weighted(self.backward(saved), target)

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
        return -F.logsigmoid((2 * y - 1) * f).sum(1), (f, y)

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


LOSSES: dict[str, type[Loss]] = {
    "quadratic": Quadratic,
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "hinge": Hinge,
    "perceptron": Perceptron,
}
