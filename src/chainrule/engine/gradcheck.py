"""Hand-written gradients against autograd's, for any stack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from chainrule.engine.runner import shuffle
from chainrule.engine.stack import Stack, as_columns
from chainrule.nn import Mode

TOLERANCE = 1e-8
ROWS = 11
RUNS = 3  # more than one, to catch a layer that mixes runs up


@dataclass(frozen=True)
class Check:
    parameter: str
    shape: tuple[int, ...]
    error: float

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE


def relative_error(got: Tensor | None, wanted: Tensor, floor: float) -> float:
    """Against a scale of at least `floor`: some gradients, as of a bias before batch norm, are truly 0."""
    if got is None or got.shape != wanted.shape:
        return float("inf")
    return float((got - wanted).norm() / max(float(got.norm()), float(wanted.norm()), floor))


def check_gradients(stack: Stack, x: Tensor, y: Tensor) -> list[Check]:
    """One training batch from these rows, with dropout and augmentation on. The stack is in float64."""
    # Starting values such as 0 and 1 would hide a missing term or factor.
    generator = torch.Generator().manual_seed(0)
    for weight in stack.weights.values():
        weight.add_(0.02 * torch.randn(weight.shape, dtype=weight.dtype, generator=generator))

    rows, keys = (part[:, :ROWS] for part in shuffle(stack.streams, 0, len(x)))
    batch = stack.features(x[rows]), as_columns(y[rows]), Mode(training=True, keys=keys)
    _, by_hand = stack.manual_gradients(*batch)
    _, by_autograd = stack.autograd_gradients(*batch)
    floor = 1e-5 * max((float(grad.norm()) for grad in by_autograd.values()), default=0) + 1e-300
    return [
        Check(name, tuple(wanted.shape[1:]), relative_error(by_hand.get(name), wanted, floor))
        for name, wanted in by_autograd.items()
    ]
