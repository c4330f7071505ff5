import numpy as np
import pytest

from chainrule.report import run_figures
from chainrule.report.compare import compare

QUICK = "trainer.max_epochs=2"


def pictures(sweep):
    return {path.stem for path in sweep.glob("summary/*.png")}


def test_train_ends_with_the_table_of_compare(train, sweep, capsys):
    train("seed=0,1", "optim.lr=0.01,0.1", "model.dropout=0,0.2", QUICK)
    trained = capsys.readouterr().out
    compare(sweep)
    assert capsys.readouterr().out in trained
    assert pictures(sweep) == {
        "sweep-by_optim.lr",
        "sweep-by_model.dropout",
        "sweep-heat_map",
        "sweep-curves",
        "best_run-confusion",
    }


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (lambda x: (x[:, 0] > 0).astype(int), {"confusion", "decision_regions"}),
        (lambda x: (x > 0).astype(int), {"confusion"}),
        (lambda x: x[:, 0], {"residuals"}),
        (lambda x: x, {"residuals", "residuals_2"}),
        (lambda x: np.tile(x, 3), {"residuals"}),
    ],
    ids=["classes", "labels", "one amount", "two amounts", "many amounts"],
)
@pytest.mark.parametrize("val_fraction", [0.2, 0])
def test_every_task_has_its_pictures(train, sweep, tmp_path, capsys, target, expected, val_fraction):
    x = np.random.default_rng(0).normal(size=(80, 2))
    np.savez(tmp_path / "plane.npz", x=x, y=target(x))
    data = "data=arrays", f"data.path={tmp_path / 'plane.npz'}", f"data.val_fraction={val_fraction}"
    train(*data, "model.dropout=0.1", QUICK)
    assert "Could not" not in capsys.readouterr().err
    assert pictures(sweep) == {f"best_run-{name}" for name in expected}


def test_a_later_command_keeps_every_earlier_figure(train, sweep):
    train("optim.lr=0.01,0.1", QUICK)
    earlier = {path: path.read_bytes() for path in sweep.glob("summary/*.png")}
    train("data=moons", "logging.figures=pdf", QUICK)
    assert all(path.exists() for path in earlier)
    assert set(earlier.values()) < {path.read_bytes() for path in sweep.glob("summary/**/*.png")}
    assert {path.stem for path in sweep.glob("summary/*.pdf")} == {
        "best_run-confusion",
        "best_run-decision_regions",
    }


def test_a_summary_that_is_up_to_date_is_only_printed(train, sweep, capsys):
    def files():
        paths = (*sweep.glob("**/*tfevents*"), *sweep.glob("summary/*"))
        return {path: path.stat().st_mtime_ns for path in paths}

    train("seed=0,1", QUICK)
    before = files()
    capsys.readouterr()
    train("seed=0,1", QUICK)
    assert files() == before
    assert "ranked by val/acc" in capsys.readouterr().out


@pytest.mark.parametrize(
    "fault", [RuntimeError("no ink"), KeyboardInterrupt()], ids=["error", "interruption"]
)
def test_the_next_command_completes_a_summary(train, sweep, monkeypatch, capsys, fault):
    def fail(*_):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(run_figures, "confusion_matrix", fail)
        if isinstance(fault, KeyboardInterrupt):
            with pytest.raises(KeyboardInterrupt):
                train(QUICK)
        else:
            train(QUICK)
            output = capsys.readouterr()
            assert "ranked by val/acc" in output.out
            assert "Could not write the best run's pictures: no ink" in output.err
    assert not pictures(sweep)
    train(QUICK)
    assert pictures(sweep) == {"best_run-confusion"}


def test_the_logging_keys_turn_each_part_off(train, sweep):
    overrides = "seed=0,1", "model.dropout=0.2", "logging.tensorboard=false", QUICK
    train(*overrides, "logging.figures=false")
    assert not (sweep / "summary").exists()
    train(*overrides)
    assert pictures(sweep)
    assert not list(sweep.glob("**/*tfevents*"))


def test_weights_that_turn_nan_cost_no_other_run_its_report(train, sweep, capsys, logged):
    results = train("seed=0,1", "optim.lr=0.1,1e30", "model.dropout=0.2", "logging.every=1", QUICK)
    output = capsys.readouterr()
    assert "Diverged (2)" in output.out
    assert "Could not" not in output.err
    for run, status in zip(results["run"], results["status"], strict=True):
        assert ("best/val/acc" in logged(sweep / run).Tags()["scalars"]) == (status == "finished")
    assert len(list(sweep.glob("mean/*"))) == 1
