"""Halving, against what the plain grid's curves say that it should do."""

import signal

import numpy as np
import pytest

import chainrule
from chainrule import UserError, cli
from chainrule.config.cluster import Halving
from chainrule.engine.runner import Runner
from chainrule.runs.checkpoint import load_tensors
from chainrule.runs.run import Run, read_curves, read_records
from chainrule.sweep.halving import rungs
from chainrule.training.fit import BLOCK_PRODUCTS

QUIET = ("logging.figures=false", "logging.monte_carlo=none", "data.train_size=100", "trainer.precision=64")
# Nine configs of two seeds, in stacks that differ.
GRID = (
    *("optim.lr=0.003,0.03,0.3", "data.batch_size=10,25,50", "seed=0,1", "model.dropout=0.2", *QUIET),
    *("trainer.max_epochs=9", "optim.schedule=cosine", "objective=val/f1_macro"),
)
HALVING = (*GRID, "search=halving", "search.min_epochs=1")


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    chainrule.train(*GRID, f"output_dir='{folder}'", "name=grid")
    return {run.identity: run for run in read_records(folder / "grid")[0]}


def assert_halved(sweep, grid):
    def score(setting, rung):
        curves = [read_curves(run.folder) for run in grid.values() if run.setting == setting]
        return np.mean([each["val/f1_macro"][np.argmin(each["val/loss"][:rung])] for each in curves])

    alive, epochs = {run.setting for run in grid.values()}, {}
    for rung in (1, 3, 9):
        epochs |= dict.fromkeys(alive, rung)
        alive = sorted(alive, key=lambda setting: -score(setting, rung))[: len(alive) // 3]
    runs = read_records(sweep)[0]
    assert {run.identity: run.epochs for run in runs} == {
        key: epochs[run.setting] for key, run in grid.items()
    }
    for run in runs:
        whole = grid[run.identity]
        assert run.status == ("finished" if run.epochs == 9 else "pruned")
        assert run.metrics == (pytest.approx(whole.metrics, abs=1e-8) if run.epochs == 9 else {})
        wanted = read_curves(whole.folder)["val/loss"][: run.epochs]
        assert read_curves(run.folder)["val/loss"] == pytest.approx(wanted, abs=1e-8)
    assert not (sweep / ".stacks").exists()


def test_survivors_end_as_in_the_grid_which_later_finishes_the_rest(train, sweep, grid, capsys):
    assert cli.run(["train", *HALVING, f"output_dir='{sweep.parent}'", "name=sweep"]) == 0
    assert_halved(sweep, grid)
    decisions = [line for line in capsys.readouterr().out.splitlines() if line.startswith("After")]
    assert decisions == [
        "After 1 epoch, the best 3 of 9 configs go on",
        "After 3 epochs, the best 1 of 3 configs go on",
    ]

    train(*HALVING)
    assert "Training" not in capsys.readouterr().out
    assert_halved(sweep, grid)

    next(sweep.glob("*/last.ckpt")).write_bytes(b"")  # costs only time
    train(*GRID)
    for run in read_records(sweep)[0]:
        assert run.metrics == pytest.approx(grid[run.identity].metrics, abs=1e-8)
    assert not list(sweep.glob("*/last.ckpt"))


@pytest.mark.parametrize(
    ("status", "epochs"), [("pruned", 1), ("interrupted", 1), ("pruned", 3), ("finished", 9)]
)
@pytest.mark.parametrize("how", ["kill", "signal"])
def test_it_resumes(train, sweep, grid, monkeypatch, status, epochs, how):
    write = Run.write

    def dying(run):
        write(run)
        if (run.status, run.epochs) == (status, epochs):
            if how == "kill":
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Run, "write", dying)
        train(*HALVING)
    train(*HALVING)
    assert_halved(sweep, grid)


def test_a_grid_that_was_interrupted_within_an_epoch_pauses_at_its_end(train, sweep, monkeypatch):
    keys, run = [*QUIET, "optim.lr=0,0.003,0.01", "data.batch_size=1", "trainer.max_epochs=3"], Runner.run

    def signalled(runner, epoch, *batches):
        run(runner, epoch, *batches)
        if epoch == 1:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setitem(BLOCK_PRODUCTS, "cpu", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run", signalled)
        train(*keys)
    assert sorted(train(*keys, "search=halving", "search.min_epochs=1").epochs) == [2, 2, 3]
    assert [load_tensors(path, 2)["stack"]["batch"] for path in sweep.glob("*/last.ckpt")] == [0, 0]


def test_with_workers(train, sweep, grid):
    train(*HALVING, "trainer.accelerator=cpu", "trainer.devices=2")
    assert_halved(sweep, grid)


def test_with_slurm(train, slurm):
    keys = ("optim.lr=0.001,0.1", "trainer.max_epochs=2", *QUIET)
    halving = ("search=halving", "search.factor=2", "search.min_epochs=1")
    results = train(*keys, *halving, "cluster=slurm", "cluster.gpus=0", "cluster.cpus=1", "cluster.tasks=1")
    assert list(results.status) == ["pruned", "finished"]
    assert results["val/loss"][1] == pytest.approx(train(*keys, "name=grid")["val/loss"][1], abs=1e-8)


def test_intervals_are_drawn_and_a_diverged_config_goes_no_further(train):
    keys = ("optim.lr=tag(log,interval(1e-3,1e9))", "loss=quadratic", "model.activation=linear", *QUIET)
    results = train(
        "search=halving", "search.trials=27", "trainer.max_epochs=27", "trainer.precision=32", *keys[:-1]
    )
    assert len(results) == 27 and (results.status == "diverged").any()
    assert 0 < (results.status == "finished").sum() <= 3
    assert results["optim.lr"][results.status == "finished"].max() < 1


@pytest.mark.parametrize(
    ("configs", "epochs", "wanted"),
    [(81, 81, [3, 9, 27]), (9, 81, [9, 27]), (2, 81, [27]), (1, 81, []), (1000, 30, [3, 10]), (81, 8, [])],
)
def test_rungs(configs, epochs, wanted):
    assert rungs(configs, epochs, Halving(name="halving")) == wanted


def test_hydra_s_own_launcher_is_refused(train):
    with pytest.raises(UserError, match="ranks all runs together"):
        train(*HALVING, "hydra/launcher=basic")
