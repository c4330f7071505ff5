"""Train a whole Hydra sweep as one stacked network, with hand-written backpropagation."""

# Each function imports what it needs, since torch takes seconds to import and `chainrule compare` must not.
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainrule.errors import UserError

if TYPE_CHECKING:
    from pandas import DataFrame

    from chainrule.config.schema import Config
    from chainrule.estimators import Classifier, Regressor
    from chainrule.grid import Grid, Sweep
    from chainrule.model import Model

__all__ = ["Classifier", "Regressor", "UserError", "compose", "fit", "load", "train"]


def __getattr__(name: str) -> Any:
    if name not in ("Classifier", "Regressor"):
        raise AttributeError(f"module 'chainrule' has no attribute {name!r}")
    from chainrule import estimators

    return getattr(estimators, name)


def fit(x: Any, y: Any, grid: "Grid | None" = None) -> "Sweep":
    """Train in memory on an array, a tensor or a DataFrame. `grid` has dotted keys and the values to try."""
    from chainrule.grid import fit

    return fit(x, y, grid)


def train(*overrides: str, data: Any = None) -> "DataFrame":
    """Do what `chainrule train -m` does, and return these runs' rows of the results table.

    `data` is a DataFrame or a pair `(x, y)`. It is stored in `<output_dir>/.data`, named by its content.
    """
    from chainrule.data import release_datasets
    from chainrule.interrupts import Interrupted
    from chainrule.process import printable_output, working_directory_on_path
    from chainrule.runs.results import result_rows
    from chainrule.sweep import sweep

    try:
        with working_directory_on_path(), printable_output():
            records = sweep.train(["-m", *overrides], data)
    except Interrupted:
        raise KeyboardInterrupt from None
    finally:
        release_datasets()
    from pandas import DataFrame

    return DataFrame(result_rows(records or []))


def compose(*overrides: str) -> "list[Config]":
    """The checked config of each run in a grid, for use with a Trainer of your own."""
    from chainrule.sweep import app

    return [run.config for run in app.compose(*overrides)]


def load(path: str | Path, ensemble: int | None = None, data: int = 1) -> "Model":
    """The run in a run's folder. Of a sweep's, its ensemble or else its winner, which `description` names.

    `ensemble` takes the mean of that many of the best runs instead. `data` is `chainrule compare`'s `--data`.
    """
    from chainrule.inference.serving import serve

    served = serve(path, ensemble, data)
    for warning in served.warnings:
        warnings.warn(warning, stacklevel=2)
    return served.model
