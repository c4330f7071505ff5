"""From configs to the engine's objects."""

from collections.abc import Sequence

from chainrule.config.schema import Config
from chainrule.engine.predictor import Predictor
from chainrule.engine.stack import Stack
from chainrule.problem import Problem
from chainrule.runs.checkpoint import Checkpoint


def build_stack(configs: Sequence[Config], problem: Problem) -> Stack:
    return Stack(configs, problem)


def load_predictor(checkpoints: Sequence[Checkpoint]) -> Predictor:
    """Stored runs that can share a stack, on the CPU."""
    return Predictor.of(checkpoints)
