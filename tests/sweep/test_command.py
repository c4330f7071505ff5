"""What a sweep leaves behind, and what the same command does the next time."""

import csv
import gc
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import weakref
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chainrule
from chainrule import UserError, cli
from chainrule.engine.stack import Stack
from chainrule.nn.optimizers import AdamW
from chainrule.runs.identity import folder_name, label
from chainrule.runs.run import read_records

QUICK = ["logging.figures=false", "logging.monte_carlo=none", "trainer.max_epochs=2"]
REPOSITORY = Path(__file__).parents[2]


def rows(sweep):
    with (sweep / "results.csv").open() as file:
        return list(csv.DictReader(file))


def stamps(sweep):
    return {path.parent.name: path.stat().st_mtime_ns for path in sweep.glob("*/best.ckpt")}


def test_the_command_from_end_to_end(command, tmp_path):
    line = ["train", "seed=0,1", "-m", "optim.lr=0.01,0.1", "model.dropout=0.2", "trainer.max_epochs=3"]
    done = command(*line)
    assert (done.returncode, done.stderr) == (0, "")
    assert "ranked by val/acc" in done.stdout
    assert "\x1b" not in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"]

    sweep = tmp_path / "outputs" / "digits-mlp"
    table = rows(sweep)
    keys = ["seed", "optim.lr", "model.dropout", "trainer.max_epochs"]
    metrics = [f"{split}/{name}" for split in ("val", "test") for name in ("loss", "acc", "f1_macro")]
    assert list(table[0]) == ["run", "status", *keys, "params", "epochs", "best_epoch", *metrics]
    for row in table:
        folder = sweep / row["run"]
        assert folder.name[:-6] == f"dropout=0.2,lr={row['optim.lr']},max_epochs=3,seed={row['seed']}-"
        assert {path.stem for path in folder.glob(".hydra/*.yaml")} == {"config", "hydra", "overrides"}
        assert list(folder.glob("events.out.tfevents.*"))
        assert torch.load(folder / "best.ckpt", weights_only=True)["state_dict"]["linear1.weight"].shape == (
            64,
            64,
        )
        assert (folder / "best.ckpt").stat().st_size < 30_000  # not the whole stack

    noting_imports = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imported = command(*line, "output_dir=again", env=noting_imports).stderr
    assert " lightning.pytorch.trainer\n" in imported
    assert [list(row.values()) for row in table] == [
        [value for key, value in row.items() if key != "output_dir"]
        for row in rows(tmp_path / "again/digits-mlp")
    ]

    (sweep / "results.csv").unlink()
    again = command(*line, env=noting_imports)
    assert "Skipping 4 runs" in again.stdout
    assert " torch\n" not in again.stderr
    assert rows(sweep) == table


def test_a_wider_grid_trains_only_what_is_new(train, sweep):
    train("seed=0,1", *QUICK)
    before = stamps(sweep)
    # Naming a default, or changing how to run, makes no new run.
    train("seed=0,1,2", "optim.lr=0.05,5e-2", "trainer.max_stack=1", "logging.every=1", *QUICK)
    assert len(stamps(sweep)) == 3
    assert before.items() <= stamps(sweep).items()
    assert [row["optim.lr"] for row in rows(sweep)] == ["0.05"] * 3

    train("seed=0", "rerun=true", *QUICK)
    assert len(before.items() & stamps(sweep).items()) == 1


def test_data_counts_by_its_content(train, sweep, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3))
    np.savez(tmp_path / "a.npz", x=x, y=x[:, 0] > 0)
    shutil.copy(tmp_path / "a.npz", tmp_path / "b.npz")
    first, copy = (
        train("data=arrays", f"data.path='{tmp_path / name}'", *QUICK).run[0] for name in ("a.npz", "b.npz")
    )
    np.savez(tmp_path / "a.npz", x=x, y=x[:, 1] > 0)
    changed = train("data=arrays", f"data.path='{tmp_path}/a.npz'", *QUICK).run[0]
    assert first == copy != changed
    assert len(stamps(sweep)) == 2


def test_a_command_that_only_skips_still_decides_which_data_the_folder_means(train, sweep):
    for data in ("digits", "moons", "digits"):
        train(f"data={data}", *QUICK)
    assert len(chainrule.load(sweep).classes) == 10


def test_paths_need_no_second_pair_of_quotes(configs):
    for path in ("outputs/a/lr=0.1,seed=0-c6a3aa", "~/my data (1).csv", "données", "it's\\here"):
        (config,) = configs(f"init_from={path}")
        assert config.init_from == path
    assert len(configs("init_from=a,b")) == 2


