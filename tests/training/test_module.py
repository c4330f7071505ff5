import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, callbacks
from torch.utils.data import DataLoader, TensorDataset

import chainrule
from chainrule.config.classes import name_of
from chainrule.runs.run import read_curves
from chainrule.training.module import StackModule

pytestmark = pytest.mark.usefixtures("stopped_runs_leave")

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
    assert (whole.early_stopping.best_epoch % 2 == 0).all()


def test_runs_of_different_optimizers_are_no_stack(configs, digits):
    with pytest.raises(chainrule.UserError, match="may differ only in"):
        StackModule(configs("optim=sgd,adamw"), digits.problem)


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


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stock_trainer_gives_a_mixtures_values_in_the_order_of_its_configs(configs, digits):
    def losses(runs):
        module, trainer = (
            StackModule(runs, digits.problem),
            Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu"),
        )
        trainer.fit(module, loader(digits.train))
        trainer.test(module, loader(digits.test), verbose=False)
        return module.latest["test/loss"], module(torch.from_numpy(digits.test.x))

    runs = configs("model.hidden=[8],[6,5,4],[9,9]", "trainer.precision=64", "optim.warmup=1")
    alone = [torch.cat(each) for each in zip(*(losses([run]) for run in runs), strict=True)]
    torch.testing.assert_close(list(losses(runs)), alone)


STOCK = [name for name in callbacks.__all__ if issubclass(getattr(callbacks, name), callbacks.Callback)]


@pytest.mark.parametrize("name", STOCK)
def test_each_of_lightnings_callbacks_changes_nothing_or_is_refused(name, train):
    keys = ["trainer.max_epochs=1", "data.train_size=64", "logging.tensorboard=false", *QUICK]
    named = f"+callbacks.stock._target_=lightning.pytorch.callbacks.{name}"
    if name in ("Callback", "Checkpoint", "LambdaCallback", "ModelSummary", "RichModelSummary"):
        assert train(*keys, named).filter(like="/").equals(train(*keys).filter(like="/"))
    else:
        with pytest.raises(chainrule.UserError, match=r"callbacks.stock (would|works|averages|is|needs)"):
            train(*keys, named)


class Swapper(callbacks.Callback):
    """Validates other weights than those that go on training."""

    def on_validation_start(self, trainer, module):
        module.stack.weights["linear2.weight"].neg_()

    on_validation_end = on_validation_start


def test_the_reported_score_is_that_of_the_stored_weights(train, sweep, digits):
    row = train(f"+callbacks.swap._target_={name_of(Swapper)}", "trainer.max_epochs=2", *QUICK).iloc[0]
    predicted = chainrule.load(sweep).predict_prepared(digits.val.x).decisions
    assert row["val/acc"] == pytest.approx((predicted == digits.val.y).mean())
    assert max(read_curves(sweep / row.run)["val/acc"]) < 0.1 < 0.7 < row["val/acc"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trainer_of_ones_own_refuses_what_would_change_the_weights(configs, digits):
    trainer = Trainer(callbacks=[callbacks.EMAWeightAveraging()], logger=False, enable_checkpointing=False)
    with pytest.raises(chainrule.UserError, match=r"optim\.ema"):
        trainer.fit(StackModule(configs(), digits.problem), loader(digits.train))


def test_a_run_that_diverges_late_keeps_its_best_weights_and_says_so(train, sweep, capsys):
    rising = ["optim.schedule=step", "optim.step_epochs=3", "optim.step_factor=1e30", "trainer.max_epochs=6"]
    row = train(*rising, *QUICK).iloc[0]
    assert (row.status, row.epochs) == ("finished", 4) and row.best_epoch <= 3 and row["val/acc"] > 0.9
    assert "the loss was not finite in epoch 4" in capsys.readouterr().out
    assert chainrule.load(sweep).predict(np.zeros((1, 64))).shape == (1,)


def test_under_slurm_no_stray_checkpoint_is_loaded(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another program's")
    for name, value in (("SLURM_NTASKS", "1"), ("SLURM_JOB_NAME", "train")):
        monkeypatch.setenv(name, value)
    assert train("trainer.max_epochs=1", *QUICK).status[0] == "finished"
