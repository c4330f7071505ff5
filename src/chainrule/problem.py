"""What is to be learned, and the metrics that score it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from chainrule.errors import UserError, did_you_mean

Task = Literal["classification", "multilabel", "regression"]

# The first metric after the loss ranks runs, but for two classes, which AUC ranks.
METRICS: dict[Task, tuple[str, ...]] = {
    "classification": ("loss", "acc", "f1_macro"),
    "multilabel": ("loss", "f1_micro", "hamming"),
    "regression": ("loss", "rmse", "mae", "r2"),
}
TWO_CLASS_METRICS = ("auc", "ap")


def has_two_classes(problem: "Problem") -> bool:
    return problem.task == "classification" and problem.outputs == 2


def metric_names(problem: "Problem") -> tuple[str, ...]:
    """Those that every run on this problem is scored by."""
    return METRICS[problem.task] + (TWO_CLASS_METRICS if has_two_classes(problem) else ())


def higher_is_better(metric: str) -> bool:
    """`metric` may carry its split, as in `val/acc`."""
    return metric.rpartition("/")[2] in {"acc", "f1_macro", "f1_micro", "r2", *TWO_CLASS_METRICS}


def objective_name(asked: str, names: Iterable[str]) -> str:
    """Which of the metrics `names` is meant, as `acc` is by `acc` and by `val/acc`."""
    split, _, name = asked.rpartition("/")
    choices = [f"val/{each}" for each in dict.fromkeys(names)]
    if split == "test":
        raise UserError(
            f"Ranking by {asked} would tune on the test rows, which only report. "
            f"Choose from {', '.join(choices)}."
        )
    if split not in ("", "val") or f"val/{name}" not in choices:
        near = [choice for choice in choices if f"val/{name}".startswith(choice)]  # accuracy is no auc
        raise UserError(f"There is no metric {asked} here. {did_you_mean(f'val/{name}', near or choices)}")
    return name


@dataclass(frozen=True)
class Problem:
    """All that a network and its metrics need to know of the data."""

    task: Task
    input_shape: tuple[int, ...]  # of one row; an image is (channels, height, width)
    outputs: int  # classes, labels or regression targets
    class_counts: tuple[int, ...] = ()  # training rows of each class
    target_scale: tuple[float, ...] = ()  # user's units in one unit of each prepared regression target
    # An amount is output · target_scale + target_mean or, with `log_target`, the exponential of that.
    target_mean: tuple[float, ...] = ()
    log_target: bool = False
    target_range: tuple[tuple[float, ...], ...] = ()  # the least and the most of each prepared amount
    # Images stay in bytes until a batch is taken: feature = byte · scale + shift, per channel.
    pixel_scale: tuple[float, ...] = ()
    pixel_shift: tuple[float, ...] = ()
    patch_moments: tuple[tuple[float, ...], ...] = ()  # of the training images' 2 × 2 patches, for whitening
    rows: int = 0  # that train; 0 where that is not known
    mirrors: bool = False  # what `augment.flip=auto` comes to
    # For each feature of a table: quantiles of the training rows if it is a number, and none if it is a flag.
    knots: tuple[tuple[float, ...], ...] = field(default=(), repr=False)
