"""Scoring every run of a stack: one torchmetrics Metric for ours, and a copy of the user's for each run."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from chainrule.config.classes import find_class
from chainrule.data import Dataset
from chainrule.engine import scoring
from chainrule.engine.stack import as_columns
from chainrule.errors import UserError, describe
from chainrule.nn.layer import widen
from chainrule.nn.losses import Loss
from chainrule.problem import Problem, has_two_classes


class RunMetrics(Metric):
    """`compute` gives each of the task's metrics as an (R,) tensor."""

    full_state_update = False
    sums: Tensor
    ranked: list[Tensor]  # for two classes, (rows, 3, R): each row's margin, class and weight

    def __init__(self, problems: Sequence[Problem], **options: Any) -> None:
        super().__init__(compute_with_cache=False, **options)
        self.problems, self.problem = problems, problems[0]
        zeros = torch.zeros(len(problems), scoring.tally_width(self.problem), dtype=torch.float64)
        self.add_state("sums", zeros, dist_reduce_fx="sum")
        if has_two_classes(self.problem):
            self.add_state("ranked", [], dist_reduce_fx="cat")

    def update(
        self, losses: Tensor, decided: Tensor, target: Tensor, scores: Tensor, weights: Tensor | None = None
    ) -> None:
        if has_two_classes(self.problem):
            margins = scoring.margins(scores)
            parts = margins, target, torch.ones_like(target) if weights is None else weights
            stacked = torch.stack([widen(part, len(scores)).to(margins) for part in parts])
            self.ranked.append(stacked.movedim(-1, 0))
        if self.problem.task == "regression":
            decided, target = (scoring.in_own_units(self.problems, part) for part in (decided, target))
        self.sums += scoring.tally(self.problem, losses, decided, target, weights)

    def compute(self) -> dict[str, Tensor]:
        values = scoring.metrics(self.problem, self.sums)
        if has_two_classes(self.problem):
            margins, classes, weights = dim_zero_cat(self.ranked).movedim(0, -1).contiguous()
            values |= scoring.ranking_metrics(margins, classes > 0, weights)
        return values


class Scorer(nn.Module):
    """Takes a pass over some rows, and gives all metrics for it."""

    def __init__(self, problems: Sequence[Problem], own: dict[str, dict[str, Any]]) -> None:
        """`own` has the user's metrics, each as its `_target_` and its options."""
        super().__init__()
        self.ours, self.names = RunMetrics(problems), list(own)
        self.own = nn.ModuleList(nn.ModuleList(_made(*each) for _ in problems) for each in own.items())

    def update(self, loss: Loss, scores: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
        self.ours.update(loss.values(scores, target, weights), loss.decide(scores), target, scores, weights)
        if self.names:
            self._update_own(loss, scores, widen(target, len(scores)), weights)

    def _update_own(self, loss: Loss, scores: Tensor, target: Tensor, weights: Tensor | None) -> None:
        """They get probabilities, or amounts in the user's units, with the rows first and no weights."""
        problem, problems = self.ours.problem, self.ours.problems
        if problem.task == "regression":
            shifts = [(0.0,) if each.log_target else each.target_mean or (0.0,) for each in problems]
            shift = scores.new_tensor(shifts, dtype=torch.float64).unsqueeze(-1)
            beliefs, target = (
                (scoring.in_own_units(problems, part) + shift).squeeze(1) for part in (scores, target)
            )
        else:
            beliefs, target = _beliefs(loss, scores), target.long()
        counts = None if weights is None else widen(weights, len(scores)) > 0  # padding has no weight
        by_run = zip(beliefs.movedim(-1, 1), target.movedim(-1, 1), strict=True)
        for run, (belief, truth) in enumerate(by_run):
            rows = slice(None) if counts is None else counts[run]
            for copies in self.own:
                metric: Any = copies[run]  # type: ignore[index]
                is_binary = has_two_classes(problem) and getattr(metric, "num_classes", None) != 2
                metric.update((belief[rows, 1] if is_binary else belief[rows]).contiguous(), truth[rows])

    def collect(self, split: str) -> dict[str, Tensor]:
        """The metrics under their tags, with a fresh start for the next pass."""
        values = {name: value.view(-1) for name, value in self.ours.compute().items()}
        for name, copies in zip(self.names, self.own, strict=True):
            with warnings.catch_warnings(action="ignore"):  # of an undefined value, for every run and epoch
                own = torch.stack([metric.compute().reshape(()) for metric in copies])  # type: ignore[attr-defined]
            values[name] = own.double().where(values["loss"].isfinite(), torch.nan)
        for metric in self.modules():
            if isinstance(metric, Metric):
                metric.reset()
        return {f"{split}/{name}": value for name, value in values.items()}

    def directions(self) -> dict[str, bool]:
        """Whether more is better, for those of the user's metrics that say so."""
        known = {name: copies[0].higher_is_better for name, copies in zip(self.names, self.own, strict=True)}  # type: ignore[index]
        return {name: more for name, more in known.items() if more is not None}


def _beliefs(loss: Loss, scores: Tensor) -> Tensor:
    """Probabilities or, under a loss that has none, numbers from 0 to 1 that lead to the same decisions."""
    scores = scores.nan_to_num()  # a diverged run must not fail its stack
    if (probabilities := loss.probabilities(scores)) is not None:
        return probabilities.nan_to_num()
    if loss.task == "classification" and scores.shape[1] > 1:
        return scores.softmax(1)
    yes = (scores - loss.midpoint).sigmoid()
    return yes if loss.task == "multilabel" else torch.cat([1 - yes, yes], dim=1)


def _made(name: str, entry: dict[str, Any]) -> Metric:
    options = dict(entry)
    kind = find_class(str(options.pop("_target_", "")), Metric)  # type: ignore[type-abstract]
    try:
        return kind(**options)
    except Exception as error:
        raise UserError(f"metrics.{name} cannot be built. It raised {describe(error)}") from error


def baseline(dataset: Dataset) -> dict[str, float]:
    """The validation metrics of always guessing the training rows' majority, or their mean."""
    problem, train, val = dataset.problem, dataset.train, dataset.val
    if not len(val):
        return {}
    y, target = torch.from_numpy(train.y), as_columns(torch.from_numpy(val.y)[None])
    weights = torch.ones(len(y)) if train.weights is None else torch.from_numpy(train.weights)
    if problem.task == "classification":
        guess = y.bincount(weights).argmax()
    else:
        mean = (weights @ y / weights.sum()).unsqueeze(-1)
        guess = mean > 0.5 if problem.task == "multilabel" else mean
    metric, zeros = RunMetrics([problem], sync_on_compute=False), torch.zeros(1, 1, len(val))
    own = None if val.weights is None else torch.from_numpy(val.weights)[None]
    metric.update(zeros[0], guess.expand_as(target), target, zeros, own)
    return {f"val/{name}": float(value) for name, value in metric.compute().items() if name != "loss"}
