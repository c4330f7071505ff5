"""The trained model, of one run or many: it takes raw rows and answers in the user's own labels."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from chainrule.config.data import Table, TableFormat
from chainrule.data.new_rows import Kept, prepared_batches
from chainrule.data.preprocessor import Pixels, Preprocessor, blocks
from chainrule.engine.stack import Predictor
from chainrule.errors import UserError, did_you_mean
from chainrule.model.members import decide, stacked
from chainrule.model.twin import Ensemble
from chainrule.phrases import counted, listed
from chainrule.runs.checkpoint import Checkpoint

# These hold for all of a user's files. The other keys of a table's format are found anew in each.
_INHERITED = {"encoding", "missing", "not_missing"}


@dataclass(frozen=True)
class Predictions:
    decisions: np.ndarray  # (rows,) class indices, (rows, labels) booleans, or (rows, targets) in own units
    beliefs: np.ndarray  # (rows, outputs) probabilities, shares of the votes, or amounts
    probabilities: np.ndarray | None  # the beliefs, where that is what they are
    scores: np.ndarray | None = None  # (rows, outputs) as the network put them out, where there is one

    @property
    def unscored(self) -> np.ndarray:
        """(rows,) True where the scores were not finite, so that the decision means nothing."""
        return ~np.isfinite(self.beliefs.sum(1))


class Model:
    """The mean of the runs whose `checkpoints` are given, by their `weights` if they are not to count alike.
    `runs` are their folders, if they have any.

    `rows` is a DataFrame, a list of dicts, an array or tensor, images, or a file or folder of those.
    `form` says how a table is written where the file leaves that open, as in `decimal="comma"`.
    """

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        runs: Sequence[Path] = (),
        weights: Sequence[float] | None = None,
        description: str = "",
    ) -> None:
        self.checkpoints, self.runs, self.description = list(checkpoints), list(runs), description
        self.weights = np.array([1] * len(checkpoints) if weights is None else weights, float)
        self.weights /= self.weights.sum()
        self.preprocessors = [Preprocessor.from_plain(each.preparation) for each in checkpoints]
        self.targets = self.preprocessors[0].targets
        names = list(map(str, runs)) or [f"Run {index}" for index in range(len(checkpoints))]
        for name, other in zip(names, self.preprocessors, strict=True):
            if (other.targets.names, other.targets.labels) != (self.targets.names, self.targets.labels):
                raise UserError(f"{name} has other targets than {names[0]}. Use a smaller ensemble.")
        features = [preprocessor.features for preprocessor in self.preprocessors]
        # Each way of preparing rows, once. Folds differ in theirs.
        self.features = [each for index, each in enumerate(features) if features.index(each) == index]
        self._stacks = stacked(self.checkpoints, self.preprocessors)
        self._inputs = [self.features.index(stack.preprocessor.features) for stack in self._stacks]
        self.votes = any(stack.votes for stack in self._stacks)
        self.has_probabilities = self.targets.task != "regression" and not self.votes

    def __repr__(self) -> str:
        return f"Model({self.targets.task}, {self.description or counted(len(self.checkpoints), 'run')})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.checkpoints, self.runs, self.weights.tolist(), self.description)

    @property
    def predictor(self) -> Predictor:
        """The network and loss of a single run."""
        if len(self.checkpoints) > 1:
            raise UserError("An ensemble has no one network. Load one run, with ensemble=1.")
        return self._stacks[0].predictor

    @property
    def classes(self) -> list[Any]:
        """What the columns of `predict_proba` stand for: the classes, or else the targets' names."""
        is_single = self.targets.task == "classification"
        return _typed(self.targets.labels[0]).tolist() if is_single else self.targets.names

    @property
    def feature_names(self) -> list[str] | None:
        """For a table, what the columns of `prepare` stand for."""
        return [name for each in self.features for name in getattr(each, "names", ())] or None

    def predict(self, rows: Any, **form: Any) -> np.ndarray:
        """A label or an amount for each row, with a column for each target where there are several.

        A row that the network cannot score gets None, or NaN for an amount.
        """
        batches = ((batch.decisions, batch.unscored) for batch in self._batches(rows, form))
        decisions, unscored = map(np.concatenate, zip(*batches, strict=True))
        columns = list(decisions.reshape(len(decisions), -1).T)
        if self.targets.task != "regression":
            pairs = zip(self.targets.labels, columns, strict=True)
            columns = [_typed(labels)[indices.astype(int)] for labels, indices in pairs]
        if len({column.dtype for column in columns}) > 1:
            columns = [column.astype(object) for column in columns]
        answers = columns[0] if len(columns) == 1 else np.stack(columns, axis=1)
        if unscored.any():
            answers = answers if self.targets.task == "regression" else answers.astype(object)
            answers[unscored] = None
        return answers

    def predict_proba(self, rows: Any, **form: Any) -> np.ndarray:
        """(rows, classes or labels), in the order of `classes`."""
        if not self.has_probabilities:
            raise UserError("Only the cross-entropy losses give probabilities. Use predict for this model.")
        return np.concatenate([batch.beliefs for batch in self._batches(rows, form)])

    def predict_prepared(self, *prepared: np.ndarray) -> Predictions:
        """For rows as `Split.x` holds them, under each of `features`."""
        if len(self.checkpoints) == 1:
            (stack,), (x,) = self._stacks, prepared
            scores = torch.cat(list(stack.scores(x)), dim=-1)
            beliefs, is_amount = stack.beliefs(scores)[0], self.targets.task == "regression"
            decisions = beliefs if is_amount else stack.predictor.loss.decide(scores)[0].numpy().T
            probabilities = beliefs if self.has_probabilities else None
            return Predictions(decisions, beliefs, probabilities, scores[0].numpy().T)
        mean = np.zeros((len(prepared[0]), self.targets.outputs))
        for stack, place in zip(self._stacks, self._inputs, strict=True):
            weights = self.weights[stack.places]
            chunks = map(stack.beliefs, stack.scores(prepared[place]))
            mean += np.concatenate([np.einsum("r,rbo->bo", weights.astype(b.dtype), b) for b in chunks])
        mean = mean if self.targets.task == "regression" else mean.astype(np.float32)
        return Predictions(decide(mean, self.targets), mean, mean if self.has_probabilities else None)

    def each_belief(self, x: np.ndarray) -> list[np.ndarray]:
        """Each run's own (rows, outputs), for prepared rows that all of them take."""
        beliefs: dict[int, np.ndarray] = {}
        for stack in self._stacks:
            own = np.concatenate([stack.beliefs(scores) for scores in stack.scores(x)], axis=1)
            beliefs |= dict(zip(stack.places, own, strict=True))
        return [beliefs[place] for place in range(len(beliefs))]

    def predict_batches(
        self, rows: Any, form: Mapping[str, Any], keep: Sequence[str], notes: list[str]
    ) -> Iterator[tuple[Predictions, Kept]]:
        """A batch at a time, beside the columns to `keep`. Remarks on the input are added to `notes`."""
        done, unscored = 0, list[int]()
        for prepared, kept in prepared_batches(rows, self.features, self.table_format(form), keep, notes):
            for block in blocks(len(prepared[0]), (self.targets.outputs,)):
                predictions = self.predict_prepared(*(x[block] for x in prepared))
                unscored += (done + 1 + np.flatnonzero(predictions.unscored)).tolist()
                done += len(predictions.decisions)
                yield predictions, {name: cells[block] for name, cells in kept.items()}
        if unscored:
            notes.append(
                f"No prediction for {counted(len(unscored), 'row')} whose scores are not finite, as from "
                f"extreme values: row {listed(unscored, 5)} of the output, counted from 1"
            )

    def prepare(self, rows: Any, **form: Any) -> np.ndarray:
        """The float32 features that `to_torch()` and an exported model take.

        Where the runs prepare rows in several ways, as folds do, those stand side by side.
        """
        batches = (
            batch for batch, _ in prepared_batches(rows, self.features, self.table_format(form), (), [])
        )
        prepared = map(np.concatenate, zip(*batches, strict=True))
        parts = [
            each.as_floats(x) if isinstance(each, Pixels) else x
            for each, x in zip(self.features, prepared, strict=True)
        ]
        whole = parts[0] if len(parts) == 1 else np.hstack([x.reshape(len(x), -1) for x in parts])
        return np.ascontiguousarray(whole)

    def to_torch(self) -> torch.nn.Module:
        """Stock `torch.nn` layers with these weights: prepared features in, logits out."""
        return Ensemble(self).eval() if len(self.checkpoints) > 1 else self.predictor.network.to_torch(0)

    def _batches(self, rows: Any, form: Mapping[str, Any]) -> Iterator[Predictions]:
        notes: list[str] = []
        yield from (batch for batch, _ in self.predict_batches(rows, form, (), notes))
        for note in notes:
            warnings.warn(note, stacklevel=4)

    def table_format(self, form: Mapping[str, Any]) -> TableFormat:
        """How to read a new table: as `form` says, and else as far as the training file shows."""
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
