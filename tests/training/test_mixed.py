"""Runs of other widths, depths, activations, folds and settings share a stack, and end as if alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import chainrule
from chainrule import grid
from chainrule.build import build_stack, stack_order
from chainrule.engine import runner

pytestmark = pytest.mark.usefixtures("stopped_runs_leave")

X, Y = (part[:151] for part in load_digits(return_X_y=True))
QUIET = ["logging.figures=false", "logging.monte_carlo=none"]
EXACT = {"trainer.precision": 64, "model.input_dropout": 0.1, "data.folds": 3, "data.batch_size": 17}


def choices(**keys):
    own = {key.replace("__", "."): st.sampled_from(values) for key, values in keys.items()}
    return st.fixed_dictionaries(own)


RUN = {
    "seed": [0, 1],
    "data__fold": [0, 1, 2],
    "data__split_seed": [0, 5],
    "model__activation": ["relu", "tanh", "sigmoid", "softplus", "gelu", "silu", "piecewise_linear"],
    "model__dropout": [0.1, 0.4],
    "model__init": ["auto", "uniform"],
    "model__init_scale": [0.5, 1.0],
    "label_smoothing": [0.0, 0.1],
    "optim__lr": [0.003, 0.02],
    "optim__momentum": [0.0, 0.9],
    "optim__l1": [0.0, 1e-3],
    "optim__l2": [0.0, 1e-2],
    "optim__weight_decay": [0.0, 0.1],
    "optim__max_norm": [0.0, 1.0],
    "optim__clip_norm": [0.0, 0.5],
    "optim__schedule": ["constant", "cosine", "linear", "step"],
    "optim__step_epochs": [1, 2],
    "optim__interval": ["epoch", "step"],
    "optim__warmup": [0.0, 1.5],
    "optim__ema": [0.0, 0.8],
    "trainer__max_epochs": [2, 3, 6],
    "trainer__patience": [None, 1],
}
LAYERS = {
    "plain": {"model__hidden": [[5], [12], [7, 11], [9, 4, 6], [3, 3]]},
    "residual": {"model__width": [4, 7, 10], "model__depth": [1, 2, 4]},
}
OPTIMIZERS = {
    "sgd": {"optim__momentum_kind": ["heavy_ball", "nesterov", "one_step"]},
    # With a far smaller ε, the rounding that is a bias's gradient before batch norm would be a step.
    "adamw": {"optim__beta2": [0.9, 0.999], "optim__eps": [1e-6, 1e-3]},
    "muon": {"optim__matrix_gain": [1.0, 3.0], "optim__eps": [1e-6, 1e-3]},
}


@st.composite
def mixtures(draw):
    optim, layers = draw(st.sampled_from(list(OPTIMIZERS))), draw(st.sampled_from(list(LAYERS)))
    norm = draw(st.sampled_from(["batch_norm", "layer_norm", None]))
    shared = (
        EXACT
        | {"optim": optim, "model.residual": layers == "residual"}
        | ({f"model.{norm}": True} if norm else {})
    )
    shared["class_weights"] = draw(st.sampled_from([None, "balanced"]))
    runs = st.lists(
        choices(**RUN, **LAYERS[layers], **OPTIMIZERS[optim]), min_size=4, max_size=6, unique_by=str
    )
    return [shared | run for run in draw(runs)]


def fit(points, x=X, y=Y, **more):
    stacks, train_stack = [], grid.train_stack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            grid, "train_stack", lambda runs, *a, **k: stacks.append(runs) or train_stack(runs, *a, **k)
        )
        return chainrule.fit(
            x, y, [{key: [value] for key, value in (p | more).items()} for p in points]
        ), len(stacks)


def assert_equal_to_solo_runs(points, x=X, y=Y, **more):
    (mixed, stacks), (alone, _) = fit(points, x, y, **more), fit(points, x, y, **{"trainer.max_stack": 1})
    assert stacks == 1
    scores = [
        column for column in alone.results if "/" in column or column in ("params", "epochs", "best_epoch")
    ]
    pd.testing.assert_frame_equal(mixed.results[scores], alone.results[scores], rtol=0, atol=1e-8)
    for identity, checkpoint in alone.checkpoints.items():
        torch.testing.assert_close(mixed.checkpoints[identity].weights, checkpoint.weights, rtol=0, atol=1e-8)


@settings(max_examples=16)
@given(mixtures())
def test_any_mixture_equals_its_runs_alone(points):
    assert_equal_to_solo_runs(points)


SHAPES = [
    {
        "model.hidden": hidden,
        "model.activation": unit,
        "data.fold": fold,
        "seed": fold % 2,
        "model.dropout": 0.2,
    }
    for hidden, unit, fold in [
        ([5], "sigmoid", 0),
        ([9, 4], "relu", 1),
        ([6, 7, 8], "tanh", 2),
        ([6, 6], "gelu", 2),
    ]
]


def test_a_compiled_mixture_equals_its_runs_alone(monkeypatch, caplog):
    made, compiled = [], runner.compiled
    monkeypatch.setattr(runner, "compiled", lambda *args, fuse: made.append(compiled(*args)) or made[-1])
    shared = EXACT | {"model.batch_norm": True, "optim.warmup": 1, "optim.ema": 0.5, "trainer.max_epochs": 2}
    assert_equal_to_solo_runs([shared | run for run in SHAPES], **{"trainer.compile": True})
    assert len(made) == 1 and "Training eagerly" not in caplog.text


@pytest.mark.gpu
def test_a_mixture_ends_on_a_gpu_as_on_the_cpu():
    grids = (
        [{key: [value] for key, value in (EXACT | run | own).items()} for run in SHAPES]
        for own in ({"trainer.accelerator": kind, "trainer.max_epochs": 3} for kind in ("cuda", "cpu"))
    )
    on_gpu, on_cpu = (chainrule.fit(X, Y, points).results["val/loss"] for points in grids)
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=0, atol=1e-6)


def test_autograd_trains_a_mixture_as_its_own_backward_does():
    points = [EXACT | run | {"model.layer_norm": True, "trainer.max_epochs": 2} for run in SHAPES]
    by_hand, by_autograd = (
        fit(points, backprop=way)[0].results["val/loss"] for way in ("manual", "autograd")
    )
    np.testing.assert_allclose(by_hand, by_autograd, rtol=0, atol=1e-10)


def test_folds_of_a_table_differ_in_their_columns_and_their_scale():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=100), "kind": ["rare", "odd", *rng.choice(["u", "v"], 98)]})
    points = [
        EXACT | run | {"trainer.max_epochs": 3, "data.test_fraction": 0.0, "loss": "huber"} for run in SHAPES
    ]
    points[1]["huber_delta"] = 0.3
    assert (
        len({each.problem.input_shape for each in fit(points, frame, frame.a**2)[0].checkpoints.values()}) > 1
    )
    assert_equal_to_solo_runs(points, frame, 50 * frame.a**2)


def test_folds_of_images_and_two_classes_under_convolutions():
    shared = EXACT | {
        "model": "cnn",
        "model.channels": [3],
        "trainer.max_epochs": 2,
        "model.activation": "tanh",
    }
    assert_equal_to_solo_runs(
        [run | shared for run in SHAPES], (X * 15).astype(np.uint8).reshape(-1, 8, 8), Y % 2
    )


def test_nan_stays_in_its_run(monkeypatch):
    monkeypatch.setattr("chainrule.training.module.RESEAT_SECONDS", float("inf"))  # or it would leave
    points = [EXACT | run | {"trainer.max_epochs": 2, "trainer.precision": 32} for run in SHAPES]
    sound = fit(points)[0].results
    points[1]["optim.lr"] = 1e38
    results = fit(points)[0].results
    assert results.status.tolist() == ["finished", "diverged", "finished", "finished"]
    assert results["val/loss"].drop(1).equals(sound["val/loss"].drop(1))


def logged(folder):
    events = EventAccumulator(str(folder), {"histograms": 0, "images": 0}).Reload()
    tags = events.Tags()
    numbers = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags["scalars"]}
    for tag in tags["histograms"]:
        values = [(e.step, e.histogram_value) for e in events.Histograms(tag)]
        numbers[tag] = [(step, h.min, h.max, h.num, h.sum, h.sum_squares) for step, h in values]
    return numbers | {
        tag: [(e.step, e.width, e.height) for e in events.Images(tag)] for tag in tags["images"]
    }


def test_what_is_logged_holds_no_padding(train, sweep, capsys):
    keys = ["model.hidden=[5],[70,9]", "model.activation=sigmoid,relu", "trainer.max_epochs=2,3", *QUIET]
    keys += [
        "model.dropout=0.3",
        "trainer.precision=64",
        "data.folds=2",
        "data.fold=0,1",
        "data.test_fraction=0.84",
    ]
    mixed = train(*keys)
    assert "16 runs as 1 stack" in capsys.readouterr().out
    train(*keys, "name=alone", "trainer.max_stack=1")
    for run in mixed.run:
        got, wanted = logged(sweep / run), logged(sweep.with_name("alone") / run)
        assert got.keys() == wanted.keys()
        for tag in wanted:
            np.testing.assert_allclose(got[tag], wanted[tag], rtol=1e-4, atol=1e-5, err_msg=tag)


def test_the_planner_cuts_where_padding_costs_more_than_a_stack(train, capsys, configs, digits):
    keys = [
        "model.width=16,24,32,200",
        "model.depth=1,2,3",
        "model.activation=relu,tanh",
        "trainer.max_epochs=1",
    ]
    train(*keys, *QUIET, "logging.tensorboard=false", "trainer.accelerator=cpu")
    assert "24 runs as 2 stacks" in capsys.readouterr().out


def test_a_layer_that_only_some_runs_have_is_only_as_large_as_they_are(configs, digits):
    runs = configs("model.hidden=[8],[6,5],[4,4,4]", "seed=0,1")
    stack = build_stack([runs[place] for place in stack_order(runs)], digits.problem)
    shapes = [tuple(weight.shape) for name, weight in stack.weights.items() if "weight" in name]
    assert shapes == [(6, 8, 64), (4, 5, 6), (2, 4, 4), (6, 10, 8)]


def test_width_and_depth_are_another_way_to_write_hidden(train, capsys):
    first = train("model.hidden=[7,7]", "trainer.max_epochs=1", *QUIET)
    again = train("model.width=7", "model.depth=2", "trainer.max_epochs=1", *QUIET)
    assert "Skipping 1 run" in capsys.readouterr().out and again.run[0] == first.run[0]
