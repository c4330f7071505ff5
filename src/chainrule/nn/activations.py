"""The units, each with its derivative."""

import math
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
    # (∂C/∂a, a) → ∂C/∂z. Most g′ follow from the output, so z need not be kept. None: no useful g′.
    backward: Callable[..., Tensor] | None
    stock: Callable[[], nn.Module] | None = None
    midpoint: float = 0.0  # as an output, values above this mean "yes"
    needs_input: bool = False  # whether `backward` takes z after a

    def kept(self, a: Tensor, z: Tensor) -> tuple[Tensor, ...]:
        return (a, z) if self.needs_input else (a,)

    def slope(self, da: Tensor, kept: tuple[Tensor, ...]) -> Tensor:
        assert self.backward, "this unit has no gradient"
        return self.backward(da, *kept)


def _sigmoid_backward(da: Tensor, a: Tensor) -> Tensor:
    """g′ = a − a²"""
    dz = da * a
    return dz.addcmul_(dz, a, value=-1)


def _gate(a: Tensor, z: Tensor) -> Tensor:
    """Of a unit g = z · gate(z), which is ½ at 0. Dividing is several times as fast as computing it again."""
    return (a / z).nan_to_num_(0.5)


def _gelu_backward(da: Tensor, a: Tensor, z: Tensor) -> Tensor:
    """g = z Φ(z), so g′ = Φ(z) + z φ(z), with the normal distribution Φ and its density φ."""
    bell = (z * z).mul_(-0.5 / math.log(2)).exp2_()
    return _gate(a, z).addcmul_(z, bell, value=(2 * math.pi) ** -0.5).mul_(da)


def _silu_backward(da: Tensor, a: Tensor, z: Tensor) -> Tensor:
    """g = z σ(z), so g′ = σ + a (1 − σ)."""
    gate = _gate(a, z)
    return torch.addcmul(gate, a, 1 - gate).mul_(da)


UNITS = {
    "linear": Unit(lambda z: z, lambda da, a: da, nn.Identity),
    "relu": Unit(torch.relu, lambda da, a: a.sign().mul_(da), nn.ReLU, 0.5),
    "sigmoid": Unit(torch.sigmoid, _sigmoid_backward, nn.Sigmoid, 0.5),
    "tanh": Unit(torch.tanh, lambda da, a: torch.addcmul(da, da * a, a, value=-1), nn.Tanh),
    # sigmoid(z) = 1 − e^−a. Past z = 40, ln(1 + e^z) is z to the last bit of a float64.
    "softplus": Unit(
        lambda z: F.softplus(z, threshold=40),
        lambda da, a: -da * torch.expm1(-a),
        lambda: nn.Softplus(threshold=40),
        0.5,
    ),
    "gelu": Unit(F.gelu, _gelu_backward, nn.GELU, 0.5, needs_input=True),
    "silu": Unit(F.silu, _silu_backward, nn.SiLU, 0.5, needs_input=True),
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
        return a, self.unit.kept(a, x)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        return self.unit.slope(dy, saved), {}

    def to_torch(self, run: int) -> nn.Module:
        return stock_unit(self.function)
