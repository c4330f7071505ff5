"""Pooling over a whole image, or over square windows that do not overlap and leave out what fills none."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved
from chainrule.nn.layouts import from_maps, from_planes, lies_as_maps, to_maps, to_planes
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
        in_maps = lies_as_maps(x)
        y, winners = F.max_pool2d(self._images(x, in_maps), self.size, return_indices=True)
        return self._activations(y, in_maps), (winners, in_maps)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        winners, in_maps = saved
        zeros = dy.new_zeros(len(winners), self.height, self.width, winners.shape[1]).permute(0, 3, 1, 2)
        return self.add_to_winners(self._activations(zeros, in_maps), dy, saved), {}

    def add_to_winners(self, dx: Tensor, dy: Tensor, saved: Saved) -> Tensor:
        """dx + ∂C/∂x, in place if dx lies in memory as x did."""
        winners, in_maps = saved
        images, delta = self._images(dx, in_maps), self._images(dy, in_maps)
        total, places, delta = (t.permute(0, 2, 3, 1).flatten(1, 2) for t in (images, winners, delta))
        total.scatter_add_(1, places, delta)  # (images, H·W, channels)
        return self._activations(images, in_maps)

    def _images(self, x: Tensor, in_maps: bool) -> Tensor:
        """Pooling treats all channels alike, so a run's maps pass for one image of B·C channels."""
        return to_maps(x).flatten(3).permute(0, 3, 1, 2) if in_maps else to_planes(x)

    def _activations(self, images: Tensor, in_maps: bool) -> Tensor:
        if in_maps:
            return from_maps(images.permute(0, 2, 3, 1).unflatten(3, (-1, self.shape[0])))
        return from_planes(images, self.runs)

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
