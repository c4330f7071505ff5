"""Optimizers whose settings are (R,) tensors, so that one update serves every run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chainrule.nn.layer import Grads, per_run

Settings = Mapping[str, Sequence[Any]]  # by name, a value for each run
SETTINGS = ("lr", "momentum", "l1", "l2", "weight_decay", "max_norm", "clip_norm")


def is_weight(name: str) -> bool:
    return name.endswith("weight")


class Slots(nn.Module):
    """Tensors of zeros that shadow one parameter."""

    def __init__(self, parameter: Tensor, *names: str) -> None:
        super().__init__()
        for name in names:
            self.register_buffer(name, torch.zeros_like(parameter))


class Optimizer(nn.Module):
    """Clip, add the penalties, decay, descend, then cap the norms.

    A term that is 0 for every run is skipped, and one that is 0 for some leaves those exactly as they were.
    The state's layout never depends on the settings, so that any slice of it can be loaded.
    """

    lr: Tensor
    rate: Tensor  # lr times the schedule. A tensor, since a compiled or captured step freezes Python numbers.
    momentum: Tensor
    l1: Tensor
    l2: Tensor
    weight_decay: Tensor
    max_norm: Tensor
    clip_norm: Tensor

    def __init__(
        self, parameters: dict[str, Tensor], settings: Settings, dtype: torch.dtype, slots: Sequence[str]
    ) -> None:
        super().__init__()
        for key in SETTINGS:
            self.register_buffer(key, torch.tensor(settings[key], dtype=dtype), persistent=False)
        self.register_buffer("rate", self.lr.clone(), persistent=False)
        self.uses = {key: any(settings[key]) for key in SETTINGS}
        self.slots = nn.ModuleList(Slots(parameter, *slots) for parameter in parameters.values())

    def descend(self, w: Tensor, g: Tensor, slots: nn.Module) -> None:
        raise NotImplementedError

    def step(self, parameters: dict[str, Tensor], grads: Grads) -> None:
        if self.uses["clip_norm"] and grads:
            norm = torch.stack([g.flatten(1).square().sum(1) for g in grads.values()]).sum(0).sqrt()
            shrink = _shrink_to(self.clip_norm, norm)
            grads = {name: g * per_run(shrink, g) for name, g in grads.items()}
        for (name, w), slots in zip(parameters.items(), self.slots, strict=True):
            g = grads[name]
            if is_weight(name):
                if self.uses["l2"]:  # λ/2 ‖w‖²
                    g = torch.addcmul(g, w, per_run(self.l2, w))
                if self.uses["l1"]:  # λ ‖w‖₁
                    g = torch.addcmul(g, w.sign(), per_run(self.l1, w))
                if self.uses["weight_decay"]:
                    w.mul_(per_run(1 - self.rate * self.weight_decay, w))
            self.descend(w, g, slots)
            if is_weight(name) and self.uses["max_norm"]:
                norms = torch.linalg.vector_norm(w.flatten(2), dim=2)  # of each unit's incoming weights
                w.mul_(per_run(_shrink_to(self.max_norm.unsqueeze(1), norms), w))


def _shrink_to(limit: Tensor, norm: Tensor) -> Tensor:
    return torch.where((limit > 0) & (norm > limit), limit / norm, 1)


class Sgd(Optimizer):
    """w ← w − γ d, with momentum α:

    heavy ball   v ← α v + g,  d = v
    Nesterov     v ← α v + g,  d = g + α v
    one step     d = g + α g₋₁
    """

    def __init__(self, parameters: dict[str, Tensor], settings: Settings, dtype: torch.dtype) -> None:
        super().__init__(parameters, settings, dtype, ["velocity"])
        self.kind = settings["momentum_kind"][0]

    def descend(self, w: Tensor, g: Tensor, slots: nn.Module) -> None:
        direction = g
        if self.uses["momentum"]:
            v, alpha = slots.get_buffer("velocity"), per_run(self.momentum, w)
            if self.kind == "one_step":
                direction = torch.addcmul(g, v, alpha)
                v.copy_(g)
            else:
                torch.addcmul(g, v, alpha, out=v)
                direction = torch.addcmul(g, v, alpha) if self.kind == "nesterov" else v
        w.addcmul_(direction, per_run(self.rate, w), value=-1)


class AdamW(Optimizer):
    """w ← w − γ m̂ / (√v̂ + ε), where m and v are running averages of g and g².

    Both start at 0, so each is divided by the same average of the constant 1, which is 1 − βᵗ.
    """

    mean_mass: Tensor
    square_mass: Tensor

    def __init__(self, parameters: dict[str, Tensor], settings: Settings, dtype: torch.dtype) -> None:
        super().__init__(parameters, settings, dtype, ["mean", "square"])
        self.beta2, self.eps = settings["beta2"][0], settings["eps"][0]
        self.register_buffer("mean_mass", torch.zeros_like(self.lr))
        self.register_buffer("square_mass", torch.zeros_like(self.lr))

    def step(self, parameters: dict[str, Tensor], grads: Grads) -> None:
        self.mean_mass.add_((1 - self.momentum) * (1 - self.mean_mass))
        self.square_mass.add_((1 - self.beta2) * (1 - self.square_mass))
        super().step(parameters, grads)

    def descend(self, w: Tensor, g: Tensor, slots: nn.Module) -> None:
        m, v = slots.get_buffer("mean"), slots.get_buffer("square")
        m.lerp_(g, per_run(1 - self.momentum, w))
        v.mul_(self.beta2).addcmul_(g, g, value=1 - self.beta2)
        # Both corrections move out of the element-wise work: m̂ / (√v̂ + ε) = c · m / (√v + ε √mass).
        root = self.square_mass.sqrt()
        spread = v.sqrt().add_(per_run(self.eps * root, w))
        w.addcmul_(m / spread, per_run(self.rate * root / self.mean_mass, w), value=-1)


OPTIMIZERS = {"sgd": Sgd, "adamw": AdamW}


def schedule(kind: str, epoch: int, epochs: int, step_epochs: int, step_factor: float) -> float:
    """The rate's factor in an epoch, counted from 0."""
    if kind == "cosine":
        return (1 + math.cos(math.pi * min(epoch / epochs, 1))) / 2
    if kind == "step":
        return step_factor ** (epoch // step_epochs)
    return 1.0
