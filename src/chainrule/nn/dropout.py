"""Dropout, with masks from the hashed noise."""

import math

import torch
from torch import Tensor, nn

from chainrule.nn import noise
from chainrule.nn.layer import Grads, Layer, Mode, Saved, widen
from chainrule.nn.site import Site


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
