"""What every layer is: a forward, the backward that belongs to it, and a twin in stock torch.

Parameters are (R, ...). Activations are (R, *features, B): each example is a column, as in z = W a + b.
Runs with one seed see the same batches, so an input may have S rows in place of R, each of which
serves R / S neighbouring runs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from chainrule.errors import UserError
from chainrule.nn.site import Site

Saved = Any  # whatever a forward keeps for its backward
Grads = dict[str, Tensor]  # by parameter name


@dataclass(frozen=True)
class Mode:
    """How a batch passes through the network. The default is evaluation."""

    training: bool = False
    keys: Tensor | None = None  # (S, B) random keys of the rows; None turns dropout off
    # When ranks split a batch: its full number of rows, and the sum of a tensor over the ranks.
    rows: int | None = None
    total: Callable[[Tensor], Tensor] = lambda tensor: tensor
    # Is shown what activations and dropout layers put out, however deep they are nested.
    observe: Callable[["Layer", Tensor], object] = lambda layer, output: None


class Layer(nn.Module):
    """Parameters and stored buffers are (R, ...); activations are (R, *shape, B).

    A layer never mixes the runs. Penalties apply to the parameters whose name ends in `weight`.
    """

    label = ""  # names the layer in checkpoints and TensorBoard; the default is the class's name
    shares_input = False  # whether forward accepts S rows in place of R
    weight_is_matrix = True  # and not a factor for each input
    # Its costs, less those of the layers inside it:
    products = 0  # multiply-adds for one example
    workspace = 0  # values that it holds for one example, beside its output
    depth = 1  # how many times it is applied in a row

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.runs = len(site.seeds)
        self.shape = site.shape  # of one example as it leaves the layer

    def walk(self) -> dict[str, "Layer"]:
        """The layers inside this one, at any depth, by their dotted names."""
        return {name: layer for name, layer in self.named_modules() if name and isinstance(layer, Layer)}

    def penalized(self) -> set[str]:
        """The parameters that penalties, decay and max-norm apply to."""
        names = {name for name, _ in self.named_parameters() if name.endswith("weight")}
        for child, layer in self.named_children():
            if isinstance(layer, Layer):
                names = {name for name in names if not name.startswith(f"{child}.")}
                names |= {f"{child}.{name}" for name in layer.penalized()}
        return names

    def hidden_matrices(self) -> set[str]:
        """The matrices and kernels among the `penalized`, but for the last, which gives the outputs."""
        factors = {f"{name}.weight" for name, layer in self.walk().items() if not layer.weight_is_matrix}
        names = self.penalized() - factors
        weights = [(name, w) for name, w in self.named_parameters() if name in names]
        return {name for name, w in weights[:-1] if w.ndim > 2}

    @property
    def is_foreign(self) -> bool:
        """Whether it runs a user's code, of which nothing can be assumed."""
        return not type(self).__module__.startswith("chainrule.")

    @property
    def draws(self) -> bool:
        """Whether it may take noise from `mode.keys` outside training."""
        return self.is_foreign or any(layer.draws for layer in self.walk().values())

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        """Use differentiable operations only: autograd over this forward checks the backward."""
        raise NotImplementedError

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        """From ∂C/∂y, return ∂C/∂x and ∂C/∂parameter. The first layer with parameters needs no ∂C/∂x."""
        raise NotImplementedError

    def to_torch(self, run: int) -> nn.Module:
        """One run of this layer in stock torch, for inputs of shape (B, *shape)."""
        raise UserError(
            f"{type(self).__name__} has no to_torch method. Give it one that returns a stock module."
        )


class Shadow(nn.Module):
    """A copy of a network's tensors."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        self.names = list(state)
        for place, tensor in enumerate(state.values()):  # a buffer's name cannot hold a dot
            self.register_buffer(str(place), tensor.clone())

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.buffers(), strict=True))


def twin(kind: Callable[..., nn.Module], *args: Any, **tensors: Tensor) -> nn.Module:
    """A stock layer that holds copies of `tensors`. Building it draws nothing from torch's generator."""
    with torch.random.fork_rng(devices=[]):
        module = kind(*args)
    module.to(next(iter(tensors.values()))).load_state_dict(tensors, strict=False)
    return module


def per_run(values: Tensor, like: Tensor) -> Tensor:
    """View (R,) or (R, C) values to broadcast against `like`, which may have only the first runs."""
    values = values[: len(like)] if len(values) > len(like) else values
    return values.view(*values.shape, *[1] * (like.ndim - values.ndim))


def widen(shared: Tensor, runs: int) -> Tensor:
    """(S, ...) → (R, ...): each run gets the row that serves it."""
    if len(shared) == runs:
        return shared
    return shared.unsqueeze(1).expand(-1, runs // len(shared), *shared.shape[1:]).flatten(0, 1)


def regroup(x: Tensor, groups: int) -> Tensor:
    """(R, units, ...) ↔ (S, R/S · units, ...): runs that share an input act as one wide layer."""
    return x if len(x) == groups else x.flatten(0, 1).unflatten(0, (groups, x.shape[1] * len(x) // groups))


def batch_is_innermost(x: Tensor) -> bool:
    """Whether memory follows the axes. Rows from the data, and from a convolution, lie one after another."""
    return x.stride(-1) == 1


class Flatten(Layer):
    shares_input = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.shape = (math.prod(site.shape),)

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        # Each row stays in one piece if it came that way: turning a whole batch around is slow.
        return (x.flatten(1, -2) if batch_is_innermost(x) else x.movedim(-1, 1).flatten(2).mT), x

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        dx = dy.unflatten(1, saved.shape[1:-1])
        if not batch_is_innermost(saved):  # back into the layout that the layers before work in
            dx = torch.empty_like(saved).copy_(dx)
        return dx, {}

    def to_torch(self, run: int) -> nn.Module:
        return nn.Flatten()
