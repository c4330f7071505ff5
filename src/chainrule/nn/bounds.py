"""Predicted amounts stay near those that were seen: on a rare row, a network can be off by any factor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved
from chainrule.nn.site import Site

MARGIN = 0.1  # of the range, at each end


class Bounds(Layer):
    """Outside training, y = x held to its range, so ∂C/∂x is ∂C/∂y inside it and 0 beyond."""

    label = "bounds"
    low: Tensor
    high: Tensor

    def __init__(self, site: Site, ranges: Sequence[Sequence[Sequence[float]]]) -> None:
        """`ranges` has the least and the most of each output, for each run."""
        super().__init__(site)
        low, high = torch.tensor(ranges, dtype=site.dtype).split(1, dim=2)  # (R, outputs, 1)
        # Not stored, since a run that starts from these weights has targets of its own.
        self.register_buffer("low", low - MARGIN * (high - low), persistent=False)
        self.register_buffer("high", high + MARGIN * (high - low), persistent=False)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        if mode.training:
            return x, None
        # An infinite score becomes NaN, and so still shows that its run has diverged.
        y = x.clamp(self.low, self.high) + 0 * x
        return y, (x, y)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        return (dy if saved is None else dy * (saved[0] == saved[1])), {}

    def to_torch(self, run: int) -> nn.Module:
        return StockBounds(self.low[run, :, 0], self.high[run, :, 0])


class StockBounds(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low.clone())
        self.register_buffer("high", high.clone())

    def forward(self, x: Tensor) -> Tensor:
        return x.maximum(self.low).minimum(self.high)
