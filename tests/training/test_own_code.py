"""A user's own module, loss and metrics."""

import importlib
import os
import re
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import chainrule
from chainrule import cli, nn
from chainrule.build import build_stack
from chainrule.engine.runner import Rows, Runner, shuffle

QUICK = ["logging.figures=false", "trainer.max_epochs=2", "data.train_size=290"]
X, Y = load_digits(return_X_y=True)


@pytest.fixture(autouse=True)
def nets(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("nets")


def module(name):
    return ["model=module", f"model.net._target_=nets.{name}"]


@pytest.mark.parametrize("name", ["ResidualMlp", "ConvNet", "Encoder", "Embedded", "Lstm", "Moody"])
def test_a_stacked_module_equals_its_solo_self(name, train, capsys, device):
    keys = [
        *module(name),
        *QUICK,
        "trainer.precision=64",
        f"trainer.accelerator={device}",
        "data.batch_size=17",
    ]
    stacked = train(*keys, "seed=0,1", "optim.lr=0.01,0.05")
    printed = capsys.readouterr().out
    assert ("4 runs as 4 stacks" in printed) == (f"{name} trains run by run" in printed) == (name == "Moody")
    alone = train(*keys, "seed=1", "optim.lr=0.05", "name=alone")
    assert stacked["val/loss"].nunique() == 4
    assert stacked["val/loss"][3] == pytest.approx(alone["val/loss"][0], abs=1e-8)


def test_a_run_keeps_what_its_constructor_drew_into_a_plain_attribute(nets):
    grid = {"model.net": [nets.RandomFeatures], "trainer.max_epochs": [2]}
    both, alone = (chainrule.fit(X, Y, grid | {"seed": seeds}) for seeds in ([0, 1], [1]))
    assert both.results["val/loss"][1] == pytest.approx(alone.results["val/loss"][0], rel=1e-5)
    each = [both.model(row).predict_proba(X) for row in (0, 1)]
    np.testing.assert_allclose(both.model(0, 1).predict_proba(X), np.mean(each, axis=0), atol=1e-6)


@pytest.mark.parametrize("name", ["ResidualMlp", "ConvNet", "Encoder", "Embedded", "Lstm"])
def test_a_module_predicts_and_exports(name, train, sweep, nets, tmp_path):
    run = train(*module(name), *QUICK, "optim=adamw", "optim.lr=0.02").run[0]
    assert "weights/module1.net" in str(EventAccumulator(str(sweep / run)).Reload().Tags()["histograms"])
    model = chainrule.load(sweep)
    stock, features = model.to_torch(), model.prepare(X[:9])
    assert type(stock) is getattr(nets, name) and not stock.training
    wanted = stock(torch.from_numpy(features)).softmax(1).detach()
    np.testing.assert_allclose(model.predict_proba(X[:9]), wanted, atol=1e-5)
    assert cli.run(["export", str(sweep), "-o", str(tmp_path / "model.onnx")]) == 0
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["probabilities"], {"features": features}
    )
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("optim", ["sgd", "adamw"])
def test_twenty_steps_match_the_module_under_torch_optim(configs, digits, nets, optim, device):
    keys = [
        "+model.net.dropout=0.0",
        "seed=3,4",
        "trainer.precision=64",
        f"optim={optim}",
        "optim.weight_decay=0",
    ]
    runs = configs(*module("ResidualMlp"), *keys, *["optim.eps=1e-4"] * (optim == "adamw"))
    stack = build_stack(runs, digits.problem).to(device)
    x, y = (torch.from_numpy(part).to(device) for part in (digits.train.x, digits.train.y))
    Runner(stack, Rows(x, y, None, [len(x)]), 63, replays_for=9).run(0, 0, 20)
    for run, order in enumerate(shuffle(stack.streams, 0, len(x))[0]):
        torch.manual_seed(runs[run].seed)
        net = nets.ResidualMlp(64, 10, dropout=0.0).to(device, torch.float64)
        stock = torch.optim.SGD(net.parameters(), 0.05, 0.9)
        stock = torch.optim.Adam(net.parameters(), eps=1e-4) if optim == "adamw" else stock
        for rows in order.split(63):
            stock.zero_grad()
            F.cross_entropy(net(x[rows].double()), y[rows]).backward()
            stock.step()
        torch.testing.assert_close(
            stack.network.to_torch(run).state_dict(), net.state_dict(), rtol=1e-9, atol=1e-10
        )


