import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

import chainrule
from chainrule.runs.run import read_curves
from chainrule.training.module import StackModule

QUICK = ["logging.figures=false", "logging.monte_carlo=none"]
OVERFITS = ["data.train_size=60", "optim.lr=0.2", "trainer.max_epochs=40", "trainer.precision=64", *QUICK]


def loader(split):
    return DataLoader(TensorDataset(torch.from_numpy(split.x), torch.from_numpy(split.y)), batch_size=100)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stock_trainer_and_dataloader(configs, digits, tmp_path):
    module = StackModule(configs("optim.lr=0,0.1", "model.dropout=0.1"), digits.problem)
    trainer = Trainer(
        max_steps=4 * 13, default_root_dir=tmp_path, accelerator="cpu", enable_progress_bar=False
    )
    trainer.fit(module, loader(digits.train), loader(digits.val))
    assert (trainer.global_step, module.epoch) == (52, 4)
    assert torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["global_step"] == 52

    (logged,) = trainer.test(module, loader(digits.test), verbose=False)
    right = module(torch.from_numpy(digits.test.x)).argmax(2).numpy() == digits.test.y
    np.testing.assert_allclose(module.latest["test/acc"], right.mean(1))
    assert logged["test/acc"] == pytest.approx(right.mean())
    assert right[0].mean() < 0.3 < 0.85 < right[1].mean()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stock_trainer_resumes_and_may_validate_seldom(configs, digits, tmp_path):
    def fit(epochs, ckpt_path=None):
        module = StackModule(
            configs("optim.lr=0,0.1,0.9", "model.dropout=0.2", "trainer.patience=3"), digits.problem
        )
        quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = Trainer(max_epochs=epochs, check_val_every_n_epoch=2, default_root_dir=tmp_path, **quiet)
        trainer.fit(module, loader(digits.train), loader(digits.val), ckpt_path=ckpt_path)
        return module, trainer.checkpoint_callback.best_model_path

    whole, resumed = fit(9)[0], fit(9, fit(6)[1])[0]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert (whole.keeper.best_epoch % 2 == 0).all()


def test_runs_of_different_shapes_are_no_stack(configs, digits):
    with pytest.raises(chainrule.UserError, match="may differ only in"):
        StackModule(configs("model.hidden=[8],[64]"), digits.problem)


def test_training_needs_no_autograd(train, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("autograd was used")

    for owner, name in ((torch.autograd, "backward"), (torch.autograd, "grad"), (torch.Tensor, "backward")):
        monkeypatch.setattr(owner, name, refuse)
    results = train("model=mlp,cnn", "backprop=manual,autograd", "trainer.max_epochs=3", *QUICK)
    by_hand = results.backprop == "manual"
    assert (results[by_hand]["val/acc"] > 0.85).all()
    assert (results[~by_hand].status == "failed").all()


def test_each_run_stops_by_its_own_patience_with_its_best_weights(train, sweep, digits):
    results = train("seed=0,1", "trainer.patience=1,3,6,null", "model.dropout=0.1", *OVERFITS)
    assert results.epochs.nunique() > 3
    for _, row in results.iterrows():
        curve, patience = read_curves(sweep / row.run)["val/loss"], row["trainer.patience"]
        assert row.best_epoch == np.argmin(curve) + 1
        assert row.epochs == len(curve) == (40 if np.isnan(patience) else row.best_epoch + patience)
        model = chainrule.load(sweep / row.run)
        for name, split in (("val", digits.val), ("test", digits.test)):
            scores = model.to_torch()(torch.from_numpy(features(split, digits)))
            loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(split.y))
            assert row[f"{name}/loss"] == pytest.approx(loss.item(), abs=1e-9)

    alone = train(
        "seed=0,1",
        "trainer.patience=1,3,6,null",
        "model.dropout=0.1",
        *OVERFITS,
        "name=alone",
        "trainer.max_stack=1",
    )
    assert alone.epochs.tolist() == results.epochs.tolist()
    np.testing.assert_allclose(alone["test/loss"], results["test/loss"], rtol=0, atol=1e-8)