def test_a_users_class_counts_by_its_source(train, tmp_path, monkeypatch):
    def run():
        return train("model=custom", "model.layers=[{_target_:mine.Mine}]", *QUICK).run[0]

    monkeypatch.syspath_prepend(tmp_path)
    source = "from chainrule.nn import Flatten\nclass Mine(Flatten):\n  def gain(self): return 1\n"
    (tmp_path / "mine.py").write_text(source)
    runs = [run(), run()]
    (tmp_path / "mine.py").write_text(source.replace("1", "22"))
    with pytest.raises(UserError, match="has changed since it was imported"):
        run()
    importlib.reload(sys.modules["mine"])
    runs.append(run())
    for gain in "34":  # as in a notebook, where there is no file
        monkeypatch.setitem(sys.modules, "mine", ModuleType("mine"))
        exec(source.replace("1", gain), vars(sys.modules["mine"]))
        runs.append(run())
    assert runs[0] == runs[1]
    assert len(set(runs)) == 4


@given(
    st.dictionaries(st.text(), st.text() | st.floats() | st.lists(st.integers()) | st.just("../../$(x) *"))
)
def test_any_values_give_one_short_and_plain_folder_name(values):
    name = folder_name(label(values, []), "0123456789", {f"{label(values, [])}-012345".lower()})
    assert re.fullmatch(r"[\w.,=-]{1,80}-0123456", name, re.ASCII)


def test_a_failing_stack_lets_the_others_finish(sweep, monkeypatch, capsys):
    step = Stack.step

    def failing(self, *batch):
        if isinstance(self.optimizer, AdamW):
            raise ZeroDivisionError("no luck")
        step(self, *batch)

    line = [
        "train",
        "-m",
        "optim=adamw,sgd",
        "seed=0,1",
        f"output_dir='{sweep.parent}'",
        "name=sweep",
        *QUICK,
    ]
    with monkeypatch.context() as patched:
        patched.setattr(Stack, "step", failing)
        assert cli.run(line) == 1
    failed = [row["run"] for row in rows(sweep) if row["status"] == "failed"]
    assert len(failed) == len(stamps(sweep)) == 2
    assert "in failing" in (sweep / failed[0] / "traceback.txt").read_text()
    assert "ZeroDivisionError: no luck" in capsys.readouterr().out

    assert cli.run(line) == 0
    assert len(stamps(sweep)) == 4
    assert not list(sweep.glob("*/traceback.txt"))


def test_a_sweep_in_which_every_run_diverges_fails(sweep, capsys):
    diverges = ["optim.lr=1e30", "loss=quadratic", "model.activation=linear"]
    assert cli.run(["train", *diverges, f"output_dir='{sweep.parent}'", *QUICK]) == 1
    assert "not finite in epoch 1" in " ".join(capsys.readouterr().out.split())


def test_out_of_memory_splits_the_stack_and_frees_it(train, monkeypatch):
    grid = ["seed=range(5)", "trainer.precision=64", *QUICK]
    whole, step, stacks = train(*grid, "name=whole"), Stack.step, weakref.WeakSet()

    def cramped(self, *batch):
        stacks.add(self)
        if self.runs > 2 or len(stacks) > 1:
            raise torch.OutOfMemoryError
        step(self, *batch)

    monkeypatch.setattr(Stack, "step", cramped)
    gc.disable()  # so that only what the product frees is freed
    try:
        np.testing.assert_allclose(train(*grid)["val/loss"], whole["val/loss"], rtol=0, atol=1e-8)
    finally:
        gc.enable()


def test_a_damaged_record_or_lost_checkpoint_costs_only_its_own_run(train, sweep):
    results = train("seed=0,1,2", *QUICK)
    (sweep / train("seed=3", *QUICK).run[0] / "best.ckpt").unlink()  # to make room, and not asked for again
    before = stamps(sweep)
    (sweep / results.run[0] / "run.json").write_text("{")
    (sweep / results.run[1] / "best.ckpt").write_bytes(b"")
    again = train("seed=0,1,2", *QUICK)
    assert again.run.tolist() == results.run.tolist()
    assert dict(before.items() & stamps(sweep).items()).keys() == {results.run[2]}
    assert [row["status"] for row in rows(sweep)] == ["finished"] * 4


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(source, tmp_path):
    def run(*line, **options):
        return subprocess.run(line, check=True, capture_output=True, text=True, **options).stdout

    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, REPOSITORY)
        package = next(tmp_path.glob("*.whl"))
    elif (REPOSITORY / ".git").exists():
        package = f"git+{REPOSITORY.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    run(*pip, "install", *offline, "--target", site, package)
    # -S leaves out the .pth file through which the checkout could stand in for a missing file.
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{Path(torch.__file__).parents[1]}"}
    run(
        sys.executable,
        "-S",
        site / "bin" / "chainrule",
        "train",
        "-m",
        "seed=0,1",
        cwd=empty,
        env=environment,
    )
    assert [row["status"] for row in rows(empty / "outputs" / "digits-mlp")] == ["finished"] * 2
    assert str(site) in next(empty.glob("outputs/*/*/.hydra/hydra.yaml")).read_text()


def test_a_checkpoint_that_is_cut_short_or_altered_is_trained_again(train, sweep):
    short, altered, _ = (sweep / run / "best.ckpt" for run in train("seed=0,1,2", *QUICK).run)
    before, content = stamps(sweep), altered.read_bytes()
    short.write_bytes(content[:1000])
    altered.write_bytes(content[:9000] + b"\1" * 8 + content[9008:])
    train("seed=0,1,2", *QUICK)
    assert len(before.items() & stamps(sweep).items()) == 1
    assert chainrule.load(sweep, ensemble=3)


