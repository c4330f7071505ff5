"""Which loss a config trains with, and how many outputs that takes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from chainrule.config.classes import find_function
from chainrule.config.schema import Config
from chainrule.errors import UserError
from chainrule.nn.activations import UNITS
from chainrule.nn.losses import LOSSES, Loss, OwnLoss
from chainrule.problem import Problem, has_two_classes

# The first suits the task best.
_SUITABLE = {
    "classification": ("cross_entropy", "binary_cross_entropy", "hinge", "quadratic", "perceptron"),
    "multilabel": ("binary_cross_entropy", "hinge", "quadratic", "perceptron"),
    "regression": ("quadratic", "huber"),
}


_SMOOTHED = ("cross_entropy", "binary_cross_entropy", "quadratic")
_AUTO_SMOOTHING = 0.2


def _smooths(loss: str, task: str) -> bool:
    return task != "regression" and loss in _SMOOTHED


def loss_name(config: Config, problem: Problem) -> str:
    model, suitable = config.model, _SUITABLE[problem.task]
    name: str = config.loss
    if model.name == "perceptron":
        name = "perceptron"
    elif name == "auto":
        name = suitable[0] if model.output_activation == "linear" else "quadratic"
    if name not in suitable and "." not in name:
        key = "model" if name == "perceptron" else "loss"
        raise UserError(
            f"{key}={name} does not suit {problem.task}. Use loss={suitable[0]}, with model=mlp or linear."
        )
    if config.class_weights and problem.task != "classification":
        raise UserError(
            f"class_weights needs one class a row, and this task is {problem.task}. Leave it null."
        )
    if config.label_smoothing not in (0, "auto") and not _smooths(name, problem.task):
        raise UserError(
            f"label_smoothing needs labels, and one of the losses {', '.join(_SMOOTHED)}. Leave it at 0."
        )
    return name


def loss_label(config: Config, problem: Problem) -> str:
    """Equal for runs whose validation losses can be compared."""
    name = loss_name(config, problem)
    detail = config.class_weights or (f"delta {config.huber_delta:g}" if name == "huber" else "")
    return f"{name} ({detail})" if detail else name


def output_units(config: Config, problem: Problem) -> int:
    yes_or_no = loss_name(config, problem) in ("binary_cross_entropy", "hinge", "perceptron")
    shares_one = has_two_classes(problem) and (yes_or_no or config.model.name == "threshold")
    return 1 if shares_one else problem.outputs


def build_loss(configs: Sequence[Config], problems: Sequence[Problem]) -> Loss:
    config, task = configs[0], problems[0].task
    (name,) = {loss_name(run, problems[0]) for run in configs}
    usual = _AUTO_SMOOTHING * _smooths(name, task)
    options: dict[str, Any] = {
        "balance": [problem.class_counts for problem in problems if config.class_weights],
        "smoothing": [usual if run.label_smoothing == "auto" else run.label_smoothing for run in configs],
        # The quadratic loss pulls outputs to 0 and 1; the others decide at the output unit's middle.
        "midpoint": 0.5 if name == "quadratic" else UNITS[config.model.output_activation].midpoint,
    }
    if name == "huber":
        options["deltas"] = [run.huber_delta for run in configs]
    if name in LOSSES:
        return LOSSES[name](task, **options)

    def own(scores: Tensor, target: Tensor) -> Tensor:  # found when it is called, since predicting needs none
        return find_function(name)(scores, target)

    return OwnLoss(task, own, **options)
