"""One trained run, with the preparation that was fitted for it."""

from dataclasses import dataclass

import numpy as np
import torch

from chainrule.build import load_predictor
from chainrule.data.features import restored_features
from chainrule.data.targets import Targets
from chainrule.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class Outcome:
    """What is predicted for some rows, which come first in both arrays."""

    decisions: np.ndarray  # (rows,) class indices, (rows, labels) booleans, or (rows, targets) amounts
    probabilities: np.ndarray | None  # (rows, classes or labels)


class Member:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.features = restored_features(checkpoint.preparation)
        self.targets = Targets(**checkpoint.preparation["targets"])
        self.predictor = load_predictor([checkpoint])

    def outcome(self, prepared: np.ndarray) -> Outcome:
        # Arrays from polars and from memory maps are read-only, which torch does not allow for.
        scores = self.predictor.scores(torch.from_numpy(np.require(prepared, requirements=["C", "W"])))
        decisions = self.predictor.loss.decide(scores)[0].numpy().T
        if self.targets.task == "regression":
            decisions = decisions * np.array(self.targets.scale) + np.array(self.targets.mean)
        probabilities = self.predictor.loss.probabilities(scores)
        return Outcome(decisions, None if probabilities is None else probabilities[0].numpy().T)


def averaged(outcomes: list[Outcome], targets: Targets) -> Outcome:
    """The mean of the members' amounts or probabilities. A member without probabilities casts a vote."""
    if len(outcomes) == 1:
        return outcomes[0]
    if targets.task == "regression":
        return Outcome(np.mean([outcome.decisions for outcome in outcomes], axis=0), None)
    is_single = targets.task == "classification"

    def belief(outcome: Outcome) -> np.ndarray:
        if outcome.probabilities is not None:
            return outcome.probabilities
        return outcome.decisions[:, None] == np.arange(targets.outputs) if is_single else outcome.decisions

    mean = np.mean([belief(outcome) for outcome in outcomes], axis=0)
    has_votes = any(outcome.probabilities is None for outcome in outcomes)
    return Outcome(mean.argmax(axis=1) if is_single else mean > 0.5, None if has_votes else mean)
