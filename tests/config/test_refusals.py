"""A mistake is refused before anything is trained or written, in a line or two that name it."""

from pathlib import Path

import pytest

from chainrule import cli
from chainrule.config.defaults import CONF

MISTAKES = {
    "optim.lrr=1": "no key optim.lrr. Did you mean optim.lr?",
    "+optim.lrr=1": "no key optim.lrr. Did you mean optim.lr?",
    "-m seed=0,1 ++optim.lrr=1,2": "Did you mean optim.lr?",
    "-m optim.lrr=1,2": "Did you mean optim.lr?",
    "lr=0.1": "Did you mean optim.lr?",
    "epochs=3": "Did you mean trainer.max_epochs?",
    "+foo=1": "no key foo. See the keys",
    "+experiment=xor": "without the +",
    "data=penguins.csv": "data=table data.path=penguins.csv",
    "trainer.patience=None": "trainer.patience=null",
    "+sed=1": "Did you mean seed?",
    "modl=cnn": "Did you mean model?",
    "model=cnnn": "no model=cnnn. Did you mean cnn?",
    "model.channels=[4]": "model.channels belongs to model=cnn or lenet5",
    "-m model.activation=relu,sigmod": "Did you mean sigmoid?",
    "-m optim.lr=0.1,-1": "optim.lr=-1 is refused",
    "optim.lr=fast": "optim.lr=fast is refused",
    "optim.lr=nan": "optim.lr=NaN is refused",
    "-m seed=0,1 model.dropout=0,0.5,1": "model.dropout=1 is refused",
    "model.hidden=[8,0]": "model.hidden=[8,0] is refused",
    "model.hidden=64": "'model.hidden=[64]'",
    "trainer.max_stack=0": "trainer.max_stack=0 is refused",
    "trainer.precision=16": "bf16-mixed",
    "model=custom ~model.layers": "model.layers is missing",
    "optim.lr=${nowhere}": "nowhere",
    "seed=0,1": "Add -m",
    "seed=range(2)": "Add -m",
    "optim.lr": "Cannot read optim.lr",
    "--fast": "unrecognized arguments: --fast",
    "-m seed=range(0)": "has no values",
    "-m seed=range(1000000000) optim.lr=0.1,0.2": "2,000,000,000 runs, and the limit is 200,000",
    "-m optim.lr=interval(0,1)": "search=optuna",
    "-m optim.lr=range(0,inf)": "has no end",
    "search=optuna optim.lr=interval(0,1) search.trials=1000000000": "the limit is 200,000",
    f"model.hidden={'[' * 40}1{']' * 40}": "more than 32 deep",
    "data=table data.path=caf\udce9.csv": "not valid UTF-8",
    "-m hydra.sweep.dir=wanted": "<output_dir>/<name>",
    "hydra.run.dir=wanted": "<output_dir>/<name>",
    "model=module": "Give it one: model.net._target_=",
    "vars.width=3": "+vars.width=",
    "name=../outside": "one folder",
    "name=/tmp/outside": "one folder",
    "name=..": "one folder",
    "model.activation=step": "gradient descent cannot train it",
    "model.output_activation=sign": "gradient descent cannot train it",
    "model.output_activation=sigmoid loss=cross_entropy": "takes raw scores",
    "model=cnn model.kernels=[3]": "one value for each",
    "-m model=mlp,lenet5": "does not fit",
    "model=threshold": "needs 10 unit",
    "model=custom model.layers=[{_target_:Liner}]": "Did you mean Linear?",
    "model=custom model.layers=[{_target_:Linear,unit:3}]": "argument 'unit'",
    "model=custom model.layers=[{_target_:os.system}]": "no class 'system'",
    "model=custom model.layers=[{_target_:Flatten},{_target_:Linear,units:0.5}]": "Linear cannot be built",
    "-m model.tying=0.1 optim.max_norm=0,1": "are tied",
    "trainer.monitor=val/accuracy": "Did you mean val/acc?",
    "trainer.monitor=test/acc": "test data",
    "+trainer.gradient_clip_val=1": "Use optim.clip_norm.",
    "ckpt_path=last.ckpt": "The same command resumes",
    "loss=torch.nn.CrossEntropyLoss": "is a class. Name a function",
    "init_from=nowhere": "nowhere has no best.ckpt",
    "-m model.hidden=[8],[1000000,1000000]": "GB of memory",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_mistake(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.run(["train", *line.split()]) == 1
    message = capsys.readouterr().err
    assert MISTAKES[line] in message
    assert len(message.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("group", ["data", "model", "optim", "trainer"])
def test_every_built_in_option_passes_the_schema(group, configs):
    options = [Path(path).stem for path in (CONF / group).glob("*.yaml") if "???" not in path.read_text()]
    assert len(configs(f"{group}={','.join(options)}")) == len(options) > 0


def test_an_experiment_needs_its_package_line_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("conf/experiment").mkdir(parents=True)
    text = "# Mine\n# @package _global_\ndefaults:\n  - override /model: linear\n"
    Path("conf/experiment/mine.yaml").write_text(text)
    assert cli.run(["train", "experiment=mine"]) == 1
    assert "must begin with the line: # @package _global_" in capsys.readouterr().err
