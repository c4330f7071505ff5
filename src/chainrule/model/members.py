"""The runs of a model, as stacks, and what each of them believes of a row.

A belief is what an ensemble averages: probabilities, amounts in the user's units or, under a loss that has no
probabilities, a vote of 0 or 1.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chainrule.build import load_predictor, stack_order
from chainrule.data.preprocessor import Preprocessor
from chainrule.data.targets import Targets
from chainrule.engine.stack import Predictor
from chainrule.nn.losses import Loss
from chainrule.runs.checkpoint import Checkpoint

# A stack pads each run to its widest, so runs share one only within this factor of their weights' number.
_SIZE_RATIO = 1.5


@dataclass(frozen=True)
class Members:
    """Runs that take the same prepared rows, and predict as one stack."""

    places: list[int]  # among the model's runs
    predictor: Predictor
    preprocessor: Preprocessor

    @property
    def votes(self) -> bool:
        loss = self.predictor.loss
        return loss.task != "regression" and loss.probabilities(torch.zeros(1, 2, 1)) is None

    def scores(self, x: np.ndarray) -> Iterator[Tensor]:
        """(R, outputs, B) for a few rows at a time, so that all runs' outputs for all rows are never held."""
        # Arrays from polars and from memory maps are read-only, which torch does not allow for.
        rows = torch.from_numpy(np.require(x, requirements="W"))
        return map(self.predictor.scores, rows.split(self.predictor.chunk_rows))

    def beliefs(self, scores: Tensor) -> np.ndarray:
        """(R, B, outputs). They are NaN for a row with a score that is not finite."""
        targets = self.preprocessor.targets
        poison = 0 * scores.sum(1, keepdim=True)
        values = beliefs_of(self.predictor.loss, scores, targets.outputs) + poison
        return targets.to_own_units(values.mT.numpy())


def stacked(checkpoints: Sequence[Checkpoint], preprocessors: Sequence[Preprocessor]) -> list[Members]:
    groups = defaultdict(list)
    for place, (checkpoint, preprocessor) in enumerate(zip(checkpoints, preprocessors, strict=True)):
        groups[checkpoint.config.stack_key(), preprocessors.index(preprocessor)].append(place)
    sizes = [sum(map(torch.numel, checkpoint.weights.values())) for checkpoint in checkpoints]
    stacks = []
    for group in groups.values():
        while group:
            least = min(sizes[place] for place in group)
            alike = [place for place in group if sizes[place] <= _SIZE_RATIO * least]
            group = [place for place in group if place not in alike]
            places = [alike[index] for index in stack_order([checkpoints[place].config for place in alike])]
            predictor = load_predictor([checkpoints[place] for place in places])
            stacks.append(Members(places, predictor, preprocessors[places[0]]))
    return stacks


def beliefs_of(loss: Loss, scores: Tensor, outputs: int) -> Tensor:
    """(R, outputs, B), with amounts still as the network learned them."""
    if loss.task == "regression":
        return scores
    if (probabilities := loss.probabilities(scores)) is not None:
        return probabilities
    decided = loss.decide(scores)
    if loss.task == "classification":
        decided = decided.unsqueeze(1) == torch.arange(outputs).unsqueeze(1)
    return decided.to(scores.dtype)


def logits_of(beliefs: Tensor, targets: Targets) -> Tensor:
    """Outputs whose softmax, sigmoid or own units are these beliefs."""
    if targets.task == "regression":
        learned = beliefs.log() if targets.log else beliefs
        return (learned - beliefs.new_tensor(targets.mean)) / beliefs.new_tensor(targets.scale)
    tiny = torch.finfo(beliefs.dtype).tiny
    logits = beliefs.clamp(min=tiny).log()
    return logits - (1 - beliefs).clamp(min=tiny).log() if targets.task == "multilabel" else logits


def decide(beliefs: np.ndarray, targets: Targets, threshold: np.ndarray | None = None) -> np.ndarray:
    """From (..., outputs): the index of a class, yes or no for each label, or the amounts themselves."""
    if targets.task == "regression":
        return beliefs
    if targets.task == "multilabel":
        return beliefs > 0.5 if threshold is None else beliefs >= threshold
    return beliefs.argmax(-1) if threshold is None else (beliefs[..., 1:] >= threshold)[..., 0].astype(int)
