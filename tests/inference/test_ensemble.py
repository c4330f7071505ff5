import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import chainrule
from chainrule import UserError, cli
from chainrule.inference.ensemble import pick_ensemble
from chainrule.inference.evaluate import evaluate
from chainrule.inference.selection import greedy_picks
from chainrule.inference.serving import serve
from chainrule.inference.threshold import best_f1, find_threshold

VARIED = ("data.folds=2", "data.fold=0,1", "model.hidden=[8],[6,6]", "optim.lr=0.01,0.1")
QUIET = ("logging.tensorboard=false", "logging.figures=false", "trainer.max_epochs=4")


def test_picks_are_the_shares_that_make_the_truth():
    rng = np.random.default_rng(0)
    beliefs = rng.normal(size=(6, 400, 1))
    truth = (3 * beliefs[1] + beliefs[4]) / 4
    picks = greedy_picks(beliefs, lambda means: np.square(means - truth).mean((1, 2)).round(12).tolist())
    assert picks.tolist() == [0, 3, 0, 0, 1, 0]


@pytest.fixture
def picked(on_people, tmp_path):
    folder = shutil.copytree(on_people("amount", *VARIED).folder, tmp_path / "copy")
    return folder, pick_ensemble(folder)


def test_the_ensemble_is_served_and_scores_what_was_reported(picked, people):
    folder, lines = picked
    model, parts = chainrule.load(folder), [pd.read_csv(path) for path in folder.glob("splits/*.csv")]
    assert "The ensemble of" in repr(model)
    singles = np.array([chainrule.load(run).predict(people) for run in model.runs])
    np.testing.assert_allclose(model.predict(people), model.weights @ singles, rtol=1e-6)

    validation, test = map(float, next(line for line in lines if line.startswith("ensemble")).split()[1:3])
    rows = people.iloc[parts[0].query("split == 'test'").row]
    assert test == pytest.approx(metrics.root_mean_squared_error(rows.spend, model.predict(rows)), rel=1e-4)
    assert validation <= float(next(line for line in lines if line.startswith("best config")).split()[5])

    (path,) = folder.glob("ensemble-*.csv")
    held = pd.read_csv(path)
    assert sorted(held.row) == sorted(set(people.index) - set(rows.index))
    assert validation == pytest.approx(
        metrics.root_mean_squared_error(people.spend[held.row], held.prediction), rel=1e-4
    )
    # Each row is predicted by the runs of one fold, and by none that trained on it.
    for fold in (0, 1):
        own = np.array([each.config.data.fold == fold for each in model.checkpoints])
        config = model.checkpoints[own.argmax()].config
        unseen = chainrule.data.dataset_for(config).val.rows
        expected = np.average(singles[own][:, unseen], axis=0, weights=model.weights[own])
        np.testing.assert_allclose(held.set_index("row").prediction[unseen], expected, rtol=1e-5)


