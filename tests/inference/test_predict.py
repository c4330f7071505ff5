import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import load_digits

import chainrule
from chainrule import UserError
from chainrule.inference.predict import predict_file


def test_classes_reproduce_the_reported_test_metrics(on_people, people, predict):
    sweep = on_people()
    rows = people.iloc[sweep.test_rows]
    output, _ = predict(sweep.folder, rows)
    assert list(output) == ["prediction", "p_Basic", "p_Gold", "p_Plus"]
    assert metrics.accuracy_score(rows.plan, output.prediction) == pytest.approx(sweep.results["test/acc"][0])
    loss = metrics.log_loss(rows.plan, output.iloc[:, 1:].to_numpy(np.float32))
    assert loss == pytest.approx(sweep.results["test/loss"][0], abs=1e-6)


def test_amounts_reproduce_the_reported_test_metrics(on_people, people, predict):
    sweep = on_people("amount")
    rows = people.iloc[sweep.test_rows]
    output, _ = predict(sweep.folder, rows)
    error = metrics.root_mean_squared_error(rows.spend, output.prediction)
    assert (list(output), error) == (["prediction"], pytest.approx(sweep.results["test/rmse"][0], rel=1e-5))
    assert list(predict(on_people("amounts").folder, rows)[0]) == ["prediction_spend", "prediction_age"]


def test_labels_reproduce_the_reported_test_metrics(on_people, people, predict):
    sweep = on_people("labels")
    rows = people.iloc[sweep.test_rows]
    output, _ = predict(sweep.folder, rows)
    assert list(output) == ["prediction_tag_old", "prediction_tag_south", "p_tag_old", "p_tag_south"]
    wrong = output.iloc[:, :2].to_numpy() != rows[["tag_old", "tag_south"]].to_numpy()
    assert wrong.mean() == pytest.approx(sweep.results["test/hamming"][0])


def test_images_reproduce_the_reported_test_loss(on_photos, home, predict):
    output = predict(on_photos.folder, home / "photos")[0].set_index("file").loc[on_photos.test_rows]
    p = [output.loc[name, f"p_{name.partition('/')[0]}"] for name in output.index]
    assert -np.log(p).mean() == pytest.approx(on_photos.results["test/loss"][0], abs=1e-6)
    assert predict(on_photos.folder, home / "photos" / "red" / "3.png")[0].file.tolist() == ["3.png"]


def test_arrays_come_in_any_file(trained, predict, tmp_path):
    folder, digits = trained("data=digits").folder, load_digits()
    np.savez_compressed(tmp_path / "x.npz", x=digits.images, number=np.arange(1797))
    np.save(tmp_path / "x.npy", np.asfortranarray(digits.data))
    output, _ = predict(folder, tmp_path / "x.npz", keep=["number"])
    assert output.pop("number").tolist() == list(range(1797))
    assert (output.prediction == digits.target).mean() > 0.8
    for source in (tmp_path / "x.npy", pd.DataFrame(digits.data).add_prefix("pixel")):
        pd.testing.assert_frame_equal(predict(folder, source)[0], output, atol=1e-6)
    np.savez(tmp_path / "x.npz", x=digits.data[:, :60])
    with pytest.raises(UserError, match=r"shape \(60,\), and the model takes \(1, 8, 8\)"):
        predict(folder, tmp_path / "x.npz")


@pytest.mark.parametrize(
    "spell",
    [
        lambda f: f.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="n/a"),
        lambda f: (
            "\ufeffNew people\r\n\r\n" + f.to_csv(lineterminator="\r\n\r\n", na_rep="NA").replace(",", ", ")
        ),
        lambda f: f.iloc[:, ::-1].drop(columns=["plan", "id"]).assign(extra="x").to_csv(),
        lambda f: f.assign(city=f.city.str.upper()).rename(columns={"height_cm": "Height CM"}).to_csv(),
    ],
)
def test_another_spelling_predicts_the_same(on_people, people, predict, spell):
    folder = on_people().folder
    pd.testing.assert_frame_equal(
        predict(folder, spell(people))[0], predict(folder, people)[0], check_exact=True
    )


