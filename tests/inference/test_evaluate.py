import io
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import load_digits

import chainrule
from chainrule import cli


@pytest.fixture
def evaluate(tmp_path, capsys):
    """`chainrule evaluate` on a path, text or a DataFrame. Returns its status, and what it printed."""

    def run(folder, source, *flags):
        if isinstance(source, pd.DataFrame | str):
            (tmp_path / "new.csv").write_text(
                source if isinstance(source, str) else source.to_csv(index=False)
            )
            source = tmp_path / "new.csv"
        capsys.readouterr()
        status = cli.run(["evaluate", str(folder), str(source), "-o", str(tmp_path / "out"), *flags])
        return status, capsys.readouterr()

    return run


@pytest.fixture
def scores(evaluate):
    def run(*arguments):
        status, printed = evaluate(*arguments, "--csv")
        assert status == 0, printed.err
        (row,) = pd.read_csv(io.StringIO(printed.out)).to_dict("records")
        return row

    return run


def reported(sweep):
    return {
        tag.removeprefix("test/"): sweep.results[tag][0] for tag in sweep.results if tag.startswith("test/")
    }


@pytest.mark.parametrize(
    "options",
    [
        ("class",),
        ("amounts",),
        ("labels",),
        ("binary", "loss=hinge", "class_weights=balanced"),
        ("binary", "data.weight=spend", "+metrics.mcc={_target_:torchmetrics.MatthewsCorrCoef,task:binary}"),
        ("amount", "data.log_target=true", "loss=huber"),
    ],
)
def test_the_test_rows_give_the_scores_of_results_csv(on_people, people, scores, options):
    sweep = on_people(*options)
    assert scores(sweep.folder, people.iloc[sweep.test_rows]) == pytest.approx(reported(sweep), rel=1e-5)


def test_so_do_arrays(trained, scores, tmp_path):
    digits = load_digits()
    np.savez(tmp_path / "d.npz", x=digits.data[:300], y=digits.target[:300])
    sweep = trained("data=arrays", f"data.path='{tmp_path / 'd.npz'}'")
    x, y = digits.data[sweep.test_rows], digits.target[sweep.test_rows]
    for arrays in ({"x": x, "y": y}, {"x_test": x, "y_test": np.eye(10)[y]}):
        np.savez(tmp_path / "new.npz", **arrays)
        assert scores(sweep.folder, tmp_path / "new.npz") == pytest.approx(reported(sweep), rel=1e-5)
    table = pd.DataFrame(x).add_prefix("pixel").assign(y=y)
    assert scores(sweep.folder, table) == pytest.approx(reported(sweep), rel=1e-5)


def test_so_do_images_and_their_mistakes_are_named(on_photos, home, scores, evaluate, tmp_path):
    for name in on_photos.test_rows:
        (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(home / "photos" / name, tmp_path / "new" / name)
    assert scores(on_photos.folder, tmp_path / "new") == pytest.approx(reported(on_photos), abs=1e-6)
    shutil.copy(home / "photos" / "green" / "0.png", tmp_path / "new" / "red" / "stray.png")
    assert "red/stray.png" in evaluate(on_photos.folder, tmp_path / "new")[1].out
    assert (tmp_path / "out" / "new-mistakes.png").is_file()
    assert "Arrange them as" in evaluate(on_photos.folder, tmp_path / "new" / "red")[1].err


def test_the_report_agrees_with_scikit_learn(on_people, people, evaluate, tmp_path):
    folder = on_people("class", "data.folds=3", "data.fold=0,1,2", "optim.lr=0.01,0.0001").folder
    assert evaluate(folder, people, "--importance")[0] == 0
    model = chainrule.load(folder)
    predicted, p = model.predict(people), model.predict_proba(people)
    found, classes, mistakes, importance = (
        pd.read_csv(tmp_path / "out" / f"new-{name}.csv", index_col=0)
        for name in ("metrics", "classes", "mistakes", "importance")
    )
    accuracy = metrics.accuracy_score(people.plan, predicted)
    expected = (
        metrics.log_loss(people.plan, p),
        accuracy,
        metrics.f1_score(people.plan, predicted, average="macro"),
    )
    np.testing.assert_allclose(found.value, expected, atol=1e-6)
    width = 2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / len(people))
    assert found.high.acc - found.low.acc == pytest.approx(width, rel=0.15)

    expected = metrics.precision_recall_fscore_support(people.plan, predicted)
    np.testing.assert_allclose(classes[["precision", "recall", "f1", "rows"]].T, expected)
    np.testing.assert_allclose(
        classes.auc, metrics.roc_auc_score(people.plan, p, multi_class="ovr", average=None)
    )
    assert (
        sorted(mistakes.index - 2) == np.flatnonzero(predicted != people.plan).tolist()
    )  # the header is row 1
    assert mistakes.p_actual.is_monotonic_increasing
    assert set(importance.index) == {"age", "height_cm", "city", "joined", "spend", "tag_old", "tag_south"}
    assert importance.index[0] in ("city", "tag_south") and importance.acc_worse_by.iloc[0] > 0.05
    figures = {path.stem.removeprefix("new-") for path in (tmp_path / "out").glob("*.png")}
    assert figures == {"confusion", "roc", "precision_recall", "reliability", "importance"}


