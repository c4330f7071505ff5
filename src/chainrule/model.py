"""The trained model, of one run or many: it takes raw rows and answers in the user's own labels."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from pydantic import ValidationError

from chainrule.build import load_predictor
from chainrule.config.data import Table, TableFormat
from chainrule.data.new_rows import Kept, prepared_batches
from chainrule.data.preprocessor import Pixels, Preprocessor
from chainrule.engine.stack import Predictor
from chainrule.errors import UserError, did_you_mean
from chainrule.runs.checkpoint import Checkpoint

# These hold for all of a user's files. The other keys of a table's format are found anew in each.
_INHERITED = {"encoding", "missing", "not_missing"}


@dataclass(frozen=True)
class Predictions:
    decisions: np.ndarray  # (rows,) class indices, (rows, labels) booleans, or (rows, targets) in own units
    probabilities: np.ndarray | None  # (rows, classes or labels)


class Model:
    """The mean of the runs whose `checkpoints` are given. `runs` are their folders, if they have any.

    `rows` is a DataFrame, a list of dicts, an array or tensor, images, or a file or folder of those.
    `form` says how a table is written where the file leaves that open, as in `decimal="comma"`.
    """

    def __init__(self, checkpoints: Sequence[Checkpoint], runs: Sequence[Path] = ()) -> None:
        self.checkpoints, self.runs = list(checkpoints), list(runs)
        self.preprocessors = [Preprocessor.from_plain(each.preparation) for each in checkpoints]
        self.predictors = [load_predictor([each]) for each in checkpoints]
        self.targets = self.preprocessors[0].targets
        names = list(map(str, runs)) or [f"Run {index}" for index in range(len(checkpoints))]
        for name, other in zip(names, self.preprocessors, strict=True):
            if (other.targets.names, other.targets.labels) != (self.targets.names, self.targets.labels):
                raise UserError(f"{name} has other targets than {names[0]}. Use a smaller ensemble.")

    def __repr__(self) -> str:
        return f"Model({self.targets.task}, runs={[run.name for run in self.runs] or len(self.checkpoints)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.checkpoints, self.runs)

    @property
    def predictor(self) -> Predictor:
        """The network and loss of a single run."""
        self._require_one_run("predictor")
        return self.predictors[0]

    @property
    def classes(self) -> list[Any]:
        """What the columns of `predict_proba` stand for: the classes, or else the targets' names."""
        is_single = self.targets.task == "classification"
        return _typed(self.targets.labels[0]).tolist() if is_single else self.targets.names

    @property
    def feature_names(self) -> list[str] | None:
        """For a table, what the columns of `prepare` stand for."""
        return getattr(self.preprocessors[0].features, "names", None)

    def predict(self, rows: Any, **form: Any) -> np.ndarray:
        """A label or an amount for each row, with a column for each target where there are several."""
        decisions = np.concatenate([batch.decisions for batch in self._all_batches(rows, form)])
        columns = list(decisions.reshape(len(decisions), -1).T)
        if self.targets.task != "regression":
            pairs = zip(self.targets.labels, columns, strict=True)
            columns = [_typed(labels)[indices.astype(int)] for labels, indices in pairs]
        if len({column.dtype for column in columns}) > 1:
            columns = [column.astype(object) for column in columns]
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)

    def predict_proba(self, rows: Any, **form: Any) -> np.ndarray:
        """(rows, classes or labels), in the order of `classes`."""
        found = [batch.probabilities for batch in self._all_batches(rows, form)]
        if found[0] is None:
            raise UserError("Only the cross-entropy losses give probabilities. Use predict for this model.")
        return np.concatenate(cast(list[np.ndarray], found))

    def predict_prepared(self, x: np.ndarray) -> Predictions:
        """For rows as `Split.x` holds them. The runs have to share that preparation."""
        return self._mean([self._of_run(run, x) for run in range(len(self.predictors))])

    def predict_batches(
        self, rows: Any, form: Mapping[str, Any], keep: Sequence[str], notes: list[str]
    ) -> Iterator[tuple[Predictions, Kept]]:
        """A batch at a time, beside the columns to `keep`. Remarks on the input are added to `notes`."""
        features = [preprocessor.features for preprocessor in self.preprocessors]
        distinct = [each for index, each in enumerate(features) if features.index(each) == index]
        places = [distinct.index(each) for each in features]
        for prepared, kept in prepared_batches(rows, distinct, self._table_format(form), keep, notes):
            yield self._mean([self._of_run(run, prepared[place]) for run, place in enumerate(places)]), kept

    def prepare(self, rows: Any, **form: Any) -> np.ndarray:
        """The float32 features that `to_torch()` and an exported model take."""
        self._require_one_run("prepare")
        features = self.preprocessors[0].features
        batches = prepared_batches(rows, [features], self._table_format(form), (), [])
        x = np.concatenate([prepared[0] for prepared, _ in batches])
        return features.as_floats(x) if isinstance(features, Pixels) else np.ascontiguousarray(x)

    def to_torch(self) -> torch.nn.Sequential:
        """Stock `torch.nn` layers with these weights: prepared features in, logits out."""
        self._require_one_run("to_torch")
        return self.predictor.network.to_torch(0)

    def _of_run(self, run: int, x: np.ndarray) -> Predictions:
        predictor, targets = self.predictors[run], self.preprocessors[run].targets
        # Arrays from polars and from memory maps are read-only, which torch does not allow for.
        scores = predictor.scores(torch.from_numpy(np.require(x, requirements=["C", "W"])))
        decisions = targets.to_own_units(predictor.loss.decide(scores)[0].numpy().T)
        probabilities = predictor.loss.probabilities(scores)
        return Predictions(decisions, None if probabilities is None else probabilities[0].numpy().T)

    def _mean(self, runs: list[Predictions]) -> Predictions:
        """Of the runs' amounts or probabilities. A run without probabilities casts a vote."""
        if len(runs) == 1:
            return runs[0]
        if self.targets.task == "regression":
            return Predictions(np.mean([run.decisions for run in runs], axis=0), None)
        is_single = self.targets.task == "classification"

        def belief(run: Predictions) -> np.ndarray:
            if run.probabilities is not None:
                return run.probabilities
            return run.decisions[:, None] == np.arange(self.targets.outputs) if is_single else run.decisions

        mean = np.mean([belief(run) for run in runs], axis=0)
        has_votes = any(run.probabilities is None for run in runs)
        return Predictions(mean.argmax(axis=1) if is_single else mean > 0.5, None if has_votes else mean)

    def _all_batches(self, rows: Any, form: Mapping[str, Any]) -> list[Predictions]:
        notes: list[str] = []
        batches = [batch for batch, _ in self.predict_batches(rows, form, (), notes)]
        for note in notes:
            warnings.warn(note, stacklevel=3)
        return batches

    def _table_format(self, form: Mapping[str, Any]) -> TableFormat:
        data = self.checkpoints[0].config.data
        inherited = data.model_dump(include=_INHERITED) if isinstance(data, Table) else {}
        if unknown := [key for key in form if key not in TableFormat.model_fields]:
            hint = did_you_mean(unknown[0], TableFormat.model_fields)
            raise UserError(f"There is no data.{unknown[0]}. {hint}")
        try:
            return TableFormat(**inherited | dict(form))
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            raise UserError(f"data.{key}={form[key]}: {fault['msg']}.") from None

    def _require_one_run(self, method: str) -> None:
        if len(self.checkpoints) > 1:
            raise UserError(f"{method} is for one run, not an ensemble. Load one of this model's `runs`.")


def _typed(labels: list[str]) -> np.ndarray:
    """Labels as pandas reads them, so that predictions compare equal to the user's column. 007 stays text."""
    if {label.lower() for label in labels} == {"false", "true"}:
        return np.array([label.lower() == "true" for label in labels])
    for number in (int, float):
        try:
            values = [number(label) for label in labels]
        except ValueError:
            continue
        if all(label in (str(value), f"{value:g}") for label, value in zip(labels, values, strict=True)):
            # NumPy would make floats of whole numbers beyond int64, and so merge them.
            return np.array(values, object if number is int and max(map(abs, values)) >= 2**63 else None)
    return np.array(labels, dtype=object)
