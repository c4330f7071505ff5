"""One network for runs that differ in width, depth and activation.

A layer is as wide as its widest run. The others are padded with weights of 0, whose gradients are 0 as long
as the padded units put out 0. Runs stand deepest first, so a layer that not all have serves a leading slice.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from chainrule.nn.activations import UNITS, Activation
from chainrule.nn.layer import Grads, Layer, Mode, Saved, widen
from chainrule.nn.linear import Linear
from chainrule.nn.network import Network, Residual, Spec, chain
from chainrule.nn.normalization import LayerNorm
from chainrule.nn.site import Site


class Activations(Layer):
    """Each function on its span of runs. Where g(0) ≠ 0, the padding is set to 0 again."""

    label = "activation"
    own: Tensor

    def __init__(self, site: Site, functions: Sequence[str], widths: Sequence[int]) -> None:
        super().__init__(site)
        self.units = [UNITS[function] for function, _ in groupby(functions)]
        self.sizes = [len(list(runs)) for _, runs in groupby(functions)]
        self.register_buffer("own", site.own_units(widths), persistent=False)
        is_padded = min(widths) < site.shape[0]
        self.masked = [is_padded and unit.forward(torch.zeros(())).item() != 0 for unit in self.units]

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        outputs, saved = [], []
        spans = zip(self.units, x.split(self.sizes), self.masked, self.own.split(self.sizes), strict=True)
        for unit, z, masked, own in spans:
            outputs.append(unit.forward(z) * own.to(z.dtype) if masked else unit.forward(z))
            saved.append(unit.kept(outputs[-1], z))
        a = _joined(outputs)
        mode.observe(self, a)
        return a, saved

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        spans = zip(self.units, dy.split(self.sizes), saved, strict=True)
        return _joined([unit.slope(da, kept) for unit, da, kept in spans]), {}


class Deeper(Network):
    """Further layers for the first `runs` runs, which take their first `inputs` units. The others pass by."""

    shares_input = False

    def __init__(self, site: Site, runs: int, inputs: int, layers: Sequence[Spec]) -> None:
        deep = replace(site, shape=(inputs,), seeds=site.seeds[:runs], dropout=site.dropout[:runs])
        super().__init__(deep, chain(deep, layers, first_place=site.index))
        self.inner, self.outer = (inputs, self.shape[0]), site.shape[0]
        self.shape = (max(self.shape[0], self.outer),)

    def forward(self, x: Tensor, mode: Mode, span: slice = slice(None)) -> tuple[Tensor, Saved]:
        if mode.keys is not None and len(mode.keys) > 1:
            serves = math.gcd(len(x) // len(mode.keys), self.runs)
            mode = replace(mode, keys=widen(mode.keys, len(x) // serves)[: self.runs // serves])
        y, tape = super().forward(x[: self.runs, : self.inner[0]], mode, span)
        return _joined([_fitted(part, self.shape[0]) for part in (y, x[self.runs :])]), tape

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        dx, grads = super().backward(dy[: self.runs, : self.inner[1]], saved)
        assert dx is not None
        return _joined([_fitted(part, self.outer) for part in (dx, dy[self.runs :])]), grads


def _fitted(x: Tensor, units: int) -> Tensor:
    return x[:, :units] if x.shape[1] >= units else F.pad(x, (0, 0, 0, units - x.shape[1]))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def padded(chains: Sequence[Sequence[Spec]], widths: Sequence[int] = ()) -> list[Spec]:
    """One chain for all runs, from each run's own. The longest come first, and `widths` reach them."""
    specs: list[Spec] = []
    for column in zip(*chains, strict=False):
        (kind, options), own = column[0], [options for _, options in column]
        if kind is Linear:
            widths = [each["units"] for each in own]
            options = {"units": max(widths)}
        elif kind is Activation and (len(set(widths)) > 1 or own.count(options) < len(own)):
            kind, options = Activations, {"functions": [each["function"] for each in own], "widths": widths}
        elif kind is LayerNorm and len(set(widths)) > 1:
            options = {"widths": widths}
        elif kind is Residual:
            options = {"layers": padded([each["layers"] for each in own], widths)}
        specs.append((kind, options))
    if rest := [own[len(specs) :] for own in chains if len(own) > len(specs)]:
        widths = widths[: len(rest)]
        specs.append((Deeper, {"runs": len(rest), "inputs": max(widths), "layers": padded(rest, widths)}))
    return specs


@dataclass(frozen=True)
class Member:
    """The runs of a stack that have one architecture, and which of the stack's tensors and layers are theirs.

    A state names its tensors as `velocity/linear1.weight`. A name with no `/` has one value for each run.
    """

    rows: list[int]
    # By the stack's name, the name and the shape that these runs have for it when they train alone.
    tensors: dict[str, tuple[str, tuple[int, ...]]]
    layers: dict[str, tuple[str, tuple[int, ...]]]

    @classmethod
    def of(cls, stacked: Network, alone: Network, rows: list[int]) -> Self:
        """Both networks list what serves these runs in the same order."""
        tensors = [name for name, tensor in stacked.state_dict().items() if len(tensor) > rows[0]]
        layers = [
            name
            for name, layer in stacked.walk().items()
            if layer.runs > rows[0] and not isinstance(layer, Deeper)
        ]
        own_tensors = ((name, tuple(tensor.shape[1:])) for name, tensor in alone.state_dict().items())
        own_layers = ((name, layer.shape) for name, layer in alone.walk().items())
        return cls(
            rows, dict(zip(tensors, own_tensors, strict=True)), dict(zip(layers, own_layers, strict=True))
        )

    def views(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Under these runs' own names and without their padding, but still with every run's row."""
        views = {}
        for key, tensor in state.items():
            group, slash, name = key.rpartition("/")
            if not slash:
                views[key] = tensor
            elif name in self.tensors:
                own, shape = self.tensors[name]
                views[f"{group}/{own}"] = tensor[:, *map(slice, shape)]
        return views