def test_a_modules_dropout_has_its_rate_and_new_masks_each_step(compose, digits):
    layers = "model.layers=[{_target_:Flatten},{_target_:torch.nn.Dropout,p:0.3}]"
    layer = build_stack([compose("model=custom", layers)], digits.problem).network.dropout1
    keys = nn.noise.hashes(nn.noise.seed_keys([0]), 400).split(200, dim=1)
    first, second = (layer.forward(torch.ones(1, 64, 200), nn.Mode(True, each))[0] for each in keys)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.015)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.01)


def test_a_module_resumes_bit_for_bit(train, monkeypatch, capsys):
    keys, run = [*module("ResidualMlp"), *QUICK, "seed=0,1", "trainer.max_epochs=4"], Runner.run
    whole = train(*keys, "name=whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Runner, "run", lambda *args: (args[1] == 1 and os.kill(os.getpid(), signal.SIGTERM), run(*args))
        )
        train(*keys)
    assert train(*keys).filter(like="/").equals(whole.filter(like="/"))
    assert "resuming 1" in capsys.readouterr().out


def test_stock_modules_stand_among_layers_and_in_residual_blocks(capsys):
    stock = "{_target_:torch.nn.Linear,in_features:9,out_features:9}"
    block = f"{{_target_:Residual,layers:[{stock},{{_target_:Dropout}}]}}"
    layers = f"[{{_target_:Flatten}},{{_target_:Linear,units:9}},{{_target_:torch.nn.PReLU}},{block}]"
    assert cli.run(["gradcheck", "model=custom", f"model.layers={layers}", "model.dropout=0.2"]) == 0
    assert "residual1.linear1.net.weight" in capsys.readouterr().out


def test_fit_takes_a_class_and_a_function():
    class Local(torch.nn.Sequential):
        def __init__(self, inputs, outputs, width):
            super().__init__(torch.nn.Linear(inputs, width), torch.nn.Tanh(), torch.nn.Linear(width, outputs))

    def loss(scores, targets):
        return F.cross_entropy(scores, targets, reduction="none")

    grid = {"model.net": [Local], "model.net.width": [8, 16], "loss": [loss], "trainer.max_epochs": [3]}
    sweep = chainrule.fit(X, Y, grid)
    assert sweep.results.params.tolist() == [75 * 8 + 10, 75 * 16 + 10]
    assert (sweep.best.predict(X) == Y).mean() > 0.9 and type(sweep.best.to_torch()) is Local


def test_a_loss_of_ones_own_trains_as_the_built_in_one_does(train, sweep):
    keys = [*QUICK, "seed=0,1", "trainer.precision=64", "class_weights=balanced", "trainer.max_epochs=4"]
    ours, own, focal = (
        train(*keys, "loss=cross_entropy,nets.plain,nets.focal")["val/loss"].values.reshape(2, 3).T
    )
    np.testing.assert_allclose(own, ours, rtol=0, atol=1e-10)
    assert (focal < ours).all()


@pytest.mark.parametrize("compile", ["false", "true"])
def test_a_loss_sees_what_a_callback_changes(train, compile):
    keys = [*QUICK, "trainer.max_epochs=3", "data.batch_size=8", "optim.momentum=0", "loss=nets.faded"]
    results = train(*keys, "+callbacks.fade={_target_:nets.Fade}", f"trainer.compile={compile}")
    one_epoch = train(*keys, "loss=nets.plain", "trainer.max_epochs=1", "name=one")
    assert results["val/loss"][0] == pytest.approx(one_epoch["val/loss"][0], rel=1e-5)


