"""`data.encoder`, with tiny networks that are made here."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import chainrule
from chainrule import UserError
from chainrule.data import load_dataset, release_datasets
from chainrule.data.encoder import Encoder
from chainrule.inference.labelled import read_labelled

transformers = pytest.importorskip("transformers")


def tiny_resnet(seed=0):
    torch.manual_seed(seed)
    return transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[24], depths=[1])
    )


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tiny_resnet().save_pretrained(tmp_path / "encoder")
    preparation = {"size": {"shortest_edge": 24}, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
    (tmp_path / "encoder" / "preprocessor_config.json").write_text(json.dumps(preparation))
    return tmp_path / "encoder"


@pytest.fixture
def read(compose, encoder):
    def dataset(folder, *overrides):
        release_datasets(0)
        keys = "data=images", f"data.path='{folder}'", f"data.encoder='{encoder}'"
        return load_dataset(compose(*keys, *overrides).data)

    return dataset


def test_heads_train_on_the_network_s_own_features_and_take_raw_images(on_photos, photos, encoder, sweep):
    keys = f"data.encoder='{encoder}'", "trainer.max_epochs=40", "optim.lr=0.01"
    assert on_photos(*keys, "data.folds=2", "data.fold=0,1")["test/acc"].min() == 1
    path, model = photos / "upright" / "3.png", chainrule.load(sweep, ensemble=1)
    pixels = np.asarray(Image.open(path).resize((24, 24), Image.Resampling.BILINEAR)) / 255
    x = torch.tensor((pixels - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4]).float().permute(2, 0, 1)[None]
    features = tiny_resnet().eval()(x).pooler_output.flatten(1).detach().numpy()
    np.testing.assert_allclose(model.prepare(path), model.prepare(features), atol=1e-3)
    raw = np.asarray(Image.open(path)).transpose(2, 0, 1)[None]
    np.testing.assert_array_equal(model.prepare(raw), model.prepare(path))

    folds = chainrule.load(sweep)
    assert folds.predict([path, Image.open(photos / "level" / "0.png")]).tolist() == ["upright", "level"]
    labelled = read_labelled(folds, photos, {}, [])
    assert (folds.predict_prepared(*labelled.prepared).decisions == labelled.truth).mean() > 0.95


def test_other_weights_make_other_runs_and_the_old_ones_refuse_them(on_photos, photos, encoder, sweep):
    keys = f"data.encoder='{encoder}'", "trainer.max_epochs=1"
    first = on_photos(*keys).run.item()
    on_photos(*keys, f"init_from='{sweep / first}'", "name=further")
    tiny_resnet(seed=1).save_pretrained(encoder)
    assert on_photos(*keys).run.item() != first
    with pytest.raises(UserError, match="missing or has changed"):
        chainrule.load(sweep / first).predict(photos)
    with pytest.raises(UserError, match=r"takes the features of data\.encoder"):
        on_photos(*keys, f"init_from='{sweep / first}'")


def test_the_cache_goes_by_content_model_and_size(read, photos, encoder, tmp_path):
    def encoded(dataset):
        return next(note for note in dataset.notes if note.startswith("Encoder")).partition("; ")[2]

    first = read(photos)
    assert encoded(first) == "60 images encoded, 0 from the cache"
    copy = shutil.copytree(photos, tmp_path / "copy")
    again = read(copy)
    assert encoded(again) == "0 images encoded, 60 from the cache"
    np.testing.assert_array_equal(again.train.x, first.train.x)
    Image.new("RGB", (9, 9), "red").save(copy / "level" / "0.png")
    assert encoded(read(copy)) == "1 image encoded, 59 from the cache"
    assert encoded(read(copy, "data.image_size=16")) == "60 images encoded, 0 from the cache"
    for path in (tmp_path / "cache").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:-100])
    assert encoded(read(photos)) == "60 images encoded, 0 from the cache"
    tiny_resnet(seed=1).save_pretrained(encoder)
    assert encoded(read(photos)) == "60 images encoded, 0 from the cache"


def test_a_classifier_s_file_gives_its_class_token_at_any_size(photos, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    network = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    )
    network.save_pretrained(tmp_path)
    path = photos / "level" / "0.png"
    pixels = (np.asarray(Image.open(path)) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = torch.tensor(pixels).float().permute(2, 0, 1)[None]
    wanted = network.vit.eval()(x, interpolate_pos_encoding=True).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(
        Encoder.named(str(tmp_path), (12, 12), (0, 8)).encode([path]), wanted, atol=1e-5
    )


def edit_config(**keys):
    def edit(folder):
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | keys)
        )

    return edit


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "is no folder"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "could run code",
        ),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "cannot be loaded"),
        (lambda folder: (folder / "config.json").write_text("{"), "is damaged"),
        (edit_config(model_type="mine", auto_map={"AutoModel": "mine.Model"}), "none is run"),
        (edit_config(depths=[2]), "has no weights for"),
    ],
)
def test_an_encoder_that_cannot_be_used_gets_one_line(read, photos, encoder, spoil, message, capfd):
    spoil(encoder)
    capfd.readouterr()
    with pytest.raises(UserError, match=message) as refusal:
        read(photos)
    assert "\n" not in str(refusal.value) and capfd.readouterr().err == ""


def test_a_name_that_the_hub_does_not_give_gets_one_line(read, photos, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="hub gave no image model"):
        read(photos, "data.encoder=nobody/nothing")
