"""From the `model` section to a chain of layers."""

import inspect
import math
from collections.abc import Iterator
from functools import partial
from statistics import NormalDist
from typing import Any
from weakref import WeakKeyDictionary

import torch

from chainrule import nn
from chainrule.config import model as models
from chainrule.config.classes import find_class
from chainrule.data.knots import PIECES
from chainrule.engine.module import Module, Recipe
from chainrule.errors import UserError, describe
from chainrule.nn.network import LayerError, Spec
from chainrule.nn.site import ShapeError
from chainrule.problem import Problem

_NORMS: dict[str, type[nn.Layer]] = {"batch_norm": nn.BatchNorm, "layer_norm": nn.LayerNorm}
_recipes: WeakKeyDictionary[type, dict[str, Recipe]] = WeakKeyDictionary()
_NORMAL_KNOTS = tuple(NormalDist().inv_cdf((knot + 0.5) / (PIECES + 1)) for knot in range(PIECES + 1))
NARROW_CHANNELS = 16  # up to here, a convolution is faster as a product with its patches


def _dense(model: models.CommonModel, units: int) -> Spec:
    if tying := getattr(model, "tying", None):
        return nn.HashedLinear, {"units": units, "tying": tying}
    return nn.Linear, {"units": units}


def _hidden_layers(model: models.Layered, widths: list[int]) -> Iterator[Spec]:
    norms = [kind for key, kind in _NORMS.items() if getattr(model, key, False)]
    for place, units in enumerate(widths):
        block = [_dense(model, units), *((kind, {}) for kind in norms)]
        block += [(nn.Activation, {"function": model.activation}), (nn.Dropout, {})]
        yield from (
            [(nn.Residual, {"layers": block})] if place and getattr(model, "residual", False) else block
        )


def knots_for(model: models.CommonModel, problem: Problem) -> tuple[tuple[float, ...], ...]:
    """Those that the model is fitted to. Outside a table, each feature counts as standard normal."""
    if not isinstance(model, models.Mlp) or model.scaling == model.embedding == "none":
        return ()
    return problem.knots or (_NORMAL_KNOTS,) * math.prod(problem.input_shape)


