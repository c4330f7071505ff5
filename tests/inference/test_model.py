import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

import chainrule
from chainrule import UserError
from chainrule.model import Model


def test_rows_come_in_any_form(on_people, people, home):
    model = chainrule.load(on_people().folder)
    expected = model.predict_proba(home / "people.csv")
    used = people.drop(columns=["id", "plan"])
    forms = [
        people,
        people.convert_dtypes().astype({"city": "category"}),
        people.to_dict("records"),
        people.to_dict("list"),
        used.to_numpy(),
        pl.read_csv(home / "people.csv", try_parse_dates=True),
        str(home / "people.csv"),
    ]
    for rows in forms:
        np.testing.assert_array_equal(model.predict_proba(rows), expected)
    for row in (people.iloc[0], people.iloc[0].to_dict()):
        np.testing.assert_allclose(model.predict_proba(row), expected[:1], atol=1e-6)
    assert model.predict(people).tolist() == np.array(model.classes)[expected.argmax(axis=1)].tolist()


@pytest.mark.parametrize("labels", [[3, 7], [False, True], [0.5, 1.0], ["007", "042"], ["no", "yes"]])
def test_labels_come_back_as_the_users_values(trained, people, tmp_path, labels):
    frame = people[["age"]].assign(y=np.array(labels)[(people.age > 40).astype(int)])
    frame.to_csv(tmp_path / "t.csv", index=False)
    model = chainrule.load(trained("data=table", f"data.path='{tmp_path / 't.csv'}'", "data.target=y").folder)
    predicted = model.predict([{"age": 5}, {"age": 90}]).tolist()
    assert [(value, type(value)) for value in predicted] == [(label, type(label)) for label in labels]


def test_several_targets_keep_their_own_labels(on_people, people):
    predicted = chainrule.load(on_people("labels").folder).predict(people)
    assert (set(predicted[:, 0]), set(predicted[:, 1])) == ({"no", "yes"}, {0, 1})
    assert chainrule.load(on_people("amounts").folder).predict(people).shape == (200, 2)


def test_a_sweeps_folder_gives_its_best_run(on_people):
    sweep = on_people("amount", "model.dropout=0.9,0,0.8")
    assert chainrule.load(sweep.folder).runs[0].name == sweep.results.run[sweep.results["val/rmse"].idxmin()]


def test_the_torch_twin_takes_prepared_features(on_people, on_photos, people, home):
    for folder, rows in ((on_people().folder, people), (on_photos.folder, home / "photos")):
        model = chainrule.load(folder)
        with torch.no_grad():
            logits = model.to_torch()(torch.from_numpy(model.prepare(rows)))
        np.testing.assert_allclose(logits.softmax(1), model.predict_proba(rows), atol=1e-5)


def test_feature_names_name_the_prepared_columns(on_people, people):
    model = chainrule.load(on_people().folder)
    features = pd.DataFrame(model.prepare(people), columns=model.feature_names)
    assert features["city=oslo"].tolist() == (people.city == "Oslo").tolist()
    assert features["height_cm:missing"].tolist() == people.height_cm.isna().tolist()


def test_images_come_as_paths_pictures_or_bytes(on_photos, home):
    model, path = chainrule.load(on_photos.folder), home / "photos" / "red" / "0.png"
    with Image.open(path) as picture:
        pixels = np.asarray(picture.resize((8, 8), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
        for rows in ([path], picture, pixels, pixels[None].astype(float)):
            np.testing.assert_array_equal(model.predict_proba(rows), model.predict_proba(path))
    with pytest.raises(UserError, match="whole numbers from 0 to 255"):
        model.predict(pixels[None] / 255)
    with pytest.raises(UserError, match="Put the channels first"):
        model.predict(pixels.transpose(1, 2, 0)[None])


def test_digits_come_flat_or_square(trained):
    model, digits = chainrule.load(trained("data=digits").folder), load_digits()
    predicted = model.predict(digits.data)
    assert (predicted == digits.target).mean() > 0.8
    for rows in (digits.images[:9], digits.data[:9].tolist(), torch.tensor(digits.images[:9, None])):
        assert model.predict(rows).tolist() == predicted[:9].tolist()


def test_unseen_categories_warn(on_people, people):
    with pytest.warns(UserWarning, match="200 rows with a category unseen"):
        chainrule.load(on_people().folder).predict(people.assign(city="Rome"))


def test_what_cannot_be_answered_is_refused(on_people, people):
    model = chainrule.load(on_people("amount").folder)
    with pytest.raises(UserError, match="give probabilities"):
        model.predict_proba(people)
    with pytest.raises(UserError, match="no rows"):
        model.predict([])
    with pytest.raises(UserError, match="Rows without names need these 7 values"):
        model.predict(np.zeros((2, 3)))


def test_tensors_are_rows_too(trained):
    model = chainrule.load(trained().folder)
    rows = torch.arange(192.0).reshape(3, 64) % 17
    expected = model.predict_proba(rows.numpy())
    rows.requires_grad_()
    for given in (rows, rows.bfloat16(), list(rows)):
        np.testing.assert_array_equal(model.predict_proba(given), expected)


@pytest.mark.parametrize("target", ["class", "amount"])
def test_a_run_that_starts_from_another_and_learns_nothing_predicts_as_it_does(
    on_people, people, train, sweep, tmp_path, capsys, target
):
    first = chainrule.load(on_people(target).folder)
    people[people.city != "Lima"].iloc[:, ::-1].to_csv(tmp_path / "fewer.csv", index=False)
    data = "data=table", f"data.path='{tmp_path / 'fewer.csv'}'", f"data.target={first.targets.names[0]}"
    train(*data, f"init_from='{first.runs[0] / 'best.ckpt'}'", "optim.lr=0", "trainer.max_epochs=1")
    second = chainrule.load(sweep)
    np.testing.assert_array_equal(second.prepare(people), first.prepare(people))
    np.testing.assert_array_equal(second.predict(people), first.predict(people))
    printed = capsys.readouterr()
    assert "prepared as in the run of init_from" in printed.out and "Could not write" not in printed.err


def test_a_model_pickles_and_needs_no_folder(on_people, people):
    loaded = chainrule.load(on_people().folder)
    for model in (pickle.loads(pickle.dumps(loaded)), Model(loaded.checkpoints)):
        np.testing.assert_array_equal(model.predict_proba(people), loaded.predict_proba(people))
    prepared = loaded.predict_prepared(loaded.prepare(people))
    np.testing.assert_array_equal(prepared.probabilities, loaded.predict_proba(people))
