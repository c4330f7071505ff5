"""Train a whole Hydra sweep as one stacked network, with hand-written backpropagation."""

# Each function imports what it needs, since torch takes seconds to import and `chainrule compare` must not.
from pathlib import Path
from typing import TYPE_CHECKING

from chainrule.errors import UserError

if TYPE_CHECKING:
    from pandas import DataFrame

    from chainrule.config.schema import Config
    from chainrule.model import Model

__all__ = ["UserError", "compose", "load", "train"]


def train(*overrides: str) -> "DataFrame":
    """Do what `chainrule train -m` does, and return these runs' rows of the results table."""
    from chainrule.interrupts import Interrupted
    from chainrule.runs.results import result_rows
    from chainrule.sweep import command

    try:
        records = command.train(["-m", *overrides])
    except Interrupted:
        raise KeyboardInterrupt from None
    from pandas import DataFrame

    return DataFrame(result_rows(records or []))


def compose(*overrides: str) -> "list[Config]":
    """The checked config of each run in a grid, for use with a Trainer of your own."""
    from chainrule.sweep import app

    return [job.config for job in app.compose(*overrides)]


def load(path: str | Path, ensemble: int = 1) -> "Model":
    """The kept weights of a run's folder, or the average of the best `ensemble` runs in a sweep's."""
    from chainrule import inference

    return inference.load(path, ensemble)