def test_settings_settle_an_ambiguous_input(on_people, people, predict):
    folder, row = on_people().folder, people[:1].assign(joined=pd.Timestamp("2023-02-01"))
    content = row.to_csv(date_format="%d/%m/%Y")
    with pytest.raises(UserError, match=r"data\.date_order=day_first"):
        predict(folder, content)
    assert predict(folder, content, settings=["data.date_order=day_first"])[0].equals(predict(folder, row)[0])
    with pytest.raises(UserError, match="Did you mean date_order"):
        predict(folder, content, settings=["data.date_ordr=day_first"])


def test_unseen_categories_work_and_are_counted(on_people, people, predict):
    output, said = predict(on_people().folder, people[:4].assign(city=["Rome", "Lima", "Rome", None]))
    assert output.notna().all(axis=None) and len(output) == 4
    assert "city: 2 rows with a category unseen in training, such as 'Rome'" in said
    assert "did not have: city (1)" in said


@pytest.mark.parametrize(
    ("change", "keep", "message"),
    [
        (lambda f: f.drop(columns=["age", "city"]), [], "has no column age, city"),
        (lambda f: f.rename(columns={"age": "ages"}), [], "Did you mean ages"),
        (lambda f: f.assign(age=["old", *f.age[1:]]), [], "Column age .* 'old' in row 2"),
        (lambda f: f[:0], [], "no rows"),
        (lambda f: f, ["key"], "no column key"),
        (lambda f: f.assign(prediction=1), ["prediction"], "has a column of that name"),
    ],
)
def test_a_refusal_leaves_the_old_output(on_people, people, predict, tmp_path, change, keep, message):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(UserError, match=message):
        predict(on_people().folder, change(people), keep=keep)
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_the_input_is_never_overwritten(on_people, home, tmp_path):
    source, link = home / "people.csv", tmp_path / "link.csv"
    link.symlink_to(source)
    for output in (source, link):
        with pytest.raises(UserError, match="is the input"):
            predict_file(on_people().folder, source, output, 1, [])


def test_formulas_stay_text_and_the_rest_is_unchanged(trained, predict, people, tmp_path):
    frame = people.replace({"plan": {"Gold": "=1+1", "Plus": "-5"}})
    frame.to_csv(tmp_path / "risky.csv", index=False)
    sweep = trained("data=table", f"data.path='{tmp_path / 'risky.csv'}'", "data.target=plan")
    frame.loc[:2, "id"] = ["@cmd", "-3.5", "+A1"]
    output, _ = predict(sweep.folder, frame, keep=["ID"], dtype=str)
    assert set(output.prediction) == {"'=1+1", "-5", "Basic"}
    assert output.ID[:4].tolist() == ["'@cmd", "-3.5", "'+A1", "00003"]


@pytest.mark.parametrize("target", ["class", "amount"])
def test_an_ensemble_is_the_mean_of_runs_with_their_own_preparations(on_people, people, predict, target):
    sweep = on_people(target, "data.folds=2", "data.fold=0,1", "data.ignore=[],[city]")
    singles = [predict(sweep.folder / run, people)[0].select_dtypes("number") for run in sweep.results.run]
    output, said = predict(sweep.folder, people, ensemble=4)
    np.testing.assert_allclose(output.select_dtypes("number"), np.mean(singles, axis=0), rtol=1e-6, atol=1e-6)
    assert "The mean of 4 runs" in said
    with pytest.raises(UserError, match="4 of the 5 finished runs"):
        predict(sweep.folder, people, ensemble=5)


def test_runs_without_probabilities_vote(on_people, people, predict):
    sweep = on_people("class", "loss=hinge", "seed=0,1,2")
    votes = pd.concat([predict(sweep.folder / run, people)[0] for run in sweep.results.run], axis=1)
    output, _ = predict(sweep.folder, people, ensemble=3)
    assert output.to_dict("list") == {"prediction": votes.mode(axis=1)[0].tolist()}


