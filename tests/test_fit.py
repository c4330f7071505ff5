"""`chainrule.fit`, against the command on the same rows."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy.sparse import csr_matrix
from sklearn.datasets import load_digits, load_iris

import chainrule

X, Y = load_digits(return_X_y=True)
ONE_EPOCH = {"trainer.max_epochs": [1]}


def test_it_gives_the_commands_results_and_leaves_no_trace(train, tmp_path, monkeypatch, capfd):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    generator = torch.get_rng_state()
    grid = {"seed": range(2), "optim.lr": np.array([0.01, 0.1]), "model.hidden": [(8,), [16, 8]], **ONE_EPOCH}
    sweep = chainrule.fit(X, Y, grid)
    assert not list((tmp_path / "empty").iterdir()) and capfd.readouterr() == ("", "")
    assert torch.equal(generator, torch.get_rng_state())

    np.savez("digits.npz", x=X, y=Y)
    keys = ["seed=0,1", "optim.lr=0.01,0.1", "model.hidden=[8],[16,8]", "trainer.max_epochs=1"]
    results = train("data=arrays", "data.path=digits.npz", *keys, "logging.figures=false")
    columns = [column for column in sweep.results if column != "run"]
    pd.testing.assert_frame_equal(sweep.results[columns], results[columns])
    row = int(results["val/acc"].idxmax())
    stored = chainrule.load(tmp_path / "outputs" / "sweep" / results.run[row])
    np.testing.assert_array_equal(sweep.model(row).predict_proba(X), stored.predict_proba(X))
    assert (pickle.loads(pickle.dumps(sweep.best)).predict(X) == Y).mean() > 0.8


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_frame_gets_the_defaults_of_a_table(frame):
    iris = load_iris()
    x = frame({**dict(zip("abcd", iris.data.T, strict=True)), "bed": ["north", "south"] * 75})
    labels = iris.target_names[iris.target]
    sweep = chainrule.fit(x, labels, [{"trainer.max_epochs": [20]}, {"model": ["linear"], **ONE_EPOCH}])
    assert [run.config.optim.name for run in sweep.runs] == ["adamw"] * 2
    assert (sweep.best.predict(x) == labels).mean() > 0.9


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"optim.lr": 0.1}, "needs a list of values for optim.lr"),
        ({"model": "cnn"}, "needs a list"),
        ({"optim.lrr": [1]}, "Did you mean optim.lr"),
        ({"model": ["cnnn"]}, "Did you mean cnn"),
        ({"search": ["optuna"]}, "Use chainrule.train"),
        ({"seed": range(10**9)}, "the limit is 200,000"),
    ],
)
def test_mistakes(grid, message):
    with pytest.raises(chainrule.UserError, match=message):
        chainrule.fit(X, Y, grid)


def test_with_no_finished_run_there_is_no_best():
    sweep = chainrule.fit(X, Y, {"optim.lr": [1e30], **ONE_EPOCH})
    with pytest.raises(chainrule.UserError, match="diverged"):
        sweep.best  # noqa: B018


def test_it_needs_no_hydra():
    program = (
        "import sys, chainrule; chainrule.fit([[0], [1]] * 9, [0, 1] * 9); sys.exit('hydra' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_runs_that_differ_only_in_where_they_start_are_both_trained(train, sweep):
    x, y = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 2
    starts = train("seed=0,1", "trainer.max_epochs=1", "logging.figures=false", data=(x, y)).run
    grid = {"init_from": [str(sweep / run) for run in starts], "trainer.max_epochs": [1]}
    assert chainrule.fit(x, y, grid).results["val/loss"].nunique() == 2


def test_a_target_left_among_the_inputs_is_no_input():
    frame = load_iris(as_frame=True).frame.assign(constant=1)
    sweep = chainrule.fit(frame, frame.target, ONE_EPOCH)
    assert sweep.best.feature_names == list(frame.columns[:4])
    assert "Left out: constant (constant)" in sweep.notes
    with pytest.raises(chainrule.UserError, match="from 0 to 0"):
        sweep.model(1)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (pd.DataFrame(X), "target", "Give the targets themselves"),
        (pd.DataFrame(X), None, "y is None"),
        (csr_matrix(X), Y, "sparse matrix"),
    ],
)
def test_habits_from_other_libraries_are_answered(x, y, message):
    with pytest.raises(chainrule.UserError, match=message):
        chainrule.fit(x, y)


def test_runs_on_other_validation_rows_do_not_rank_together():
    sweep = chainrule.fit(X, Y, ONE_EPOCH | {"data.val_fraction": [0.1, 0.3]})
    for choose in (lambda: sweep.best, sweep.ensemble):
        with pytest.raises(chainrule.UserError, match=r"differ in data\.val_fraction"):
            choose()
    assert len(sweep.model(1).predict(X)) == len(X)
