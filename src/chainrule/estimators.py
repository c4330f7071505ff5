"""The portfolio for tables as scikit-learn estimators."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from chainrule.config import portfolio
from chainrule.data import is_table
from chainrule.data.in_memory import without_tensors
from chainrule.data.tables.formats import columns_of
from chainrule.errors import UserError
from chainrule.grid import fit
from chainrule.model import Model

_WEIGHT = "sample_weight"


class InputError(UserError, ValueError):
    """scikit-learn's tools expect a ValueError."""


@contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise InputError(*error.args) from None


class _Portfolio(BaseEstimator):
    """The first `trials` configs of the portfolio, each on `folds` folds, and the ensemble picked from them.

    `X` is a DataFrame with numbers, text, dates and missing values as they come, or an array. `settings` has
    dotted keys that hold for every config, as in `{"trainer.accelerator": "cpu"}`.
    After `fit`, `model_` is the ensemble, and `results_` has a row for each run.
    """

    _least: ClassVar = {"trials": 1, "folds": 2}

    def __init__(
        self,
        trials: int = portfolio.TRIALS,
        folds: int = portfolio.FOLDS,
        random_state: int | np.random.RandomState | None = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.trials, self.folds, self.random_state, self.settings = trials, folds, random_state, settings

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.multi_output = True
        return tags

    def _table(self, x: Any, reset: bool) -> pl.DataFrame:
        """scikit-learn has checked any names, so columns count by their place."""
        if not is_table(x):
            x = x if issparse(x) else without_tensors(x)  # which would take a dok_array for a dict
            x = check_array(x, dtype=None, ensure_all_finite=False, estimator=self)
            with suppress(ValueError):  # text stays as it is
                x = x.astype(float) if x.dtype.hasobject else x
        validate_data(self, x, reset=reset, skip_check_array=True)
        columns = columns_of(x)
        if reset:
            named = hasattr(self, "feature_names_in_")
            self._names = [column.name if named else f"x{place}" for place, column in enumerate(columns)]
        return pl.DataFrame(dict(zip(self._names, columns, strict=True)))

    def _targets(self, y: Any, dtype: type | None) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return np.asarray(check_array(without_tensors(y), ensure_2d=False, dtype=dtype, input_name="y"))

    def _fit(self, x: Any, y: np.ndarray, sample_weight: Any, task: str) -> Self:
        for name, least in self._least.items():
            if not isinstance(value := getattr(self, name), Integral) or value < least:
                raise InputError(f"{name}={value!r} is refused: expected a whole number of {least} or more.")
        with _as_value_errors():
            table = self._table(x, reset=True)
            check_consistent_length(table, y)
            keys: dict[str, Any] = {"data.task": task, "data.test_fraction": 0.0}
            if not is_table(x):  # nothing in an array is an ID
                keys["data.numeric"] = [each.name for each in table if each.dtype.is_numeric()]
            if sample_weight is not None:
                weights = _checked_weights(sample_weight, len(y))
                keys["data.weight"] = name = _WEIGHT + "_" * sum(
                    _WEIGHT in each.lower() for each in self._names
                )
                table, y = table.with_columns(pl.Series(name, weights)).filter(weights > 0), y[weights > 0]
            if len(y) < 2:
                raise UserError("1 sample is too few, since folds validate on other rows than they train on.")
            if task == "classification" and len(np.unique(y)) < 2:
                raise UserError(
                    "Every row is of one class, so there is nothing to learn. Add another's rows."
                )
            sweep = fit(table, y, self._grid(len(y), keys | dict(self.settings or {})))
            ensemble = sweep.ensemble(portfolio.picked_by(sweep.runs[0].config.objective))
        self.model_, self.results_ = _in_float64(ensemble), sweep.results
        return self

    def _grid(self, rows: int, keys: dict[str, Any]) -> list[dict[str, list[Any]]]:
        state, folds = self.random_state, min(int(self.folds), rows)
        seed = int(state if isinstance(state, Integral) else check_random_state(state).randint(2**31))
        keys = {"data.folds": folds, "data.split_seed": seed} | keys
        recipes = portfolio.first(self.trials, rows * (folds - 1) // folds, seed, without=keys)
        points = ({**keys, **recipe} for recipe in recipes)
        return [{key: [value] for key, value in p.items()} | {"data.fold": [*range(folds)]} for p in points]

    def _ask(self, method: str, x: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        with _as_value_errors():
            return np.asarray(getattr(self.model_, method)(self._table(x, reset=False)), float)


def _checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise UserError(
            f"sample_weight has shape {weights.shape}. Give one weight for each of {rows:,} rows."
        )
    if weights.min() < 0 or not weights.any():
        raise UserError("No sample_weight may be negative, and not every weight may be zero.")
    return np.asarray(weights)


def _in_float64(model: Model) -> Model:
    """In float32, a row's last digits depend on which rows are predicted with it."""
    checkpoints = []
    for each in model.checkpoints:
        trainer = each.config.trainer.model_copy(update={"precision": 64})
        checkpoints.append(replace(each, config=each.config.model_copy(update={"trainer": trainer})))
    return Model(checkpoints, weights=model.weights.tolist())


class Classifier(ClassifierMixin, _Portfolio):
    __doc__ = f"For classes, or for several labels as columns of 0 and 1.\n\n    {_Portfolio.__doc__}"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label, tags.target_tags.multi_output = True, False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = self._targets(y, None)
        check_classification_targets(y)
        if type_of_target(y) == "multilabel-indicator":
            if not np.isin(y, (0, 1)).all():
                raise InputError("Several labels must be columns of 0 and 1. Recode them so.")
            self.classes_, self._label_type = np.arange(y.shape[1]), y.dtype
            return self._fit(X, y.astype(int), sample_weight, "multilabel")
        self.classes_, indices = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        return self._fit(X, indices, sample_weight, "classification")

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes or labels), in the order of `classes_`."""
        known = self._ask("predict_proba", X)
        if self.model_.targets.task == "multilabel":
            return known
        probabilities = np.zeros((len(known), len(self.classes_)))  # a class may have had no weight
        probabilities[:, self.model_.classes] = known / known.sum(1, keepdims=True)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        probabilities = self.predict_proba(X)
        if self.model_.targets.task == "multilabel":
            return (probabilities > 0.5).astype(self._label_type)
        return np.asarray(self.classes_[probabilities.argmax(1)])


class Regressor(RegressorMixin, _Portfolio):
    __doc__ = f"For an amount, or for several as columns.\n\n    {_Portfolio.__doc__}"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = self._targets(y, float)
        self._row_shape = y.shape[1:]
        return self._fit(X, y, sample_weight, "regression")

    def predict(self, X: Any) -> np.ndarray:
        return self._ask("predict", X).reshape(-1, *self._row_shape)
