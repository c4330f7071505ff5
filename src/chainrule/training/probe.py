"""Looking inside every run at once, on a fixed sample of training rows. Nothing here changes a run."""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from chainrule.engine.stack import Stack, as_columns
from chainrule.nn import Activation, Conv2d, Dropout, Layer, Linear, Mode, noise
from chainrule.nn.layer import widen

BINS = 30
SAMPLED_VALUES = 1024  # of a tensor, for its histogram
SAMPLED_UNITS = 64  # of a layer, for its histogram and correlations
SILENT = 0.01  # an activation nearer 0 than this counts as sparse
FILTERS = 16


def _sample(values: Tensor, count: int) -> Tensor:
    """At most `count` fixed places along axis 1, spread by the golden ratio to follow no row or column."""
    size = values.shape[1]
    if size <= count:
        return values
    stride = round(size * 0.618)
    while math.gcd(stride, size) != 1:
        stride += 1
    return values.index_select(1, torch.arange(count, device=values.device) * stride % size)


def histogram(values: Tensor) -> Tensor:
    """(R, ...) → (R, 4 + BINS): lowest, highest, sum, sum of squares, then the counts of equal bins."""
    sample = _sample(values.flatten(1), SAMPLED_VALUES).float()
    low, high = sample.amin(1, keepdim=True), sample.amax(1, keepdim=True)
    bins = ((sample - low) * (BINS / (high - low))).nan_to_num_(0, 0, 0).clamp_(0, BINS - 1).long()
    counts = sample.new_zeros(len(sample), BINS).scatter_add_(1, bins, torch.ones_like(sample))
    return torch.cat(
        [low, high, sample.sum(1, keepdim=True), sample.square().sum(1, keepdim=True), counts], dim=1
    )


def coadaptation(activations: Tensor) -> Tensor:
    """(R, units, rows) → (R,): the mean absolute correlation over the pairs of units that vary at all."""
    varies = activations.amax(2) > activations.amin(2)
    unit = F.normalize(activations - activations.mean(2, keepdim=True), dim=2, eps=1e-30) * varies.unsqueeze(
        2
    )
    count = varies.sum(1)
    return ((unit @ unit.mT).abs().sum((1, 2)) - count) / (count * (count - 1)).clamp(min=1)


class Probe:
    def __init__(self, x: Tensor, y: Tensor, rows: int) -> None:
        self.x, self.y = (_sample(part[None], rows) for part in (x, y))  # (1, rows, ...)

    def loss(self, stack: Stack) -> Tensor:
        """With dropout off, as in validation, so that the two compare."""
        return stack.loss.values(stack.scores(self.x[0]), as_columns(self.y)).mean(1)

    def parameters(self, stack: Stack, batch_size: int) -> dict[str, Tensor]:
        """Histograms of the weights, and of their gradients on one batch."""
        _, grads = stack.gradients(self.x[:, :batch_size], self.y[:, :batch_size], Mode())
        return {f"weights/{name}": histogram(weight) for name, weight in stack.weights.items()} | {
            f"gradients/{name}": histogram(grad) for name, grad in grads.items()
        }

    def activations(self, stack: Stack) -> dict[str, Tensor]:
        """Histograms of the activations, and the effects of dropout on each layer that it applies to."""
        network, rows, last = stack.network, self.x.shape[1], stack.network.layers[-1]
        names = {layer: name for name, layer in network.walk().items()}
        hidden = {names[layer]: layer for layer in network.learning if isinstance(layer, Dropout)}
        samples, sounding = defaultdict(list), defaultdict(list)

        def observe(layer: Layer, a: Tensor) -> None:
            name, a = names[layer], widen(a, stack.runs).flatten(1, -2).float()
            if name in hidden or not isinstance(layer, Dropout):
                samples[name].append(_sample(a, SAMPLED_UNITS))
            if name in hidden:
                sounding[name].append(F.hardshrink(a, SILENT).sign_().abs_().mean(1).sum(1))

        for chunk in self.x.split(stack.chunk_rows, dim=1):
            scores, _ = network.forward(stack.features(chunk), Mode(observe=observe))
            if not isinstance(last[1], Activation):
                observe(last[1], scores)
        sampled = {name: torch.cat(chunks, dim=2) for name, chunks in samples.items()}

        values = {f"activations/{name}": histogram(a) for name, a in sampled.items() if name not in hidden}
        for name, layer in hidden.items():
            values[f"dropout/{name}/dropped"] = self._dropped(stack, layer)
            values[f"dropout/{name}/sparsity"] = 1 - torch.stack(sounding[name]).sum(0) / rows
            values[f"dropout/{name}/coadaptation"] = coadaptation(sampled[name])
        return values

    @staticmethod
    def _dropped(stack: Stack, layer: Dropout) -> Tensor:
        """The share of ones that the layer turns to 0, over a few thousand of them."""
        rows = math.ceil(4096 / math.prod(layer.shape))
        keys = noise.hashes(noise.derive(stack.streams, -1), rows)
        passed, _ = layer.forward(
            torch.ones(stack.runs, *layer.shape, rows, device=keys.device), Mode(keys=keys)
        )
        return 1 - passed.sign().flatten(1).mean(1)


def filters(stack: Stack) -> dict[str, Tensor]:
    """The first layer's weights for its first units, as a (R, height, width, channels) sheet of 0 to 255."""
    shape, network = stack.problem.input_shape, stack.network
    if len(shape) != 3 or network.first_learner == len(network.layers):
        return {}
    name, layer = network.layers[network.first_learner]
    if isinstance(layer, Conv2d):
        tiles = layer.weight[:, :FILTERS]
    elif isinstance(layer, Linear) and layer.products == layer.shape[0] * math.prod(shape):
        tiles = layer.matrix()[:, :FILTERS].unflatten(2, shape)
    else:
        return {}
    tiles = tiles[:, :, : 3 if shape[0] == 3 else 1]
    tiles = (tiles / tiles.abs().amax((2, 3, 4), keepdim=True)).nan_to_num(0)  # 0 is mid-grey
    across = math.ceil(math.sqrt(tiles.shape[1]))
    tiles = F.pad(tiles, (0, 1, 0, 1, 0, 0, 0, -tiles.shape[1] % across), value=1)
    sheet = tiles.unflatten(1, (-1, across)).permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)
    return {f"filters/{name}": (sheet + 1) * 127.5}
