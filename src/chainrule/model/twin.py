"""An ensemble in stock torch layers, for `to_torch` and for ONNX."""

import math
from typing import TYPE_CHECKING

from torch import Tensor, nn

from chainrule.build import load_predictor
from chainrule.model.members import beliefs_of, logits_of

if TYPE_CHECKING:
    from chainrule.model import Model


class Ensemble(nn.Module):
    """Takes what `Model.prepare` gives, and returns what a single network would in the ensemble's place."""

    def __init__(self, model: "Model") -> None:
        super().__init__()
        predictors = [load_predictor([checkpoint]) for checkpoint in model.checkpoints]
        self.networks = nn.ModuleList(predictor.network.to_torch(0).float() for predictor in predictors)
        self.losses = [predictor.loss for predictor in predictors]
        self.weights, self.targets = model.weights.tolist(), [each.targets for each in model.preprocessors]
        self.shapes = [features.shape for features in model.features]
        self.inputs = [model.features.index(each.features) for each in model.preprocessors]

    def beliefs(self, features: Tensor) -> Tensor:
        """(rows, outputs)"""
        parts = features.flatten(1).split([math.prod(shape) for shape in self.shapes], dim=1)
        prepared = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        terms = []
        for run, network in enumerate(self.networks):
            scores = network(prepared[self.inputs[run]]).T[None]  # a stack of one, with the rows last
            belief = beliefs_of(self.losses[run], scores, self.targets[run].outputs)[0].T
            terms.append(self.weights[run] * self.targets[run].to_own_units(belief))
        return sum(terms[1:], terms[0])

    def forward(self, features: Tensor) -> Tensor:
        return logits_of(self.beliefs(features), self.targets[0])
