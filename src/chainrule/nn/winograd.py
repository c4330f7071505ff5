"""A 3 × 3 convolution with a quarter of the multiplications (Lavin and Gray 2016)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from chainrule.nn.layer import widen
from chainrule.nn.layouts import from_maps, laid_as, to_maps

TILE, PATCH = 4, 6  # a side of outputs, and of the inputs that they depend on
POINTS = (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))  # and ∞; with these, float32 is off by 1e-6
PASS_PRODUCTS = 20  # moving a transformed value through memory takes as long as this many multiply-adds


def _vandermonde(coefficients: int) -> np.ndarray:
    """Evaluates a polynomial at the points. At ∞ that is its last coefficient."""
    return np.vstack([np.vander(POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _banded(block: np.ndarray, first: int, side: int, tiles: int) -> np.ndarray:
    """(6, tiles, side): `block` at each tile's place along a side. Beyond its ends lie zeros."""
    matrix = np.zeros((PATCH, tiles, TILE * tiles + PATCH))
    for tile in range(tiles):
        matrix[:, tile, TILE * tile : TILE * tile + block.shape[1]] = block
    return matrix[..., first : first + side]


def winograd_pays(inputs: int, channels: int, height: int, width: int) -> bool:
    """On a CPU, for outputs of this size. The transforms cost more than they save on few channels."""
    values = PATCH**2 * math.ceil(height / TILE) * math.ceil(width / TILE)
    products = values * (inputs * channels + (width + PASS_PRODUCTS) * (inputs + channels))
    return products < 0.9 * (9 * height * width * inputs * channels)


class Transformed(NamedTuple):
    x: Tensor
    kernels: Tensor  # U, as (R, 36, O, C)
    patches: list[list[Tensor]]  # V, as (36, tiles·B, C), for each run and each row of tiles


class Winograd(nn.Module):
    """Convolving multiplies polynomials, and their product at a point takes one multiplication.

    For a 6 × 6 patch x, its 4 × 4 outputs y and a kernel w, with matrices A, B and G that evaluate and
    interpolate at six points:

        V = Bᵀ x B      U = G w Gᵀ      M = Σ U ⊙ V over the input channels      y = Aᵀ M A

    So M is 36 dense products. Every step is linear, and the backward is their transposes:

        δ = A ∂C/∂y Aᵀ      ∂C/∂w = Gᵀ (Σ δ ⊙ V) G      ∂C/∂x = B (Σ δ ⊙ U) Bᵀ

    It takes one row of tiles at a time, which then stays in cache.
    """

    g: Tensor  # G ⊗ G
    b_rows: Tensor  # Bᵀ at each tile's place, as (6, tiles, H)
    b_columns: Tensor
    a_rows: Tensor
    a_columns: Tensor

    def __init__(self, height: int, width: int, padding: int, dtype: torch.dtype) -> None:
        super().__init__()
        a, g, b = _vandermonde(TILE), _vandermonde(3), np.linalg.inv(_vandermonde(PATCH)).T
        matrices = {"g": np.kron(g, g)}
        for axis, side in (("rows", height), ("columns", width)):
            outputs = side + 2 * padding - 2
            tiles = math.ceil(outputs / TILE)
            matrices[f"b_{axis}"] = _banded(b, padding, side, tiles)
            matrices[f"a_{axis}"] = _banded(a, 0, outputs, tiles)
        for name, matrix in matrices.items():
            self.register_buffer(name, torch.tensor(matrix.copy(), dtype=dtype), persistent=False)
        # For each row of tiles: the rows of x that it reads, and the rows of y that it gives.
        self.bands = [
            (slice(max(0, top - padding), top - padding + PATCH), slice(top, top + TILE))
            for top in range(0, height + 2 * padding - 2, TILE)
        ]

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Transformed]:
        runs, channels, inputs = weight.shape[:3]
        maps = widen(to_maps(x), runs)
        kernels = (self.g @ weight.reshape(runs, -1, 9).mT).view(runs, -1, channels, inputs)
        y = x.new_empty(runs, self.a_rows.shape[2], self.a_columns.shape[2], x.shape[-1], channels)
        patches: list[list[Tensor]] = [[] for _ in range(runs)]
        for run, own in enumerate(patches):
            for band, (read, given) in enumerate(self.bands):
                own.append(_to_points(maps[run, read], self.b_rows[:, band, read], self.b_columns))
                products = torch.bmm(own[-1], kernels[run].mT)
                _to_pixels(products, self.a_rows[:, band, given], self.a_columns, y[run, given], add=False)
        return from_maps(y), Transformed(x, kernels, patches)

    def backward(self, dy: Tensor, saved: Transformed, need_dx: bool) -> tuple[Tensor | None, Tensor]:
        (x, kernels, patches), dy = saved, to_maps(dy)
        runs, _, channels, inputs = kernels.shape
        dx = dy.new_zeros(runs, *x.shape[2:], inputs) if need_dx else None
        dkernels = torch.empty_like(kernels)
        for run, own in enumerate(patches):
            for band, (read, given) in enumerate(self.bands):
                delta = _to_points(dy[run, given], self.a_rows[:, band, given], self.a_columns)
                dkernels[run].baddbmm_(delta.mT, own[band], beta=min(band, 1))
                if dx is not None:  # patches overlap, so their gradients add up
                    dpatches = torch.bmm(delta, kernels[run])
                    _to_pixels(dpatches, self.b_rows[:, band, read], self.b_columns, dx[run, read], add=True)
        dweight = (self.g.T @ dkernels.flatten(2)).mT.contiguous().view(runs, channels, inputs, 3, 3)
        return (None if dx is None else laid_as(x, from_maps(dx))), dweight


def _to_points(band: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(rows, W, B, C) → (36, tiles·B, C)"""
    half = (rows @ band.flatten(1)).view(PATCH, band.shape[1], -1)
    return (columns.flatten(0, 1) @ half).view(PATCH**2, -1, band.shape[-1])


def _to_pixels(points: Tensor, rows: Tensor, columns: Tensor, band: Tensor, add: bool) -> None:
    """The transpose of `_to_points`, into `band`."""
    across = columns.flatten(0, 1).T
    half = across @ points.view(PATCH, across.shape[1], -1)
    band.flatten(1).addmm_(rows.T, half.flatten(1), beta=int(add))
