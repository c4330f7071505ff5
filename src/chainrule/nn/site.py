"""Where a layer is built: what reaches it, its initial weights and its noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from chainrule.nn import noise


class ShapeError(ValueError):
    """A layer does not fit what reaches it."""


@dataclass(frozen=True)
class Site:
    shape: tuple[int, ...]  # of one example as it reaches the layer
    seeds: tuple[int, ...]  # one for each run
    index: int = 0  # the layer's place in its network
    dtype: torch.dtype = torch.float32
    init: str = "xavier"
    init_scale: float = 1.0
    dropout: tuple[float, ...] = ()  # each run's rate
    # A layer shares these with the layers inside it, so that each gets weights and masks of its own.
    weight_draws: Iterator[int] = field(default_factory=count, repr=False)
    noise_draws: Iterator[int] = field(default_factory=count, repr=False)

    def child(self, shape: tuple[int, ...]) -> "Site":
        """For a layer inside this site's, which examples reach in `shape`."""
        return replace(self, shape=shape)

    def placed(self, index: int) -> "Site":
        """For the layer at another place of the network."""
        return replace(self, index=index, weight_draws=count(), noise_draws=count())

    def unit_keys(self, units: int) -> Tensor:
        """A fixed random key for each unit, to draw noise with. Each call gives other keys."""
        keys, draw = noise.unit_keys(self.index, units), next(self.noise_draws)
        return noise.derive(keys, draw) if draw else keys

    def weights(self, *shape: int, fan_in: int, fan_out: int) -> nn.Parameter:
        """Random (R, *shape) weights. A run's depend on its own seed and on this layer's place alone."""
        weights = self.filled(0.0, *shape)
        if weights.is_meta or self.init == "zeros":
            return weights
        variance = {
            "he": 2 / fan_in,
            "xavier": 2 / (fan_in + fan_out),
            "normal": 1 / fan_in,
            "uniform": 1 / (3 * fan_in),  # between ±1/√fan_in
        }[self.init]
        draw, scale = next(self.weight_draws), math.sqrt(variance)
        values, seeds = weights.numpy(), np.array(self.seeds)
        for seed in set(self.seeds):
            rng = np.random.default_rng([seed, self.index, draw])
            unit = rng.uniform(-(3**0.5), 3**0.5, shape) if self.init == "uniform" else rng.normal(size=shape)
            values[seeds == seed] = unit * self.init_scale * scale
        return weights

    def filled(self, value: float, *shape: int) -> nn.Parameter:
        """An (R, *shape) parameter that starts at `value`."""
        return nn.Parameter(
            torch.full((len(self.seeds), *shape), value, dtype=self.dtype), requires_grad=False
        )

    def own_units(self, widths: Sequence[int]) -> Tensor:
        """(R, units, 1): 1 for the units that a run of each width has, and 0 for its padding."""
        return (torch.arange(self.shape[0]) < torch.tensor(widths)[:, None]).to(self.dtype).unsqueeze(-1)

    def features(self, layer: str) -> int:
        if len(self.shape) != 1:
            raise ShapeError(
                f"{layer} needs flat rows, and gets shape {self.shape}. Put a Flatten before it."
            )
        return self.shape[0]

    def image(self, layer: str) -> tuple[int, int, int]:
        if len(self.shape) != 3:
            raise ShapeError(f"{layer} needs images (channels, height, width), and gets shape {self.shape}.")
        channels, height, width = self.shape
        return channels, height, width
