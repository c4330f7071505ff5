"""A table's numbers as a network takes them best: scaled, spread over several features, and weighed.

A dense layer learns smooth functions of its inputs first, and a table's targets often jump at some value of a
number. An embedding gives each number several features, so that a jump takes few weights
(Gorishniy et al. 2022). It puts them in front, since a stack pads its runs' features at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved
from chainrule.nn.network import Network
from chainrule.nn.site import Site

CLIP = 3.0  # interquartile ranges, which a robustly scaled number approaches and never reaches
QUANTILE_RAMPS = 16
# Adam moves every parameter about equally far. An input's scale has further to go than a weight, and waves
# that grow fast let the network learn the rows by heart before it has found their trend.
SCALE_GAIN, WAVE_GAIN = 4.0, 0.5


def _ramps(knots: Sequence[np.ndarray], count: int, reach: float) -> np.ndarray:
    """(2, N, count, 1): the middles and slopes of ramps that rise from −reach to reach between two knots."""
    ramps = np.zeros((2, len(knots), count, 1))
    for number, own in enumerate(knots):
        edges = own[np.linspace(0, len(own) - 1, min(count + 1, len(own))).round().astype(int)]
        ramps[:, number, : len(edges) - 1, 0] = (edges[1:] + edges[:-1]) / 2, 2 * reach / np.diff(edges)
    return ramps


class Numbers(Layer):
    """Puts the N numbers before the other features, scaled, and before those `pieces` ramps for each.

        robust     z / √(1 + (z / 3)²), with z = (x − median) / interquartile range
        quantile   the share of the knots below x, spread from −√3 to √3

    `knots` has rising values for each feature that is a number, and none for the others. Nothing is learnt.
    """

    label = "numbers"
    moves: Tensor
    scaler: Tensor
    ramps: Tensor

    def __init__(self, site: Site, knots: Sequence[Sequence[float]], scaling: str, pieces: int = 0) -> None:
        super().__init__(site)
        features, own = site.features("Scaling"), [np.array(each) for each in knots if each]
        self.count, self.scaling, self.pieces = len(own), scaling, pieces
        self.shape = (self.count * pieces + features,)
        self.workspace = features + self.count * (2 + QUANTILE_RAMPS * (scaling == "quantile"))
        self.reach = 1 / math.sqrt(pieces or 1)  # so that a number's pieces together weigh as one feature
        # As distances, so that a stack's padding of zeros leaves its padded features where they are.
        order = np.argsort([not each for each in knots], kind="stable")
        self._keep("moves", order - np.arange(features), torch.int64)
        if scaling == "robust":
            low, median, high = np.array([_quartiles(each) for each in own]).T[..., None]
            self._keep("scaler", np.stack([median, 1 / (high - low)]), site.dtype)
        elif scaling == "quantile":
            self._keep("scaler", _ramps(own, QUANTILE_RAMPS, 1), site.dtype)
            ramps = [min(QUANTILE_RAMPS, len(each) - 1) for each in own]
            self._keep("heights", math.sqrt(3) / np.array(ramps)[:, None], site.dtype)
        if pieces:
            self._keep("ramps", _ramps(own, pieces, self.reach), site.dtype)

    def _keep(self, name: str, values: np.ndarray, dtype: torch.dtype) -> None:
        self.register_buffer(name, torch.tensor(values, dtype=dtype).repeat(self.runs, *[1] * values.ndim))

    def _order(self, x: Tensor) -> Tensor:
        return (self.moves + torch.arange(x.shape[1], device=x.device)).unsqueeze(-1).expand_as(x)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        ordered = x.gather(1, self._order(x))
        return self.encode(ordered), ordered

    def encode(self, ordered: Tensor) -> Tensor:
        numbers, parts = ordered[:, : self.count], []
        if self.pieces:
            parts.append(_rise(numbers, self.ramps).clamp_(-self.reach, self.reach).flatten(1, 2))
        if self.scaling == "robust":
            z = (numbers - self.scaler[:, 0]) * self.scaler[:, 1]
            z = z.clamp(-1e6, 1e6)  # its square must not overflow
            numbers = z * torch.rsqrt((z * z).mul_(CLIP**-2).add_(1))
        elif self.scaling == "quantile":
            numbers = _rise(numbers, self.scaler).clamp_(-1, 1).sum(2) * self.get_buffer("heights")
        return torch.cat([*parts, numbers, ordered[:, self.count :].to(numbers.dtype)], dim=1)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        numbers, first = saved[:, : self.count], self.count * self.pieces
        dx = dy[:, first:].clone()
        if self.scaling == "robust":
            z = (numbers - self.scaler[:, 0]) * self.scaler[:, 1]
            dx[:, : self.count] *= self.scaler[:, 1] * (1 + (z / CLIP) ** 2) ** -1.5
        elif self.scaling == "quantile":
            dx[:, : self.count] *= _slopes(numbers, self.scaler, 1).sum(2) * self.get_buffer("heights")
        if self.pieces:
            dpieces = dy[:, :first].unflatten(1, (self.count, self.pieces))
            dx[:, : self.count] += (dpieces * _slopes(numbers, self.ramps, self.reach)).sum(2)
        return torch.empty_like(dx).scatter_(1, self._order(dx), dx), {}

    def to_torch(self, run: int) -> nn.Module:
        return StockNumbers(self, run)


def _quartiles(knots: np.ndarray) -> np.ndarray:
    return np.interp([0.25, 0.5, 0.75], np.linspace(0, 1, len(knots)), knots)


def _rise(numbers: Tensor, ramps: Tensor) -> Tensor:
    """(R, N, B) → (R, N, ramps, B), before each is held to its ends."""
    return (numbers.unsqueeze(2) - ramps[:, 0]).mul_(ramps[:, 1])


def _slopes(numbers: Tensor, ramps: Tensor, reach: float) -> Tensor:
    return (_rise(numbers, ramps).abs() <= reach) * ramps[:, 1]


class StockNumbers(nn.Module):
    """One run of `Numbers`, for (B, features) rows."""

    order: Tensor
    scaler: Tensor
    heights: Tensor
    ramps: Tensor

    def __init__(self, layer: Numbers, run: int) -> None:
        super().__init__()
        self.count, self.scaling, self.pieces, self.reach = (
            layer.count,
            layer.scaling,
            layer.pieces,
            layer.reach,
        )
        tensors = {name: tensor[run].clone() for name, tensor in layer.named_buffers()}
        moves = tensors.pop("moves")
        self.register_buffer("order", moves + torch.arange(len(moves), device=moves.device))
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.squeeze(-1))

    def forward(self, x: Tensor) -> Tensor:
        ordered, parts = x.index_select(1, self.order), []
        numbers = ordered[:, : self.count]
        if self.pieces:
            rise = (numbers[..., None] - self.ramps[0]) * self.ramps[1]
            parts.append(rise.clamp(-self.reach, self.reach).flatten(1))
        if self.scaling == "robust":
            z = ((numbers - self.scaler[0]) * self.scaler[1]).clamp(-1e6, 1e6)
            numbers = z / (1 + (z / CLIP) ** 2).sqrt()
        elif self.scaling == "quantile":
            numbers = ((numbers[..., None] - self.scaler[0]) * self.scaler[1]).clamp(-1, 1).sum(
                2
            ) * self.heights
        return torch.cat([*parts, numbers, ordered[:, self.count :]], dim=1)


class Periodic(Layer):
    """Before its input, `waves` features cos θ for each of the first `count`, with θ = 2π (w x + b).

    With δ = −2π sin θ · ∂C/∂y:      ∂C/∂w = Σ δ x      ∂C/∂b = Σ δ      ∂C/∂x = Σ δ w
    """

    label = "periodic"

    def __init__(self, site: Site, count: int, waves: int, frequency_scale: float) -> None:
        super().__init__(site)
        self.count, self.waves = count, waves
        self.shape = (count * waves + site.features("An embedding"),)
        self.workspace = 2 * count * waves
        normal = replace(site, init="normal", init_scale=frequency_scale)
        uniform = replace(site, init="uniform", init_scale=0.5)  # over one whole period
        self.frequency, self.phase = (
            each.weights(count, waves, fan_in=1, fan_out=1) for each in (normal, uniform)
        )

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        numbers = x[:, : self.count].unsqueeze(2)
        w, b = (2 * math.pi * each.unsqueeze(-1) for each in (self.frequency, self.phase))
        angle = torch.addcmul(b, w, numbers)  # (R, N, waves, B)
        return torch.cat([angle.cos().flatten(1, 2).to(x.dtype), x], dim=1), (numbers, angle)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        (numbers, angle), first = saved, self.count * self.waves
        delta, factor = angle.sin().mul_(dy[:, :first].unflatten(1, angle.shape[1:3])), -2 * math.pi
        dx = None
        if need_dx:
            dx = dy[:, first:].clone()
            dx[:, : self.count] += factor * (delta * self.frequency.unsqueeze(-1)).sum(2)
        return dx, {"frequency": factor * (delta * numbers).sum(-1), "phase": factor * delta.sum(-1)}

    def to_torch(self, run: int) -> nn.Module:
        return StockPeriodic(self.frequency[run], self.phase[run])


class StockPeriodic(nn.Module):
    def __init__(self, frequency: Tensor, phase: Tensor) -> None:
        super().__init__()
        self.frequency, self.phase = nn.Parameter(frequency.clone()), nn.Parameter(phase.clone())

    def forward(self, x: Tensor) -> Tensor:
        numbers = x[:, : len(self.phase), None]
        angle = 2 * math.pi * self.phase + 2 * math.pi * self.frequency * numbers
        return torch.cat([angle.cos().flatten(1), x], dim=1)


class InputScale(Layer):
    """y = g s x, with a learnt s for each feature and a fixed gain g. So ∂C/∂s = g Σ x ∂C/∂y.

    g s starts at 1, but at 0 for the first features, the `waves`, which then count only once they help.
    Weight decay applies to it, so a feature that does not help fades.
    """

    label = "scale"
    weight_is_matrix = False
    gain: Tensor

    def __init__(self, site: Site, waves: int = 0) -> None:
        super().__init__(site)
        self.weight = site.filled(1 / SCALE_GAIN, site.features("A scale"), 1)
        gain = torch.full_like(self.weight[0], SCALE_GAIN)
        self.weight[:, :waves], gain[:waves] = 0, WAVE_GAIN
        self.register_buffer("gain", gain, persistent=False)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        scale = self.gain * self.weight
        return x * scale, (x, scale)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        x, scale = saved
        return dy * scale if need_dx else None, {"weight": self.gain * (dy * x).sum(-1, keepdim=True)}

    def to_torch(self, run: int) -> nn.Module:
        return StockScale((self.gain * self.weight[run]).flatten())


class ScaledNetwork(Network):
    """One in which only an InputScale learns before the first dense layer, which then needs no ∂C/∂x.

    That layer computes W (g s x), so a scale acts as its column of W does:  s ∂C/∂s = Σ W ∂C/∂W.
    A scale of 0 would stay there, so this does not serve waves.
    """

    def __init__(self, site: Site, layers: dict[str, Layer]) -> None:
        super().__init__(site, layers)
        self._scale, self._matrix, *_ = dict(self.named_parameters())
        # In a tuple, or its tensors would be listed twice.
        self._rest = (Network(site, dict(self.layers[self.first_learner + 1 :])),)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        if need_dx:
            return super().backward(dy, saved)
        _, grads = self._rest[0].backward(dy, saved, need_dx=False)
        weights = dict(self.named_parameters())
        scale, w = weights[self._scale], weights[self._matrix]
        dscale = (w * grads[self._matrix]).sum(1).unsqueeze(-1) / scale
        return None, {self._scale: dscale.nan_to_num_(0), **grads}  # padding has a scale of 0


class StockScale(nn.Module):
    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(scale)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight
