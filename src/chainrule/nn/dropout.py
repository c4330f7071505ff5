"""Layers that add noise while training: dropout, and random shifts and mirror images."""

import math

import torch
from torch import Tensor, nn

from chainrule.nn import noise
from chainrule.nn.layer import Grads, Layer, Mode, Saved, widen
from chainrule.nn.site import ShapeError, Site


class Dropout(Layer):
    """y = m ⊙ x, where m is 0 with probability p and 1 / (1 − p) otherwise. So ∂C/∂x = m ⊙ ∂C/∂y.

    Scaling while training is weight scaling done early: evaluation leaves x as it is.
    """

    label = "hidden"  # after the layer whose units it drops
    shares_input = True
    units: Tensor
    cut: Tensor
    gain: Tensor

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._rates = site.dropout
        self.active = any(site.dropout)
        gain = torch.tensor([[[1 / (1 - p)]] for p in site.dropout], dtype=site.dtype)  # (R, 1, 1)
        self.register_buffer("gain", gain, persistent=False)
        units = site.unit_keys(math.prod(site.shape) if self.active and not gain.is_meta else 0)
        if self.active:
            cut = torch.tensor([[[noise.LOWEST + p * 2**32]] for p in site.dropout], dtype=torch.float32)
            self.register_buffer("cut", cut, persistent=False)
            self.register_buffer("units", units, persistent=False)

    @property
    def draws(self) -> bool:
        return self.active

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        mode.observe(self, x)
        if mode.keys is None or not self.active:
            return x, None
        mask = self.kept(mode.keys).to(x.dtype).mul_(self.gain).unflatten(1, self.shape)
        return widen(x, self.runs) * mask, mask

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        return (dy if saved is None else dy * saved), {}

    def kept(self, keys: Tensor) -> Tensor:
        """(R, units, B) ones and zeros. Runs with one seed share their draws, and cut them elsewhere."""
        draws = noise.draw(keys, self.units).float().unsqueeze(1)  # (S, 1, units, B)
        cut = self.cut.unflatten(0, (len(draws), -1))  # (S, R/S, 1, 1)
        # Straight into floats: a CPU is several times slower at writing and converting booleans.
        return torch.ge(draws, cut, out=draws.new_empty(*cut.shape[:2], *draws.shape[2:])).flatten(0, 1)

    def to_torch(self, run: int) -> nn.Module:
        return nn.Dropout(self._rates[run])


class Augment(Layer):
    """y[i, j] = x[source(i, j)], so each input's gradient is the sum over the pixels that copied it.

    An image moves by up to `shift` pixels each way, with its edge repeated, and half are mirrored.
    """

    shares_input = True
    choices: Tensor

    def __init__(self, site: Site, shift: int, flip: bool) -> None:
        super().__init__(site)
        _, self.height, self.width = site.image("Augmentation")
        if shift >= min(self.height, self.width):
            raise ShapeError(
                f"A shift of {shift} would move a {self.height} × {self.width} image out of view."
            )
        self.shift, self.flip = shift, flip
        self.register_buffer("choices", site.unit_keys(3), persistent=False)

    def _sources(self, keys: Tensor) -> Tensor:
        """(S, B) keys → (S, B, 1, H·W): where each pixel comes from."""
        down, right, coin = noise.draw(keys, self.choices).unsqueeze(-1).unbind(1)

        def moved(size: int, draws: Tensor) -> Tensor:
            offset = draws % (2 * self.shift + 1) - self.shift
            return (torch.arange(size, device=keys.device) + offset).clamp(0, size - 1)

        rows, columns = moved(self.height, down), moved(self.width, right)
        if self.flip:
            columns = torch.where(coin < 0, self.width - 1 - columns, columns)
        return (rows.unsqueeze(-1) * self.width + columns.unsqueeze(-2)).flatten(2).unsqueeze(2)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        if mode.keys is None or not mode.training:
            return x, None
        groups = max(len(x), len(mode.keys))
        pixels = widen(x, groups).movedim(-1, 1).flatten(3)  # (S, B, C, H·W)
        sources = widen(self._sources(mode.keys), groups).expand_as(pixels)
        return self._images(pixels.gather(3, sources)), sources

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        if saved is None:
            return dy, {}
        pixels = dy.movedim(-1, 1).flatten(3)
        return self._images(torch.zeros_like(pixels).scatter_add_(3, saved, pixels)), {}

    def _images(self, pixels: Tensor) -> Tensor:
        return pixels.unflatten(3, (self.height, self.width)).movedim(1, -1)

    def to_torch(self, run: int) -> nn.Module:
        return nn.Identity()