def embedding(model: models.CommonModel, problem: Problem) -> Iterator[Spec]:
    """The layers that an mlp's rows pass before its first dense one."""
    if not isinstance(model, models.Mlp):
        return
    knots, waves = knots_for(model, problem), 0
    if numbers := sum(map(bool, knots)):
        size = min(model.embedding_size, (model.max_embedded or 2**62) // numbers)
        pieces = min(size, PIECES) if model.embedding == "piecewise" else 0
        yield nn.Numbers, {"knots": knots, "scaling": model.scaling, "pieces": pieces}
        if waves := size * (model.embedding == "periodic"):
            yield nn.Periodic, {"count": numbers, "waves": waves, "frequency_scale": model.frequency_scale}
    if model.learn_scale or model.embedding == "periodic":
        yield nn.InputScale, {"waves": numbers * waves}


def _convolutions(model: models.Cnn) -> Iterator[Spec]:
    narrow = max(model.channels) <= NARROW_CHANNELS
    for index, channels in enumerate(model.channels):
        kernel, stride, padding, pool = (
            value[index] if isinstance(value, list) else value
            for value in (model.kernels, model.strides, model.padding, model.pool)
        )
        padding = int(kernel) // 2 if padding == "same" else padding
        shape = {"channels": channels, "kernel": kernel, "padding": padding}
        # Pooling first leaves g less to do, and where g never decreases, max(g(z)) = g(max(z)).
        if narrow and (stride, pool, model.pooling, model.batch_norm) == (1, 2, "max", False):
            yield nn.PooledConv2d, {**shape, "pool": pool}
        else:
            yield nn.Conv2d, {**shape, "stride": stride}
            if model.batch_norm:
                yield nn.BatchNorm, {}
            if pool != 1 and model.pooling == "max":
                yield nn.MaxPool2d, {"size": pool}
        yield nn.Activation, {"function": model.activation}
        if pool != 1 and model.pooling == "avg":
            yield nn.AvgPool2d, {"size": pool}


def _made(entry: dict[str, Any], **filled: Any) -> torch.nn.Module:
    """The module under `_target_`. Those of its arguments that the entry leaves out may be `filled`."""
    kind = find_class(str(entry["_target_"]), torch.nn.Module)
    options = {key: value for key, value in filled.items() if key in inspect.signature(kind).parameters}
    for key, value in entry.items():
        options[key] = _made(value) if isinstance(value, dict) and "_target_" in value else value
    del options["_target_"]
    return kind(**options)


def _stock_module(entry: dict[str, Any], outputs: int, whole: bool) -> Spec:
    def make(shape: tuple[int, ...]) -> torch.nn.Module:
        return _made(entry, inputs=math.prod(shape), input_shape=shape, outputs=outputs)

    kind = find_class(str(entry.get("_target_", "")), torch.nn.Module)
    recipes = _recipes.setdefault(kind, {})
    return Module, {
        "recipe": recipes.setdefault(repr((entry, outputs, whole)), Recipe(make, kind.__name__, whole))
    }


def _listed_layer(entry: dict[str, Any], outputs: int) -> Spec:
    options = dict(entry)
    name = str(options.pop("_target_", ""))
    kind = find_class(name, torch.nn.Module) if "." in name else find_class(f"chainrule.nn.{name}", nn.Layer)
    if not issubclass(kind, nn.Layer):
        return _stock_module(entry, outputs, whole=False)
    if issubclass(kind, nn.Residual) and isinstance(options.get("layers"), list):
        options["layers"] = [_listed_layer(inner, outputs) for inner in options["layers"]]
    return kind, options


def body(model: models.CommonModel, outputs: int) -> Iterator[Spec]:
    """The layers before the dense one that gives the outputs, or all of them if the model has none."""
    match model:
        case models.Threshold():
            yield nn.Flatten, {}
            for weights, thresholds in zip(model.weights, model.thresholds, strict=True):
                yield nn.ThresholdUnits, {"weights": weights, "thresholds": thresholds}
            if len(model.weights[-1]) != outputs:
                raise UserError(f"For this data the last layer of model.weights needs {outputs} unit(s).")
        case models.OwnModule():
            yield _stock_module(model.net, outputs, whole=True)
        case models.SingleLayer():
            yield nn.Flatten, {}
        case models.Mlp():
            yield nn.Flatten, {}
            yield from _hidden_layers(model, model.hidden)
        case models.Cnn():
            yield from _convolutions(model)
            yield nn.Flatten, {}
            yield from _hidden_layers(model, model.hidden) if model.hidden else [(nn.Dropout, {})]
        case models.Recurrent():
            yield nn.Elman, {"units": model.hidden[0], "activation": model.activation}
            yield nn.Dropout, {}
            yield from _hidden_layers(model, model.hidden[1:])
        case models.Custom():
            yield from map(partial(_listed_layer, outputs=outputs), model.layers)


def head(model: models.CommonModel, outputs: int) -> Iterator[Spec]:
    if not isinstance(model, models.Threshold | models.OwnModule):
        yield _dense(model, outputs)
    if model.output_activation != "linear" and not isinstance(model, models.Threshold):
        yield nn.Activation, {"function": model.output_activation}


def refusal(error: LayerError, model: models.CommonModel, problem: Problem) -> UserError:
    cause = error.__cause__ or error
    if isinstance(cause, UserError):
        return cause
    if error.kind is Module:
        reason = cause if isinstance(cause, ShapeError) else f"It raised {describe(cause)}"
        return UserError(f"{error.options['recipe'].name} cannot be used. {reason}")
    if not isinstance(cause, ShapeError):
        return UserError(
            f"The layer {error.kind.__name__} cannot be built with {error.options}: {describe(cause)}"
        )
    if isinstance(model, models.Custom | models.Threshold) and error.kind is not nn.Augment:
        way_out = f"Check model.{'layers' if isinstance(model, models.Custom) else 'weights'}."
    elif len(problem.input_shape) != 3:
        way_out = "Use model=mlp without augmentation, or image data."
    elif error.kind is nn.Augment:
        way_out = "Lower augment.shift."
    else:
        way_out = "Use smaller model.kernels, less model.pool, more model.padding or fewer model.channels."
    return UserError(f"{cause} {way_out}")