@pytest.mark.parametrize(("target", "figure"), [("amounts", "residuals_2"), ("labels", "reliability")])
def test_other_tasks_are_reported(on_people, people, evaluate, tmp_path, target, figure):
    assert evaluate(on_people(target).folder, people)[0] == 0
    assert (tmp_path / "out" / f"new-{figure}.png").is_file()
    if target == "amounts":
        predicted = chainrule.load(on_people(target).folder).predict(people)
        expected = metrics.r2_score(people[["spend", "age"]], predicted, multioutput="raw_values")
        np.testing.assert_allclose(pd.read_csv(tmp_path / "out" / "new-targets.csv").r2, expected)


def test_one_class_and_a_threshold(on_people, people, scores, evaluate):
    folder, rows = on_people("binary").folder, people[people.tag_old == "no"]
    assert np.isnan(scores(folder, rows)["auc"]) and evaluate(folder, rows)[0] == 0
    assert scores(folder, people, "--threshold", "0")["acc"] == (people.tag_old == "yes").mean()


def test_another_spelling_scores_the_same(on_people, people, scores):
    unlabelled = people[:3].assign(plan=None, spend=None)
    spelled = pd.concat([people.assign(plan=" " + people.plan.str.upper()), unlabelled])
    for target in ("class", "amount"):
        folder = on_people(target).folder
        content = spelled.rename(columns=str.upper).to_csv(sep=";", decimal=",", float_format="%.2f")
        assert scores(folder, content) == scores(folder, people)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="plan"), "has no column plan"),
        (lambda f: f.replace({"plan": {"Gold": "Silver"}}), "has 'Silver' for plan. The model knows Basic"),
        (lambda f: f.assign(plan=None), "has a value for plan"),
    ],
)
def test_rows_without_usable_answers_are_refused(on_people, people, evaluate, change, message):
    status, printed = evaluate(on_people().folder, change(people))
    assert status == 1 and message in printed.err


def test_rows_of_one_group_are_resampled_together(on_people, people, evaluate, tmp_path):
    own = "+metrics.error={_target_:torchmetrics.MeanAbsoluteError}"
    folder, widths = on_people("amount", "data.group=id", own).folder, []
    for rows in (people, pd.concat([people] * 9), pd.concat([people] * 9).drop(columns="id")):
        assert evaluate(folder, rows)[0] == 0
        found = pd.read_csv(tmp_path / "out" / "new-metrics.csv", index_col=0)
        np.testing.assert_allclose(found.loc["error"], found.loc["mae"], rtol=0.05)
        widths.append(found.high.mae - found.low.mae)
    np.testing.assert_allclose(widths, np.array([1, 1, 1 / 3]) * widths[0], rtol=0.15)