def features(split, dataset):
    problem = dataset.problem
    return split.x * (problem.pixel_scale or (1.0,))[0] + np.float64((problem.pixel_shift or (0.0,))[0])


def test_the_monitor_picks_the_epoch(train, sweep):
    row = train("trainer.monitor=val/acc", *OVERFITS).iloc[0]
    curve = read_curves(sweep / row.run)["val/acc"]
    assert (row.best_epoch, row["val/acc"]) == (np.argmax(curve) + 1, max(curve))


def test_without_validation_rows_the_last_weights_are_kept(train):
    row = train("data.val_fraction=0", "data.test_fraction=0", "trainer.patience=1", *OVERFITS).iloc[0]
    assert (row.epochs, row.best_epoch, row["train/acc"]) == (40, 40, 1)
    assert not [column for column in row.index if column.startswith(("val/", "test/"))]


def test_init_from_starts_at_the_stored_weights(train, sweep):
    first = train("trainer.max_epochs=2", *QUICK).iloc[0]
    source = f"init_from='{sweep / first.run}'"
    still, moved = train(source, "optim.lr=0,0.02", "trainer.max_epochs=2", "seed=5", *QUICK)["val/loss"]
    assert moved < still == pytest.approx(first["val/loss"], rel=1e-5)
    with pytest.raises(chainrule.UserError, match=r"linear1.weight is \(64, 64\) there and \(9, 64\) here"):
        train(source, "model.hidden=[9]")


def test_hashed_checkpoints_are_really_smaller(train, sweep):
    results = train("model.hidden=[512,512]", "model.tying=null,0.0625", "trainer.max_epochs=1", *QUICK)
    plain, tied = ((sweep / run / "best.ckpt").stat().st_size for run in results.run)
    assert results.params.tolist() == [300_032 + 1034, 300_032 // 16 + 1034]
    assert tied < plain / 12


def test_callbacks_come_from_the_config(train, tmp_path, monkeypatch):
    (tmp_path / "watcher.py").write_text(
        "from lightning.pytorch import Callback\n"
        "class Watcher(Callback):\n"
        "    def __init__(self, path): self.path = path\n"
        "    def on_validation_end(self, trainer, module):\n"
        "        with open(self.path, 'a') as file:\n"
        "            print(trainer.current_epoch, len(module.latest['val/acc']), file=file)\n"
    )
    monkeypatch.chdir(tmp_path)
    train(
        "+callbacks.watch={_target_:watcher.Watcher,path:seen.txt}",
        "seed=0,1,2",
        "trainer.max_epochs=2",
        *QUICK,
    )
    assert (tmp_path / "seen.txt").read_text() == "0 3\n1 3\n"
    with pytest.raises(chainrule.UserError, match=r"trainer\.patience"):
        train("+callbacks.stop._target_=lightning.pytorch.callbacks.EarlyStopping")


@pytest.mark.parametrize(
    ("data", "overrides", "accuracy"),
    [
        ("fashion-mnist", ["data=fashion_mnist", "model.hidden=[100]", "trainer.max_epochs=5"], 0.855),
        ("mnist", ["data=mnist", "model=lenet5", "trainer.max_epochs=2"], 0.975),
    ],
)
def test_real_data_is_learned(train, shared_data, data, overrides, accuracy):
    assert train(*overrides, f"data.root='{shared_data(data)}'", *QUICK)["test/acc"][0] >= accuracy


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stock_trainer_gets_init_from_and_sets_the_length_of_the_schedule(train, sweep, configs, digits):
    first = train("trainer.max_epochs=2", *QUICK).iloc[0]
    module = StackModule(configs(f"init_from='{sweep / first.run}'", "optim.schedule=cosine"), digits.problem)
    trainer = Trainer(max_epochs=4, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.validate(module, loader(digits.val), verbose=False)
    assert module.latest["val/loss"].item() == pytest.approx(first["val/loss"], rel=1e-5)
    trainer.fit(module, loader(digits.train))
    assert trainer.callback_metrics["optim/lr"] == pytest.approx(0.025 * (1 + np.cos(np.pi * 3 / 4)))
