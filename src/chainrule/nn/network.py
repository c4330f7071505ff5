"""A chain of layers, and the chain rule over it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from chainrule.nn.layer import Grads, Layer, Mode, Saved, widen
from chainrule.nn.site import Site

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
            for place, part in enumerate(twin if isinstance(twin, nn.Sequential) else [twin]):
                twins.add_module(f"{name}_{place}" if place else name, part)
        return twins.eval()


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
    units = (options.get("function") or options.get("activation") for _, options in specs)
    return "he" if next(filter(None, units), None) in ("relu", "softplus") else "xavier"
