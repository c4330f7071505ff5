"""`search=portfolio`, and the scikit-learn estimators that run it."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.inspection import permutation_importance
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import chainrule
from chainrule.config import portfolio
from chainrule.config.defaults import configure

QUICK = {"model.hidden": [16], "trainer.max_epochs": 8, "optim.lr": 0.03}
COMMAND = "search=portfolio", "trainer.max_epochs=2", "model.hidden=[4]", "logging.figures=false"


def quick(kind, **options):
    return kind(**{"trials": 1, "folds": 2, "settings": QUICK} | options)


@pytest.fixture
def x():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=120), "noise": rng.normal(size=120)})
    return frame.assign(city=rng.choice(["Lima", "Oslo", None], 120))


@pytest.mark.parametrize("rows", [1, 700, 10**7])
def test_the_list_has_32_valid_configs_that_all_differ(rows):
    recipes = portfolio.first(32, rows, seed=0, without=())
    configs = [configure({"data": "table", **recipe, "seed": 0}) for recipe in recipes]
    assert len({config.model_dump_json() for config in configs}) == 32
    assert len({recipe["seed"] for recipe in recipes}) == 32


def test_no_epoch_ends_on_a_few_rows():
    for rows in range(50, 9000, 7):
        size = portfolio.sized(portfolio.recipes()[0], rows)["data.batch_size"]
        assert rows % size >= size / 4


def test_more_trials_carry_on_and_the_ensemble_is_served(train, sweep, x, capsys):
    data = x, pd.DataFrame({"big": x["size"] > 0, "south": x.city == "Lima"})
    first = train(*COMMAND, "search.trials=1", "data.folds=2", data=data)
    more = train(*COMMAND, "search.trials=2", "data.folds=2", data=data)
    printed = capsys.readouterr().out
    assert "Skipping 2 runs" in printed and "Training 2 runs" in printed and "of 2 candidates" in printed
    assert set(first.run) < set(more.run) and sorted(more["data.fold"]) == [0, 0, 1, 1]
    model = chainrule.load(sweep)
    assert model.description.startswith("The ensemble") and model.predict_proba(x).shape == (120, 2)
    assert {tuple(each.config.model.hidden) for each in model.checkpoints} == {(4,)}
    train(*COMMAND, "search.trials=2", "data.folds=2", data=data)
    assert "take the ensemble that is stored" in capsys.readouterr().out


def test_five_folds_unless_the_data_brings_its_own_validation_rows(train, x, tmp_path):
    x.assign(y=x["size"] ** 2).to_csv(tmp_path / "t.csv", index=False)
    table = "data=table", f"data.path='{tmp_path / 't.csv'}'", "data.target=y", "search.trials=1"
    assert len(train(*COMMAND, *table)) == 5
    assert len(train(*COMMAND, *table, f"data.val_path='{tmp_path / 't.csv'}'")) == 1


@pytest.mark.parametrize(
    ("key", "cause"), [("search.trials=1000", "has 32 configs"), ("model=linear", "trains MLPs")]
)
def test_refusals(train, x, key, cause):
    with pytest.raises(chainrule.UserError, match=cause):
        train("search=portfolio", key, data=(x, x["size"]))


def test_a_classifier_takes_raw_columns_and_keeps_the_labels(x):
    y = np.where(x["size"] > 0, "10", "9").astype(object)
    y[:2] = "rare"
    model = pickle.loads(pickle.dumps(clone(quick(chainrule.Classifier)).fit(x, y)))
    assert model.classes_.tolist() == ["10", "9", "rare"] and model.score(x, y) > 0.85
    as_polars = pl.DataFrame(x.astype(object).where(x.notna(), None).to_dict("list"))
    np.testing.assert_array_equal(model.predict_proba(as_polars), model.predict_proba(x))
    assert permutation_importance(model, x, y, n_repeats=1, random_state=0).importances_mean.argmax() == 0


def test_twelve_classes_and_only_categories():
    y = np.arange(240) % 12
    x = pd.DataFrame({"word": [f"word {n}" for n in y]})
    assert quick(chainrule.Classifier).fit(x, y).predict(x).tolist() == y.tolist()


def test_a_regressor_in_a_pipeline(x):
    pipeline = make_pipeline(StandardScaler(), quick(chainrule.Regressor))
    assert cross_val_score(pipeline, x[["size", "noise"]], 3 * x["size"], cv=2).min() > 0.8


def test_rows_count_by_their_weight(x):
    y = np.arange(120) % 2
    model = quick(chainrule.Regressor).fit(x, y, sample_weight=np.where(y, 9, 1))
    assert model.predict(x).mean() == pytest.approx(0.9, abs=0.1)


@pytest.mark.parametrize("kind", ["Classifier", "Regressor"])
@pytest.mark.parametrize("check", ["fit2d_1sample", "methods_subset_invariance", "estimator_sparse_array"])
def test_some_of_scikit_learns_checks(kind, check):
    """All of them take half a minute."""
    getattr(estimator_checks, f"check_{check}")(kind, quick(getattr(chainrule, kind)))
