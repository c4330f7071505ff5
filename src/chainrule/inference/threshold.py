"""`--threshold`: the probability from which a row is given the second class, or a label."""

from dataclasses import dataclass, replace

import numpy as np

from chainrule.errors import UserError
from chainrule.inference.held_out import held_out, pooled, stored_datasets
from chainrule.inference.serving import Served
from chainrule.model import Model, Predictions
from chainrule.model.members import decide
from chainrule.phrases import listed


@dataclass(frozen=True)
class Threshold:
    model: Model
    values: np.ndarray | None = None  # one, or one for each label. None leaves the decisions as they are.
    lines: tuple[str, ...] = ()

    def apply(self, predictions: Predictions) -> Predictions:
        if self.values is None:
            return predictions
        return replace(predictions, decisions=decide(predictions.beliefs, self.model.targets, self.values))


def find_threshold(served: Served, asked: float | str | None) -> Threshold:
    """`asked` is a probability, or `f1` for the one with the best F1 on the validation rows."""
    model, targets = served.model, served.model.targets
    if asked is None:
        return Threshold(model)
    if targets.task == "regression" or (targets.task == "classification" and targets.outputs > 2):
        kind = "amounts" if targets.task == "regression" else f"{targets.outputs:,} classes"
        raise UserError(
            f"--threshold is for two classes or for labels, and this model has {kind}. Leave it out."
        )
    if not model.has_probabilities:
        raise UserError("--threshold needs probabilities, which only the cross-entropy losses give.")
    names = model.targets.labels[0][1:] if targets.task == "classification" else targets.names
    values, reason = _by_f1(served) if asked == "f1" else ([float(asked)] * len(names), "")
    rules = (f"{name} where p_{name} ≥ {value:.6g}" for name, value in zip(names, values, strict=True))
    return Threshold(model, np.array(values), (f"Threshold: {listed(rules, 4)}{reason}",))


def _by_f1(served: Served) -> tuple[list[float], str]:
    model = served.model
    splits = [dataset.val for dataset in stored_datasets(served.runs, model.checkpoints)]
    if not all(splits):
        raise UserError("--threshold f1 needs validation rows, and this run had none. Give a number instead.")
    rows = pooled(held_out(model.checkpoints, splits), model.weights.tolist())
    where = f"on {len(rows.truth):,} validation rows"
    if model.targets.task == "multilabel":
        pairs = zip(rows.beliefs.T, rows.truth.T > 0, strict=True)
        return [best_f1(*pair, rows.weights)[0] for pair in pairs], f", for each label's best F1 {where}"
    # F1 says little of a class that most rows have, so the first is sought where it is the rare one.
    sought = 0 if np.average(rows.truth, weights=rows.weights) > 2 / 3 else 1
    probabilities = rows.beliefs[:, 1].astype(float)
    value, f1 = best_f1(probabilities if sought else 1 - probabilities, rows.truth == sought, rows.weights)
    label = model.targets.labels[0][sought]
    return [value if sought else 1 - value], f", for the best F1 of {label} {where}, {f1:.4f}"


def best_f1(probabilities: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The threshold, halfway to the next row's probability, and its F1 = 2 found / (passed + positive)."""
    if not positive.any():
        return 0.5, 0.0
    levels, places = np.unique(probabilities.astype(float), return_inverse=True)
    found, passed = (np.bincount(places, each)[::-1].cumsum()[::-1] for each in (weights * positive, weights))
    f1 = 2 * found / (passed + found[0])
    best = int(f1.argmax())
    return float(levels[best] + (levels[best - 1] if best else 0)) / 2, float(f1[best])
