"""`model=resnet`, and the augmentation of any model of images. Both adapt to the images' size."""

from collections.abc import Iterator, Sequence
from typing import Any

from chainrule import nn
from chainrule.config.model import Resnet
from chainrule.config.schema import Augment, Config
from chainrule.nn.network import Spec
from chainrule.problem import Problem

Strengths = dict[str, list[Any]]  # the options of an Augment layer, each with a value for each run

SHIFT_SHARE = 8  # `auto` moves an image by up to this part of its shorter side
STRIDED_FROM = 56  # pixels; from here on the first layer halves the sides
POOLED_FROM = 4


def augmentation(configs: Sequence[Config], problems: Sequence[Problem]) -> Strengths:
    """With `auto` spelled out. Empty if no run is augmented."""
    options = {key: [getattr(run.augment, key) for run in configs] for key in Augment.model_fields}
    for run, problem in enumerate(problems):
        if options["shift"][run] == "auto":
            options["shift"][run] = min(problem.input_shape[1:], default=0) // SHIFT_SHARE
        if options["flip"][run] == "auto":
            options["flip"][run] = problem.mirrors
    return options if any(map(any, options.values())) else {}


def resnet(model: Resnet, problem: Problem, flips: bool | Sequence[bool]) -> Iterator[Spec]:
    """Whitened patches, then stages that each widen and pool, and go on through residual blocks."""
    unit: Spec = nn.Activation, {"function": model.activation}

    def block(channels: int, pool: bool = False) -> list[Spec]:
        conv: Spec = nn.Conv2d, {"channels": channels, "kernel": 3, "padding": 1, "identity": True}
        return [
            (nn.ConvBlock, {"layers": [conv, (nn.BatchNorm, {}), *[(nn.MaxPool2d, {"size": 2})] * pool]}),
            unit,
        ]

    layers: list[Spec] = []
    side = min(problem.input_shape[1:], default=0)
    if model.whiten and problem.patch_moments:
        stride = 2 if side >= STRIDED_FROM else 1
        layers += [(nn.Whiten, {"moments": problem.patch_moments, "stride": stride}), unit]
        side = (side - 2) // stride + 1
    for channels in model.channels:
        layers += block(channels, pool=side >= POOLED_FROM)
        layers += [(nn.Residual, {"layers": block(channels)})] * model.blocks
        side //= 2
    yield nn.MirrorAverage, {"layers": [*layers, (nn.GlobalAvgPool2d, {})], "flip": flips}
    yield nn.Dropout, {}
