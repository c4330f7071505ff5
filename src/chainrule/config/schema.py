"""The whole config of one run."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from chainrule.config.cluster import ClusterConfig, SearchConfig
from chainrule.config.data import DataConfig
from chainrule.config.keys import (
    Count,
    Fraction,
    Incidental,
    Location,
    Natural,
    NonNegative,
    PerRun,
    Positive,
    Repeat,
    Role,
    Section,
    Seed,
    Text,
    Verbatim,
    flatten,
    keys_with,
)
from chainrule.config.model import ModelConfig
from chainrule.errors import did_you_mean


class CommonOptim(Section):
    lr: PerRun[NonNegative] = 0.05
    momentum: PerRun[NonNegative] = 0.9
    l1: PerRun[NonNegative] = 0.0
    l2: PerRun[NonNegative] = 0.0
    weight_decay: PerRun[NonNegative] = 0.0
    decay_steps: PerRun[Count | None] = None  # a longer training has weight_decay · √(decay_steps / steps)
    max_norm: PerRun[NonNegative] = 0.0  # of each unit's incoming weights; 0 is no limit
    clip_norm: PerRun[NonNegative] = 0.0  # of a run's whole gradient; 0 is no limit
    schedule: PerRun[Literal["constant", "cosine", "linear", "step"]] = "constant"
    interval: PerRun[Literal["epoch", "step"]] = "epoch"  # how often the schedule moves
    warmup: PerRun[NonNegative] = 0.0  # epochs over which the rate rises, step by step
    ema: PerRun[Fraction] = 0.0  # the decay of a weight average, which is then validated and kept
    step_epochs: PerRun[Count] = 10  # schedule=step multiplies the rate by step_factor this often
    step_factor: PerRun[NonNegative] = 0.1


class Sgd(CommonOptim):
    name: Literal["sgd"]
    momentum_kind: PerRun[Literal["heavy_ball", "nesterov", "one_step"]] = "heavy_ball"


class Adaptive(CommonOptim):
    momentum: PerRun[Fraction] = 0.9  # β₁
    beta2: PerRun[Fraction] = 0.999
    eps: PerRun[Positive] = 1e-8


class AdamW(Adaptive):
    name: Literal["adamw"]


class Muon(Adaptive):
    name: Literal["muon"]
    matrix_gain: PerRun[Positive] = 10.0  # the hidden layers' matrices learn at this many times the rate


class Augment(Section):
    shift: PerRun[Natural | Literal["auto"]] = 0  # pixels, in each direction; auto is an eighth of a side
    flip: PerRun[bool | Literal["auto"]] = False  # auto mirrors if validation rows show a gain
    cutout: PerRun[Fraction] = 0.0  # the share of each side that a blank box covers
    brightness: PerRun[NonNegative] = 0.0  # the most that is added to all of an image's prepared values
    contrast: PerRun[Fraction] = 0.0  # the most by which their spread grows or shrinks, as a share


def _precision(value: object) -> object:
    """Lightning has several spellings of each."""
    return {"32": 32, "32-true": 32, "64": 64, "64-true": 64}.get(str(value), value)


class Trainer(Section):
    max_epochs: PerRun[Count] = 30
    patience: PerRun[Count | None] = None  # epochs without improvement before a run stops
    monitor: str = "val/loss"
    accelerator: Incidental[Literal["auto", "cpu", "gpu", "cuda"]] = "auto"
    devices: Incidental[Count | Literal["auto", -1] | Annotated[list[Natural], Field(min_length=1)]] = 1
    strategy: Incidental[Literal["auto", "ddp"]] = "auto"
    precision: Annotated[Literal[32, 64, "bf16-mixed"], BeforeValidator(_precision)] = 32
    tf32: bool = False
    onednn: Incidental[bool] = True  # false keeps a CPU's float32 products on torch's default kernels
    fused_update: Incidental[bool] = False  # a Triton kernel in a GPU's compiled step, untried on a card
    compile: Incidental[bool | Literal["auto"]] = "auto"
    max_stack: Incidental[Count | Literal["auto"]] = "auto"
    checkpoint_seconds: Incidental[NonNegative] = 60


LessonName = Literal[
    "activations",
    "driving",
    "least_squares",
    "overfitting",
    "published",
    "regions",
    "restarts",
    "surface",
    "temporal_xor",
    "truth_table",
]


class Logging(Section):
    tensorboard: bool = True
    every: Natural | Literal["auto"] = "auto"  # epochs between histograms and dropout statistics; 0 is never
    probe_rows: Annotated[int, Field(ge=2)] = 256
    monte_carlo: Literal["best", "all", "none"] = "best"
    figures: bool | Literal["pdf"] = True  # pdf writes each as a PDF file too
    lesson: LessonName | None = None  # the table and figure that a preset ends in


def _loss(name: str) -> str:
    known = ("auto", "cross_entropy", "binary_cross_entropy", "quadratic", "huber", "hinge")
    if name not in known and "." not in name:
        raise ValueError(
            f"loss={name} is refused. {did_you_mean(name, known)} A function of your own is loss=MODULE.NAME"
        )
    return name


class Config(Section):
    # Runs go to <output_dir>/<name>. null is the experiment's name, else <data>-<model>.
    name: Location = None
    output_dir: Incidental[Verbatim[Text]] = "outputs"
    seed: PerRun[Repeat[Seed]] = 0
    data: DataConfig
    augment: Augment = Field(default_factory=Augment)
    model: ModelConfig
    loss: Annotated[str, AfterValidator(_loss)] = "auto"
    huber_delta: PerRun[Positive] = 1.0  # in standard deviations of the target
    # The share of a label that is spread over all classes. auto is 0.2 where the loss takes any, else 0.
    label_smoothing: PerRun[Fraction | Literal["auto"]] = 0.0
    class_weights: Literal["balanced"] | None = None
    optim: Annotated[Sgd | AdamW | Muon, Field(discriminator="name")]
    # The validation metric that ranks, searches, prunes and picks what is served. auto goes by the task.
    objective: Incidental[str] = "auto"
    init_from: Location = None
    backprop: Literal["manual", "autograd"] = "manual"
    trainer: Trainer = Field(default_factory=Trainer)
    callbacks: dict[str, dict[str, Any]] = {}  # each has `_target_`, a Lightning callback, and its options
    metrics: dict[str, dict[str, Any]] = {}  # each has `_target_`, a torchmetrics metric, and its options
    logging: Incidental[Logging] = Field(default_factory=Logging)
    cluster: Incidental[ClusterConfig]
    search: Incidental[SearchConfig]
    rerun: Incidental[bool] = False  # true replaces finished runs
    vars: PerRun[dict[str, Any]] = {}  # the user's own values, for interpolation and as columns
    notes: PerRun[Incidental[Text | None]] = None

    def stack_key(self) -> str:
        """Equal for runs that can share a stack."""
        keys, has_trial = flatten(self.model_dump(), without=PER_RUN), self.augment.flip == "auto"
        return json.dumps([keys, self.model.unpadded(), has_trial], default=str)


PER_RUN = keys_with(Role.PER_RUN, Config)
INCIDENTAL = keys_with(Role.INCIDENTAL, Config)
REPEATS = keys_with(Role.REPEAT, Config)
SAME_DATA = keys_with(Role.SAME_DATA, Config)
SHORTHANDS = keys_with(Role.SHORTHAND, Config)
VERBATIM = keys_with(Role.VERBATIM, Config)


def is_incidental(key: str) -> bool:
    """By its own role, or by that of its whole section."""
    return key in INCIDENTAL or key.partition(".")[0] in INCIDENTAL
