"""Metrics for every run at once. Most come from sums that add up over batches and ranks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from chainrule.nn.layer import widen
from chainrule.problem import Problem


def in_own_units(problems: Sequence[Problem], amounts: Tensor) -> Tensor:
    """(S, targets, B) prepared amounts → (R, targets, B) in the user's units, but for a shift."""

    def columns(values: list[tuple[float, ...]]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64).to(amounts.device, non_blocking=True).unsqueeze(-1)

    scale = columns([each.target_scale or (1.0,) for each in problems])
    amounts = widen(amounts, max(len(amounts), len(problems))) * scale
    if problems[0].log_target:
        return (amounts + columns([each.target_mean for each in problems])).exp()
    return amounts


def tally_width(problem: Problem) -> int:
    return 2 + problem.outputs * (4 if problem.task == "regression" else 3)


def tally(
    problem: Problem, losses: Tensor, decided: Tensor, target: Tensor, weights: Tensor | None = None
) -> Tensor:
    """(R, width) sums over a batch: its rows, its loss, then a few for each class, label or target.

    The (R, B) `losses` are weighted already. `target` and the rows' `weights` may have S rows.
    """
    target = widen(target, len(decided))
    weights = torch.ones_like(losses, dtype=torch.float64) if weights is None else weights.double()
    weights = widen(weights, len(decided))
    if problem.task == "classification":
        counted = [(target, weights * (decided == target)), (decided, weights), (target, weights)]
        sums = [_by_class(*pair, problem.outputs) for pair in counted]
    else:
        if problem.task == "multilabel":
            parts = [decided & (target > 0), decided, target > 0]
        else:
            y = target.double()
            error = decided - y
            parts = [error * error, error.abs(), y, y * y]
        sums = [(part * weights.unsqueeze(1)).sum(-1) for part in parts]
    return torch.cat([weights.sum(1, True), losses.sum(1, True, dtype=torch.float64), *sums], dim=1)


def _by_class(classes: Tensor, weights: Tensor, count: int) -> Tensor:
    return weights.new_zeros(len(weights), count).scatter_add_(1, classes, weights)


def metrics(problem: Problem, sums: Tensor) -> dict[str, Tensor]:
    """The metrics of `problem.METRICS`, each (R,). A run whose loss is not finite scores NaN in all."""
    rows, loss = sums[:, 0], sums[:, 1] / sums[:, 0]
    parts = sums[:, 2:].split(problem.outputs, dim=1)
    if problem.task == "regression":
        squared, absolute, y, y_squared = (part / rows.unsqueeze(1) for part in parts)
        variance = y_squared - y * y
        scores = {
            "rmse": squared.sqrt().mean(1),
            "mae": absolute.mean(1),
            "r2": torch.where(variance > 1e-12 * y_squared, 1 - squared / variance, 0).mean(1),
        }
    else:
        right, predicted, actual = parts
        seen = predicted + actual
        if problem.task == "classification":
            f1 = (2 * right / seen).nan_to_num(0)
            scores = {"acc": right.sum(1) / rows, "f1_macro": f1.sum(1) / (seen > 0).sum(1)}
        else:
            scores = {
                "f1_micro": (2 * right.sum(1) / seen.sum(1)).nan_to_num(0),
                "hamming": (seen - 2 * right).sum(1) / (rows * problem.outputs),
            }
    return {"loss": loss} | {name: score.where(loss.isfinite(), torch.nan) for name, score in scores.items()}


def margins(scores: Tensor) -> Tensor:
    """(R, 1 or 2, B) scores of two classes → (R, B), higher for the second. No probability saturates."""
    return scores[:, -1] - scores[:, 0] if scores.shape[1] == 2 else scores[:, 0]


def ranking_metrics(margins: Tensor, positive: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """ROC AUC and average precision, from (R, rows) each. They are NaN unless both classes occur.

    A threshold passes the rows from the highest margin down, and rows that tie pass together. With the
    weights t and f of the true and false positives so far, AUC = Σ Δf (t − Δt / 2) and AP = Σ Δt t / (t + f),
    each over its total.
    """
    margins, order = margins.sort(dim=1, descending=True)
    weights, positive = weights.double().gather(1, order), positive.gather(1, order)
    t, f = (weights * positive).cumsum(1), (weights * ~positive).cumsum(1)
    passes = F.pad(margins[:, 1:] != margins[:, :-1], (0, 1), value=True)
    dt, df = ((total * passes).cummax(1).values.diff(dim=1, prepend=total[:, :1] * 0) for total in (t, f))
    is_defined = (t[:, -1] * f[:, -1] > 0) & ~margins[:, 0].isnan()  # NaN sorts first
    scores = {
        "auc": (df * (t - dt / 2)).sum(1) / (t[:, -1] * f[:, -1]),
        "ap": (dt * t / (t + f)).nansum(1) / t[:, -1],
    }
    return {name: score.where(is_defined, torch.nan) for name, score in scores.items()}
