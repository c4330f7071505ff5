"""A convolution, its batch norm and its max pool as one step, in few passes over the convolution's output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chainrule.nn.convolution import Conv2d
from chainrule.nn.layer import Grads, Layer, Mode, Saved, per_run
from chainrule.nn.layouts import lies_as_maps, to_maps, to_planes
from chainrule.nn.network import Network, Spec, chain
from chainrule.nn.normalization import EPS, BatchNorm, channel_sums
from chainrule.nn.pooling import MaxPool2d
from chainrule.nn.site import Site


class ConvBlock(Network):
    """Computes what its Conv2d, BatchNorm and, if it has one, MaxPool2d do in turn.

    The norm rises or falls with its input, by the sign s of γ. With that sign moved into the kernels, the
    pool can come first, and the norm has a fraction of the values to do. The bias only moves the mean.

        z = (s W) ∗ x      c = pool(z) − μ      y = g c + β, with g = |γ| / σ

    With δ = ∂C/∂y, and n values to a channel of z:

        ∂C/∂β = Σ δ      ∂C/∂γ = s Σ δ c / σ      ∂C/∂z = g · (unpool(δ) − Σ δ / n − (z − μ) Σ δ c / (n σ²))

    ∂C/∂z is written over z.
    """

    label = "block"

    def __init__(self, site: Site, layers: Sequence[Spec] | dict[str, Layer]) -> None:
        super().__init__(site, layers if isinstance(layers, dict) else chain(site, layers))
        if not _is_block([layer for _, layer in self.layers]):
            raise ValueError("Its layers must be a Conv2d, a BatchNorm and, if any more, a MaxPool2d.")

    def _parts(self) -> tuple[Conv2d, BatchNorm, MaxPool2d | None]:
        conv, norm, pool, *_ = *(layer for _, layer in self.layers), None
        return conv, norm, pool  # type: ignore[return-value]

    def forward(self, x: Tensor, mode: Mode, span: slice = slice(None)) -> tuple[Tensor, Saved]:
        # A GPU's compiler joins passes itself. Ranks and bfloat16 need the norm's own statistics.
        if not x.is_cpu or x.dtype == torch.bfloat16 or mode.rows:
            return super().forward(x, mode, span)
        conv, norm, pool = self._parts()
        sign = torch.ones_like(norm.scale).copysign(norm.scale.detach())
        z, convolved = conv.convolve(x, conv.weight * per_run(sign, conv.weight))
        n = z[0, 0].numel()
        if from_batch := mode.training and n > 1:
            mean, variance = _moments(z)
            norm.remember(sign * mean + conv.bias, variance, n)
        else:
            mean, variance = sign * (norm.mean - conv.bias), norm.variance
        pooled, winners = pool.forward(z, mode) if pool else (z, None)
        centred, inverse_sigma = pooled - per_run(mean, z), torch.rsqrt(variance + EPS)
        gain = sign * norm.scale * inverse_sigma
        y = torch.addcmul(per_run(norm.shift, z), centred, per_run(gain, z))
        return y, (convolved, z, winners, centred, sign, mean, inverse_sigma, gain, from_batch)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        if isinstance(saved, list):  # a tape, of the layers one by one
            return super().backward(dy, saved, need_dx)
        convolved, z, winners, centred, sign, mean, inverse_sigma, gain, from_batch = saved
        conv, _, pool = self._parts()
        dshift, dscale = channel_sums(dy), channel_sums(centred.mul_(dy)) * inverse_sigma
        if from_batch:
            n = z[0, 0].numel()
            slope = -gain * dscale * inverse_sigma / n
            dz = torch.addcmul(per_run(-gain * dshift / n - slope * mean, z), z, per_run(slope, z), out=z)
        else:
            dz = z.zero_()
        g = per_run(gain, dy)
        dz = pool.add_to_winners(dz, dy * g, winners) if pool else dz.addcmul_(dy, g)
        dx, dw, _ = conv.gradients(dz, convolved, need_dx, need_db=False)
        dbias = torch.zeros_like(dshift) if from_batch else sign * gain * dshift
        (of_conv, _), (of_norm, _) = self.layers[:2]
        return dx, {
            f"{of_conv}.weight": dw.mul_(per_run(sign, dw)),
            f"{of_conv}.bias": dbias,
            f"{of_norm}.scale": sign * dscale,
            f"{of_norm}.shift": dshift,
        }


def _moments(z: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, (R, C). Torch's kernel for them has no gradient, and no tracing."""
    if z.requires_grad or type(z) is not Tensor:
        return z.mean((2, 3, 4)), z.var((2, 3, 4), correction=0)
    parts = to_maps(z).flatten(1, 3).unbind() if lies_as_maps(z) else [to_planes(z)]
    means, variances = zip(
        *(torch.batch_norm_update_stats(part, None, None, 0.0) for part in parts), strict=True
    )
    return torch.cat(means).view(z.shape[:2]), torch.cat(variances).view(z.shape[:2])


def _is_block(layers: Sequence[Layer]) -> bool:
    return [*map(type, layers)] in ([Conv2d, BatchNorm], [Conv2d, BatchNorm, MaxPool2d])


class ConvNetwork(Network):
    """Runs its layers as ConvBlocks where it can. They keep their own names, weights and noise."""

    def __init__(self, site: Site, layers: dict[str, Layer]) -> None:
        super().__init__(site, layers)
        steps, rest = dict[str, Layer](), list(self.layers)
        while rest:
            size = next((n for n in (3, 2) if _is_block([layer for _, layer in rest[:n]])), 1)
            taken, rest = rest[:size], rest[size:]
            name, layer = taken[0]
            steps[name] = ConvBlock(site, dict(taken)) if size > 1 else layer
        self._blocks = {name for name, step in steps.items() if step is not layers[name]}
        self._joined = (Network(site, steps),)  # in a tuple, or its tensors would be listed twice

    def forward(self, x: Tensor, mode: Mode, span: slice = slice(None)) -> tuple[Tensor, Saved]:
        return self._joined[0].forward(x, mode) if span == slice(None) else super().forward(x, mode, span)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        dx, grads = self._joined[0].backward(dy, saved, need_dx)
        for name in list(grads):
            step, _, own = name.partition(".")
            if step in self._blocks:
                grads[own] = grads.pop(name)
        return dx, grads
