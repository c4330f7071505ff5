"""Every metric against scikit-learn's."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from sklearn.dummy import DummyClassifier

from chainrule.problem import METRICS, Problem
from chainrule.training.metrics import RunMetrics, baseline

RUNS, OUTPUTS, ROWS = 3, 5, 41
SCALE = (1.0, 2.0, 30.0, 0.5, 4.0)
ORACLES = {
    "acc": reference.accuracy_score,
    "f1_macro": partial(reference.f1_score, average="macro"),
    "f1_micro": partial(reference.f1_score, average="micro"),
    "hamming": reference.hamming_loss,
    "rmse": lambda y, f, **weights: reference.root_mean_squared_error(y * SCALE, f * SCALE, **weights),
    "mae": lambda y, f, **weights: reference.mean_absolute_error(y * SCALE, f * SCALE, **weights),
    "r2": reference.r2_score,
}
WEIGHTS = [None, torch.rand(1, ROWS, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 50]


def computed(problem, *parts):
    metric = RunMetrics([problem] * RUNS)
    for batch in zip(*(part.split(17, dim=-1) for part in parts if part is not None), strict=True):
        metric.update(*batch)
    return metric.compute()


def scored(task, weights=None, broken_run=None):
    torch.manual_seed(0)
    target, decided = {
        "classification": lambda: torch.randint(OUTPUTS - 1, (1 + RUNS, ROWS)),  # one class never occurs
        "multilabel": lambda: torch.rand(1 + RUNS, OUTPUTS, ROWS) < 0.3,
        "regression": lambda: torch.randn(1 + RUNS, OUTPUTS, ROWS, dtype=torch.float64),
    }[task]().split([1, RUNS])
    losses = torch.rand(RUNS, ROWS, dtype=torch.float64)
    if broken_run is not None:
        losses[broken_run, 0] = torch.nan
    problem, weighted = (
        Problem(task, (1,), OUTPUTS, target_scale=SCALE),
        losses if weights is None else losses * weights,
    )
    return computed(problem, weighted, decided, target, decided, weights), losses, decided, target


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("task", METRICS)
def test_metrics_over_uneven_batches(task, weights):
    got, losses, decided, target = scored(task, weights)
    own = None if weights is None else weights[0].numpy()
    assert tuple(got) == METRICS[task]
    np.testing.assert_allclose(got.pop("loss"), np.average(losses, 1, own))
    for name, values in got.items():
        wanted = [ORACLES[name](target[0].numpy().T, run.numpy().T, sample_weight=own) for run in decided]
        np.testing.assert_allclose(values, wanted)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("levels", [1, 4, 10**6])
def test_auc_and_average_precision_with_ties(levels, weights):
    torch.manual_seed(0)
    scores, target = torch.randint(levels, (RUNS, 2, ROWS)).double(), torch.randint(2, (1, ROWS))
    got = computed(
        Problem("classification", (1,), 2), scores[:, 0], scores.argmax(1), target, scores, weights
    )
    for name, oracle in (("auc", reference.roc_auc_score), ("ap", reference.average_precision_score)):
        own = None if weights is None else weights[0]
        np.testing.assert_allclose(
            got[name], [oracle(target[0], run[1] - run[0], sample_weight=own) for run in scores]
        )


@pytest.mark.parametrize("task", METRICS)
def test_a_nan_loss_gets_no_plausible_score(task):
    for values in scored(task, broken_run=1)[0].values():
        assert values.isnan().tolist() == [False, True, False]


def test_the_baseline_is_a_dummys_score(digits):
    dummy = DummyClassifier().fit(digits.train.x, digits.train.y)
    assert baseline(digits)["val/acc"] == pytest.approx(dummy.score(digits.val.x, digits.val.y))
