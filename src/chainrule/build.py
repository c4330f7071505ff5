"""From configs to networks, losses and stacks. The engine knows no config, and is given values here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from chainrule import nn
from chainrule.config import model as models
from chainrule.config.classes import find_class
from chainrule.config.schema import Config
from chainrule.data import Dataset
from chainrule.engine.cost import cost_of
from chainrule.engine.gradcheck import ROWS, RUNS, Check, check_gradients
from chainrule.engine.stack import Predictor, Stack
from chainrule.errors import UserError, first_line
from chainrule.memory import require_memory
from chainrule.nn.activations import UNITS
from chainrule.nn.losses import LOSSES, Loss
from chainrule.nn.network import LayerError, Spec
from chainrule.nn.optimizers import OPTIMIZERS
from chainrule.nn.site import ShapeError
from chainrule.problem import Problem
from chainrule.runs.checkpoint import Checkpoint

NARROW_CHANNELS = 16  # up to here, a convolution is faster as a product with its patches


def _dense(model: models.CommonModel, units: int) -> Spec:
    if tying := getattr(model, "tying", None):
        return nn.HashedLinear, {"units": units, "tying": tying}
    return nn.Linear, {"units": units}


def _hidden_layers(model: models.Layered, widths: list[int]) -> Iterator[Spec]:
    for units in widths:
        yield _dense(model, units)
        if getattr(model, "batch_norm", False):
            yield nn.BatchNorm, {}
        yield nn.Activation, {"function": model.activation}
        yield nn.Dropout, {}


def _convolutions(model: models.Cnn) -> Iterator[Spec]:
    narrow = max(model.channels) <= NARROW_CHANNELS
    for index, channels in enumerate(model.channels):
        kernel, stride, padding, pool = (
            value[index] if isinstance(value, list) else value
            for value in (model.kernels, model.strides, model.padding, model.pool)
        )
        padding = int(kernel) // 2 if padding == "same" else padding
        shape = {"channels": channels, "kernel": kernel, "padding": padding}
        # No unit decreases, so max(g(z)) = g(max(z)), and pooling first leaves g less to do.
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


def _listed_layer(entry: dict[str, Any]) -> Spec:
    options = dict(entry)
    name = str(options.pop("_target_", ""))
    kind = find_class(name if "." in name else f"chainrule.nn.{name}", nn.Layer)
    return kind, options


def _specs(config: Config, outputs: int) -> Iterator[Spec]:
    model = config.model
    match model:
        case models.Threshold():
            yield nn.Flatten, {}
            for weights, thresholds in zip(model.weights, model.thresholds, strict=True):
                yield nn.ThresholdUnits, {"weights": weights, "thresholds": thresholds}
            if len(model.weights[-1]) != outputs:
                raise UserError(f"For this data the last layer of model.weights needs {outputs} unit(s).")
            return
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
            yield from map(_listed_layer, model.layers)
    yield _dense(model, outputs)
    if model.output_activation != "linear":
        yield nn.Activation, {"function": model.output_activation}


def _refusal(error: LayerError, model: models.CommonModel, problem: Problem) -> UserError:
    cause = error.__cause__ or error
    if not isinstance(cause, ShapeError):
        return UserError(
            f"The layer {error.kind.__name__} cannot be built with {error.options}: {first_line(cause)}"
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


def _dtype(config: Config) -> torch.dtype:
    return torch.float64 if config.trainer.precision == 64 else torch.float32


def build_network(configs: Sequence[Config], problem: Problem) -> nn.Network:
    """One network for runs that can share a stack."""
    config, model, augment = configs[0], configs[0].model, configs[0].augment
    seeds = tuple(run.seed for run in configs)
    site = nn.Site(problem.input_shape, seeds, 0, _dtype(config), model.init, model.init_scale)
    hidden = replace(site, dropout=tuple(getattr(run.model, "dropout", 0.0) for run in configs))
    layers: dict[str, nn.Layer] = {}
    try:
        if augment.shift or augment.flip:
            (layers["augment"],) = nn.chain(site, [(nn.Augment, augment.model_dump())], 0).values()
        rates = tuple(run.model.input_dropout for run in configs)
        layers["input"] = nn.Dropout(replace(site.placed(1), dropout=rates))
        layers |= nn.chain(hidden, list(_specs(config, output_units(config, problem))), first_place=2)
    except LayerError as error:
        raise _refusal(error, model, problem) from error
    return nn.Network(site, layers)


# The first suits the task best.
_SUITABLE = {
    "classification": ("cross_entropy", "binary_cross_entropy", "hinge", "quadratic", "perceptron"),
    "multilabel": ("binary_cross_entropy", "hinge", "quadratic", "perceptron"),
    "regression": ("quadratic",),
}


def loss_name(config: Config, problem: Problem) -> str:
    model, suitable = config.model, _SUITABLE[problem.task]
    name: str = config.loss
    if model.name == "perceptron":
        name = "perceptron"
    elif name == "auto":
        name = suitable[0] if model.output_activation == "linear" else "quadratic"
    if name not in suitable:
        key = "model" if name == "perceptron" else "loss"
        raise UserError(
            f"{key}={name} does not suit {problem.task}. Use loss={suitable[0]}, with model=mlp or linear."
        )
    if config.class_weights and problem.task != "classification":
        raise UserError(
            f"class_weights needs one class a row, and this task is {problem.task}. Leave it null."
        )
    return name


def output_units(config: Config, problem: Problem) -> int:
    yes_or_no = loss_name(config, problem) in ("binary_cross_entropy", "hinge", "perceptron")
    two_classes = problem.task == "classification" and problem.outputs == 2
    return 1 if two_classes and (yes_or_no or config.model.name == "threshold") else problem.outputs


def build_loss(config: Config, problem: Problem) -> Loss:
    name = loss_name(config, problem)
    # The quadratic loss pulls outputs to 0 and 1; the others put the boundary at the output unit's middle.
    midpoint = 0.5 if name == "quadratic" else UNITS[config.model.output_activation].midpoint
    return LOSSES[name](problem, balanced=config.class_weights == "balanced", midpoint=midpoint)


def build_predictor(configs: Sequence[Config], problem: Problem) -> Predictor:
    """Untrained, and on the CPU."""
    return Predictor(**_parts(configs, problem))


def load_predictor(checkpoints: Sequence[Checkpoint]) -> Predictor:
    """Stored runs that can share a stack."""
    for checkpoint in checkpoints:
        checkpoint.require_same_code()
    predictor = build_predictor([checkpoint.config for checkpoint in checkpoints], checkpoints[0].problem)
    predictor.load_runs([checkpoint.weights for checkpoint in checkpoints])
    return predictor


def build_stack(configs: Sequence[Config], problem: Problem) -> Stack:
    parts, config = _parts(configs, problem), configs[0]
    settings = {key: [getattr(run.optim, key) for run in configs] for key, _ in config.optim}
    weights = dict(parts["network"].named_parameters())
    optimizer = OPTIMIZERS[config.optim.name](weights, settings, _dtype(config))
    return Stack(optimizer=optimizer, by_hand=config.backprop == "manual", **parts)


def _parts(configs: Sequence[Config], problem: Problem) -> dict[str, Any]:
    return {
        "network": build_network(configs, problem),
        "loss": build_loss(configs[0], problem),
        "problem": problem,
        "seeds": [config.seed for config in configs],
        "dtype": _dtype(configs[0]),
        "bfloat16": configs[0].trainer.precision == "bf16-mixed",
    }


def outline(config: Config, problem: Problem) -> Stack:
    """One run's stack without memory: its names and shapes. A model that does not fit the data is refused."""
    with torch.device("meta"):
        return build_stack([config], problem)


def gradient_checks(config: Config, dataset: Dataset) -> list[Check]:
    """For a few seeds of this config, in float64."""
    exact = config.model_copy(update={"trainer": config.trainer.model_copy(update={"precision": 64})})
    needed = RUNS * cost_of(outline(exact, dataset.problem), ROWS).peak_bytes
    require_memory(needed, "Checking this model", "Check a narrower one.")
    runs = [exact.model_copy(update={"seed": (config.seed + run) % 2**32}) for run in range(RUNS)]
    x, y = map(torch.from_numpy, (dataset.train.x, dataset.train.y))
    return check_gradients(build_stack(runs, dataset.problem), x, y)
