"""Optimizers whose settings are (R,) tensors, so that one update serves every run."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Shadow, per_run

Settings = Mapping[str, Sequence[Any]]  # by name, a value for each run

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # steep at 0, at the price of ending ±30% around 1
NEWTON_SCHULZ_STEPS = 5


class Slots(nn.Module):
    """What an optimizer keeps for one parameter. Its tensors start at 0."""

    def __init__(self, parameter: Tensor, names: Sequence[str], is_hidden_matrix: bool) -> None:
        super().__init__()
        self.is_hidden_matrix = is_hidden_matrix
        for name in names:
            self.register_buffer(name, torch.zeros_like(parameter))


class Optimizer(nn.Module):
    """Clip, add the penalties, decay, descend, then cap the norms. Only the `penalized` get the extras.

    A term that is 0 for every run is skipped, and one that is 0 for some leaves those exactly as they were.
    The state's layout never depends on the settings, so that any run's part of it can be loaded.
    """

    slot_names: tuple[str, ...]
    products = 0  # multiply-adds of one run's step
    lr: Tensor
    rate: Tensor  # lr times the schedule. A tensor, since a compiled or captured step freezes Python numbers.
    momentum: Tensor
    l1: Tensor
    l2: Tensor
    weight_decay: Tensor
    max_norm: Tensor
    clip_norm: Tensor

    def __init__(
        self,
        network: Layer,
        settings: Settings,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        keys = ("lr", "momentum", "l1", "l2", "weight_decay", "max_norm", "clip_norm")
        parameters, hidden = dict(network.named_parameters()), network.hidden_matrices()
        self.names, self.penalized, self.dtype = list(parameters), network.penalized(), dtype
        self.uses = {key: any(settings[key]) for key in keys}
        self.constants(rate=settings["lr"], **{key: settings[key] for key in keys})
        self.slots = nn.ModuleList(
            Slots(w, self.slot_names, name in hidden) for name, w in parameters.items()
        )
        self.prepare(settings)

    def constants(self, **values: Sequence[float]) -> None:
        for name, own in values.items():
            self.register_buffer(name, torch.tensor(own, dtype=self.dtype), persistent=False)

    def prepare(self, settings: Settings) -> None:
        raise NotImplementedError

    def decay(self, w: Tensor, kept: Tensor, slots: nn.Module) -> None:
        w.mul_(per_run(kept, w))

    def descend(self, w: Tensor, g: Tensor, slots: nn.Module) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        pairs = zip(self.names, self.slots, strict=True)
        return {f"{slot}/{name}": tensor for name, slots in pairs for slot, tensor in slots.named_buffers()}

    def step(self, parameters: dict[str, Tensor], grads: Grads) -> None:
        if self.uses["clip_norm"] and grads:
            squares = torch.zeros_like(self.clip_norm)
            for g in grads.values():
                squares[: len(g)] += g.reshape(len(g), -1).square().sum(1)
            shrink = _shrink_to(self.clip_norm, squares.sqrt())
            grads = {name: g * per_run(shrink, g) for name, g in grads.items()}
        kept = 1 - self.rate * self.weight_decay if self.uses["weight_decay"] else None
        for (name, w), slots in zip(parameters.items(), self.slots, strict=True):
            g = grads[name]
            if name in self.penalized:
                if self.uses["l2"]:  # λ/2 ‖w‖²
                    g = torch.addcmul(g, w, per_run(self.l2, w))
                if self.uses["l1"]:  # λ ‖w‖₁
                    g = torch.addcmul(g, w.sign(), per_run(self.l1, w))
                if kept is not None:
                    self.decay(w, kept, slots)
            self.descend(w, g, slots)
            if name in self.penalized and self.uses["max_norm"]:
                norms = torch.linalg.vector_norm(w.flatten(2), dim=2)  # of each unit's incoming weights
                w.mul_(per_run(_shrink_to(per_run(self.max_norm, norms), norms), w))


def _shrink_to(limit: Tensor, norm: Tensor) -> Tensor:
    return torch.where((limit > 0) & (norm > limit), limit / norm, 1)


class Sgd(Optimizer):
    """w ← w − γ d, with momentum α. All three kinds are d = a g + b v, then v ← c v + g:

    heavy ball   d = g + α v            c = α, so d is the new v
    Nesterov     d = (1 + α) g + α² v   c = α
    one step     d = g + α v            c = 0, so v is the last gradient
    """

    slot_names = ("velocity",)
    a: Tensor
    b: Tensor
    c: Tensor

    def prepare(self, settings: Settings) -> None:
        self.heavy_ball = set(settings["momentum_kind"]) == {"heavy_ball"}
        factors = [
            {"heavy_ball": (1, m, m), "nesterov": (1 + m, m * m, m), "one_step": (1, m, 0)}[kind]
            for kind, m in zip(settings["momentum_kind"], settings["momentum"], strict=True)
        ]
        self.constants(**dict(zip("abc", zip(*factors, strict=True), strict=True)))

    def descend(self, w: Tensor, g: Tensor, slots: nn.Module) -> None:
        direction = g
        if self.uses["momentum"]:
            direction = v = slots.get_buffer("velocity")
            if not self.heavy_ball:
                direction = (g * per_run(self.a, w)).addcmul_(v, per_run(self.b, w))
            torch.addcmul(g, v, per_run(self.c, w), out=v)
        w.addcmul_(direction, per_run(self.rate, w), value=-1)


class AdamW(Optimizer):
    """w ← w − γ m̂ / (√v̂ + ε), where m and v are running averages of g and g².

    Both start at 0, so each is divided by the same average of the constant 1, its mass 1 − βᵗ.
    """

    slot_names = ("mean", "square")
    mean_share: Tensor  # 1 − β₁
    square_share: Tensor
    eps: Tensor
    mean_mass: Tensor
    square_mass: Tensor

    def prepare(self, settings: Settings) -> None:
        mean_share, square_share = ([1 - beta for beta in settings[key]] for key in ("momentum", "beta2"))
        self.constants(mean_share=mean_share, square_share=square_share, eps=settings["eps"])
        self.register_buffer("mean_mass", torch.zeros_like(self.lr))
        self.register_buffer("square_mass", torch.zeros_like(self.lr))

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"mean_mass": self.mean_mass, "square_mass": self.square_mass}

    def step(self, parameters: dict[str, Tensor], grads: Grads) -> None:
        self.mean_mass.addcmul_(self.mean_share, 1 - self.mean_mass)
        self.square_mass.addcmul_(self.square_share, 1 - self.square_mass)
        # Both corrections move out of the element-wise work: m̂ / (√v̂ + ε) = c · m / (√v + ε √mass).
        root = self.square_mass.sqrt()
        self._floor, self._size = self.eps * root, self.rate * root / self.mean_mass
        super().step(parameters, grads)

    def descend(self, w: Tensor, g: Tensor, slots: nn.Module) -> None:
        m, v = slots.get_buffer("mean"), slots.get_buffer("square")
        m.lerp_(g, per_run(self.mean_share, w))
        v.lerp_(g * g, per_run(self.square_share, w))
        w.addcmul_(m / v.sqrt().add_(per_run(self._floor, w)), per_run(self._size, w), value=-1)


class Muon(AdamW):
    """Each hidden layer's matrix moves equally far in every direction of its momentum (Jordan et al. 2024):

        W ← W − k γ (U Vᵀ + λ W), where U Σ Vᵀ = (1 − β₁) g + β₁ m

    The gain k is the same for every shape, so padding changes nothing. Other parameters take AdamW's step.
    """

    gain: Tensor

    def prepare(self, settings: Settings) -> None:
        super().prepare(settings)
        self.constants(gain=settings["matrix_gain"])
        means = (slots.get_buffer("mean")[0] for slots in self.slots if slots.is_hidden_matrix)
        sides = (sorted(mean.flatten(1).shape) for mean in means)
        self.products = sum(n * n * (2 * m + (4 * NEWTON_SCHULZ_STEPS - 3) * n) for n, m in sides)

    def decay(self, w: Tensor, kept: Tensor, slots: nn.Module) -> None:
        super().decay(w, 1 - self.gain * (1 - kept) if slots.is_hidden_matrix else kept, slots)

    def descend(self, w: Tensor, g: Tensor, slots: nn.Module) -> None:
        if not slots.is_hidden_matrix:
            return super().descend(w, g, slots)
        share = per_run(self.mean_share, w)
        ahead = slots.get_buffer("mean").lerp_(g, share).lerp(g, share)
        w.addcmul_(
            orthogonalized(ahead.flatten(2)).reshape(w.shape), per_run(self.gain * self.rate, w), value=-1
        )


def orthogonalized(x: Tensor) -> Tensor:
    """(R, rows, columns) matrices, with their singular values taken to about 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalized(x.mT).mT
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    together = 1 if x.is_cuda else NEWTON_SCHULZ_STEPS  # steps together magnify rounding, too much for TF32
    for _ in range(NEWTON_SCHULZ_STEPS // together):
        x = _newton_schulz(x, together)
    return x


def _newton_schulz(x: Tensor, steps: int) -> Tensor:
    """A step is X ← P X, with P = a + b A + c A² and A = X Xᵀ. A ← P A P then spares X's long side."""
    gram, (a, b, c) = x @ x.mT, NEWTON_SCHULZ
    factors: list[Tensor] = []
    for step in range(steps):
        gram = factors[-1] @ gram @ factors[-1] if step else gram
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, factors) @ x


OPTIMIZERS = {"sgd": Sgd, "adamw": AdamW, "muon": Muon}


class Average(nn.Module):
    """A running average of a network's weights and statistics, with no pull towards where they started.

    Each step gets the share (1 − β) / (1 − βᵗ), so a decay β of 0 gives the weights themselves.
    """

    share: Tensor
    mass: Tensor

    def __init__(self, network: nn.Module, decays: Sequence[float], dtype: torch.dtype) -> None:
        super().__init__()
        share = torch.tensor([1 - beta for beta in decays], dtype=dtype)
        self.register_buffer("share", share, persistent=False)
        self.register_buffer("mass", torch.zeros_like(self.share))
        self.weights = Shadow(network.state_dict())

    def update(self, network: nn.Module) -> None:
        self.mass.addcmul_(self.share, 1 - self.mass)
        share = self.share / self.mass
        current = network.state_dict(keep_vars=True).values()
        for mean, now in zip(self.weights.buffers(), current, strict=True):
            if mean.is_floating_point():
                mean.lerp_(now, per_run(share, mean))
            else:
                mean.copy_(now)
