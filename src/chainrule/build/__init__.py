"""From configs to networks and stacks. The engine knows no config, and is given values here.

A function that takes several configs takes runs that can share a stack, in their `stack_order`. They have one
`problem`, or one each.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from chainrule import nn
from chainrule.build.architectures import body, embedding, head, knots_for, refusal
from chainrule.build.losses import build_loss, output_units
from chainrule.build.resnet import Strengths, augmentation, resnet
from chainrule.config.model import CommonModel, Mlp, OwnModule, Resnet
from chainrule.config.schema import Config
from chainrule.data import Dataset
from chainrule.engine.cost import cost_of
from chainrule.engine.gradcheck import ROWS, RUNS, Check, check_gradients
from chainrule.engine.module import WholeModule
from chainrule.engine.stack import Predictor, Stack
from chainrule.errors import UserError
from chainrule.memory import require_memory
from chainrule.nn.mixed import Member, padded
from chainrule.nn.network import LayerError, Spec
from chainrule.nn.optimizers import OPTIMIZERS, Average, Settings
from chainrule.problem import Problem
from chainrule.runs.checkpoint import Checkpoint

Problems = Problem | Sequence[Problem]


def stack_order(configs: Sequence[Config], sources: Sequence[int] | None = None) -> list[int]:
    """Deepest first. Then those stand together that share an activation, a data set and a seed."""

    def key(run: int) -> tuple[object, ...]:
        model = configs[run].model
        depth, activation = len(getattr(model, "hidden", ())), getattr(model, "activation", "")
        return -depth, activation, sources[run] if sources else 0, configs[run].seed

    return sorted(range(len(configs)), key=key)


def architecture(config: Config, problem: Problem) -> tuple[object, ...]:
    """Among runs that can share a stack, equal for those whose networks differ in their seed and dropout."""
    model = config.model
    hidden, activation = tuple(getattr(model, "hidden", ())), getattr(model, "activation", "")
    whitening = problem.patch_moments if isinstance(model, Resnet) else ()
    fitted = hash(knots_for(model, problem)), getattr(model, "frequency_scale", 0)
    return hidden, activation, model.init, model.init_scale, problem.input_shape, whitening, *fitted


def optim_settings(configs: Sequence[Config]) -> Settings:
    return {key: [getattr(run.optim, key) for run in configs] for key, _ in configs[0].optim}


def _weight_decay(config: Config, problem: Problem) -> float:
    """The best decay falls with the root of a training's length (Loshchilov and Hutter 2019)."""
    if config.optim.decay_steps and not problem.rows:
        raise UserError("optim.decay_steps needs the number of training rows. Give the Problem its rows.")
    steps = config.trainer.max_epochs * math.ceil(problem.rows / config.data.batch_size)
    limit = config.optim.decay_steps or math.inf
    return config.optim.weight_decay * (math.sqrt(limit / steps) if steps > limit else 1)


def _dtype(config: Config) -> torch.dtype:
    return torch.float64 if config.trainer.precision == 64 else torch.float32


def _each(problem: Problems, configs: Sequence[Config]) -> Sequence[Problem]:
    return [problem] * len(configs) if isinstance(problem, Problem) else problem


def _network_kind(model: CommonModel, layers: dict[str, nn.Layer]) -> type[nn.Network]:
    """All compute the same, and some know a shorter way."""
    if isinstance(model, OwnModule):
        return WholeModule
    if isinstance(model, Mlp) and model.learn_scale and model.embedding != "periodic" and not model.tying:
        return nn.ScaledNetwork
    return nn.ConvNetwork if any(type(layer) is nn.Conv2d for layer in layers.values()) else nn.Network


