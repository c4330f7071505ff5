"""Random changes to training images, and the mean over an image and its mirror image when scoring."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chainrule.nn import noise
from chainrule.nn.layer import Grads, Layer, Mode, Saved, per_run, widen
from chainrule.nn.network import Network, Spec, chain
from chainrule.nn.site import ShapeError, Site


def _for_each_run(value: Any, runs: int) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] * runs


class Augment(Layer):
    """y = m ⊙ (u + c (u − ū) + b), where u[i, j] = x[source(i, j)] and ū is the image's mean.

    An image moves by up to `shift` pixels each way, with its edge repeated. With `flip`, half are mirrored.
    c and b are uniform within ±`contrast` and ±`brightness`. m is 0 in a box that has the share `cutout` of
    each side. With δ = m ⊙ ∂C/∂y, ∂C/∂u = δ + c (δ − δ̄). Each input collects from the pixels that copied it.

    Each strength is one value, or a list with one for each run. Runs with one seed scale the same draws.
    """

    shares_input = True
    choices: Tensor
    strengths: Tensor

    def __init__(
        self,
        site: Site,
        shift: int | Sequence[int] = 0,
        flip: bool | Sequence[bool] = False,
        cutout: float | Sequence[float] = 0.0,
        brightness: float | Sequence[float] = 0.0,
        contrast: float | Sequence[float] = 0.0,
    ) -> None:
        super().__init__(site)
        _, self.height, self.width = site.image("Augmentation")
        shifts, flips, cutouts, brightnesses, contrasts = (
            _for_each_run(each, self.runs) for each in (shift, flip, cutout, brightness, contrast)
        )
        if max(shifts) >= min(self.height, self.width):
            raise ShapeError(
                f"A shift of {max(shifts)} would move a {self.height} × {self.width} image out of view."
            )
        self.cuts, self.lights = any(cutouts), any(brightnesses) or any(contrasts)
        boxes = ([round(share * side) for share in cutouts] for side in (self.height, self.width))
        rows = list(zip(shifts, flips, *boxes, brightnesses, contrasts, strict=True))
        rows = rows[:1] if len(set(rows)) == 1 else rows  # so that runs which share a batch still do
        self.register_buffer("strengths", torch.tensor(rows, dtype=site.dtype), persistent=False)
        self.register_buffer("choices", site.unit_keys(7), persistent=False)

    def _sources(self, draws: Tensor) -> Tensor:
        """(S, B, 1, H·W): where each pixel comes from."""
        shift, flip = self.strengths[:, :2, None, None].long().unbind(1)

        def moved(size: int, draw: Tensor) -> Tensor:
            offset = draw % (2 * shift + 1) - shift
            return (torch.arange(size, device=draw.device) + offset).clamp(0, size - 1)

        rows, columns = moved(self.height, draws[:, 0]), moved(self.width, draws[:, 1])
        columns = torch.where(draws[:, 2] * flip < 0, self.width - 1 - columns, columns)
        return (rows.unsqueeze(-1) * self.width + columns.unsqueeze(-2)).flatten(2).unsqueeze(2)

    def _kept(self, draws: Tensor) -> Tensor:
        """(S, B, 1, H·W): False in the box, whose centre may be any pixel."""
        tall, wide = self.strengths[:, 2:4, None, None].long().unbind(1)

        def outside(size: int, draw: Tensor, length: Tensor) -> Tensor:
            place = torch.arange(size, device=draw.device) - draw % size + length // 2
            return (place < 0) | (place >= length)

        rows, columns = outside(self.height, draws[:, 3], tall), outside(self.width, draws[:, 4], wide)
        return (rows.unsqueeze(-1) | columns.unsqueeze(-2)).flatten(2).unsqueeze(2)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        if mode.keys is None or not mode.training:
            return x, None
        groups = max(len(x), len(mode.keys), len(self.strengths))
        draws = widen(noise.draw(mode.keys, self.choices), groups).unsqueeze(-1)  # (S, 7, B, 1)
        pixels = widen(x, groups).movedim(-1, 1).flatten(3)  # (S, B, C, H·W)
        sources = self._sources(draws).expand_as(pixels)
        pixels, contrast, kept = pixels.gather(3, sources), None, None
        if self.lights:
            amounts = draws[:, 5:] / -float(noise.LOWEST) * self.strengths[:, 4:, None, None]
            brightness, contrast = amounts.to(x.dtype).unsqueeze(-1).unbind(1)
            pixels = _stretched(pixels, contrast) + brightness
        if self.cuts:
            kept = self._kept(draws).to(x.dtype)
            pixels = pixels * kept
        return self._images(pixels), (sources, contrast, kept)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        if saved is None:
            return dy, {}
        sources, contrast, kept = saved
        delta = dy.movedim(-1, 1).flatten(3)
        delta = delta if kept is None else delta * kept
        delta = delta if contrast is None else _stretched(delta, contrast)
        return self._images(torch.zeros_like(delta).scatter_add_(3, sources, delta)), {}

    def _images(self, pixels: Tensor) -> Tensor:
        return pixels.unflatten(3, (self.height, self.width)).movedim(1, -1)

    def to_torch(self, run: int) -> nn.Module:
        return nn.Identity()


def _stretched(pixels: Tensor, contrast: Tensor) -> Tensor:
    return torch.addcmul(pixels, pixels - pixels.mean((2, 3), keepdim=True), contrast)


class MirrorAverage(Network):
    """Outside training y = (F(x) + F(mirror x)) / 2 for the runs that `flip`. Otherwise y = F(x).

    Both views pass through F as one batch, so each gets half of ∂C/∂y, and ∂C/∂x is the sum of theirs.
    """

    label = "features"
    share: Tensor  # of the mirror image

    def __init__(self, site: Site, layers: Sequence[Spec], flip: bool | Sequence[bool] = True) -> None:
        super().__init__(site, chain(site, layers))
        self.flips = _for_each_run(flip, self.runs)
        share = torch.tensor([flips / 2 for flips in self.flips], dtype=site.dtype)
        self.register_buffer("share", share, persistent=False)

    def forward(self, x: Tensor, mode: Mode, span: slice = slice(None)) -> tuple[Tensor, Saved]:
        if mode.training or not any(self.flips):
            y, tape = super().forward(x, mode, span)
            return y, (tape, False)
        rows = x.movedim(-1, 1)
        y, tape = super().forward(torch.cat([rows, rows.flip(-1)], 1).movedim(1, -1), mode, span)
        plain, mirrored = widen(y, self.runs).chunk(2, -1)
        return plain.lerp(mirrored, per_run(self.share.to(y.dtype), y)), (tape, True)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        tape, has_both = saved
        if not has_both:
            return super().backward(dy, tape, need_dx)
        mirrored = dy * per_run(self.share.to(dy.dtype), dy)
        dx, grads = super().backward(torch.cat([dy - mirrored, mirrored], -1), tape, need_dx)
        rows = dy.shape[-1]
        return (None if dx is None else dx[..., :rows] + dx[..., rows:].flip(-2)), grads

    def to_torch(self, run: int) -> nn.Sequential:
        layers = super().to_torch(run)
        return nn.Sequential(BothViews(layers)) if self.flips[run] else layers


class BothViews(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x) if self.training else (self.layers(x) + self.layers(x.flip(-1))) / 2
