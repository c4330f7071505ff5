"""Answers beside the truth, scored by the code that scores training, with bootstrap intervals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from chainrule.data.preprocessor import blocks
from chainrule.data.targets import Targets
from chainrule.engine import scoring
from chainrule.model import Model, Predictions
from chainrule.model.members import decide, logits_of
from chainrule.nn.losses import BinaryCrossEntropy, CrossEntropy, Loss, Quadratic
from chainrule.problem import Problem

OwnMetrics = dict[str, dict[str, Any]]  # as in `Config.metrics`

CONFIDENCE = 0.95
FEWEST_RESAMPLES, MOST_RESAMPLES = 200, 1000
_RESAMPLED_ROWS = 10**7  # in all, as far as those limits allow
_OF_A_MEAN = {"classification": CrossEntropy, "multilabel": BinaryCrossEntropy, "regression": Quadratic}


def _columns(rows: np.ndarray) -> Tensor:
    """(R, B, ...) → (R, ..., B)"""
    return torch.from_numpy(np.require(rows, requirements="W")).movedim(1, -1)


@dataclass(frozen=True)
class Outcomes:
    """R sets of answers for B rows. A tensor has the sets first, or 1 for all, and the rows last."""

    problem: Problem
    loss: Loss
    scores: Tensor
    learned: Tensor  # the targets, as a network learns them
    decided: Tensor  # amounts are in own units, less their mean, so that their squares stay exact
    target: Tensor
    weights: Tensor

    @classmethod
    def of_beliefs(
        cls, beliefs: np.ndarray, truth: np.ndarray, weights: np.ndarray | None, targets: Targets
    ) -> Self:
        """From (R, B, outputs). A mean of runs has its task's plain loss, whatever they trained with."""
        with np.errstate(invalid="ignore", divide="ignore"):  # an amount without a logarithm has no loss
            learned = targets.from_own_units(truth)
        shift = truth.mean(0) if targets.task == "regression" else 0
        decided = decide(beliefs, targets)
        return cls(
            Problem(targets.task, (), targets.outputs),
            _OF_A_MEAN[targets.task](targets.task),
            logits_of(torch.from_numpy(beliefs), targets).mT,
            _columns(learned[None]),
            _columns(decided - shift if targets.task == "regression" else decided),
            _columns((truth - shift)[None]),
            torch.ones(1, len(truth)) if weights is None else _columns(weights[None]),
        )

    @classmethod
    def of(
        cls, model: Model, predictions: Predictions, truth: np.ndarray, weights: np.ndarray | None
    ) -> Self:
        outcomes = cls.of_beliefs(predictions.beliefs[None], truth, weights, model.targets)
        if model.targets.task != "regression":  # a threshold may have decided
            outcomes = replace(outcomes, decided=_columns(predictions.decisions[None]))
        if predictions.scores is None:
            return outcomes
        return replace(outcomes, loss=model.predictor.loss, scores=_columns(predictions.scores[None]))

    @property
    def margins(self) -> Tensor | None:
        """(R, B), where there are two classes."""
        is_binary = (self.problem.task, self.problem.outputs) == ("classification", 2)
        return scoring.margins(self.scores) if is_binary else None

    @cached_property
    def losses(self) -> Tensor | None:
        """(R, B), or None where an amount has no logarithm to be learned."""
        return self.loss.values(self.scores, self.learned) if self.learned.isfinite().all() else None

    def tally(self, weights: Tensor) -> Tensor:
        sets = max(len(self.scores), len(weights))
        losses = weights * (0 if self.losses is None else self.losses)
        parts = (losses, self.decided, self.target, weights)
        return scoring.tally(self.problem, *(part.expand(sets, *part.shape[1:]) for part in parts))

    def metrics(self, counts: Tensor | None = None) -> dict[str, Tensor]:
        """Each as (R,). With (R, B) `counts`, one set of answers is scored on R resamples of the rows."""
        weights = self.weights.double() * (1 if counts is None else counts)
        values = scoring.metrics(self.problem, self.tally(weights))
        if (margins := self.margins) is not None:
            values |= scoring.ranking_metrics(*torch.broadcast_tensors(margins, self.target > 0, weights))
        return {name: value for name, value in values.items() if name != "loss" or self.losses is not None}

    def values(self) -> dict[str, float]:
        """Of the first set of answers."""
        return {name: float(value[0]) for name, value in self.metrics().items()}

    def resamples(self, groups: np.ndarray | None = None, most: int = MOST_RESAMPLES) -> Iterator[Tensor]:
        """(R, B) counts, a few resamples at a time. Rows of one group are drawn together."""
        rows, generator = self.weights.shape[1], np.random.default_rng(0)
        groups = np.arange(rows) if groups is None else groups
        units, total = groups.max() + 1, min(most, max(FEWEST_RESAMPLES, _RESAMPLED_ROWS // rows))
        for block in blocks(total, (self.decided.numel() + self.problem.outputs,)):
            draws = generator.integers(0, units, (len(range(total)[block]), units))
            yield torch.from_numpy(np.stack([np.bincount(draw, minlength=units)[groups] for draw in draws]))

    def own_metrics(
        self, problem: Problem, own: OwnMetrics, counts: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The user's torchmetrics, as `metrics` gives ours. `problem` has the targets' scale."""
        from chainrule.training.metrics import Scorer

        scorer, found = Scorer([problem] * len(self.scores), own), []
        for rows in [slice(None)] if counts is None else map(torch.repeat_interleave, counts):
            scorer.update(self.loss, self.scores[..., rows], self.learned[..., rows], self.weights[..., rows])
            found.append(scorer.collect("own"))
        return {name: torch.cat([each[f"own/{name}"] for each in found]) for name in own}


def intervals(
    score: Callable[[Tensor], dict[str, Tensor]], resamples: Iterator[Tensor]
) -> dict[str, tuple[float, float]]:
    found = list(map(score, resamples))
    return {name: _percentiles(torch.cat([each[name] for each in found])) for name in found[0]}


def _percentiles(values: Tensor) -> tuple[float, float]:
    """Resamples on which a metric is undefined, as AUC is on one class, do not count."""
    tail = (1 - CONFIDENCE) / 2
    low, high = values.double().nanquantile(torch.tensor([tail, 1 - tail], dtype=torch.float64)).tolist()
    return low, high
