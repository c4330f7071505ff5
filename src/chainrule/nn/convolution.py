"""Two-dimensional convolution, alone or with the max pool after it, and a fixed one that whitens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved, per_run, regroup, twin
from chainrule.nn.layouts import from_planes, to_planes
from chainrule.nn.pooling import MaxPool2d
from chainrule.nn.site import ShapeError, Site
from chainrule.nn.winograd import PATCH, TILE, Transformed, Winograd, winograd_pays

WHITENING_FLOOR = 5e-4  # ε, as a share of a pixel's mean square


class Conv2d(Layer):
    """With stride s, over the padded input:  y[o, i, j] = b[o] + Σ W[o, c, u, v] · x[c, si + u, sj + v].

        ∂C/∂W[o, c, u, v] = Σ δ[o, i, j] · x[c, si + u, sj + v]     x correlated with δ
        ∂C/∂x[c, p, q]    = Σ δ[o, i, j] · W[o, c, p − si, q − sj]   δ through the transposed convolution
        ∂C/∂b[o]          = Σ δ[o, i, j]

    The first two sums run on the vendor's kernels, as a dense layer's run on BLAS. Each row of the input
    is one group of a grouped convolution. On a CPU, a wide 3 × 3 one is faster in Winograd's form.
    """

    label = "conv"
    shares_input = True

    def __init__(
        self,
        site: Site,
        channels: int,
        kernel: int,
        stride: int = 1,
        padding: int = 0,
        identity: bool = False,
    ) -> None:
        """With `identity`, each of the first channels starts as a copy of an input channel."""
        super().__init__(site)
        inputs, *size = site.image("A convolution")
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in size)
        if min(height, width) < 1:
            raise ShapeError(f"A {kernel} × {kernel} kernel does not fit its {size[0]} × {size[1]} input.")
        self.stride, self.padding = stride, padding
        self.shape = (channels, height, width)
        fan_in, fan_out = inputs * kernel**2, channels * kernel**2
        self.products = channels * height * width * fan_in
        self.weight = site.weights(channels, inputs, kernel, kernel, fan_in=fan_in, fan_out=fan_out)
        self.bias = site.filled(0.0, channels)
        if identity and not self.weight.is_meta:
            copies = self.weight[:, :inputs].zero_()
            copies[..., kernel // 2, kernel // 2] = torch.eye(copies.shape[1], inputs)
        self.winograd = None
        if (kernel, stride) == (3, 1) and padding <= 2 and winograd_pays(inputs, *self.shape):
            self.winograd = Winograd(size[0], size[1], padding, site.dtype)
            self.workspace = inputs * height * width * PATCH**2 // TILE**2

    def _calls(self, x: Tensor) -> int:
        """One call serves all groups, unless its kernel would multiply across them by zeros: 0 × NaN is NaN.

        Tensor cores merge narrow groups, and a CPU's bfloat16 kernels read channels in pairs.
        """
        if x.is_cuda:
            leaks = x.dtype == torch.bfloat16 or (
                x.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
            )
        else:
            leaks = x.dtype == torch.bfloat16 and any(channels % 2 for channels in self.weight.shape[1:3])
        return len(x) if leaks else 1

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Saved]:
        if self.winograd and x.is_cpu and x.dtype == weight.dtype:  # bfloat16 has too few digits for it
            y, transformed = self.winograd.forward(x, weight)
            return (y if bias is None else y.add_(per_run(bias, y))), transformed
        calls = self._calls(x)
        planes = [to_planes(part) for part in x.chunk(calls)]
        kernels = weight.flatten(0, 1).to(x.dtype, memory_format=torch.channels_last).chunk(calls)
        biases = [None] * calls if bias is None else bias.flatten().to(x.dtype).chunk(calls)
        ys = [
            F.conv2d(part, w, b, self.stride, self.padding, groups=len(x) // calls)
            for part, w, b in zip(planes, kernels, biases, strict=True)
        ]
        return from_planes(_joined(ys, 1), self.runs), (planes, kernels)

    def gradients(
        self, dy: Tensor, saved: Saved, need_dx: bool, need_db: bool = True
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """∂C/∂x, ∂C/∂W and ∂C/∂b of `convolve`."""
        if self.winograd and isinstance(saved, Transformed):
            return *self.winograd.backward(dy, saved, need_dx), dy.sum((2, 3, 4)) if need_db else None
        planes, kernels = saved
        calls, groups = len(planes), planes[0].shape[1] // self.weight.shape[2]
        geometry = [self.stride] * 2, [self.padding] * 2, [1, 1], False, [0, 0], groups
        parts = [
            torch.ops.aten.convolution_backward(
                to_planes(delta), x, w, [len(w)], *geometry, [need_dx, True, need_db]
            )
            for delta, x, w in zip(dy.chunk(calls), planes, kernels, strict=True)
        ]
        dxs, dws, dbs = zip(*parts, strict=True)
        return (
            from_planes(_joined(dxs, 1), groups * calls) if need_dx else None,
            _joined(dws, 0).unflatten(0, (self.runs, -1)),
            _joined(dbs, 0).view(self.runs, -1) if need_db else None,
        )

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        return self.convolve(x, self.weight, self.bias)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        dx, dw, db = self.gradients(dy, saved, need_dx)
        assert db is not None
        return dx, {"weight": dw, "bias": db}

    def to_torch(self, run: int) -> nn.Module:
        w, b = self.weight[run], self.bias[run]
        return twin(nn.Conv2d, w.shape[1], len(w), w.shape[2], self.stride, self.padding, weight=w, bias=b)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]


class Whiten(Conv2d):
    """A fixed convolution, whose outputs are uncorrelated over the training patches, and of equal size.

    With the patches' `moments` E[p pᵀ] = V Λ Vᵀ, its kernels are the rows of ±(Λ + ε)^−½ Vᵀ. Both signs are
    there so that a rectifier after it loses nothing. ε keeps directions of next to no variance quiet.
    """

    label = "whiten"

    def __init__(self, site: Site, moments: Sequence[Sequence[float]], stride: int = 1) -> None:
        inputs = site.image("Whitening")[0]
        kernel = math.isqrt(len(moments) // inputs)
        super().__init__(replace(site, init="zeros"), 2 * len(moments), kernel, stride)
        variances, directions = np.linalg.eigh(np.array(moments))
        # An eigenvector's sign is up to the library, so it is settled here.
        directions *= np.copysign(1, np.sqrt(np.arange(1, len(moments) + 1)) @ directions)
        floor = WHITENING_FLOOR * (variances.mean() or 1)
        rows = torch.tensor(directions.T / np.sqrt(variances + floor)[:, None], dtype=site.dtype)
        weight, bias = self.weight.data, self.bias.data
        del self.weight, self.bias
        self.register_buffer("weight", weight.copy_(torch.cat([rows, -rows]).view(weight.shape[1:])))
        self.register_buffer("bias", bias, persistent=False)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        return super().backward(dy, saved, need_dx)[0], {}


class PooledConv2d(Conv2d):
    """Computes what Conv2d then MaxPool2d do. The vendor's kernels vectorise over channels, and with few
    of them most lanes idle. Here the lanes run along the batch.

    A p × p pool of a k × k convolution sees a patch of side k + p − 1. Each place in the pool is the kernel
    at one offset in that patch, with zeros around it. With those p² kernels as the rows of K, and the
    patches as the columns of P:

        Z = K P      y = max over the places of Z, + b      ∂C/∂K = δ Pᵀ      ∂C/∂P = Kᵀ δ

    δ is ∂C/∂y at the place of the maximum; places that tie share it. Then each weight collects from its
    p² copies in K, and each pixel from its copies in P.
    """

    def __init__(self, site: Site, channels: int, kernel: int, padding: int, pool: int) -> None:
        super().__init__(site, channels, kernel, 1, padding)
        self.input_shape = site.shape
        self.shape = MaxPool2d(site.child(self.shape), pool).shape
        self.kernel, self.pool, self.side = kernel, pool, kernel + pool - 1
        self.places = list(product(range(pool), repeat=2))
        self.workspace = (site.shape[0] * self.side**2 + channels * pool**2) * self.shape[1] * self.shape[2]

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        p, side, w = self.pool, self.side, self.weight.to(x.dtype)
        copies = [F.pad(w, (j, p - 1 - j, i, p - 1 - i)) for i, j in self.places]
        kernels = torch.cat(copies, dim=1).flatten(2)  # (R, p²·O, C·side²)
        padded = F.pad(x.contiguous(), (0, 0, *[self.padding] * 4)) if self.padding else x.contiguous()
        windows = padded.unfold(2, side, p).unfold(3, side, p)  # (S, C, H, W, B, side, side)
        patches = windows.permute(0, 1, 5, 6, 2, 3, 4).flatten(1, 3).flatten(2)  # (S, C·side², H·W·B)
        z = regroup(torch.bmm(regroup(kernels, len(x)), patches), self.runs)
        z = z.view(self.runs, p * p, *self.shape, x.shape[-1])
        largest = z.amax(1)
        return largest + per_run(self.bias.to(x.dtype), largest), (kernels, patches, z, largest)

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        kernels, patches, z, largest = saved
        won = torch.eq(z, largest.unsqueeze(1), out=torch.empty_like(z))
        delta = won.mul_((dy / won.sum(1)).unsqueeze(1)).flatten(1, 2).flatten(2)  # (R, p²·O, H·W·B)
        dk = regroup(torch.bmm(patches, regroup(delta, len(patches)).mT).mT, self.runs)
        dk = dk.reshape(self.runs, len(self.places), *self.weight.shape[1:3], self.side, self.side)
        k = self.kernel
        dw = torch.stack([dk[:, n, :, :, i : i + k, j : j + k] for n, (i, j) in enumerate(self.places)]).sum(
            0
        )
        dx = self._fold(torch.bmm(kernels.mT, delta), dy.shape[-1]) if need_dx else None
        return dx, {"weight": dw, "bias": dy.sum((2, 3, 4))}

    def _fold(self, dpatches: Tensor, rows: int) -> Tensor:
        """Add each patch's gradient back where the patch came from, a p × p tile at a time."""
        (channels, height, width), (_, down, across) = self.input_shape, self.shape
        p, side, edge = self.pool, self.side, self.padding
        dpatches = dpatches.view(self.runs, channels, side, side, down, across, rows)
        rows_of_tiles, columns_of_tiles = (math.ceil((size + 2 * edge) / p) for size in (height, width))

        def placed(u: int, v: int) -> Tensor:
            """Tile (u, v) of every patch, as (R, C, rows of tiles, p, columns of tiles, p, B)."""
            tile = dpatches[:, :, u * p : (u + 1) * p, v * p : (v + 1) * p].permute(0, 1, 4, 2, 5, 3, 6)
            sideways = (0, p - tile.shape[5], v, columns_of_tiles - across - v)
            return F.pad(tile, (0, 0, *sideways, 0, p - tile.shape[3], u, rows_of_tiles - down - u))

        dx = reduce(Tensor.add_, (placed(u, v) for u, v in product(range(math.ceil(side / p)), repeat=2)))
        return dx.flatten(2, 3).flatten(3, 4)[:, :, edge : edge + height, edge : edge + width]

    def to_torch(self, run: int) -> nn.Module:
        return nn.Sequential(super().to_torch(run), nn.MaxPool2d(self.pool))
