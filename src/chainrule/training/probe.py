"""Looking inside all runs at once, on a sample of training rows. It changes no run, and sees no padding."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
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

Shape = tuple[int, ...]
Owners = dict[int, tuple[str, Shape]]  # by row of the stack, a run's own name and shape for something
Measure = tuple[dict[int, str], Tensor]  # each row's own tag, and values that have all of these rows


def spread(size: int, count: int) -> np.ndarray:
    """At most `count` fixed places, spread by the golden ratio to follow no row or column."""
    stride = round(size * 0.618) if size > count else 1
    while math.gcd(stride, size) != 1:
        stride += 1
    return np.arange(min(size, count)) * stride % size


@lru_cache(maxsize=256)
def _places(own: Shape, padded: Shape, count: int) -> np.ndarray:
    return np.ravel_multi_index(np.unravel_index(spread(math.prod(own), count), own), padded)


def _sample(
    values: Tensor, shapes: Sequence[Shape], padded: Shape, count: int
) -> tuple[Tensor, Tensor | None]:
    """Along axis 1, which is `padded` made flat: places of each run's own shape, and 1 for those that count.

    A run with fewer values than the others repeats its own.
    """
    places = {shape: _places(shape or (1,), padded or (1,), count) for shape in shapes}
    if len(places) == 1:
        return values.index_select(1, torch.tensor(places[shapes[0]], device=values.device)), None
    most = max(map(len, places.values()))
    filled = {shape: np.resize(own, most) for shape, own in places.items()}
    index = torch.from_numpy(np.stack([filled[shape] for shape in shapes])).to(values.device)
    counts = torch.arange(most) < torch.tensor([[len(places[shape])] for shape in shapes])
    rows = torch.arange(len(values), device=values.device).unsqueeze(1)
    return values[rows, index], counts.to(values.device, torch.float32)


def histogram(values: Tensor, shapes: Sequence[Shape] = ()) -> Tensor:
    """(R, ...) → (R, 4 + BINS): lowest, highest, sum, sum of squares, then the counts of equal bins."""
    padded = tuple(values.shape[1:])
    sample, counts = _sample(values.reshape(len(values), -1), shapes or [padded], padded, SAMPLED_VALUES)
    sample = sample.float()
    low, high = sample.amin(1, keepdim=True), sample.amax(1, keepdim=True)
    bins = ((sample - low) * (BINS / (high - low))).nan_to_num_(0, 0, 0).clamp_(0, BINS - 1).long()
    binned = sample.new_zeros(len(sample), BINS)
    binned.scatter_add_(1, bins, torch.ones_like(sample) if counts is None else counts)
    sample = sample if counts is None else sample * counts
    return torch.cat([low, high, sample.sum(1, True), sample.square().sum(1, True), binned], dim=1)


def coadaptation(activations: Tensor) -> Tensor:
    """(R, units, rows) → (R,): the mean absolute correlation over the pairs of units that vary at all."""
    varies = activations.amax(2) > activations.amin(2)
    centred = activations - activations.mean(2, keepdim=True)
    unit = centred.mul_((varies / centred.norm(dim=2).clamp(min=1e-30)).unsqueeze(2))
    count = varies.sum(1)
    return ((unit @ unit.mT).abs_().sum((1, 2)) - count) / (count * (count - 1)).clamp(min=1)


class Probe:
    def __init__(self, stack: Stack, x: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        """`x`, `y` and `weights` are (S, rows, ...)."""
        self.stack, self.x, self.y, self.weights = stack, x, y, weights
        self._tensors: dict[str, Owners] = defaultdict(dict)
        self._layers: dict[str, Owners] = defaultdict(dict)
        for member in stack.members:
            for owners, own in ((self._tensors, member.tensors), (self._layers, member.layers)):
                for name, pair in own.items():
                    owners[name] |= dict.fromkeys(member.rows, pair)

    def loss(self) -> Tensor:
        """With dropout off, as in validation, so that the two compare."""
        losses = self.stack.loss.values(self.stack(self.x), as_columns(self.y), self.weights)
        return losses.mean(1) / (1 if self.weights is None else widen(self.weights.mean(1), len(losses)))

    def parameters(self, batch_size: int) -> Iterator[Measure]:
        """Histograms of the weights, and of their gradients on one batch."""
        _, grads = self.stack.gradients(self.x[:, :batch_size], self.y[:, :batch_size], Mode())
        for kind, tensors in (("weights", self.stack.weights), ("gradients", grads)):
            for name, tensor in tensors.items():
                owners = self._tensors[name]
                yield _tags(f"{kind}/{{}}", owners), histogram(tensor, _shapes(owners))

    def activations(self) -> Iterator[Measure]:
        """Histograms of the activations, and the effects of dropout on each layer that it applies to."""
        stack, network, rows = self.stack, self.stack.network, self.x.shape[1]
        owners_of = {layer: self._layers[name] for name, layer in network.walk().items()}
        hidden = [layer for layer in network.learning if isinstance(layer, Dropout)]
        samples, sounding, last = defaultdict(list), defaultdict(list), network.layers[-1][1]

        def observe(layer: Layer, a: Tensor) -> None:
            if layer in hidden or not isinstance(layer, Dropout):
                a = widen(a, layer.runs).flatten(1, -2).float()
                sample, counts = _sample(a, _shapes(owners_of[layer]), layer.shape, SAMPLED_UNITS)
                samples[layer].append(sample if counts is None else sample * counts.unsqueeze(2))
            if layer in hidden:
                sounding[layer].append(F.hardshrink(a, SILENT).sign_().abs_().sum((1, 2)))

        for chunk in self.x.split(stack.chunk_rows, dim=1):
            scores, _ = network.forward(stack.features(chunk), Mode(observe=observe))
            if not isinstance(last, Activation):
                observe(last, scores)

        for layer, chunks in samples.items():
            owners, sample = owners_of[layer], torch.cat(chunks, dim=2) if len(chunks) > 1 else chunks[0]
            units = [math.prod(shape) for shape in _shapes(owners)]
            if not isinstance(layer, Dropout):
                shapes = [(min(count, SAMPLED_UNITS), rows) for count in units]
                yield _tags("activations/{}", owners), histogram(sample, shapes)
                continue
            sounded = torch.stack(sounding[layer]).sum(0) / (rows * sample.new_tensor(units))
            yield _tags("dropout/{}/dropped", owners), self._dropped(layer, units)
            yield _tags("dropout/{}/sparsity", owners), 1 - sounded
            yield _tags("dropout/{}/coadaptation", owners), coadaptation(sample)

    def _dropped(self, layer: Dropout, units: list[int]) -> Tensor:
        """The share of ones that the layer turns to 0, over a few thousand of each run's own."""
        streams = self.stack.streams
        if not layer.active:
            return streams.new_zeros(layer.runs, dtype=torch.float32)
        width = torch.tensor(units, device=streams.device).view(-1, 1, 1)
        rows = math.ceil(4096 / min(units))
        streams = streams if layer.runs == self.stack.runs else widen(streams, self.stack.runs)[: layer.runs]
        kept = layer.kept(noise.hashes(noise.derive(streams, -1), rows))
        own_units = torch.arange(kept.shape[1], device=kept.device).unsqueeze(1) < width
        own = own_units & (torch.arange(rows, device=kept.device) * width < 4096)
        return 1 - (kept * own).sum((1, 2)) / own.sum((1, 2))

    def filters(self) -> Iterator[Measure]:
        """The weights of the first layer's first units, as (R, height, width, channels) bytes."""
        shape, network = self.stack.problem.input_shape, self.stack.network
        if len(shape) != 3 or network.first_learner == len(network.layers):
            return
        name, layer = network.layers[network.first_learner]
        if isinstance(layer, Conv2d):
            tiles = layer.weight[:, :FILTERS]
        elif isinstance(layer, Linear) and layer.products == layer.shape[0] * math.prod(shape):
            tiles = layer.matrix()[:, :FILTERS].unflatten(2, shape)
        else:
            return
        by_count: dict[int, Owners] = defaultdict(dict)
        for row, own in self._layers[name].items():
            by_count[min(own[1][0], FILTERS)][row] = own
        for count, owners in by_count.items():
            yield _tags("filters/{}", owners), _sheet(tiles[:, :count, : 3 if shape[0] == 3 else 1])


def _tags(pattern: str, owners: Owners) -> dict[int, str]:
    tags = {name: pattern.format(name) for name, _ in set(owners.values())}
    return {row: tags[name] for row, (name, _) in owners.items()}


def _shapes(owners: Owners) -> list[Shape]:
    return [owners[row][1] for row in range(len(owners))]


def _sheet(tiles: Tensor) -> Tensor:
    tiles = (tiles / tiles.abs().amax((2, 3, 4), keepdim=True)).nan_to_num(0)  # 0 is mid-grey
    across = math.ceil(math.sqrt(tiles.shape[1]))
    tiles = F.pad(tiles, (0, 1, 0, 1, 0, 0, 0, -tiles.shape[1] % across), value=1)
    sheet = tiles.unflatten(1, (-1, across)).permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)
    return ((sheet + 1) * 127.5).to(torch.uint8)
