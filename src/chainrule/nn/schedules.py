"""How each run's learning rate changes as it trains."""

from collections.abc import Sequence

import numpy as np

from chainrule.nn.optimizers import Settings


class Schedules:
    """The factor on each run's rate at a time t, in epochs, of a training of T epochs:

        constant  1      cosine  (1 + cos(π t / T)) / 2      linear  1 − t / T      step  factor^⌊t / every⌋

    t is the epoch's start or, where the interval is a step, the step's. A warm-up rises with every step.
    """

    def __init__(self, settings: Settings, epochs: Sequence[int]) -> None:
        self.epochs, self.kinds = np.array(epochs), np.array(settings["schedule"])
        self.every, self.factor = np.array(settings["step_epochs"]), np.array(settings["step_factor"])
        self.warmup, self.by_step = np.array(settings["warmup"]), np.array(settings["interval"]) == "step"

    @property
    def move_within_epochs(self) -> bool:
        return bool(self.warmup.any() or (self.by_step & (self.kinds != "constant")).any())

    def factors(self, epoch: int, steps: Sequence[int], per_epoch: np.ndarray | float) -> np.ndarray:
        """(steps, R), for these steps of an epoch that has `per_epoch` for each run. All count from 0."""
        step = np.array(steps)[:, None]
        time = epoch + step / per_epoch * self.by_step
        done = np.minimum(time / self.epochs, 1)
        with np.errstate(divide="ignore", over="ignore"):
            shapes = {
                "cosine": (1 + np.cos(np.pi * done)) / 2,
                "linear": 1 - done,
                "step": self.factor ** (time // self.every),
            }
            warmth = np.minimum((epoch + (step + 1) / per_epoch) / self.warmup, 1)
        factors = np.select([self.kinds == kind for kind in shapes], list(shapes.values()), 1.0)
        return factors * np.where(self.warmup > 0, warmth, 1)
