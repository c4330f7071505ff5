"""Behind a model's scores: each class or target, the worst mistakes, and the columns that it leans on."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl
import torch

from chainrule.data.preprocessor import blocks
from chainrule.data.tables.encoding import TableFeatures
from chainrule.data.targets import Targets
from chainrule.engine import scoring
from chainrule.errors import UserError
from chainrule.inference.labelled import Labelled
from chainrule.inference.outcomes import Outcomes
from chainrule.inference.predict import answer_columns
from chainrule.inference.threshold import Threshold
from chainrule.model import Model, Predictions
from chainrule.problem import higher_is_better
from chainrule.report import evenly_spaced
from chainrule.runs.files import escape_formula

SHUFFLES = 5
SHUFFLED_ROWS = 10_000


def output_names(targets: Targets) -> list[str]:
    return targets.labels[0] if targets.task == "classification" else targets.names


def one_against_rest(
    outcomes: Outcomes, predictions: Predictions, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(outputs, rows) each: how strongly a row is taken for that class or label, and whether it is one."""
    target = outcomes.target[0].numpy()
    positive = target == outputs[:, None] if target.ndim == 1 else target[outputs] > 0
    if (margins := outcomes.margins) is not None:
        return (2 * outputs[:, None] - 1) * margins.numpy(), positive
    strengths = outcomes.scores[0].numpy() if predictions.probabilities is None else predictions.beliefs.T
    return strengths[outputs], positive


def by_output(outcomes: Outcomes, predictions: Predictions, targets: Targets) -> pl.DataFrame:
    """A row for each class, label or target."""
    names = list(map(escape_formula, output_names(targets)))
    weights = outcomes.weights.double()
    sums = outcomes.tally(weights)[0]
    parts = sums[2:].view(-1, targets.outputs)
    if targets.task == "regression":  # each target is scored as if it were a run of its own
        alone = torch.cat([sums[:2].expand(targets.outputs, 2), parts.T], dim=1)
        values = scoring.metrics(replace(outcomes.problem, outputs=1), alone)
        return pl.DataFrame(
            {"target": names} | {name: values[name].numpy() for name in ("rmse", "mae", "r2")}
        )

    right, predicted, actual = parts
    shares = {
        "precision": right / predicted,
        "recall": right / actual,
        "f1": 2 * right / (predicted + actual),
    }
    rows, ranked = [], []
    for block in blocks(targets.outputs, weights.shape):
        strengths, positive = map(
            torch.from_numpy, one_against_rest(outcomes, predictions, np.arange(targets.outputs)[block])
        )
        rows += positive.sum(1).tolist()
        ranked.append(scoring.ranking_metrics(strengths, positive, weights.expand_as(positive)))
    shares |= {name: torch.cat([each[name] for each in ranked]) for name in ranked[0]}
    heading = "class" if targets.task == "classification" else "label"
    table = pl.DataFrame(
        {heading: names, "rows": rows} | {name: each.numpy() for name, each in shares.items()}
    )
    return table.fill_nan(None)


def worst_mistakes(
    rows: Labelled, predictions: Predictions, targets: Targets, most: int
) -> tuple[np.ndarray, pl.DataFrame]:
    """Their indices and a table: the surest of the wrong answers first, or the largest errors."""
    truth, beliefs = rows.truth, predictions.beliefs
    is_wrong = (predictions.decisions != truth).reshape(len(truth), -1).any(1)
    if targets.task == "classification":
        size = -beliefs[np.arange(len(truth)), truth]
        detail = {} if predictions.probabilities is None else {"p_actual": -size}
    else:  # several amounts count by their own spreads
        spread = truth.std(0) if targets.task == "regression" else np.ones(1)
        size = (np.abs(beliefs - truth) / np.where(spread > 0, spread, 1)).sum(1)
        detail = {"residual": (truth - beliefs)[:, 0]} if targets.outputs == 1 else {}
    worst = np.flatnonzero(is_wrong)[np.argsort(-size[is_wrong], kind="stable")[:most]]
    names = rows.names[worst].tolist()
    columns = [
        pl.Series(rows.place, list(map(escape_formula, names)) if rows.place == "file" else names),
        *answer_columns("actual", truth[worst], targets),
        *answer_columns("prediction", predictions.decisions[worst], targets),
        *(pl.Series(name, values[worst]) for name, values in detail.items()),
    ]
    return worst, pl.DataFrame(columns)


def raw_columns(model: Model) -> dict[str, list[tuple[int, slice]]]:
    """For each raw column, its features under each of the model's preparations."""
    spans = defaultdict(list)
    for place, features in enumerate(model.features):
        if features.kind != "table" and len(features.shape) > 1:
            raise UserError(
                "--importance is for columns, and this model takes images or sequences. Leave it out."
            )
        if isinstance(features, TableFeatures):
            widths = {column.name: len(column.feature_names()) for column in features.columns}
        else:
            widths = {f"x{index}": 1 for index in range(features.shape[0])}
        for (name, width), end in zip(widths.items(), np.cumsum(list(widths.values())), strict=True):
            spans[name].append((place, slice(end - width, end)))
    return spans


def importance(rule: Threshold, rows: Labelled, metric: str) -> pl.DataFrame:
    """How much worse `metric` gets when a raw column is shuffled, and with it all its features."""
    model, generator = rule.model, np.random.default_rng(0)
    some = evenly_spaced(len(rows.truth), SHUFFLED_ROWS)
    prepared, weights = [x[some] for x in rows.prepared], None if rows.weights is None else rows.weights[some]

    def score() -> float:
        predictions = rule.apply(model.predict_prepared(*prepared))
        return Outcomes.of(model, predictions, rows.truth[some], weights).values()[metric]

    def arrange(spans: list[tuple[int, slice]], order: np.ndarray) -> None:
        for place, span in spans:
            prepared[place][:, span] = rows.prepared[place][order, span]

    whole, sign, found = score(), 1 if higher_is_better(metric) else -1, []
    for name, spans in raw_columns(model).items():
        losses = []
        for _ in range(SHUFFLES):
            arrange(spans, generator.permutation(some))
            losses.append(sign * (whole - score()))
        arrange(spans, some)
        found.append((escape_formula(name), np.mean(losses), np.std(losses, ddof=1)))
    table = pl.DataFrame(found, ["column", f"{metric}_worse_by", "std"], orient="row")
    return table.sort(f"{metric}_worse_by", descending=True, maintain_order=True)
