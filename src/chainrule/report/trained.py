"""A finished run's kept weights beside its data, for the reports that run the network again."""

from dataclasses import dataclass

import numpy as np
import torch

from chainrule.build import load_predictor
from chainrule.data.dataset import Dataset, Split
from chainrule.data.targets import Targets
from chainrule.engine.stack import Predictor
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.runs.run import Run


@dataclass(frozen=True)
class TrainedRun:
    record: Run
    dataset: Dataset
    predictor: Predictor

    @classmethod
    def of(cls, record: Run, dataset: Dataset) -> "TrainedRun":
        return cls(record, dataset, load_predictor([read_checkpoint(record.folder)]))

    @property
    def targets(self) -> Targets:
        return Targets(**self.dataset.preparation["targets"])

    @property
    def ranked_split(self) -> tuple[str, Split]:
        """The rows that ranked this run, and their name. The test rows are kept for the final figure."""
        return ("validation", self.dataset.val) if len(self.dataset.val) else ("training", self.dataset.train)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """For prepared rows, and shaped as `Split.y` is."""
        return self.predictor.loss.decide(self.predictor.scores(torch.from_numpy(x)))[0].numpy().T


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Up to `most` of `count` rows. The first ones would not do, since a split may be sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)
