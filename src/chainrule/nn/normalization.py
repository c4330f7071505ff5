"""Normalisation: of each feature or channel over the batch, and of each example over its features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved, per_run, twin
from chainrule.nn.site import Site

EPS = 1e-5
MOMENTUM = 0.1


class BatchNorm(Layer):
    """y = γ x̂ + β with x̂ = (x − μ) / σ. Over the n values that share a μ, with δ = ∂C/∂y:

        ∂C/∂β = Σ δ      ∂C/∂γ = Σ δ x̂      ∂C/∂x = γ / σ · (δ − ∂C/∂β / n − x̂ · ∂C/∂γ / n)

    Evaluation takes μ and σ from running averages, which are constants, so the last two terms vanish.
    So does a batch that gives a single value, which has no spread to measure.
    """

    label = "norm"
    mean: Tensor
    variance: Tensor

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        channels = site.shape[0]
        self.scale, self.shift = site.filled(1.0, channels), site.filled(0.0, channels)
        self.register_buffer("mean", site.filled(0.0, channels).data)
        self.register_buffer("variance", site.filled(1.0, channels).data)

    def remember(self, mean: Tensor, variance: Tensor, n: int) -> None:
        """Move the running averages towards a batch's moments, of n values each."""
        self.mean.lerp_(mean.detach(), MOMENTUM)
        self.variance.lerp_(variance.detach() * (n / (n - 1)), MOMENTUM)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        x = x.to(self.scale.dtype)  # statistics need more than bfloat16
        n = math.prod(self.shape[1:]) * (mode.rows or x.shape[-1])
        from_batch = mode.training and n > 1
        mean = mode.total(channel_sums(x)) / n if from_batch else self.mean
        centred = x - per_run(mean, x)
        variance = mode.total(channel_sums(centred * centred)) / n if from_batch else self.variance
        if from_batch:
            self.remember(mean, variance, n)
        # x̂ is never formed: 1 / σ joins the factors that are one to a channel, which saves a pass each way.
        inverse_sigma = torch.rsqrt(variance + EPS)
        y = (centred * per_run(self.scale * inverse_sigma, x)).add_(per_run(self.shift, x))
        return y, (centred, inverse_sigma, n if from_batch else None, mode)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        centred, inverse_sigma, n, mode = saved
        dy, gain = dy.to(centred.dtype), self.scale * inverse_sigma
        dshift, dscale = channel_sums(dy), channel_sums(dy * centred) * inverse_sigma
        dx = dy * per_run(gain, dy)
        if n is not None:
            dx.sub_(per_run(gain * mode.total(dshift) / n, dx))
            dx.addcmul_(centred, per_run(gain * inverse_sigma * mode.total(dscale) / n, dx), value=-1)
        return dx, {"scale": dscale, "shift": dshift}

    def to_torch(self, run: int) -> nn.Module:
        return twin(
            nn.BatchNorm2d if len(self.shape) == 3 else nn.BatchNorm1d,
            self.shape[0],
            weight=self.scale[run],
            bias=self.shift[run],
            running_mean=self.mean[run],
            running_var=self.variance[run],
        )


def channel_sums(x: Tensor) -> Tensor:
    """(R, C, ..., B) → (R, C)"""
    return x.sum(list(range(2, x.ndim)))


class LayerNorm(Layer):
    """y = γ x̂ + β with x̂ = (x − μ) / σ, over the n values of one example. With g = γ ∂C/∂y:

    ∂C/∂β = Σ ∂C/∂y      ∂C/∂γ = Σ x̂ ∂C/∂y      ∂C/∂x = (g − Σ g / n − x̂ Σ g x̂ / n) / σ
    """

    label = "layer_norm"
    n: Tensor
    own: Tensor | None

    def __init__(self, site: Site, widths: Sequence[int] = ()) -> None:
        """`widths` are the runs' own numbers of units, where some are padded."""
        super().__init__(site)
        self.scale, self.shift = site.filled(1.0, *site.shape), site.filled(0.0, *site.shape)
        n = torch.tensor(widths or [math.prod(site.shape)], dtype=site.dtype).view(-1, 1, 1)
        self.register_buffer("n", n, persistent=False)
        self.register_buffer(
            "own", site.own_units(widths) if len(set(widths)) > 1 else None, persistent=False
        )

    def _mean(self, x: Tensor) -> Tensor:
        return x.sum(1, keepdim=True) / self.n

    def _centred(self, x: Tensor) -> Tensor:
        return x - self._mean(x) if self.own is None else torch.addcmul(x, self.own, self._mean(x), value=-1)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        x = x.flatten(1, -2).to(self.scale.dtype)
        centred = self._centred(x if self.own is None else x * self.own)  # so the padding gets no gradient
        inverse_sigma = torch.rsqrt(self._mean(centred * centred) + EPS)
        normed = centred * inverse_sigma
        y = (normed * self.scale.view(self.runs, -1, 1)).add_(self.shift.view(self.runs, -1, 1))
        return y.unflatten(1, self.shape), (normed, inverse_sigma)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        normed, inverse_sigma = saved
        dy = dy.flatten(1, -2).to(normed.dtype)
        g = dy * self.scale.view(self.runs, -1, 1)
        dx = self._centred(g).addcmul_(normed, self._mean(g * normed), value=-1).mul_(inverse_sigma)
        grads = {"scale": (dy * normed).sum(-1), "shift": dy.sum(-1)}
        return dx.unflatten(1, self.shape), {name: grad.view_as(self.scale) for name, grad in grads.items()}

    def to_torch(self, run: int) -> nn.Module:
        return twin(nn.LayerNorm, self.shape, weight=self.scale[run], bias=self.shift[run])
