import json
import pickle
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import chainrule
from chainrule import UserError, cli
from chainrule.inference.serving import serve
from chainrule.model import Model

FOLDS = ("data.folds=3", "data.fold=0,1,2", "optim.lr=0.01,0.0001")


def test_the_winner_is_the_mean_of_its_folds(on_people, people, predict):
    sweep = on_people("class", *FOLDS)
    best = sweep.results.groupby("optim.lr")["val/acc"].mean().idxmax()
    folds = sweep.results.run[sweep.results["optim.lr"] == best]
    model = chainrule.load(sweep.folder)
    assert sorted(run.name for run in model.runs) == sorted(folds)
    singles = [chainrule.load(sweep.folder / run).predict_proba(people) for run in folds]
    np.testing.assert_allclose(model.predict_proba(people), np.mean(singles, axis=0), atol=1e-6)
    assert (
        "The winner by val/acc" in repr(model) and "The winner by val/acc" in predict(sweep.folder, people)[1]
    )
    assert chainrule.load(sweep.folder, ensemble=3).runs == model.runs
    assert chainrule.load(sweep.folder, ensemble=1).runs == model.runs[:1]


@pytest.mark.parametrize("target", ["class", "amount", "labels"])
def test_the_torch_twin_of_folds_gives_their_mean(on_people, people, target):
    model = chainrule.load(on_people(target, *FOLDS).folder)
    features = model.prepare(people)
    assert features.shape[1] == len(model.feature_names)
    with torch.no_grad():
        logits = model.to_torch()(torch.from_numpy(features))
    if target == "amount":
        np.testing.assert_allclose(model.targets.to_own_units(logits)[:, 0], model.predict(people), rtol=1e-5)
    else:
        probabilities = logits.softmax(1) if target == "class" else logits.sigmoid()
        np.testing.assert_allclose(probabilities, model.predict_proba(people), atol=1e-5)


def test_weights_hold_across_architectures_and_pickling(on_people, people):
    sweep = on_people("class", "model.hidden=[],[6],[8],[5,4]", "model.activation=relu,sigmoid")
    singles = [chainrule.load(sweep.folder / run) for run in sweep.results.run]
    weights = np.arange(1, len(singles) + 1)
    model = pickle.loads(pickle.dumps(Model([each.checkpoints[0] for each in singles], weights=weights)))
    expected = np.average([each.predict_proba(people) for each in singles], axis=0, weights=weights)
    np.testing.assert_allclose(model.predict_proba(people), expected, atol=1e-6)


def test_other_data_is_served_by_its_number(on_people, tmp_path, home):
    place = f"output_dir='{tmp_path}'", "name=both", "trainer.max_epochs=1", "logging.figures=false"
    for target in ("plan", "spend"):
        chainrule.train("data=table", f"data.path='{home / 'people.csv'}'", f"data.target={target}", *place)
    assert [chainrule.load(tmp_path / "both", data=n).targets.names for n in (1, 2)] == [["spend"], ["plan"]]
    output = tmp_path / "out.csv"
    assert (
        cli.run(["predict", f"{tmp_path}/both", f"{home}/people.csv", "--data", "2", "-o", str(output)]) == 0
    )
    assert "p_Gold" in pd.read_csv(output)


def test_init_from_takes_the_winners_best_run(on_people, people, home, train, sweep, caplog):
    first = on_people("class", *FOLDS).folder
    start = chainrule.load(first, ensemble=1)
    data = "data=table", f"data.path='{home / 'people.csv'}'", "data.target=plan"
    train(*data, f"init_from='{first}'", "optim.lr=0", "trainer.max_epochs=1", "logging.figures=false")
    np.testing.assert_allclose(
        chainrule.load(sweep).predict_proba(people), start.predict_proba(people), atol=1e-6
    )
    assert f"init_from: {start.runs[0]}, the winner" in caplog.text


