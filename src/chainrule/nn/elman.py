"""A simple recurrent layer (Elman 1990), with backpropagation through time."""

import math

import torch
from torch import Tensor, nn

from chainrule.nn.activations import stock_unit, unit_named
from chainrule.nn.layer import Grads, Layer, Mode, Saved, regroup, twin
from chainrule.nn.site import Site


class Elman(Layer):
    """hₜ = g(W xₜ + U hₜ₋₁ + b) from h₀ = 0; the output is the last state. Backwards through time:

        δₜ = g′(zₜ) ⊙ Uᵀ δₜ₊₁      ∂C/∂W = Σ δₜ xₜᵀ      ∂C/∂U = Σ δₜ hₜ₋₁ᵀ      ∂C/∂b = Σ δₜ

    A row of shape (steps, features) is read step by step, an image row by row with its channels
    side by side, and a flat row one number at a time.
    """

    shares_input = True

    def __init__(self, site: Site, units: int, activation: str = "tanh") -> None:
        super().__init__(site)
        self.input_shape = site.shape
        *channels, steps, width = site.shape if len(site.shape) > 1 else (*site.shape, 1)
        self.layout = (math.prod(channels), steps, width)
        inputs = math.prod(channels) * width
        self.shape = (units,)
        self.products = steps * units * (inputs + units)
        self.workspace, self.depth = steps * (inputs + 2 * units), steps
        self.unit, self.function = unit_named(activation), activation
        self.weight = site.weights(units, inputs, fan_in=inputs + units, fan_out=units)
        self.recurrent_weight = site.weights(units, units, fan_in=inputs + units, fan_out=2 * units)
        self.bias = site.filled(0.0, units)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        w, u = self.weight.to(x.dtype), self.recurrent_weight.to(x.dtype)
        steps, rows = self.layout[1], x.shape[-1]
        x = x.reshape(len(x), *self.layout, rows).transpose(2, 3).flatten(1, 2).flatten(2)  # (S, inputs, T·B)
        drive = regroup(torch.bmm(regroup(w, len(x)), x), self.runs) + self.bias.unsqueeze(-1).to(x.dtype)
        states: list[Tensor] = []
        kept = []
        for driven in drive.unflatten(2, (steps, rows)).unbind(2):
            z = driven + torch.bmm(u, states[-1]) if states else driven
            states.append(self.unit.forward(z))
            kept.append(self.unit.kept(states[-1], z))
        mode.observe(self, states[-1])
        return states[-1], (x, w, u, states, kept)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        x, w, u, states, kept = saved
        deltas = [self.unit.slope(dy, kept[-1])]
        for each in reversed(kept[:-1]):
            deltas.append(self.unit.slope(torch.bmm(u.mT, deltas[-1]), each))
        delta = torch.cat(deltas[::-1], dim=2)  # (R, units, T·B)
        earlier = torch.cat([torch.zeros_like(dy), *states[:-1]], dim=2)
        grads = {
            "weight": regroup(torch.bmm(regroup(delta, len(x)), x.mT), self.runs),
            "recurrent_weight": torch.bmm(delta, earlier.mT),
            "bias": delta.sum(-1),
        }
        if not need_dx:
            return None, grads
        (channels, steps, width), rows = self.layout, dy.shape[-1]
        dx = torch.bmm(w.mT, delta).view(self.runs, channels, width, steps, rows).transpose(2, 3)
        return dx.reshape(self.runs, *self.input_shape, rows), grads

    def to_torch(self, run: int) -> nn.Module:
        units, inputs = self.weight.shape[1:]
        return Recurrence(
            self.layout,
            twin(nn.Linear, inputs, units, weight=self.weight[run], bias=self.bias[run]),
            twin(nn.Linear, units, units, False, weight=self.recurrent_weight[run]),
            stock_unit(self.function),
        )


class Recurrence(nn.Module):
    """The recurrence over stock layers. nn.RNN knows only tanh and ReLU, and does not fit a Sequential."""

    def __init__(
        self, layout: tuple[int, ...], drive: nn.Module, feedback: nn.Module, unit: nn.Module
    ) -> None:
        super().__init__()
        self.layout, self.drive, self.feedback, self.unit = layout, drive, feedback, unit

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.drive(x.reshape(-1, *self.layout).transpose(1, 2).flatten(2)).unbind(1)
        state = self.unit(first)
        for z in rest:
            state = self.unit(z + self.feedback(state))
        return state
