"""From the command to its winner: the objective, the rows that choose, and the commands that are printed."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import chainrule
from chainrule import cli
from chainrule.data import load_dataset
from chainrule.report.compare import compare
from chainrule.report.ranking import read_leaderboard
from chainrule.runs.run import read_records

QUICK = "trainer.max_epochs=3", "logging.figures=false", "logging.tensorboard=false"


@pytest.fixture
def rows():
    x = np.random.default_rng(0).normal(size=(200, 2))
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "it's, $y": np.where(x.prod(1) > 0, "same", "other")})


def printed_commands(text):
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  chainrule train")]


def test_the_last_commands_objective_ranks_and_trains_nothing(train, sweep, capsys):
    grid = "optim.lr=0.01,0.1", *QUICK
    train(*grid)
    for objective, metric in (("val/loss", "val/loss"), ("f1_macro", "val/f1_macro"), ("auto", "val/acc")):
        capsys.readouterr()
        train(*grid, f"objective={objective}")
        output = capsys.readouterr().out
        assert "Skipping 2 runs" in output and f"ranked by {metric}" in output
        assert read_leaderboard(sweep).metric == metric
    with pytest.raises(chainrule.UserError, match="no metric val/rmse"):
        train(*grid, "objective=val/rmse")
    assert read_leaderboard(sweep).order.note == ""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective=test/acc", "test rows, which only report"),
        ("objective=val/accuracy", "Did you mean val/acc?"),
        ("objective=val/auc", "no metric val/auc"),  # of ten classes
        ("objective=val/loss loss=hinge,cross_entropy", "different loss functions"),
    ],
)
def test_an_objective_that_cannot_rank_is_refused_before_training(train, sweep, overrides, message):
    with pytest.raises(chainrule.UserError, match=message):
        train(*overrides.split())
    assert not list(sweep.glob("*/run.json"))


def test_the_winner_does_not_depend_on_the_test_targets(rows, tmp_path, capsys):
    def winner(name, test):
        test.to_csv(tmp_path / f"{name}.csv", index=False)
        paths = f"data.path={tmp_path / 'rows.csv'}", f"data.test_path={tmp_path / name}.csv"
        grid = "seed=0,1,2", "optim.lr=0.001,0.01,0.1", f"output_dir={tmp_path}", f"name={name}"
        results = chainrule.train(
            "data=table", *paths, "data.target=y", *grid, *QUICK, "trainer.max_epochs=10"
        )
        board = read_leaderboard(tmp_path / name)
        served = [(run.value("optim.lr"), run.value("seed"), run.best_epoch) for run in board.winner()]
        return (served, [config.value("optim.lr") for config in board.configs]), results["test/acc"].max()

    rows.columns = ["a", "b", "y"]
    rows[:120].to_csv(tmp_path / "rows.csv", index=False)
    test = rows[120:]
    true, accuracy = winner("kept", test)
    scrambled, luck = winner("scrambled", test.assign(y=np.random.default_rng(0).permutation(test.y)))
    assert true == scrambled and luck < accuracy - 0.1


@pytest.mark.parametrize("repeats", ["seed=0,1", "data.folds=3 data.fold=range(3)"])
def test_the_printed_commands_repeat_the_winner_and_train_it_on_all_rows(
    rows, tmp_path, monkeypatch, capsys, repeats
):
    monkeypatch.chdir(tmp_path)
    rows.to_csv("my rows; $(x).csv", index=False)
    (tmp_path / "conf" / "optim").mkdir(parents=True)
    (tmp_path / "conf" / "optim" / "mine.yaml").write_text("name: adamw\nlr: 0.03")
    table = "data=table", "data.path=my rows; $(x).csv", 'data.target="it\'s, $y"', 'name="it\'s, a [name]"'
    grid = "--config-dir=conf", "optim=mine", "model.hidden=[2],[16,8]", "rerun=true", *repeats.split()
    chainrule.train(*table, *grid, *QUICK)
    sweep = tmp_path / "outputs" / "it's, a [name]"
    served, output = read_leaderboard(sweep).winner(), capsys.readouterr().out
    assert len(served) == (3 if "fold" in repeats else 1)
    assert str(served[0].folder.relative_to(tmp_path)) in output
    epochs = np.percentile(
        [run.best_epoch for run in read_leaderboard(sweep).configs[0].runs], 50, method="higher"
    )

    repeat, all_rows = printed_commands(output)
    shutil.rmtree(sweep)
    assert cli.run(repeat) == cli.run(all_rows) == 0
    again = {run.identity: run.metrics for run in read_records(sweep)[0]}
    assert again == {run.identity: pytest.approx(run.metrics, abs=1e-4) for run in served}
    (final,) = read_leaderboard(sweep.with_name(f"{sweep.name}-all-rows")).winner()
    assert (len(load_dataset(final.config.data).train), final.epochs) == (len(rows), epochs)
    assert final.config.model == served[0].config.model


@pytest.mark.parametrize(
    "sweeping",
    ["experiment=regions data.shape=convex", "search=optuna search.trials=3 optim.lr=interval(0.01,0.1)"],
)
def test_the_winner_of_a_preset_or_a_search_is_repeated_alone(train, sweep, capsys, sweeping):
    train(*sweeping.split(), *QUICK)
    (winner,) = read_leaderboard(sweep).winner()
    capsys.readouterr()
    compare(sweep)
    repeat, _ = printed_commands(capsys.readouterr().out)
    shutil.rmtree(sweep)
    assert cli.run(repeat) == 0
    assert [run.identity for run in read_records(sweep)[0]] == [winner.identity]
