"""A chain of layers, and the chain rule over it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved, widen
from chainrule.nn.site import ShapeError, Site

Spec = tuple[type[Layer], dict[str, Any]]  # a layer's class and its options


class Network(Layer):
    shares_input = True

    def __init__(self, site: Site, layers: dict[str, Layer]) -> None:
        super().__init__(site)
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.layers = list(layers.items())
        self.shape = self.layers[-1][1].shape if layers else site.shape
        learns = [any(True for _ in layer.parameters()) for layer in layers.values()]
        self.first_learner = learns.index(True) if any(learns) else len(learns)

    @property
    def learning(self) -> list[Layer]:
        """The layers that a backward pass goes through, nested ones too."""
        layers = (layer for _, layer in self.layers[self.first_learner :])
        nested = (each for layer in layers for each in (layer, *layer.walk().values()))
        return [layer for layer in nested if not isinstance(layer, Network)]

    def forward(self, x: Tensor, mode: Mode, span: slice = slice(None)) -> tuple[Tensor, Saved]:
        """Through all layers, or a `span` of them."""
        tape = []
        for _, layer in self.layers[span]:
            y, saved = layer.forward(x if layer.shares_input else widen(x, self.runs), mode)
            x = y.to(x.dtype)
            tape.append(saved)
        return x, tape

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        """Uses up the tape, so that each activation is freed once its gradient is known."""
        grads: Grads = {}
        stop = 0 if need_dx else self.first_learner
        for index in reversed(range(stop, len(self.layers))):
            name, layer = self.layers[index]
            dx, own = layer.backward(dy, saved.pop(), need_dx or index > stop)
            grads.update({f"{name}.{key}": grad for key, grad in own.items()})
            if dx is not None:
                dy = dx.to(dy.dtype)
        return (dy if need_dx else None), grads

    def to_torch(self, run: int) -> nn.Sequential:
        twins = nn.Sequential()
        for name, layer in self.layers:
            twin = layer.to_torch(run)
            for place, part in enumerate(twin if type(twin) is nn.Sequential else [twin]):
                twins.add_module(f"{name}_{place}" if place else name, part)
        return twins.eval()


class Residual(Network):
    """y = x + F(x), so ∂C/∂x is ∂C/∂y and what comes back through F."""

    shares_input = False

    def __init__(self, site: Site, layers: Sequence[Spec]) -> None:
        super().__init__(site, chain(site, layers))
        if self.shape != site.shape:
            raise ShapeError(
                f"A residual block must keep its shape, and turns {site.shape} into {self.shape}."
            )

    def forward(self, x: Tensor, mode: Mode, span: slice = slice(None)) -> tuple[Tensor, Saved]:
        y, tape = super().forward(x, mode, span)
        return x + y, tape

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        dx, grads = super().backward(dy, saved, need_dx)
        return (None if dx is None else dx + dy), grads

    def to_torch(self, run: int) -> nn.Sequential:
        return nn.Sequential(Skip(super().to_torch(run)))


class Skip(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class LayerError(Exception):
    """A layer could not be built. The reason is its `__cause__`."""

    def __init__(self, kind: type[Layer], options: dict[str, Any]) -> None:
        self.kind, self.options = kind, options


def chain(site: Site, specs: Sequence[Spec], first_place: int | None = None) -> dict[str, Layer]:
    """Each layer on the shape that the last gives, named as `linear1`. Without a place, they are children."""
    layers, shape, seen = {}, site.shape, Counter[str]()
    for place, (kind, options) in enumerate(specs):
        own = site.child(shape) if first_place is None else site.placed(first_place + place).child(shape)
        if site.init == "auto":
            own = replace(own, init=_suitable_init(specs[place:]))
        try:
            layer = kind(own, **options)
        except LayerError:
            raise
        except Exception as error:  # nothing has checked the options of a user's layer
            raise LayerError(kind, options) from error
        label = layer.label or kind.__name__.lower()
        seen[label] += 1
        layers[f"{label}{seen[label]}"], shape = layer, layer.shape
    return layers


def _suitable_init(specs: Sequence[Spec]) -> str:
    """He for the first layer if the next unit on is a rectifier, which halves the variance; else Xavier."""
    return "he" if next(_units(specs), None) in ("relu", "softplus", "gelu", "silu") else "xavier"


def _units(specs: Sequence[Spec]) -> Iterator[str]:
    for kind, options in specs:
        if issubclass(kind, Residual):
            yield from _units(options.get("layers", ()))
        elif unit := options.get("function") or options.get("activation"):
            yield unit
