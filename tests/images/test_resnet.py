"""The residual network and its recipe, from a folder of images to an ONNX file."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_sample_images

import chainrule
from chainrule.build import build_network, build_stack, gradient_checks
from chainrule.config.defaults import configure
from chainrule.data import dataset_for, datasets_in_memory
from chainrule.inference.export import export_onnx
from chainrule.nn import Mode

SMALL = "model.channels=[4,6]"


def dataset_of(x, y, **keys):
    config = configure({"data": "arrays", "model": "resnet", **keys})
    return config, datasets_in_memory(x, y)(config)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ((), "resnet"),
        (("model.dropout=0.1", SMALL), "resnet"),
        (("model=mlp",), "mlp"),
        (("model.hidden=[8]",), "mlp"),
        (("data.encoder=some/model",), "mlp"),
    ],
)
def test_images_take_the_resnet_unless_a_key_asks_for_another_model(compose, overrides, name):
    config = compose("data=images", *overrides)
    assert config.model.name == name
    assert (config.augment.flip, config.trainer.patience) == (
        ("auto", None) if name == "resnet" else (False, 10)
    )


def test_the_default_learns_and_its_stock_twin_and_onnx_file_agree(on_photos, photos, sweep, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    logged = "logging.tensorboard=true", "logging.monte_carlo=best", "model.dropout=0.1"
    results = on_photos(SMALL, "augment.flip=true", "trainer.max_epochs=10", "data.batch_size=14", *logged)
    assert results["test/acc"].item() == 1
    model = chainrule.load(sweep)
    wanted, features = model.predict_proba(photos), model.prepare(photos)
    mirrored = torch.from_numpy(features).flip(-1)
    np.testing.assert_allclose(model.to_torch()(mirrored).softmax(1).detach(), wanted, atol=1e-5)
    export_onnx(sweep, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(["probabilities"], {"features": features})[0], wanted, atol=1e-5)


def test_gradients_match_autograd(compose, photos):
    config = compose("data=images", f"data.path='{photos}'", SMALL, "augment.flip=true")
    checks = gradient_checks(config, dataset_for(config))
    assert len(checks) == 18 and all(check.passed for check in checks)


@pytest.mark.parametrize(
    "grid",
    [
        ["seed=0,1", "augment.cutout=0,0.5", "augment.shift=0,2", "augment.flip=false,true"],
        ["data.folds=3", "data.fold=0,1,2", "augment.brightness=0,0.4", "augment.flip=true"],
        ["model=cnn", "model.hidden=[4],[6]", "model.batch_norm=true", "augment.contrast=0,0.3"],
    ],
    ids=" ".join,
)
def test_a_run_equals_its_solo_self_beside_other_strengths(on_photos, grid, capsys):
    run = [SMALL, "trainer.precision=64", "trainer.max_epochs=2", "data.batch_size=16", *grid]
    stacked = on_photos(*run)["val/loss"]
    assert stacked.nunique() == len(stacked)
    assert " 1 stack" in capsys.readouterr().out
    for place in (0, -1):
        own = [
            line if line == SMALL else f"{line.partition('=')[0]}={line.partition('=')[2].split(',')[place]}"
            for line in run
        ]
        assert on_photos(*own, "name=alone")["val/loss"].item() == pytest.approx(
            stacked.iloc[place], abs=1e-8
        )


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 5), (7, 9, 9), (3, 64, 60)])
def test_the_recipe_fits_any_size_and_amounts_too(shape):
    rng = np.random.default_rng(0)
    config, dataset = dataset_of(
        rng.normal(size=(20, *shape)), rng.normal(size=20), **{"model.channels": [4] * 3}
    )
    stack, keys = build_stack([config], dataset.problem), torch.arange(3, dtype=torch.int32)[None]
    x, y = (torch.from_numpy(part[None, :3]) for part in (dataset.train.x, dataset.train.y))
    stack.step(x, y, Mode(training=True, keys=keys))
    assert stack(x).isfinite().all()


@pytest.fixture(scope="module")
def crops():
    """Of two real photographs, with the one that each is from."""
    rng, images = np.random.default_rng(0), load_sample_images().images
    y, corners = rng.integers(2, size=600), rng.integers(90, size=(600, 2))
    x = [images[label][::4, ::4][i : i + 16, j : j + 16] for label, (i, j) in zip(y, corners, strict=True)]
    return np.moveaxis(x, -1, 1).copy(), y


def test_whitened_patches_are_uncorrelated(crops):
    x, y = crops
    config, dataset = dataset_of(x[:, 1:2], y, **{"augment.flip": False})
    whiten = build_network([config], dataset.problem).to_torch(0).features1
    pixels = torch.from_numpy(dataset.preprocessor.features.as_floats(dataset.train.x))
    outputs = whiten(pixels).detach()[:, :4].transpose(0, 1).flatten(1)
    np.testing.assert_allclose(outputs @ outputs.T / outputs.shape[1], np.eye(4), atol=0.03)


def bars(lean):
    """Four classes of noisy bars at any place. With `lean`, two more that are each other's mirror image."""
    rng, shapes = (
        np.random.default_rng(0),
        [np.ones((2, 8)), np.ones((8, 2)), np.ones((4, 4)), np.ones((1, 6))],
    )
    shapes += [np.eye(7), np.eye(7)[::-1]] * lean
    y = np.arange(600) % len(shapes)
    x = rng.normal(0, 0.2, (600, 1, 16, 16))
    for image, label, (i, j) in zip(x, y, rng.integers(9, size=(600, 2)), strict=True):
        image[0, i : i + shapes[label].shape[0], j : j + shapes[label].shape[1]] += shapes[label]
    return x, y


def test_images_are_mirrored_only_where_held_out_rows_show_a_gain():
    digits = load_digits()
    assert dataset_of(*bars(lean=False))[1].problem.mirrors
    assert not dataset_of(*bars(lean=False), **{"data.val_fraction": 0.0})[1].problem.mirrors
    assert not dataset_of(*bars(lean=True))[1].problem.mirrors
    dataset = dataset_of(digits.images[:600, None], digits.target[:600])[1]
    assert not dataset.problem.mirrors and dataset.notes[-1].startswith("Mirrored images: off")
