"""The `cluster` and `search` sections."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from chainrule.config.keys import Count, Natural, Positive, Section, Seed, Text
from chainrule.config.portfolio import TRIALS


def _one_line(text: str) -> str:
    """An #SBATCH line is a comment to the shell, and what came after a line break would be a command."""
    if not text.isprintable():
        raise ValueError(f"{text!r} cannot be an option of sbatch. Leave out its control characters")
    return text


def _option_name(name: str) -> str:
    if not (name.isascii() and name.replace("-", "").replace("_", "").isalpha()) or name.startswith("-"):
        raise ValueError(
            f"cluster.options has {name!r}. Name an option of sbatch as in mail-type, with no --"
        )
    if name.replace("_", "-") in ("array", "nodes", "ntasks", "ntasks-per-node", "signal", "time"):
        raise ValueError(f"cluster.options.{name} follows from the other cluster keys. Leave it out")
    return name


Line = Annotated[Text, AfterValidator(_one_line)]


class ThisMachine(Section):
    name: Literal["none", "local"]  # local: always in worker processes, one for each of trainer.devices


class Slurm(Section):
    name: Literal["slurm"]
    partition: Line | None = None  # null is the cluster's default
    account: Line | None = None
    tasks: Count = 4  # at a time; the runs are divided into at least this many stacks
    # For each task:
    gpus: Natural = 1  # 0 trains on the CPU; more than 1 needs trainer.strategy=ddp
    gpu_mem_gb: Positive = 16  # of one GPU; stacks are sized to fit it
    cpus: Count = 4
    mem_gb: Positive = 16
    timeout_min: Annotated[int, Field(ge=2)] = 60  # Slurm may warn of the limit a minute sooner than asked
    max_timeouts: Natural = 20  # how often a task may run out of time and be requeued
    options: dict[Annotated[str, AfterValidator(_option_name)], Line | Literal[True]] = {}  # of sbatch


class Grid(Section):
    name: Literal["grid"]


class Optuna(Section):
    name: Literal["optuna"]
    trials: Count = 256
    batch: Count = 64  # trials that train together before the sampler sees their results
    seed: Seed = 0  # of the sampler


class Random(Section):
    name: Literal["random"]
    trials: Count = 64
    seed: Seed = 0  # of the draws


class Halving(Section):
    name: Literal["halving"]
    factor: Annotated[int, Field(ge=2)] = 3  # one config in so many goes on, for so many times the epochs
    min_epochs: Count = 3  # before any is pruned
    # Of the draws, which take the place of a grid where a sweep has an interval:
    trials: Count = 81
    seed: Seed = 0


class Portfolio(Section):
    name: Literal["portfolio"]
    trials: Count = TRIALS


ClusterConfig = Annotated[ThisMachine | Slurm, Field(discriminator="name")]
SearchConfig = Annotated[Grid | Optuna | Random | Halving | Portfolio, Field(discriminator="name")]
