"""A chain of layers, and the chain rule over it."""

from collections.abc import Iterator

from torch import Tensor, nn

from chainrule.nn.axes import widen
from chainrule.nn.layer import Grads, Layer, Mode, Saved
from chainrule.nn.site import Site


class Network(Layer):
    shares_input = True

    def __init__(self, site: Site, layers: dict[str, Layer]) -> None:
        super().__init__(site)
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.layers = list(layers.items())
        self.shape = self.layers[-1][1].shape
        self.products = sum(layer.products for layer in layers.values())
        learns = [any(True for _ in layer.parameters()) for layer in layers.values()]
        self.first_learner = learns.index(True) if any(learns) else len(learns)

    def trace(self, x: Tensor, mode: Mode) -> Iterator[tuple[Tensor, Saved]]:
        """Each layer's output, and what it saved."""
        for _, layer in self.layers:
            y, saved = layer.forward(x if layer.shares_input else widen(x, self.runs), mode)
            x = y.to(x.dtype)
            yield x, saved

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        tape = []
        for output, saved in self.trace(x, mode):
            x = output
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
