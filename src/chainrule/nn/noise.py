"""Random numbers as a pure function of (seed, epoch, position, layer, unit).

A generator's numbers would depend on a run's stack-mates, the device and the compiler. A hash does not.
Stored hashed layers depend on these functions, so their values are part of the checkpoint format.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

LOWEST = -(2**31)  # hashes are uniform over the int32 range


def _xorshift(x: Tensor, bits: int) -> Tensor:
    """x ^ (x >> bits), as for unsigned numbers, through one new tensor."""
    return x.bitwise_right_shift(bits).bitwise_and_(2 ** (32 - bits) - 1).bitwise_xor_(x)


def mix(x: Tensor) -> Tensor:
    """Scramble int32 values one to one. The constants are those of MurmurHash3's finalizer."""
    return _finish(_xorshift(x, 16))


def _finish(x: Tensor) -> Tensor:
    return _xorshift(_xorshift(x.mul_(-0x7A143595), 13).mul_(-0x3D4D51CB), 16)


def hashes(keys: Tensor, count: int, first: int = 0) -> Tensor:
    """(...) keys → (..., count): for each key, the hashes of the counters from `first` on. None repeats."""
    counters = torch.arange(first, first + count, dtype=torch.int32, device=keys.device)
    return mix(keys.unsqueeze(-1) ^ mix(counters + 1))


def derive(keys: Tensor, counter: int) -> Tensor:
    """Independent keys for one epoch or one purpose."""
    return hashes(keys, 1, first=counter).squeeze(-1)


def seed_keys(seeds: Sequence[int]) -> Tensor:
    return mix(torch.tensor([seed + LOWEST for seed in seeds], dtype=torch.int32, device="cpu"))


def unit_keys(layer: int, units: int) -> Tensor:
    """A fixed key for each unit of a layer."""
    return hashes(derive(seed_keys([0]), -2 - layer), units)[0]


def draw(row_keys: Tensor, units: Tensor) -> Tensor:
    """(S, B) keys of a batch's rows and (U,) keys of units → (S, U, B) hashes: mix(row ^ unit).

    A shift passes through ^, so where the result is large, its first is done on the keys.
    """
    if row_keys.numel() * len(units) < 2**14:
        return mix(row_keys.unsqueeze(1) ^ units.unsqueeze(1))
    return _finish(_xorshift(row_keys, 16).unsqueeze(1) ^ _xorshift(units, 16).unsqueeze(1))