def test_metrics_of_ones_own_reach_the_results_and_rank_the_runs(train, sweep, tmp_path, capsys):
    np.savez(tmp_path / "odd.npz", x_train=X[:300], y_train=Y[:300] % 2, x_test=X[300:], y_test=Y[300:] % 2)
    keys = [
        "data=arrays",
        f"data.path='{tmp_path}/odd.npz'",
        *QUICK[:2],
        "optim.lr=0.001,0.05",
        "objective=val/mcc",
    ]
    results = train(
        *keys, "+metrics.mcc={_target_:torchmetrics.MatthewsCorrCoef,task:binary}", "trainer.monitor=val/mcc"
    )
    assert "ranked by val/mcc" in capsys.readouterr().out
    for _, row in results.iterrows():
        model, truth = chainrule.load(sweep / row.run), Y[300:] % 2
        assert row["test/mcc"] == pytest.approx(
            metrics.matthews_corrcoef(truth, model.predict(X[300:])), abs=1e-6
        )
        assert row["test/auc"] == pytest.approx(
            metrics.roc_auc_score(truth, model.predict_proba(X[300:])[:, 1]), abs=1e-4
        )
        assert len(EventAccumulator(str(sweep / row.run)).Reload().Scalars("val/mcc")) == 2


def test_a_metric_of_amounts_gets_them_in_the_users_units():
    grid = {"metrics.own": [{"_target_": "torchmetrics.MeanAbsoluteError"}], "trainer.max_epochs": [1]}
    results = chainrule.fit(
        X[:200], 1000 + 7.5 * Y[:200], grid | {"data.folds": [3], "data.fold": [0, 2]}
    ).results
    np.testing.assert_allclose(results["val/own"], results["val/mae"], rtol=1e-5)


class Forwards(nn.Layer):
    def forward(self, x, mode):
        return x.tanh(), None


class Halves(Forwards):
    def forward(self, x, mode):
        return x[:, ::2], None


def own_layer(kind):
    from chainrule.config.classes import name_of

    return [
        "model=custom",
        f"model.layers=[{{_target_:Flatten}},{{_target_:Linear,units:8}},{{_target_:{name_of(kind)}}}]",
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (module("ResidualMLP"), "no Module 'ResidualMLP'. Did you mean ResidualMlp"),
        (module("TooWide"), r"returns shape \(11,\) for a row, and this data needs \(10,\)"),
        (module("Broken"), r"AttributeError.*'missing' \(nets.py, line \d+\)"),
        ([*module("Encoder"), "+model.net.wide=3"], "unexpected keyword argument 'wide'"),
        (["model=module"], "model.net._target_"),
        (["loss=nets.averaged"], "one loss for each row"),
        (["loss=nets.foca"], "Did you mean focal"),
        (["loss=hubert"], "Did you mean huber"),
        (["loss=hinge", "label_smoothing=0,0.1"], "label_smoothing needs"),
        (["+metrics.m={_target_:torchmetrics.ConfusionMatrix,task:multiclass,num_classes:10}"], "one number"),
        (["+metrics.m={_target_:torchmetrics.F1Score}"], "metrics.m cannot be built.*task"),
        (["+metrics.acc={_target_:torchmetrics.F1Score}"], "another name"),
    ],
)
def test_a_mistake_is_named_before_any_training(train, sweep, keys, message):
    with pytest.raises(chainrule.UserError, match=message):
        train(*keys)
    assert not list(sweep.glob("*/run.json"))


def test_what_a_layer_lacks_is_named(train, sweep):
    with pytest.raises(chainrule.UserError, match=r"Forwards has no backward.*backprop=autograd"):
        train(*own_layer(Forwards))
    with pytest.raises(chainrule.UserError, match=r"Halves returns shape \(4,\).*self.shape"):
        train(*own_layer(Halves), "backprop=autograd")
    train(*own_layer(Forwards), "backprop=autograd", *QUICK)
    with pytest.raises(chainrule.UserError, match="Forwards has no to_torch"):
        chainrule.load(sweep).to_torch()


def test_the_project_in_the_docs_trains_ranks_and_exports(command, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "modules.md").read_text(encoding="utf-8")
    for code, name in re.findall(r"```\w+\n((?:# @[^\n]*\n)?# (\S+\.(?:py|yaml))\n.*?)```", page, re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code, encoding="utf-8")
    trained, compared, exported = (
        command(*line.split()) for line in re.findall(r"^chainrule (.*)", page, re.M)
    )
    assert (trained.returncode, compared.returncode, exported.returncode) == (0, 0, 0), trained.stderr
    assert "8 runs as 2 stacks" in trained.stdout and "ranked by val/mcc" in compared.stdout
