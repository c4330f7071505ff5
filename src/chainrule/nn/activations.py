"""The eight units, each with its derivative."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.errors import did_you_mean
from chainrule.nn.layer import Grads, Layer, Mode, Saved
from chainrule.nn.site import Site


@dataclass(frozen=True)
class Unit:
    forward: Callable[[Tensor], Tensor]  # a = g(z)
    # (∂C/∂a, a) → ∂C/∂z. Every g′ follows from the output, so z need not be kept. None: no useful g′.
    backward: Callable[[Tensor, Tensor], Tensor] | None
    stock: Callable[[], nn.Module] | None = None
    midpoint: float = 0.0  # as an output, values above this mean "yes"


UNITS = {
    "linear": Unit(lambda z: z, lambda da, a: da, nn.Identity),
    "relu": Unit(torch.relu, lambda da, a: a.sign().mul_(da), nn.ReLU, 0.5),
    "sigmoid": Unit(torch.sigmoid, lambda da, a: da * a * (1 - a), nn.Sigmoid, 0.5),
    "tanh": Unit(torch.tanh, lambda da, a: da * (1 - a * a), nn.Tanh),
    # sigmoid(z) = 1 − e^−a. Past z = 40, ln(1 + e^z) is z to the last bit of a float64.
    "softplus": Unit(
        lambda z: F.softplus(z, threshold=40),
        lambda da, a: -da * torch.expm1(-a),
        lambda: nn.Softplus(threshold=40),
        0.5,
    ),
    "piecewise_linear": Unit(
        lambda z: F.hardtanh(z + 0.5, 0, 1), lambda da, a: torch.where((a > 0) & (a < 1), da, 0), None, 0.5
    ),
    "step": Unit(lambda z: (z.sign() + 1) / 2, None, None, 0.5),
    "sign": Unit(torch.sign, None),
}


class Formula(nn.Module):
    """A unit that torch.nn has no layer for."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = function

    def forward(self, z: Tensor) -> Tensor:
        return UNITS[self.function].forward(z)

    def extra_repr(self) -> str:
        return self.function


def unit_named(function: str) -> Unit:
    if function not in UNITS:
        raise ValueError(f"There is no activation {function}. {did_you_mean(function, UNITS)}")
    return UNITS[function]


def stock_unit(function: str) -> nn.Module:
    stock = UNITS[function].stock
    return stock() if stock else Formula(function)


class Activation(Layer):
    """a = g(z), so ∂C/∂z = ∂C/∂a ⊙ g′(z)."""

    def __init__(self, site: Site, function: str) -> None:
        super().__init__(site)
        self.function, self.unit = function, unit_named(function)
        self.label = "identity" if function == "linear" else function

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        a = self.unit.forward(x)
        mode.observe(self, a)
        return a, a

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        assert self.unit.backward, f"{self.function} has no gradient"
        return self.unit.backward(dy, saved), {}

    def to_torch(self, run: int) -> nn.Module:
        return stock_unit(self.function)