def test_an_ensemble_lasts_until_another_run_finishes(picked, home):
    folder, _ = picked
    data = "data=table", f"data.path='{home / 'people.csv'}'", "data.target=spend", "data.folds=2"
    chainrule.train(*data, f"output_dir='{folder.parent}'", "name=copy", "optim.lr=0", *QUIET)
    with pytest.warns(UserWarning, match="picked before 1 run finished"):
        assert "The winner" in repr(chainrule.load(folder))
    assert "Left out: 1 run on another split, or without all the folds" in pick_ensemble(folder)
    assert "The ensemble" in repr(chainrule.load(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "has format 2"), ({"picks": {"../x": -1}}, "is damaged. Run chainrule ensemble")],
)
def test_a_newer_or_damaged_ensemble_is_refused(picked, change, message):
    (path,) = picked[0].glob("ensemble-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        chainrule.load(picked[0])


def test_no_choice_reads_a_test_row(people, tmp_path):
    frame, chosen, scores = people[["age", "city", "height_cm"]].assign(y=people.plan == "Plus"), [], []
    frame[:150].to_csv(tmp_path / "train.csv", index=False)
    for name, y in (
        ("true", frame.y[150:]),
        ("scrambled", np.random.default_rng(0).permutation(frame.y[150:])),
    ):
        frame[150:].assign(y=y).to_csv(tmp_path / f"{name}.csv", index=False)
        data = (
            f"data.path='{tmp_path / 'train.csv'}'",
            f"data.test_path='{tmp_path / name}.csv'",
            "data.target=y",
        )
        results = chainrule.train(
            "data=table", *data, f"output_dir='{tmp_path}'", f"name={name}", *VARIED, *QUIET
        )
        choices = []
        for step in (lambda _: None, pick_ensemble):
            step(tmp_path / name)
            served = serve(tmp_path / name)
            runs = [
                [run.value(key) for key in ("model.hidden", "optim.lr", "data.fold")] for run in served.runs
            ]
            choices += [runs, served.weights, find_threshold(served, "f1").values.tolist()]
        chosen.append(choices)
        scores.append(results["test/auc"].max())
    assert chosen[0] == chosen[1] and scores[0] > scores[1] + 0.1


def test_changed_or_absent_data_is_refused(people, train, sweep, tmp_path):
    people.to_csv(tmp_path / "t.csv", index=False)
    train("data=table", f"data.path='{tmp_path / 't.csv'}'", "data.target=plan", "seed=0,1", *QUIET)
    people[::-1].to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(UserError, match="no longer reads as it did"):
        pick_ensemble(sweep)
    (tmp_path / "t.csv").unlink()
    with pytest.raises(UserError, match="is not there"):
        pick_ensemble(sweep)


def test_fit_picks_an_ensemble_in_memory(people):
    grid = {
        "data.folds": [2],
        "data.fold": [0, 1],
        "seed": range(3),
        "trainer.max_epochs": [3],
        "data.test_fraction": [0],
    }
    x = people[["age", "city"]]
    sweep = chainrule.fit(x, people.plan, grid)
    model = sweep.ensemble("loss")
    assert sorted({each.config.data.fold for each in model.checkpoints}) == [0, 1]
    singles = [sweep.model(row).predict_proba(x) for row in range(6)]
    assert metrics.log_loss(people.plan, model.predict_proba(x)) < np.mean(
        [metrics.log_loss(people.plan, p) for p in singles]
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_best_f1_is_that_of_trying_every_threshold(seed):
    rng = np.random.default_rng(seed)
    p, weights = rng.random(60).round(1), rng.random(60)
    y = rng.random(60) < p / 2
    threshold, f1 = best_f1(p, y, weights)
    assert f1 == pytest.approx(max(metrics.f1_score(y, p >= each, sample_weight=weights) for each in set(p)))
    assert f1 == pytest.approx(metrics.f1_score(y, p >= threshold, sample_weight=weights))


def test_a_threshold_decides(on_people, people, predict, home):
    sweep = on_people("binary")
    output, said = predict(sweep.folder, people, threshold=0.2)
    assert (output.prediction == "yes").equals(output.p_yes >= 0.2) and "yes where p_yes ≥ 0.2" in said

    rows = people.iloc[pd.read_csv(next(sweep.folder.glob("splits/*.csv"))).query("split == 'val'").row]
    output, _ = predict(sweep.folder, rows, threshold="f1")
    best = max(metrics.f1_score(rows.tag_old == "yes", output.p_yes >= each) for each in output.p_yes)
    assert metrics.f1_score(rows.tag_old, output.prediction, pos_label="yes") == pytest.approx(best)

    output, _ = predict(on_people("labels").folder, people, threshold=0.9)
    assert (output.prediction_tag_south == 1).equals(output.p_tag_south >= 0.9)
    assert "each label's best F1" in predict(on_people("labels").folder, people, threshold="f1")[1]
    with pytest.raises(UserError, match="this model has 3 classes"):
        predict(on_people().folder, people, threshold=0.5)
    with pytest.raises(SystemExit):
        cli.run(["predict", str(sweep.folder), str(home / "people.csv"), "--threshold", "nan"])


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("mcc", ("objective=val/mcc", "+metrics.mcc={_target_:torchmetrics.MatthewsCorrCoef,task:binary}")),
        ("auc", ("loss=hinge",)),
    ],
)
def test_no_run_beats_the_ensemble_on_the_objective(on_people, people, tmp_path, metric, options):
    sweep = on_people("binary", "seed=0,1,2", "optim.lr=0.001", *options)
    folder = shutil.copytree(sweep.folder, tmp_path / "copy")
    assert f"by val/{metric}" in pick_ensemble(folder)[0]
    split = pd.read_csv(next(folder.glob("splits/*.csv")))
    people.iloc[split.query("split == 'val'").row].to_csv(tmp_path / "val.csv", index=False)
    score = evaluate(serve(folder), tmp_path / "val.csv").scores()[metric]
    assert score >= sweep.results[f"val/{metric}"].max() - 1e-6


def test_an_ensemble_outlasts_a_command_that_skips_but_not_a_rerun(train, sweep):
    keys = "seed=0,1", *QUIET
    train(*keys)
    pick_ensemble(sweep)
    train(*keys, "objective=val/loss")
    assert not serve(sweep).warnings
    train(*keys, "rerun=true")
    assert "picked before 2 runs finished" in serve(sweep).warnings[0]
