"""Two-dimensional convolution."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.errors import UserError
from chainrule.nn.axes import from_planes, to_planes
from chainrule.nn.layer import Grads, Layer, Mode, Saved, twin
from chainrule.nn.site import Site


class Conv2d(Layer):
    """With stride s, over the padded input:  y[o, i, j] = b[o] + Σ W[o, c, u, v] · x[c, si + u, sj + v].

        ∂C/∂W[o, c, u, v] = Σ δ[o, i, j] · x[c, si + u, sj + v]     x correlated with δ
        ∂C/∂x[c, p, q]    = Σ δ[o, i, j] · W[o, c, p − si, q − sj]   δ through the transposed convolution
        ∂C/∂b[o]          = Σ δ[o, i, j]

    The first two sums run on the vendor's kernels, as a dense layer's run on BLAS. Each row of the input
    is one group of a grouped convolution.
    """

    label = "conv"
    shares_input = True

    def __init__(self, site: Site, channels: int, kernel: int, stride: int = 1, padding: int = 0) -> None:
        super().__init__(site)
        inputs, *size = site.image("A convolution")
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in size)
        if min(height, width) < 1:
            raise UserError(
                f"A {kernel} × {kernel} kernel does not fit the {size[0]} × {size[1]} image that reaches it. "
                "Use smaller model.kernels, less model.pool or more model.padding."
            )
        self.stride, self.padding = stride, padding
        self.shape = (channels, height, width)
        fan_in, fan_out = inputs * kernel**2, channels * kernel**2
        self.products = channels * height * width * fan_in
        self.weight = site.weights(channels, inputs, kernel, kernel, fan_in=fan_in, fan_out=fan_out)
        self.bias = site.filled(0.0, channels)

    def _calls(self, x: Tensor) -> int:
        """One call serves all groups, unless its kernel would multiply across them by zeros: 0 × NaN is NaN.

        Tensor cores merge narrow groups, and a CPU's bfloat16 kernels read channels in pairs.
        """
        if x.is_cuda:
            leaks = x.dtype == torch.bfloat16 or (
                x.dtype == torch.float32 and torch.backends.cudnn.allow_tf32
            )
        else:
            leaks = x.dtype == torch.bfloat16 and any(channels % 2 for channels in self.weight.shape[1:3])
        return len(x) if leaks else 1

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        calls = self._calls(x)
        groups = len(x) // calls
        planes = [to_planes(part) for part in x.chunk(calls)]
        weights = self.weight.flatten(0, 1).to(x.dtype, memory_format=torch.channels_last).chunk(calls)
        ys = [
            F.conv2d(*operands, self.stride, self.padding, groups=groups)
            for operands in zip(planes, weights, self.bias.flatten().to(x.dtype).chunk(calls), strict=True)
        ]
        return from_planes(_joined(ys, 1), self.runs), (planes, weights, groups)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        planes, weights, groups = saved
        geometry = [self.stride] * 2, [self.padding] * 2, [1, 1], False, [0, 0], groups
        parts = [
            torch.ops.aten.convolution_backward(
                to_planes(delta), x, w, [len(w)], *geometry, [need_dx, True, True]
            )
            for delta, x, w in zip(dy.chunk(len(planes)), planes, weights, strict=True)
        ]
        dxs, dws, dbs = zip(*parts, strict=True)
        grads = {
            "weight": _joined(dws, 0).unflatten(0, (self.runs, -1)),
            "bias": _joined(dbs, 0).view(self.runs, -1),
        }
        return (from_planes(_joined(dxs, 1), groups * len(planes)) if need_dx else None), grads

    def to_torch(self, run: int) -> nn.Module:
        w, b = self.weight[run], self.bias[run]
        return twin(nn.Conv2d, w.shape[1], len(w), w.shape[2], self.stride, self.padding, weight=w, bias=b)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]
