"""Each preset that needs no download makes the point that it is there for."""

import pandas as pd
import pytest


def test_given_weights_compute_every_gate_and_a_perceptron_learns_all_but_xor(lesson):
    table = lesson("gates").set_index(["recipe", "gate"])
    assert table.loc["given", "output"].to_dict() == {
        "and": "0 0 0 1",
        "or": "0 1 1 1",
        "not": "1 1 0 0",
        "xor": "0 1 1 0",
    }
    assert table.loc["perceptron", "right"].to_dict() == {
        "and": "yes",
        "or": "yes",
        "not": "yes",
        "xor": "no",
    }


def test_xor_needs_a_hidden_layer(lesson):
    accuracy = lesson("xor").set_index("recipe")["train/acc"]
    assert accuracy["perceptron"] <= 0.75
    assert accuracy["hidden_layer"] == 1


def test_each_shape_is_cut_out_only_by_networks_that_are_large_enough(lesson):
    accuracy = lesson("regions").pivot(index="shape", columns="hidden", values="test/acc")
    accuracy = accuracy.loc[["half_plane", "convex", "union"], ["[]", "[3]", "[12,6]"]].to_numpy()
    for shape in range(3):
        assert all(accuracy[shape, :shape] < 0.9)
        assert all(accuracy[shape, shape:] > 0.95)


def test_a_wider_layer_fits_the_bumps_better(lesson):
    table = lesson("bumps", "model.hidden=[2],[8],[32]")
    assert table["test/rmse"].is_monotonic_decreasing
    assert table["test/r2"].iloc[0] < 0.7
    assert table["test/r2"].iloc[-1] > 0.97


def test_descent_reaches_the_least_squares_line(lesson):
    table = lesson("linear_regression").set_index("fit")
    for fit in ("lr=0.3", "closed form"):
        assert table.loc[fit, ["w", "b"]].tolist() == pytest.approx([0.584483, 0.695690], abs=2e-6)
    assert table.loc["lr=0.01", "rmse"] > table.loc["lr=0.03", "rmse"] > table.loc["lr=0.3", "rmse"]


def test_the_gradient_vanishes_through_deep_sigmoids_but_not_through_rectifiers(lesson):
    table = lesson("activations", "model.activation=sigmoid,relu")
    shallow, deep = (rows.set_index("activation") for _, rows in table.groupby("hidden", sort=False))
    assert all(shallow["test/acc"] > 0.8)
    assert deep.loc["sigmoid", "first/last gradient"] < 1e-3
    assert deep.loc["sigmoid", "test/acc"] < 0.2
    assert deep.loc["relu", "first/last gradient"] > 0.1
    assert deep.loc["relu", "test/acc"] > 0.9


def test_restarts_end_in_minima_of_very_different_worth(lesson):
    accuracy = lesson("restarts").set_index("restart")["test/acc"]
    assert accuracy["best"] > 0.95
    assert accuracy["worst"] < 0.8


def test_every_remedy_for_overfitting_helps_at_the_strength_that_validation_chooses(lesson, sweep):
    table = lesson("overfitting").set_index("remedy")
    remedies = table.loc[["early stopping", "L1", "L2", "dropout"]]
    assert all(remedies["test/loss"] < table.loc["none", "test/loss"] / 2)
    assert all(remedies["test/acc"] > table.loc["none", "test/acc"] + 0.03)

    runs = pd.read_csv(sweep / "results.csv")
    only_l2 = runs.query(
        "`optim.l1` == 0 and `model.dropout` == 0 and `experiment/overfitting` == 'to_the_end'"
    )
    assert table.loc["L2", "chosen"] == f"l2={only_l2.set_index('optim.l2')['val/loss'].idxmin():g}"


def test_only_the_third_bit_of_each_triple_is_predicted(lesson):
    first, second, third = lesson("temporal_xor")["test/acc"]
    assert third >= 0.99
    assert (first, second) == pytest.approx((0.5, 0.5), abs=0.07)  # three standard errors of 450 tosses


def test_a_trained_network_stays_on_roads_that_an_untrained_one_leaves(lesson):
    table = lesson("driving").set_index("network")
    assert table.loc["trained", "within two units"] >= 0.9
    assert table.loc["trained", "roads completed"] >= 19
    assert table.loc["untrained", "roads completed"] == 0
