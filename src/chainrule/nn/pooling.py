"""Pooling over a whole image, or over square windows that do not overlap and leave out what fills none."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved, from_planes, to_planes
from chainrule.nn.site import ShapeError, Site


class _Pool(Layer):
    label = "pool"

    def __init__(self, site: Site, size: int) -> None:
        super().__init__(site)
        channels, self.height, self.width = site.image("Pooling")
        if size > min(self.height, self.width):
            raise ShapeError(f"A {size} × {size} pool does not fit its {self.height} × {self.width} input.")
        self.size = size
        self.shape = (channels, self.height // size, self.width // size)


class MaxPool2d(_Pool):
    """Each window's gradient goes to its largest input, the first where several tie."""

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        y, winners = F.max_pool2d(to_planes(x), self.size, return_indices=True)
        return from_planes(y, self.runs), winners

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        zeros = dy.new_zeros(dy.shape[-1], self.height, self.width, self.runs * self.shape[0])
        return self.add_to_winners(from_planes(zeros.permute(0, 3, 1, 2), self.runs), dy, saved), {}

    def add_to_winners(self, dx: Tensor, dy: Tensor, winners: Tensor) -> Tensor:
        """dx + ∂C/∂x, in place if dx lies in memory as a convolution leaves it."""
        planes = to_planes(dx)
        total, places, delta = (t.permute(0, 2, 3, 1).flatten(1, 2) for t in (planes, winners, to_planes(dy)))
        total.scatter_add_(1, places, delta)  # (B, H·W, R·C)
        return from_planes(planes, self.runs)

    def to_torch(self, run: int) -> nn.Module:
        return nn.MaxPool2d(self.size)


class AvgPool2d(_Pool):
    """Each window's gradient is shared equally among its inputs."""

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        return from_planes(F.avg_pool2d(to_planes(x), self.size), self.runs), None

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        shares = F.interpolate(to_planes(dy) / self.size**2, scale_factor=self.size, mode="nearest")
        dx = F.pad(shares, (0, self.width % self.size, 0, self.height % self.size))
        return from_planes(dx, self.runs), {}

    def to_torch(self, run: int) -> nn.Module:
        return nn.AvgPool2d(self.size)


class GlobalAvgPool2d(Layer):
    """Each channel's mean, whose gradient is shared equally among its pixels."""

    label = "global_pool"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        channels, self.height, self.width = site.image("Pooling")
        self.shape = (channels,)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        return x.mean((2, 3)), x

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        return torch.empty_like(saved).copy_(dy[:, :, None, None] / (self.height * self.width)), {}

    def to_torch(self, run: int) -> nn.Module:
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
