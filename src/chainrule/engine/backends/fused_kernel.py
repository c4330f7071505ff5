"""The Triton kernel behind `fusion.descend_along_product`. Each program owns one tile of the weights."""

import triton
import triton.language as tl
from torch import Tensor

# Among the best of seven on an H100, where one larger tile took twenty times as long.
TILE_UNITS, TILE_INPUTS, TILE_ROWS, WARPS = 32, 64, 16, 2


@triton.jit
def _descend(
    w: tl.tensor,
    v: tl.tensor,
    delta: tl.tensor,
    a: tl.tensor,
    alpha: tl.tensor,
    rate: tl.tensor,
    units: tl.constexpr,  # of all the runs that share a batch
    run_units: tl.constexpr,
    inputs: tl.constexpr,
    rows: tl.constexpr,
    tile_units: tl.constexpr,
    tile_inputs: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    across, down = tl.cdiv(inputs, tile_inputs), tl.cdiv(units, tile_units)
    tile = tl.program_id(0)
    stream = tile // (across * down)
    u = tile // across % down * tile_units + tl.arange(0, tile_units)[:, None]
    i = tile % across * tile_inputs + tl.arange(0, tile_inputs)[None, :]
    unit, b = stream * units + u, tl.arange(0, tile_rows)

    gradient = tl.zeros((tile_units, tile_inputs), tl.float32)
    for first in range(0, rows, tile_rows):
        left, right = first + b[None, :], first + b[:, None]
        deltas = tl.load(delta + unit * rows + left, (u < units) & (left < rows), 0.0)
        values = tl.load(a + (stream * rows + right) * inputs + i, (right < rows) & (i < inputs), 0.0)
        gradient = tl.dot(deltas, values, gradient, input_precision="ieee")

    at, inside, run = unit * inputs + i, (u < units) & (i < inputs), unit // run_units
    velocity = tl.load(alpha + run, u < units) * tl.load(v + at, inside) + gradient
    tl.store(v + at, velocity, inside)
    tl.store(w + at, tl.load(w + at, inside) - tl.load(rate + run, u < units) * velocity, inside)


def launch(w: Tensor, v: Tensor, delta: Tensor, a: Tensor, alpha: Tensor, rate: Tensor) -> None:
    (streams, units, rows), inputs = delta.shape, a.shape[2]
    tiles = streams * triton.cdiv(units, TILE_UNITS) * triton.cdiv(inputs, TILE_INPUTS)
    sizes = units, streams * units // len(w), inputs, rows, TILE_UNITS, TILE_INPUTS, TILE_ROWS
    _descend[(tiles,)](w, v, delta, a, alpha, rate, *sizes, num_warps=WARPS)