def test_init_from_its_own_sweep_starts_from_the_same_run_again(train, sweep, capsys):
    keys = "trainer.max_epochs=1", "logging.figures=false"
    train(*keys, "optim.lr=0.001")
    (start,) = serve(sweep).runs
    for _ in range(2):
        results = train(*keys, "optim.lr=0.1", f"init_from='{sweep}'")
        assert results.init_from.tolist() == [str(start.folder)]
    assert serve(sweep).runs[0].folder.name == results.run[0]
    *_, all_rows = (line for line in capsys.readouterr().out.splitlines() if "  chainrule train" in line)
    assert f"init_from='{start.folder}'" in shlex.split(all_rows)


@pytest.mark.parametrize("harm", [lambda path: path.write_text("{"), Path.unlink])
def test_no_run_is_passed_over_in_silence(on_people, people, predict, tmp_path, harm):
    folder = shutil.copytree(on_people("amount", "model.dropout=0.9,0,0.8").folder, tmp_path / "copy")
    (best,) = chainrule.load(folder).runs
    harm(best / "run.json")
    assert f"damaged or missing: {best.name}" in predict(folder, people)[1]
    with pytest.warns(UserWarning, match="Passed over 1 run"):
        (second,) = chainrule.load(folder).runs
    harm(second / "best.ckpt")
    with pytest.raises(UserError, match=r"best\.ckpt"):
        predict(folder, people)


def test_a_row_without_finite_scores_gets_no_label(trained, predict, tmp_path):
    folder, rows = trained("data=digits", "seed=0,1").folder, np.zeros((3, 64))
    checkpoints = [chainrule.load(folder, ensemble=2).checkpoints[0]]
    shutil.copytree(serve(folder).runs[0].folder, tmp_path / "run")
    for weight in checkpoints[0].weights.values():
        weight *= 1e19 if weight.ndim == 2 else 0  # a row of zeros still scores, and any other overflows
    checkpoints[0].write(tmp_path / "run")
    rows[1] = 16
    np.save(tmp_path / "x.npy", rows)
    output, said = predict(tmp_path / "run", tmp_path / "x.npy")
    assert output.isna().all(axis=1).tolist() == output.isna().any(axis=1).tolist() == [False, True, False]
    assert "not finite, as from extreme values: row 2 " in said
    for model in (Model(checkpoints), Model(checkpoints * 2)):
        with pytest.warns(UserWarning, match="row 2 "):
            assert model.predict(rows).tolist() == [0, None, 0]


def test_batches_shrink_as_classes_grow():
    x = np.random.default_rng(0).normal(size=(3000, 2))
    model = chainrule.fit(
        x, np.arange(3000) % 1000, {"trainer.max_epochs": [1], "data.batch_size": [1024]}
    ).best
    sizes = [batch.probabilities.size for batch, _ in model.predict_batches(x, {}, (), [])]
    assert sum(sizes) == 3000 * 1000 and max(sizes) <= 2**20


def test_a_first_release_sweep_is_evaluated_and_ensembled(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "runs/stored/format-1", tmp_path / "copy"))
    expected = np.array(json.loads(Path("expected.json").read_text())["table"]["probabilities"])
    assert cli.run(["evaluate", "outputs/table", "rows.csv", "--csv"]) == 0
    header, row = capsys.readouterr().out.splitlines()
    scores, kinds = (
        dict(zip(header.split(","), map(float, row.split(",")), strict=True)),
        pd.read_csv("rows.csv").kind,
    )
    right = expected[np.arange(40), (kinds == max(kinds)).astype(int)]
    assert scores["loss"] == pytest.approx(-np.log(right).mean(), abs=1e-5) and 0 < scores["auc"] <= 1

    results = pd.read_csv("outputs/table/results.csv")
    assert cli.run(["ensemble", "outputs/table", "--metric", "loss"]) == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("ensemble"))
    assert float(line.split()[1]) <= results["val/loss"].min() + 1e-4
    assert cli.run(["predict", "outputs/table", "rows.csv", "--threshold", "f1"]) == 0
