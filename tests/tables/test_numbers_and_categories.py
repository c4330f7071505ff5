"""What a table's default network makes of numbers, and of columns with very many categories."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import chainrule
from chainrule import grid, nn
from chainrule.config.defaults import configure
from chainrule.data import datasets_in_memory
from chainrule.data.knots import PIECES, knots_of

SMALL = {"model.hidden": [[16]], "trainer.max_epochs": [10]}


def prepared(x, y, **keys):
    config = configure({"data": "table"} | {f"data.{key}": value for key, value in keys.items()})
    return datasets_in_memory(x, y)(config)


def shops(rows, count, signal=1.0):
    rng = np.random.default_rng(0)
    shop = rng.integers(count, size=rows)
    y = signal * rng.normal(size=count)[shop] + 0.3 * rng.normal(size=rows)
    return pd.DataFrame({"shop": [f"s{n}" for n in shop], "noise": rng.normal(size=rows)}), y


def test_a_value_that_most_rows_share_leaves_the_pieces_to_the_others():
    rng = np.random.default_rng(0)
    gains = np.where(rng.random(5000) < 0.9, 0, rng.uniform(1, 2, 5000))
    flag, rating, (spread, gain) = (), (1, 2, 3), knots_of(np.column_stack([rng.random(5000), gains]))
    assert knots_of(np.array([[0, 1], [1, 2], [1, 3]])) == (flag, rating)
    np.testing.assert_allclose(spread, np.linspace(0, 1, PIECES + 1), atol=0.02)
    np.testing.assert_allclose(gain, [0, *np.linspace(1, 2, PIECES)], atol=0.06)


def test_numbers_have_their_documented_values():
    site, knots = nn.Site((2,), (0,), dtype=torch.float64), [(), (0, 1, 2, 4, 8)]
    x = torch.tensor([[[1, 1, 0], [2, 14, 1e30]]], dtype=torch.float64)
    robust, quantile = (nn.Numbers(site, knots, kind)(x, nn.Mode())[0][0] for kind in ("robust", "quantile"))
    np.testing.assert_allclose(robust, [[0, 2.4, 3], [1, 1, 0]])
    np.testing.assert_allclose(quantile[0], [0, 3**0.5, 3**0.5])
    pieces = nn.Numbers(site, knots, "none", pieces=4)(torch.tensor([[[1.0], [3.5]]]).double(), nn.Mode())[0]
    assert pieces.flatten().tolist() == [0.5, 0.5, 0.25, -0.5, 3.5, 1]


@pytest.mark.parametrize(
    "keys",
    [
        {"model.embedding": ["periodic"], "model.scaling": ["quantile"], "model.frequency_scale": [0.3, 2.0]},
        {"model.embedding": ["piecewise"], "model.hidden": [[5], [7, 3]]},
    ],
)
def test_folds_with_other_features_share_a_stack_and_end_as_if_alone(keys, monkeypatch):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"kind": ["a", "rare", *rng.choice(["a", "b"], 58)], "u": rng.random(60)})
    x["v"], x.loc[5, "u"] = rng.normal(size=60), np.nan
    keys = SMALL | keys | {"data.folds": [3], "data.fold": [0, 1, 2], "data.test_fraction": [0.0]}
    keys |= {"trainer.precision": [64], "trainer.max_epochs": [3], "model.input_dropout": [0.1]}
    sizes, train_stack = [], grid.train_stack
    monkeypatch.setattr(grid, "train_stack", lambda *a, **k: sizes.append(len(a[0])) or train_stack(*a, **k))
    together, alone = (chainrule.fit(x, x.v**2, keys | {"trainer.max_stack": [most]}) for most in (6, 1))
    assert sizes == [6, *[1] * 6]
    assert len({each.problem.input_shape for each in together.checkpoints.values()}) > 1
    for identity, checkpoint in alone.checkpoints.items():
        torch.testing.assert_close(together.checkpoints[identity].weights, checkpoint.weights)


@pytest.mark.parametrize("model", ["mlp", "linear"])
def test_a_narrow_fold_trains_on_after_the_wider_ones_have_left(model):
    x = pd.DataFrame({"kind": ["rare", *"ab" * 29, "a"], "u": np.random.default_rng(0).random(60)})
    keys = {"model": [model], "data.folds": [3], "data.test_fraction": [0.0], "trainer.precision": [64]}
    folds = [keys | {"data.fold": [fold], "trainer.max_epochs": [1]} for fold in range(3)]
    narrow = min(range(3), key=lambda n: prepared(x, x.u**2, folds=3, fold=n, test_fraction=0.0).train.x.size)
    folds[narrow]["trainer.max_epochs"] = [30]
    together, alone = (chainrule.fit(x, x.u**2, each).results["val/loss"] for each in (folds, folds[narrow]))
    assert together[narrow] == pytest.approx(alone[0], rel=1e-8)


def test_an_embedding_learns_steps_that_a_plain_network_misses():
    x = pd.DataFrame({"u": np.random.default_rng(0).random(1500)})
    keys = {"model.embedding": ["none", "periodic", "piecewise"], "model.embedding_size": [32]}
    keys |= {"model.frequency_scale": [5.0], "model.dropout": [0.0], "optim.lr": [0.02]}
    plain, *embedded = chainrule.fit(x, np.sin(40 * x.u), SMALL | keys).results["test/r2"]
    assert plain < 0.3 and min(embedded) > 0.8


def test_wide_tables_get_smaller_embeddings():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 20)))
    keys = {"model.max_embedded": [10, 50], "model.hidden": [[1]], "trainer.max_epochs": [1]}
    weights = [each.weights for each in chainrule.fit(x, x[0].to_numpy(), keys).checkpoints.values()]
    assert sorted(each["linear1.weight"].shape[1] for each in weights) == [20, 60]


def test_a_thousand_categories_keep_their_information():
    x, y = shops(7000, 1000)
    sweep = chainrule.fit(x[:6000], y[:6000], SMALL | {"data.target_encoding": [False, True]})
    with pytest.warns(UserWarning, match="shop"):
        flags, means = (r2_score(y[6000:], sweep.model(row).predict(x[6000:])) for row in (0, 1))
    assert flags < 0.25 and means > 0.8


def test_no_row_sees_its_own_target():
    dataset = prepared(*shops(4000, 1000, signal=0))
    place = dataset.preprocessor.features.names.index("shop:target0")
    for split in (dataset.train, dataset.val, dataset.test):
        assert abs(np.corrcoef(split.x[:, place], split.y[:, 0])[0, 1]) < 0.1


def test_init_from_keeps_the_means_and_the_knots(train, sweep):
    x, y = shops(1200, 200)
    (first,) = train("trainer.max_epochs=1", "model.hidden=[4]", "logging.figures=false", data=(x, y))["run"]
    config = configure({"data": "table", "init_from": str(sweep / first)})
    before, same = prepared(x, y), datasets_in_memory(x, y)(config)
    other = datasets_in_memory(x[:300].assign(noise=np.arange(300) % 2), y[:300])(config)
    np.testing.assert_array_equal(same.train.x, before.train.x)
    assert other.problem.knots == before.problem.knots
    assert other.preparation["features"] == before.preparation["features"]


def test_predicted_amounts_stay_near_the_training_range():
    x = pd.DataFrame({"u": np.linspace(0, 10, 60)})
    keys = SMALL | {"model.init_scale": [30.0], "optim.lr": [0.0], "model.bounded": [False, True]}
    sweep = chainrule.fit(x, x.u.to_numpy(), keys | {"trainer.max_epochs": [1]})
    free, bounded = (np.abs(sweep.model(row).predict(x) - 5).max() for row in (0, 1))
    assert free > 100 and 5 < bounded < 6.001
