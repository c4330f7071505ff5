"""Dense layers: plain, with tied weights, and with given ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.nn import noise
from chainrule.nn.activations import Formula
from chainrule.nn.layer import Grads, Layer, Mode, Saved, batch_is_innermost, regroup, twin
from chainrule.nn.site import ShapeError, Site


class Linear(Layer):
    """z = W a + b, so ∂C/∂W = δ aᵀ, ∂C/∂b = δ and ∂C/∂a = Wᵀ δ, with δ = ∂C/∂z."""

    label = "linear"
    shares_input = True

    def __init__(self, site: Site, units: int) -> None:
        super().__init__(site)
        inputs = site.features("A dense layer")
        if units < 1:
            raise ValueError("a dense layer needs at least one unit")
        self.shape = (units,)
        self.products = units * inputs
        self.weight = site.weights(*self.stored_shape(units, inputs), fan_in=inputs, fan_out=units)
        self.bias = site.filled(0.0, units)

    def stored_shape(self, units: int, inputs: int) -> tuple[int, ...]:
        return units, inputs

    def matrix(self) -> Tensor:
        """W, of shape (R, units, inputs)."""
        return self.weight

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        w = self.matrix().to(x.dtype)
        z = regroup(torch.bmm(regroup(w, len(x)), x), self.runs)  # (R, units, B)
        return z.add_(self.bias.unsqueeze(-1)), (x, w)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        x, w = saved
        dw = regroup(torch.bmm(regroup(dy, len(x)), x.mT), self.runs)
        dx = None
        if need_dx:  # the same product either way, laid out as x is
            dx = torch.bmm(w.mT, dy) if batch_is_innermost(x) else torch.bmm(dy.mT, w).mT
        return dx, {"weight": dw, "bias": dy.sum(-1)}

    def to_torch(self, run: int) -> nn.Module:
        w = self.matrix()[run]
        return twin(nn.Linear, w.shape[1], w.shape[0], weight=w, bias=self.bias[run])


class HashedLinear(Linear):
    """Wᵢⱼ = ξ(i, j) · w[h(i, j)] with hashed signs ξ, so ∂C/∂w[k] = Σ ξ(i, j) ∂C/∂Wᵢⱼ over h(i, j) = k.

    h deals the connections out in hashed order, like cards, so every stored weight gets an equal hand.
    The sum is then a gather, which gives the same bits every time; a scatter on a GPU would not.
    """

    bucket: Tensor
    sign: Tensor
    hands: Tensor
    hand_signs: Tensor

    def __init__(self, site: Site, units: int, tying: float) -> None:
        self.tying = tying
        super().__init__(site, units)
        if self.weight.is_meta:
            return
        connections, stored = self.products, self.weight.shape[1]
        keys = noise.unit_keys(units, connections)
        deck = keys.argsort()
        sign = (1 - 2 * (keys & 1)).to(site.dtype)
        spare = -connections % stored  # the last round of the deal is filled with signs of 0
        tables = {
            "bucket": deck.argsort() % stored,
            "sign": sign,
            "hands": F.pad(deck, (0, spare)),
            "hand_signs": F.pad(sign[deck], (0, spare)),
        }
        for name, table in tables.items():
            self.register_buffer(name, table if "sign" in name else table.int(), persistent=False)

    def stored_shape(self, units: int, inputs: int) -> tuple[int, ...]:
        return (math.ceil(units * inputs * self.tying),)

    def matrix(self) -> Tensor:
        return (self.weight.index_select(1, self.bucket) * self.sign).unflatten(1, (self.shape[0], -1))

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        dx, grads = super().backward(dy, saved, need_dx)
        dealt = grads["weight"].flatten(1).index_select(1, self.hands) * self.hand_signs
        return dx, {**grads, "weight": dealt.unflatten(1, (-1, self.weight.shape[1])).sum(1)}


class ThresholdUnits(Layer):
    """A unit gives 1 when its weighted sum exceeds its threshold, else 0. Its gradient is 0."""

    label = "threshold"
    weight: Tensor
    threshold: Tensor

    def __init__(self, site: Site, weights: list[list[float]], thresholds: list[float]) -> None:
        super().__init__(site)
        self.inputs = site.features("A threshold unit")
        if not weights or any(len(unit) != self.inputs for unit in weights):
            raise ShapeError(f"Each unit of {weights} needs {self.inputs} weights: one an input.")
        self.shape = (len(weights),)
        self.register_buffer("weight", torch.tensor([weights] * self.runs, dtype=site.dtype))
        self.register_buffer("threshold", torch.tensor([thresholds] * self.runs, dtype=site.dtype))

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        return (self.weight @ x.to(self.weight.dtype) - self.threshold.unsqueeze(-1)).relu().sign(), None

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        return dy.new_zeros(self.runs, self.inputs, dy.shape[-1]), {}

    def to_torch(self, run: int) -> nn.Module:
        sums = twin(nn.Linear, self.inputs, *self.shape, weight=self.weight[run], bias=-self.threshold[run])
        return nn.Sequential(sums, nn.ReLU(), Formula("sign"))