def _network(
    configs: Sequence[Config], problems: Sequence[Problem], specs: list[Spec], init: str, augment: Strengths
) -> nn.Network:
    problem = max(problems, key=lambda problem: problem.input_shape)  # the others' rows are padded
    config, model = configs[0], configs[0].model
    seeds, outputs = tuple(run.seed for run in configs), output_units(config, problem)
    site = nn.Site(problem.input_shape, seeds, 0, _dtype(config), init, model.init_scale)
    hidden = replace(site, dropout=tuple(getattr(run.model, "dropout", 0.0) for run in configs))
    layers: dict[str, nn.Layer] = {}
    try:
        if augment:
            (layers["augment"],) = nn.chain(site, [(nn.Augment, augment)], 0).values()
        if first := list(embedding(model, problem)):
            layers["embedding"] = nn.Network(site, nn.chain(site, [(nn.Flatten, {}), *first]))
        shape = layers["embedding"].shape if first else site.shape
        rates = tuple(run.model.input_dropout for run in configs)
        layers["input"] = nn.Dropout(replace(site.placed(1), shape=shape, dropout=rates))
        layers |= nn.chain(hidden.child(shape), [*specs, *head(model, outputs)], first_place=2)
        if getattr(model, "bounded", False) and problem.target_range:
            layers["bounds"] = nn.Bounds(site.child((outputs,)), [each.target_range for each in problems])
    except LayerError as error:
        raise refusal(error, model, problem) from error
    network = _network_kind(model, layers)(site, layers)
    if network.shape != (outputs,):
        raise UserError(
            f"model.net returns shape {network.shape} for a row, and this data needs ({outputs},). "
            "Give its constructor an argument named outputs, and it is filled in."
        )
    return network


def _body(config: Config, problem: Problem, augment: Strengths) -> list[Spec]:
    if isinstance(config.model, Resnet):
        return list(resnet(config.model, problem, augment.get("flip", False)))
    return list(body(config.model, output_units(config, problem)))


def build_network(
    configs: Sequence[Config], problem: Problems, augment: Strengths | None = None
) -> nn.Network:
    """For runs of one `architecture`."""
    problems = _each(problem, configs)
    augment = augmentation(configs, problems) if augment is None else augment
    return _network(
        configs, problems, _body(configs[0], problems[0], augment), configs[0].model.init, augment
    )


def _mixed_network(configs: Sequence[Config], problems: Sequence[Problem]) -> tuple[nn.Network, list[Member]]:
    """Each architecture is built as it would be alone, and its initial weights go into the padded network."""
    groups, augment = defaultdict(list), augmentation(configs, problems)
    for row, (config, problem) in enumerate(zip(configs, problems, strict=True)):
        groups[architecture(config, problem)].append(row)
    if len(groups) == 1:
        network = build_network(configs, problems, augment)
        return network, [Member.of(network, network, list(range(len(configs))))]

    widest = max(problems, key=lambda problem: problem.input_shape)
    bodies = [_body(config, widest, augment) for config in configs]
    network, members = _network(configs, problems, padded(bodies), "zeros", augment), []
    state = {f"/{name}": tensor.zero_() for name, tensor in network.state_dict().items()}
    for rows in groups.values():
        own = {key: [values[row] for row in rows] for key, values in augment.items()}
        alone = build_network([configs[row] for row in rows], problems[rows[0]], own)
        members.append(Member.of(network, alone, rows))
        for view, tensor in zip(members[-1].views(state).values(), alone.state_dict().values(), strict=True):
            view[rows] = tensor
    return network, members


def _parts(configs: Sequence[Config], problem: Problems, sources: Sequence[int] | None) -> dict[str, Any]:
    problems = _each(problem, configs)
    network, members = _mixed_network(configs, problems)
    return {
        "network": network,
        "members": members,
        "loss": build_loss(configs, problems),
        "problems": problems,
        "seeds": [config.seed for config in configs],
        "sources": sources or [0] * len(configs),
        "dtype": _dtype(configs[0]),
        "bfloat16": configs[0].trainer.precision == "bf16-mixed",
    }


def build_predictor(configs: Sequence[Config], problem: Problems) -> Predictor:
    """Untrained, and on the CPU."""
    return Predictor(**_parts(configs, problem, None))


def load_predictor(checkpoints: Sequence[Checkpoint]) -> Predictor:
    for checkpoint in checkpoints:
        checkpoint.require_same_code()
    predictor = build_predictor([each.config for each in checkpoints], [each.problem for each in checkpoints])
    predictor.load_runs([each.weights for each in checkpoints])
    return predictor


def build_stack(configs: Sequence[Config], problem: Problems, sources: Sequence[int] | None = None) -> Stack:
    """`sources` numbers each run's data set, where there are several."""
    parts, settings, config = _parts(configs, problem, sources), optim_settings(configs), configs[0]
    network, dtype = parts["network"], parts["dtype"]
    settings = {**settings, "weight_decay": list(map(_weight_decay, configs, parts["problems"]))}
    optimizer = OPTIMIZERS[config.optim.name](network, settings, dtype)
    average = Average(network, settings["ema"], dtype) if any(settings["ema"]) else None
    return Stack(optimizer, average, by_hand=config.backprop == "manual", **parts)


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
