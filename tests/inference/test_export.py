import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import chainrule
from chainrule.inference.ensemble import pick_ensemble
from chainrule.inference.export import export_onnx

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def exported(tmp_path):
    """The model, what its ONNX file makes of some rows, and that file's metadata."""

    def run(sweep, rows):
        export_onnx(sweep.folder, tmp_path / "model.onnx")
        assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        model = chainrule.load(sweep.folder)
        features = model.prepare(rows)
        assert len(session.run(None, {"features": features[:1]})[0]) == 1
        outputs = zip(session.get_outputs(), session.run(None, {"features": features}), strict=True)
        metadata = {
            key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()
        }
        return model, {output.name: value for output, value in outputs}, metadata

    return run


def test_classes(exported, on_people, people):
    model, outputs, metadata = exported(on_people(), people)
    np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(people), atol=1e-5, rtol=0)
    assert np.array(metadata["classes"])[outputs["prediction"]].tolist() == model.predict(people).tolist()
    age = metadata["preparation"]["features"]["columns"][0]
    np.testing.assert_allclose(
        model.prepare(people)[:, 0], (people.age - age["mean"]) / age["scale"], atol=1e-6
    )


def test_labels(exported, on_people, people):
    model, outputs, _ = exported(on_people("labels"), people)
    np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(people), atol=1e-5, rtol=0)
    assert outputs["prediction"][:, 1].tolist() == model.predict(people)[:, 1].tolist()


def test_amounts_are_in_the_users_units(exported, on_people, people):
    model, outputs, _ = exported(on_people("amounts"), people)
    np.testing.assert_allclose(outputs["prediction"], model.predict(people), rtol=1e-5)


def test_images(exported, on_photos, home):
    model, outputs, _ = exported(on_photos, home / "photos")
    np.testing.assert_allclose(
        outputs["probabilities"], model.predict_proba(home / "photos"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("options", [("model=elman",), ("model.tying=0.25", "trainer.precision=64")])
def test_other_networks(exported, trained, options):
    rows = load_digits().images[:50]
    model, outputs, _ = exported(trained("data=digits", *options), rows)
    np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(rows), atol=1e-5, rtol=0)


def run_raw(folder, frame, tmp_path):
    """With onnxruntime alone."""
    export_onnx(folder, tmp_path / "raw.onnx", raw=True)
    session, feed = onnxruntime.InferenceSession(tmp_path / "raw.onnx"), {}
    for each in session.get_inputs():
        column = frame[each.name.rstrip("_")]
        if each.type == "tensor(string)":
            feed[each.name] = column.fillna("").astype(str).to_numpy(object)
        elif column.dtype.kind == "M":
            feed[each.name] = (column - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        else:
            feed[each.name] = column.to_numpy(float)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_raw_rows_for_a_weighted_ensemble_of_folds(trained, people, tmp_path):
    cities = {"Lima": "São Paulo", "Oslo": "Brand™ m²", "Quito": "Aa"}
    frame = people.replace({"city": cities}).rename(columns={"spend": "prediction"})
    frame.loc[::9, ["city", "joined", "tag_old"]] = None
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = (
        "data=table",
        f"data.path='{tmp_path / 't.csv'}'",
        "data.target=plan",
        "data.missing=[-999,unknown]",
    )
    folder = trained(*data, "data.folds=2", "data.fold=0,1", "model.hidden=[8],[6,6]").folder
    pick_ensemble(folder, metric="loss")
    spelled = [" SÃO  paulo. ", "Sa\u0303o Paulo", "brandtm m2", "AA", "Aa.", "Rome", "N/A", "Unknown", "Ａa"]
    frame.loc[1:9, "city"] = spelled
    frame.loc[10:12, "tag_old"] = ["TRUE", "0", "Y"]
    frame.loc[13:15, "age"] = [np.nan, -999, 1e12]
    frame.loc[16, "joined"] = pd.Timestamp("2200-12-31")
    outputs, model = run_raw(folder, frame, tmp_path), chainrule.load(folder)
    np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(frame), atol=1e-5, rtol=0)
    assert np.array(model.classes)[outputs["prediction"]].tolist() == model.predict(frame).tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "target"), [("penguins.csv", "species"), ("tables/adult.csv.gz", "income")])
def test_raw_rows_of_real_tables(trained, shared_data, tmp_path, name, target):
    data = "data=table", f"data.path='{shared_data(name)}'", f"data.target={target}"
    folder = trained(*data, "data.train_size=200").folder
    frame = pd.read_csv(shared_data(name)).drop(columns=target)[:2000]
    frame.loc[::7, frame.select_dtypes(exclude="number").columns[0]] = "never seen"
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.1)
    expected = chainrule.load(folder).predict_proba(frame)
    np.testing.assert_allclose(run_raw(folder, frame, tmp_path)["probabilities"], expected, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_raw_rows_with_embeddings_and_hundreds_of_categories(trained, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": [f"shop {n}" for n in rng.integers(300, size=1500)], "x": rng.random(1500)})
    frame.assign(y=rng.choice(list("abc"), 1500)).to_csv(tmp_path / "t.csv", index=False)
    data = "data=table", f"data.path='{tmp_path / 't.csv'}'", "data.target=y", "data.max_categories=3"
    folder = trained(*data, "model.hidden=[8]", "model.embedding=periodic", "model.scaling=quantile").folder
    frame.loc[:2, "shop"] = ["SHOP  299.", "never seen", None]
    expected = chainrule.load(folder).predict_proba(frame)
    np.testing.assert_allclose(run_raw(folder, frame, tmp_path)["probabilities"], expected, atol=1e-5, rtol=0)


def test_raw_values_of_arrays(trained, tmp_path):
    folder = trained("data=digits", "data.standardize=true", "data.folds=2", "data.fold=0,1").folder
    export_onnx(folder, tmp_path / "raw.onnx", raw=True)
    rows = load_digits().images[:50, None].astype(np.float32)
    (found,) = onnxruntime.InferenceSession(tmp_path / "raw.onnx").run(["probabilities"], {"x": rows})
    np.testing.assert_allclose(found, chainrule.load(folder).predict_proba(rows), atol=1e-5, rtol=0)


def test_folds_export_as_one_file(exported, on_people, people):
    model, outputs, metadata = exported(on_people("amount", "data.folds=2", "data.fold=0,1"), people)
    np.testing.assert_allclose(outputs["prediction"][:, 0], model.predict(people), rtol=1e-5)
    assert len(metadata["preparations"]) == 2