def test_memory_does_not_grow_with_the_input(on_people, people, tmp_path, monkeypatch):
    monkeypatch.setattr("chainrule.data.tables.formats.batch_rows", lambda width: 1000)
    folder, peaks = on_people().folder, []
    for copies in (10, 10, 100):
        pd.concat([people] * copies).to_csv(tmp_path / "new.csv")
        tracemalloc.start()
        predict_file(folder, tmp_path / "new.csv", tmp_path / "out.csv", 1, ["id"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
    assert pd.read_csv(tmp_path / "out.csv", dtype=str).id.tolist() == people.id.tolist() * 100


def test_the_command(on_people, home, command, tmp_path):
    done = command("predict", on_people().folder, home / "people.csv", "-o", "p.csv", "--keep", "id")
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "p.csv").read_text().startswith("id,prediction,p_Basic,p_Gold,p_Plus\n00000,")


@pytest.mark.parametrize(("header", "keep"), [("CITY", "CITY"), ("city", "City")])
def test_an_input_can_be_kept_under_another_spelling(on_people, people, predict, header, keep):
    output, _ = predict(on_people().folder, people.rename(columns={"city": header}), keep=[keep])
    assert output[keep].tolist() == people.city.tolist()


@pytest.fixture(scope="module")
def on_rates(trained, home):
    rows = "".join(f"{row % 23}%,{row % 7},{2**63 + row % 2 if row % 3 else 1}\n" for row in range(60))
    (home / "rates.csv").write_text(f"rate,size,y\n{rows}")
    return trained("data=table", f"data.path='{home / 'rates.csv'}'", "data.target=y").folder


def test_rows_without_values_are_named(on_rates, predict, tmp_path):
    output, printed = predict(on_rates, "rate,size\n5%,1\n,\n\n6%,2\n")
    assert len(output) == 2
    assert re.search(r"No prediction for 1 row without values in \S+: row 3$", printed, re.MULTILINE)
    pd.DataFrame({"rate": ["5%", None, "6%"], "size": [1, None, 2]}).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    assert "a.xlsx: row 3" in predict(on_rates, tmp_path / "a.xlsx")[1]


def test_a_change_in_the_percent_sign_is_never_silent(on_rates, predict):
    with pytest.raises(UserError, match="'5' in row 2, where the training rows have percentages"):
        predict(on_rates, "rate;size\n5;1\n")
    signed, printed = predict(on_rates, "rate,size\n5%,1\n")
    assert "%" not in printed
    share, printed = predict(on_rates, "rate,size\n0.05,1\n")
    assert share.equals(signed) and "rate has no % sign" in printed
    assert "size has a % sign" in predict(on_rates, "rate,size\n5%,1%\n")[1]


def test_huge_whole_labels_come_back_exactly(on_rates):
    assert chainrule.load(on_rates).classes == [1, 2**63, 2**63 + 1]


@pytest.mark.parametrize("output", ["-", "/dev/stdout"])
def test_standard_output_gets_the_table_alone(on_rates, command, tmp_path, output):
    (tmp_path / "new.csv").write_text("rate,size\n5%,1\n6%,2\n")
    done = command("predict", on_rates, "new.csv", "-o", output)
    assert done.stdout.startswith("prediction,") and done.stdout.count("\n") == 3
    assert "Wrote 2 rows to standard output" in done.stderr
    assert not (tmp_path / "-").exists()


def test_the_training_data_is_never_overwritten(on_people, people, home, tmp_path):
    people[:5].to_csv(tmp_path / "new.csv", index=False)
    before = (home / "people.csv").read_bytes()
    with pytest.raises(UserError, match="were trained on"):
        predict_file(on_people().folder, tmp_path / "new.csv", home / "people.csv")
    assert (home / "people.csv").read_bytes() == before
