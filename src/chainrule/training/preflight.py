"""The checks that need the data or the model. They run for every shape of run before any trains."""

from dataclasses import dataclass
from pathlib import Path

import torch

from chainrule.build import build_stack, outline
from chainrule.config.schema import Config
from chainrule.data import Dataset
from chainrule.engine.backends.compiler import compiler_available
from chainrule.engine.cost import Cost, cost_of
from chainrule.engine.module import Module
from chainrule.engine.stack import Stack, as_columns
from chainrule.errors import UserError, describe, did_you_mean
from chainrule.memory import require_memory
from chainrule.nn import Layer, Linear, Mode, Network, Numbers
from chainrule.problem import Problem, metric_names
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.training.callbacks import configured_callbacks
from chainrule.training.hardware import Hardware
from chainrule.training.metrics import Scorer

_ROWS = 7  # that a user's code is tried on


@dataclass(frozen=True)
class Shape:
    """What the runs of one architecture on one data set have in common."""

    outline: Stack
    problem: Problem
    cost: Cost
    rows: int  # to train on
    data_bytes: int
    dense: tuple[int, ...]  # the widths that a stack may pad, from their inputs to the outputs
    unpadded: object  # what else of the data its stack-mates must share
    obstacle: str  # why it can have none


def _check_metrics(config: Config, problem: Problem) -> None:
    ours = list(metric_names(problem))
    for name in config.metrics:
        if name in ours or not name.isidentifier():
            raise UserError(
                f"metrics.{name} needs another name: of letters, digits and _, and none of {ours}."
            )
    known = [f"val/{name}" for name in (*ours, *config.metrics)] + ["train/loss"]
    monitor = config.trainer.monitor
    if monitor.startswith("test/"):
        raise UserError(
            f"trainer.monitor={monitor} would choose by test data, which only reports. Use {known[0]}."
        )
    if monitor not in known:
        raise UserError(
            f"trainer.monitor={monitor} is no metric of {problem.task}. {did_you_mean(monitor, known)}"
        )
    directed = Scorer([problem], config.metrics).directions() if config.metrics else {}
    for tag in (monitor, config.objective):
        if (name := tag.rpartition("/")[2]) in config.metrics and name not in directed:
            raise UserError(f"metrics.{name} does not say whether more is better. Set its higher_is_better.")


def _check_stored_weights(network: Network, folder: Path) -> None:
    wanted = {name: tuple(tensor.shape[1:]) for name, tensor in network.state_dict().items()}
    stored = {name: tuple(tensor.shape) for name, tensor in read_checkpoint(folder).weights.items()}
    for name in wanted | stored:
        if wanted.get(name) != stored.get(name):
            raise UserError(
                f"init_from={folder} does not fit this model: {name} is {stored.get(name, 'absent')} there "
                f"and {wanted.get(name, 'absent')} here. Use the model keys of its .hydra/config.yaml."
            )


def _check_layers(stack: Stack, x: torch.Tensor) -> None:
    for place, (_, layer) in enumerate(stack.network.layers):
        name = type(layer).__name__
        if stack.by_hand and place >= stack.network.first_learner and type(layer).backward is Layer.backward:
            raise UserError(f"{name} has no backward method. Write one, or train with backprop=autograd.")
        x, _ = stack.network.forward(x, Mode(), slice(place, place + 1))
        if tuple(x.shape[1:-1]) != tuple(layer.shape):
            raise UserError(
                f"{name} returns shape {tuple(x.shape[1:-1])} for a row, and its `shape` is {layer.shape}. "
                "Set self.shape in its constructor."
            )


@torch.no_grad()
def _try_own_code(config: Config, dataset: Dataset) -> None:
    """A step and a score on a few rows, so that a mistake in a user's code is named before any training."""
    stack, what = build_stack([config], dataset.problem), "The model"
    x, y = (torch.from_numpy(part[None, :_ROWS].copy()) for part in (dataset.train.x, dataset.train.y))
    try:
        _check_layers(stack, stack.features(x))
        scores, what = stack(x), f"loss={config.loss}"
        if (found := stack.loss.values(scores, as_columns(y)).shape[1:]) != x.shape[1:2]:
            raise UserError(
                f"{what} returns shape {tuple(found)} for {x.shape[1]} rows. It must return one loss "
                'for each row, as with reduction="none".'
            )
        what = "The backward pass"
        grads = stack.gradients(x, y, Mode(True, y.new_zeros(y.shape[:2], dtype=torch.int32)))[1]
        for name, weight in stack.weights.items():
            if name not in grads or grads[name].shape != weight.shape:
                raise UserError(f"No backward returns a gradient of shape {tuple(weight.shape)} for {name}.")
        for name, entry in config.metrics.items():
            what = f"metrics.{name}, which must give one number,"
            scorer = Scorer([dataset.problem], {name: entry})
            scorer.update(stack.loss, scores, as_columns(y))
            scorer.collect("val")
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what} raised {describe(error)}") from error


def check_settings(config: Config, shape: Shape) -> None:
    """For the keys that may differ between the runs of one shape."""
    network = shape.outline.network
    for name in network.penalized() if config.optim.max_norm else ():
        if network.get_parameter(name).ndim < 3:
            raise UserError(
                f"optim.max_norm caps each unit's own weights, and those of {name} are tied. Leave it at 0."
            )


def check_shape(config: Config, dataset: Dataset, hardware: Hardware) -> Shape:
    problem, rows, model = dataset.problem, len(dataset.train), config.model
    configured_callbacks(config)
    _check_metrics(config, problem)
    if config.trainer.compile is True and not compiler_available(hardware.devices[0]):
        raise UserError(
            "trainer.compile=true needs a C++ compiler, and none was found. Use trainer.compile=auto."
        )

    stack = outline(config, problem)
    cost, layers = cost_of(stack, min(config.data.batch_size, rows)), list(stack.network.walk().values())
    data_bytes = sum(split.x.nbytes + split.y.nbytes for split in (dataset.train, dataset.val, dataset.test))
    require_memory(data_bytes, f"On the {hardware.kind} the data", "Use data.train_size.", hardware.memory)
    require_memory(
        data_bytes + cost.peak_bytes,
        f"With its data, one run of this model ({cost.parameters:,} parameters)",
        "Use a smaller model or data.batch_size.",
        hardware.memory,
    )
    if config.init_from:
        _check_stored_weights(stack.network, Path(config.init_from))
    recipes = [layer.recipe for layer in layers if isinstance(layer, Module)]
    if recipes and hardware.splits_batches:
        raise UserError(
            f"The norms and the noise of {recipes[0].name} would see only part of each batch. "
            "Leave trainer.strategy=ddp out, and the devices train stacks side by side."
        )
    if config.metrics or "." in config.loss or any(layer.is_foreign for layer in layers):
        _try_own_code(config, dataset)

    dense = [layer for layer in layers if type(layer) is Linear]
    widths = (dense[0].weight.shape[2], *(layer.shape[0] for layer in dense)) if dense else (0, 0)
    pads_inputs = model.name in ("mlp", "linear") and bool(dense) and len(problem.input_shape) == 1
    is_empty = [not len(split) for split in (dataset.val, dataset.test)]
    numbers = [layer.count for layer in layers if isinstance(layer, Numbers)]
    unpadded = (None if pads_inputs else problem.input_shape, problem.outputs, *is_empty, *numbers)
    obstacles = [f"{each.name} trains run by run: {each.obstacle}." for each in recipes if each.obstacle]
    return Shape(stack, problem, cost, rows, data_bytes, widths, unpadded, "".join(obstacles[:1]))
