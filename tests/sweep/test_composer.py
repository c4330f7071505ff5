"""The short cut through composition, against Hydra's own result."""

from argparse import Namespace

import pytest
import yaml
from hydra import compose
from omegaconf import OmegaConf

from chainrule import cli
from chainrule.sweep import app
from chainrule.sweep.composer import write_hydra_files

GRIDS = [
    ["seed=0,1", "optim.lr=1e-3,1", "model.hidden=[8],[8,4],[]", "trainer.patience=null,3"],
    ["optim.lr=0.3", "optim=sgd,adamw", "name='007'", "output_dir='1e3'"],
    ["model=cnn,lenet5", "model.pool=1", "model.hidden=[7]", "model.padding=same"],
    ["optim={lr:0.2,l2:0.1}", "optim.lr=0.1,0.4"],
    ["optim.lr=0.1,0.4", "++optim.lr=0.7", "~seed", "+seed=4"],
    ["optim.lr=0.1,0.4", "optim.l2=${optim.lr}", "model.hidden.0=5,6"],
]


@pytest.mark.parametrize("grid", GRIDS, ids=" ".join)
def test_jobs_are_what_hydra_composes(grid, tmp_path):
    jobs = app.compose(*grid)
    assert len(jobs) > 1
    with app._hydra(Namespace(config_path=None, config_dir=None)):
        for job in jobs[:: max(1, len(jobs) // 3)]:
            wanted = compose("config", job.composed["hydra"]["overrides"]["task"], return_hydra_config=True)
            job.folder = tmp_path
            write_hydra_files(job)
            files = {path.name: path.read_text() for path in tmp_path.glob(".hydra/*")}
            task = OmegaConf.masked_copy(wanted, [key for key in wanted if key != "hydra"])
            assert files["config.yaml"] == OmegaConf.to_yaml(task)
            assert files["overrides.yaml"] == OmegaConf.to_yaml(wanted.hydra.overrides.task)
            stored = yaml.safe_load(files["hydra.yaml"])["hydra"]
            assert stored["job"]["override_dirname"] == wanted.hydra.job.override_dirname
            assert stored["runtime"]["choices"] == wanted.hydra.runtime.choices
            assert (job.config.optim.lr, job.config.optim.l2) == (wanted.optim.lr, wanted.optim.l2)


def test_hydra_interpolations_see_their_own_job(configs):
    runs = configs("optim=sgd,adamw", "seed=${hydra:job.num}", "name=${hydra:runtime.choices.optim}")
    assert [(run.seed, run.name) for run in runs] == [(0, "sgd"), (1, "adamw")]


def test_a_users_config_wins_over_a_built_in_of_its_name(configs, tmp_path):
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim" / "sgd.yaml").write_text("name: sgd\nlr: 0.777\nmomentum: 0\nmomentum_kind: nesterov")
    assert configs("--config-dir", str(tmp_path))[0].optim.lr == 0.777


def test_flags(capsys):
    assert cli.run(["train", "optim.lr=0.25", "--cfg", "job", "seed=3"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["optim"]["lr"], shown["seed"]) == (0.25, 3)
    assert cli.run(["train", "--help"]) == 0
    assert "lenet5" in capsys.readouterr().out


def test_hydras_callbacks_hear_of_every_job_in_order(train, tmp_path, monkeypatch):
    (tmp_path / "listener.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "heard = []\n"
        "class Listener(Callback):\n"
        "    def on_job_start(self, config, **others): heard.append(config.seed)\n"
        "    def on_job_end(self, config, job_return, **others):\n"
        "        heard.append((job_return.cfg.seed, job_return.return_value.status))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    train("+hydra.callbacks.listen._target_=listener.Listener", "seed=3,1", "trainer.max_epochs=1")
    assert __import__("listener").heard == [3, 1, (3, "finished"), (1, "finished")]
