"""The checks that need the data or the model. They run for every shape of run before any trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chainrule.build import loss_name, outline
from chainrule.config.schema import Config
from chainrule.data import Dataset
from chainrule.engine.backends.compiler import compiler_available
from chainrule.engine.cost import Cost, cost_of
from chainrule.engine.stack import Stack
from chainrule.errors import UserError, did_you_mean
from chainrule.memory import require_memory
from chainrule.nn import Network
from chainrule.nn.optimizers import is_weight
from chainrule.problem import METRICS, Problem
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.training.callbacks import configured_callbacks
from chainrule.training.hardware import Hardware


@dataclass(frozen=True)
class Shape:
    """What the runs that can share a stack have in common."""

    outline: Stack
    problem: Problem
    loss: str
    cost: Cost
    rows: int  # to train on
    room: int  # bytes of a device's memory that are left beside the data


def _check_monitor(config: Config, problem: Problem) -> None:
    known = [f"val/{name}" for name in METRICS[problem.task]] + ["train/loss"]
    monitor = config.trainer.monitor
    if monitor.startswith("test/"):
        raise UserError(
            f"trainer.monitor={monitor} would choose by test data, which only reports. Use {known[0]}."
        )
    if monitor not in known:
        raise UserError(
            f"trainer.monitor={monitor} is no metric of {problem.task}. {did_you_mean(monitor, known)}"
        )


def _check_units_own_their_weights(network: Network) -> None:
    for name, weight in network.named_parameters():
        if is_weight(name) and weight.ndim < 3:
            raise UserError(
                f"optim.max_norm caps each unit's own weights, and those of {name} are tied. Leave it at 0."
            )


def _check_stored_weights(network: Network, folder: Path) -> None:
    wanted = {name: tuple(tensor.shape[1:]) for name, tensor in network.state_dict().items()}
    stored = {name: tuple(tensor.shape) for name, tensor in read_checkpoint(folder).weights.items()}
    for name in wanted | stored:
        if wanted.get(name) != stored.get(name):
            raise UserError(
                f"init_from={folder} does not fit this model: {name} is {stored.get(name, 'absent')} there "
                f"and {wanted.get(name, 'absent')} here. Use the model keys of its .hydra/config.yaml."
            )


def check_shape(configs: Sequence[Config], dataset: Dataset, hardware: Hardware) -> Shape:
    """For runs that can share a stack."""
    config, problem, rows = configs[0], dataset.problem, len(dataset.train)
    _check_monitor(config, problem)
    configured_callbacks(config)
    if config.trainer.compile is True and not compiler_available(hardware.devices[0]):
        raise UserError(
            "trainer.compile=true needs a C++ compiler, and none was found. Use trainer.compile=auto."
        )

    stack = outline(config, problem)
    cost = cost_of(stack, min(config.data.batch_size, rows))
    data_bytes = sum(split.x.nbytes + split.y.nbytes for split in (dataset.train, dataset.val, dataset.test))
    require_memory(data_bytes, f"On the {hardware.kind} the data", "Use data.train_size.", hardware.memory)
    require_memory(
        data_bytes + cost.peak_bytes,
        f"With its data, one run of this model ({cost.parameters:,} parameters)",
        "Use a smaller model or data.batch_size.",
        hardware.memory,
    )
    if any(run.optim.max_norm for run in configs):
        _check_units_own_their_weights(stack.network)
    if config.init_from:
        _check_stored_weights(stack.network, Path(config.init_from))
    loss = loss_name(config, problem) + (f" ({config.class_weights})" if config.class_weights else "")
    return Shape(stack, problem, loss, cost, rows, hardware.memory - data_bytes)
