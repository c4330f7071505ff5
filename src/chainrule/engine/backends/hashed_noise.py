"""A stock module's random numbers, from the runs' own keys in place of torch's generator.

Under vmap every way of asking for dropout, inside attention too, reaches the kernels as one draw with the
runs along its first axis. That draw is answered here.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from chainrule.nn import noise
from chainrule.nn.layer import widen

UnitKeys = Callable[[int, int], Tensor]  # for a draw's number, this many fixed keys


class HashedNoise(TorchDispatchMode):
    def __init__(self, keys: Tensor, unit_keys: UnitKeys) -> None:
        """`keys` are (S, 1): a step's key for each stream."""
        super().__init__()
        self.keys, self.unit_keys, self.draws = keys, unit_keys, 0

    def _hashes(self, like: Tensor) -> Tensor:
        """(S, *like.shape[1:]), uniform over the int32 range."""
        self.draws += 1
        units = self.unit_keys(self.draws, math.prod(like.shape[1:]))
        return noise.draw(self.keys, units).view(len(self.keys), *like.shape[1:])

    def _kept(self, like: Tensor, chance: float) -> Tensor:
        draws = self._hashes(like)
        cut = min(int(noise.LOWEST + chance * 2**32), 2**31 - 1)
        return widen(torch.lt(draws, cut, out=torch.empty_like(draws)).to(like.dtype), len(like))

    def _uniform(self, like: Tensor) -> Tensor:
        """Strictly between 0 and 1, in float32 too."""
        steps = self._hashes(like).bitwise_right_shift(9).to(torch.promote_types(like.dtype, torch.float32))
        return widen((steps + 0.5) / 2**23 + 0.5, len(like))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs)
        if name in ("bernoulli", "bernoulli_"):
            like, default = args[0], args[0] if name == "bernoulli" else 0.5
            chance = args[1] if len(args) > 1 else default
            is_fixed = not isinstance(chance, Tensor)
            kept = self._kept(like, chance) if is_fixed else (self._uniform(like) < chance).to(like.dtype)
            return kept if name == "bernoulli" else like.copy_(kept)
        if name == "native_dropout":
            kept = self._kept(args[0], 1 - args[1])
            return args[0] * kept / (1 - args[1]), kept.bool()
        if name in ("rand", "randn", "rand_like", "randn_like"):
            like = (torch.empty_like if name.endswith("like") else torch.empty)(*args, **kwargs)
            uniform = self._uniform(like)
            return (torch.special.ndtri(uniform) if name.startswith("randn") else uniform).to(like.dtype)
        raise RuntimeError(f"it draws from torch's generator, with {name}")
