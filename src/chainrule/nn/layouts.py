"""How images lie in memory. Their axes are always (R, C, H, W, B), and each kernel wants its own order.

    planes   (B, H, W, R, C)   for the vendor's convolutions, with the runs as groups of channels
    maps     (R, H, W, B, C)   for Winograd's, whose products run over rows and columns of pixels

Element-wise layers and max pooling keep the order that they get, so a chain of convolutions copies nothing.
"""

import torch
from torch import Tensor


def to_planes(x: Tensor) -> Tensor:
    """(R, C, H, W, B) → (B, R·C, H, W), in channels-last memory."""
    return x.movedim(-1, 0).flatten(1, 2).contiguous(memory_format=torch.channels_last)


def from_planes(planes: Tensor, runs: int) -> Tensor:
    return planes.unflatten(1, (runs, planes.shape[1] // runs)).movedim(0, -1)


def to_maps(x: Tensor) -> Tensor:
    """(R, C, H, W, B) → (R, H, W, B, C), in that order in memory."""
    return x.movedim(1, -1).contiguous()


def from_maps(maps: Tensor) -> Tensor:
    return maps.movedim(-1, 1)


def lies_as_maps(x: Tensor) -> bool:
    return x.numel() > 0 and x.movedim(1, -1).is_contiguous()  # one of several ranks may get no rows


def laid_as(x: Tensor, dx: Tensor) -> Tensor:
    """dx in the order of x, since an element-wise pass over two orders takes several times as long."""
    return dx if dx.stride() == x.stride() or dx.shape != x.shape else torch.empty_like(x).copy_(dx)
