"""The short cut through composition, against Hydra's own result."""

import pytest
import yaml
from hydra import compose
from omegaconf import OmegaConf

import chainrule
from chainrule import UserError, cli
from chainrule.sweep import app
from chainrule.sweep.arguments import parse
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
    with app._hydra(parse([])):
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


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_local_conf_needs_no_flag_unless_it_is_another_program_s(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "conf/optim/sgd.yaml", "name: sgd\nlr: 0.777")
    write(tmp_path / "conf/experiment/mine.yaml", "# @package _global_\nseed: 5")
    (config,) = chainrule.compose("experiment=mine")
    assert (config.optim.lr, config.seed) == (0.777, 5)

    write(tmp_path / "conf/config.yaml", "database: postgres")
    write(tmp_path / "conf/loss/theirs.yaml", "kind: focal")
    assert chainrule.compose("loss=quadratic")[0].optim.lr == 0.05
    (config,) = chainrule.compose("experiment=mine")
    assert (config.optim.lr, config.seed) == (0.05, 5)


def test_swept_experiments_keep_their_own_sweeps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seeds in {"first": "1,2", "second": "range(3,6)"}.items():
        text = f"# @package _global_\nhydra:\n  sweeper:\n    params:\n      seed: {seeds}\n"
        write(tmp_path / f"conf/experiment/{name}.yaml", text)
    assert [config.seed for config in chainrule.compose("experiment=first,second")] == [1, 2, 3, 4, 5]
    assert [config.seed for config in chainrule.compose("experiment=first,second", "seed=9")] == [9, 9]
    together = chainrule.compose("experiment=xor,first")
    assert together == chainrule.compose("experiment=xor") + chainrule.compose("experiment=first")


@pytest.mark.parametrize("launcher", ["stacked", "basic"])
def test_now_is_one_time_for_a_whole_command(launcher):
    configs = chainrule.compose("seed=range(3)", "name=try_${now:%S_%f}", f"hydra/launcher={launcher}")
    assert len({config.name for config in configs}) == 1


def test_another_launcher_and_nested_aliases_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "conf/hydra/launcher/far.yaml", "_target_: hydra_plugins.far.Launcher")
    levels = "".join(f"a{i}: &a{i} [{','.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 10))
    write(tmp_path / "conf/experiment/laugh.yaml", f"a0: &a0 x\n{levels}")
    write(tmp_path / "conf/experiment/loop.yaml", "a: &a [*a]")
    with pytest.raises(UserError, match=r"hydra/launcher=far does not work here.*cluster=slurm"):
        chainrule.compose("hydra/launcher=far")
    for name in ("laugh", "loop"):
        with pytest.raises(UserError, match="aliases"):
            chainrule.compose(f"experiment={name}")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("[Höhe (cm)]", [["Höhe (cm)"]]),
        ("Höhe (cm)", [["Höhe (cm)"]]),
        ("[id, size [m], f(a,b), it's, 1.50, true]", [["id", "size [m]", "f(a,b)", "it's", "1.50", "true"]]),
        ("[a b],[größe,c],[]", [["a b"], ["größe", "c"], []]),
        ("['a,b',c]", [["a,b", "c"]]),
        ("[kg] weight", [["[kg] weight"]]),
        ("[2.10,x_*]", [["2.10", "x_*"]]),
    ],
)
def test_columns_are_named_as_they_stand(text, names):
    for key in ("ignore", "categorical"):
        configs = chainrule.compose("data=table", f"data.{key}={text}")
        assert [getattr(config.data, key) for config in configs] == names


@pytest.mark.parametrize(
    ("line", "word"), [("train mod", "model="), ("train seed=1 model=l", "model=lenet5"), ("pre", "predict")]
)
def test_the_shell_s_completion(line, word, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", f"chainrule {line}")
    assert cli.run(["-sc", "query=bash"]) == 0
    assert word in capsys.readouterr().out.split()