def test_a_copied_run_counts_once(train, sweep):
    runs = list(train("seed=0,1", *QUICK).run)
    for name in ("backup", f"{runs[0]} copy", f"a-{runs[0]}"):
        shutil.copytree(sweep / runs[0], sweep / name)
    assert [run.folder.name for run in read_records(sweep)[0]] == runs
    assert list(train("seed=0,1", "rerun=true", *QUICK).run) == runs


def test_a_rerun_replaces_records_from_a_clock_that_is_ahead(train, sweep):
    train("seed=0,1", *QUICK)
    for run in read_records(sweep)[0]:
        run.started += 3600
        run.write()
    before = stamps(sweep)
    train("seed=0,1", "rerun=true", *QUICK)
    assert not before.items() & stamps(sweep).items()
    train("data=moons", *QUICK)
    assert len(chainrule.load(sweep).classes) == 2


@pytest.mark.parametrize(
    "field", [{"metrics": None}, {"status": "fine"}, {"config": []}, {"started": "soon"}]
)
def test_a_record_with_a_wrong_field_is_damaged(train, sweep, field):
    path = sweep / train(*QUICK).run[0] / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | field))
    assert read_records(sweep) == ([], [path.parent])


def test_nothing_in_a_sweep_s_folder_leads_a_write_outside_it(train, sweep, tmp_path):
    train(*QUICK)
    (run,), outside = read_records(sweep)[0], tmp_path / "outside"
    outside.mkdir()
    for name in ("../../outside", str(outside), "..", "", 3):
        shutil.rmtree(sweep)
        (sweep / ".stacks").mkdir(parents=True)
        stack = {"format": 1, "members": {run.identity: name}, "compiled": False}
        (sweep / ".stacks" / "a-0.json").write_text(json.dumps(stack))
        assert train(*QUICK).run[0] == run.folder.name
    for link in (run.folder, sweep / ".stacks"):
        shutil.rmtree(sweep)
        sweep.mkdir()
        link.symlink_to(outside)
        with pytest.raises(UserError, match="is a link"):
            train(*QUICK)
    assert not list(outside.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_results_are_on_the_disk_before_the_saved_state_goes(train, sweep, monkeypatch):
    flushed = set()

    def fsync(descriptor):
        if list(sweep.glob(".stacks/*.ckpt")):
            flushed.add(Path(f"/proc/self/fd/{descriptor}").readlink())

    monkeypatch.setattr(os, "fsync", fsync)
    for run in train("seed=0,1", "trainer.checkpoint_seconds=0", *QUICK).run:
        assert {sweep / run / name for name in ("", "best.ckpt", "run.json", "curves.json")} <= flushed


def test_escape_codes_in_the_user_s_text_are_spelled_out(train, sweep, tmp_path, capsys, monkeypatch):
    code = "\x1b]0;title\x07\x9b2J"
    (tmp_path / "t.csv").write_text(
        f"a{code},y\n" + "".join(f"{i / 7},{'uv'[i % 2]}{code}\n" for i in range(40))
    )
    table = ("data=table", f"data.path={tmp_path / 't.csv'}")
    train(*table, "data.target=y", *QUICK)
    assert cli.run(["train", *table, "data.target=zzz"]) == 1
    for printed in capsys.readouterr():
        assert "x1b]0;title" in printed and not set("\x1b\x07\x9b") & set(printed)

    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stdout, "isatty", lambda answer=is_terminal: answer)
        assert cli.run(["predict", str(sweep), str(tmp_path / "t.csv"), "-o", "-"]) == 0
        assert (code in capsys.readouterr().out) != is_terminal

    train(*table, "data.target=y", "seed=1", *QUICK)
    printed = capsys.readouterr().out
    assert "\x1b[?25l" in printed and "\\x1b[" not in printed and code not in printed  # the bar is drawn


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_records_its_commit_notes_and_vars(train, sweep, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code.txt").write_text("1")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for line in ("init -q", "add code.txt", "commit -q -m first"):
        subprocess.run([*git, *line.split()], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    results = train("+vars.rate=0.1,0.2", "optim.lr=${vars.rate}", "notes=first try, at 10% (or so)", *QUICK)
    assert "as 1 stack" in capsys.readouterr().out
    assert list(results["vars.rate"]) == list(results["optim.lr"]) == [0.1, 0.2]
    assert set(results["notes"]) == {"first try, at 10% (or so)"}

    (tmp_path / "code.txt").write_text("2")
    train("+vars.rate=0.1,0.3", "optim.lr=${vars.rate}", "notes=other", *QUICK)
    assert [run.commit for run in read_records(sweep)[0]] == [commit, commit, f"{commit}-dirty"]


def test_the_version_is_the_installed_one(command):
    done = command("--version")
    assert (done.returncode, done.stdout) == (0, f"chainrule {version('chainrule')}\n")
