"""The promise: a run's result does not depend on its stack-mates, or on how its step is run."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from chainrule.engine import runner
from chainrule.runs.identity import identify
from chainrule.sweep import app
from chainrule.training.estimates import SPEEDS
from chainrule.training.hardware import find_hardware
from chainrule.training.plan import Planner

pytestmark = pytest.mark.usefixtures("stopped_runs_leave")

QUICK = ["logging.figures=false", "logging.monte_carlo=none", "trainer.max_epochs=3"]
NOISY = ["trainer.precision=64", "model.input_dropout=0.1", "optim.schedule=cosine", *QUICK]
GRID = ["seed=0,1", "optim.lr=0.02,0.1", "model.dropout=0,0.3"]


def test_alone_stacked_compiled_and_through_autograd(train, device, caplog, monkeypatch):
    made, compiled = [], runner.compiled
    monkeypatch.setattr(runner, "compiled", lambda *args, fuse: made.append(compiled(*args)) or made[-1])

    def losses(name, *overrides):
        return train(*GRID, *NOISY, f"name={name}", f"trainer.accelerator={device}", *overrides)["val/loss"]

    stacked = losses("stacked", "trainer.compile=false")
    assert stacked.nunique() == 8
    ways = {
        "alone": ["trainer.max_stack=1"],
        "threes": ["trainer.max_stack=3"],
        "compiled": ["trainer.compile=true"],
        "autograd": ["backprop=autograd"],
        "both": ["backprop=autograd", "trainer.compile=true"],
    }
    for name, overrides in ways.items():
        np.testing.assert_allclose(losses(name, *overrides), stacked, rtol=0, atol=1e-8, err_msg=name)
    assert len(made) == 2 and "Training eagerly" not in caplog.text


@pytest.mark.parametrize(
    "model",
    [
        ["model=cnn", "model.channels=[4,6]", "augment.shift=1", "augment.flip=true"],
        [
            "model=cnn",
            "model.channels=[4]",
            "model.batch_norm=true",
            "data.batch_size=157",
        ],  # 1 row is left over
        ["model=elman", "model.hidden=[12]", "optim.clip_norm=0,0.5"],
        ["model.tying=0.2", "optim=adamw", "optim.weight_decay=0,0.1"],
    ],
    ids=" ".join,
)
def test_every_kind_of_layer_keeps_the_promise(train, model, device):
    run = [*NOISY, *model, "trainer.max_epochs=1", f"trainer.accelerator={device}"]
    stacked = train(*run, "seed=0,1", "model.dropout=0,0.3").iloc[-1]
    alone = train(
        *[line.replace("=0,", "=") for line in run], "seed=1", "model.dropout=0.3", "name=alone"
    ).iloc[0]
    assert stacked.run[-6:] == alone.run[-6:]
    assert stacked["val/loss"] == pytest.approx(alone["val/loss"], abs=1e-8)


def test_a_diverging_run_is_a_result_and_harms_no_other(train, sweep):
    run = ["loss=quadratic", "model.activation=linear", "seed=0,1", "model.dropout=0.2", *NOISY]
    results = train(*run, "optim.lr=0.001,1000,0.002")
    diverged = results[results["optim.lr"] == 1000]
    assert diverged.status.tolist() == ["diverged"] * 2
    assert diverged.filter(like="/").isna().all(axis=None)
    assert not any((sweep / name / "best.ckpt").exists() for name in diverged.run)
    without = train(*run, "optim.lr=0.001,0.002", "name=without")
    np.testing.assert_allclose(
        results.drop(diverged.index)["val/loss"], without["val/loss"], rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("channels", ["[3,5]", "[4,6]", "[8,8]", "[17,18]"])
@pytest.mark.parametrize("precision", ["precision=32", "precision=bf16-mixed", "tf32=true"])
def test_nan_does_not_cross_between_the_groups_of_a_convolution(train, channels, precision, device):
    model = ["model=cnn", f"model.channels={channels}", "model.batch_norm=true,false", "model.hidden=[9]"]
    trainer = [f"trainer.{precision}", f"trainer.accelerator={device}", "trainer.max_epochs=1"]
    results = train(*model, *QUICK, *trainer, "data.train_size=200", "seed=0,1", "optim.lr=0.01,1e38")
    assert results.status.tolist() == ["finished", "diverged"] * 4


def test_a_setting_that_only_leavers_use_does_not_change_the_state(train):
    results = train(
        "optim.momentum=0,0.9",
        "optim.lr=0.1",
        "trainer.patience=2",
        "data.train_size=128",
        *QUICK,
        "trainer.max_epochs=40",
    )
    assert results.status.tolist() == ["finished"] * 2
    assert results.epochs.nunique() == 2


def test_optimizers_just_make_more_stacks(train, capsys):
    results = train("model.hidden=[8],[9,7]", "optim=sgd,adamw", "seed=0,1", "optim.l2=0,0.01", *QUICK)
    assert "16 runs as 2 stacks" in capsys.readouterr().out
    assert sorted(set(results.params)) == [64 * 8 + 8 + 90, 64 * 9 + 9 + 70 + 80]


def test_auto_compiles_only_what_repays_a_cold_compile(digits):
    def compiles(*overrides):
        runs = app.compose("trainer.accelerator=cpu", *overrides)
        identify(runs, {})
        planner = Planner(runs, lambda config: digits, find_hardware(runs[0].config))
        return any(pays for _, pays in planner.stacks(runs))

    assert not compiles("trainer.max_epochs=2000")
    assert not compiles("seed=range(128)", "trainer.max_epochs=300")
    assert compiles("seed=range(128)", "trainer.max_epochs=5000")
    assert not compiles("seed=range(128)", "trainer.max_epochs=5000", "trainer.patience=20")


@pytest.fixture
def compiles(monkeypatch):
    """The steps that were handed to the compiler, which hands them back as they are."""
    steps = []
    monkeypatch.setattr(
        "chainrule.engine.runner.compiled", lambda step, *example, fuse: steps.append(step) or step
    )
    return steps


def test_autograd_through_convolutions_is_never_compiled(train, compiles):
    run = ["model=cnn", "model.channels=[2,2]", "trainer.compile=true", "trainer.accelerator=cpu", *QUICK]
    assert train(*run, "backprop=autograd").status[0] == "finished"
    assert not compiles
    train(*run)
    assert compiles


def test_an_older_torch_never_compiles_for_a_cpu(train, monkeypatch, compiles):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))
    assert train("trainer.accelerator=cpu", "trainer.compile=true", *QUICK).status[0] == "finished"
    assert not compiles


def test_without_a_compiler_auto_runs_eagerly(train, monkeypatch, compiles):
    monkeypatch.setitem(SPEEDS, "cpu", replace(SPEEDS["cpu"], compile=0))
    train(*QUICK, "trainer.accelerator=cpu", "seed=2")
    assert compiles.pop()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert train(*QUICK, "trainer.accelerator=cpu").status[0] == "finished"
    assert not compiles
    with pytest.raises(Exception, match=r"needs a C\+\+ compiler"):
        train(*QUICK, "trainer.accelerator=cpu", "trainer.compile=true", "seed=1")


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu_and_its_checkpoints_load_anywhere(train, sweep, caplog):
    grid = [*GRID, *NOISY, "trainer.max_epochs=12", "trainer.patience=1,null"]
    on_gpu, on_cpu = train(*grid), train(*grid, "trainer.accelerator=cpu", "name=cpu")
    np.testing.assert_allclose(on_gpu["val/loss"], on_cpu["val/loss"], rtol=0, atol=1e-6)
    assert "Training eagerly" not in caplog.text
    weights = torch.load(sweep / on_gpu.run[0] / "best.ckpt", weights_only=True)["state_dict"]
    assert {tensor.device.type for tensor in weights.values()} == {"cpu"}


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_from_stack_to_stack(train):
    train(*QUICK, "seed=0,1", "trainer.max_stack=1")
    before = torch.cuda.memory_allocated()
    train(*QUICK, "seed=range(2,8)", "trainer.max_stack=1")
    assert torch.cuda.memory_allocated() <= before
