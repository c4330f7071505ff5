"""What a release stored opens, whole, in every later one.

Each folder in `stored` holds a table, and sweeps as a release of that format left them, less their
.hydra folders, event files and pictures. Never rewrite one: add a folder for a new format.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import chainrule
from chainrule import cli
from chainrule.config.defaults import CONF
from chainrule.engine.runner import Runner
from chainrule.runs import identity
from chainrule.runs.run import read_records

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request, tmp_path, monkeypatch):
    """A copy, as the working directory, with the commands that made it and the answers they gave."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_checkpoints_predict_what_they_did(stored):
    table, images = (chainrule.load(f"outputs/{name}") for name in ("table", "images"))
    np.testing.assert_allclose(table.predict_proba("rows.csv"), stored["table"]["probabilities"], atol=1e-5)
    pixels = np.arange(3 * 64).reshape(3, 1, 8, 8) % 17
    np.testing.assert_allclose(images.predict_proba(pixels), stored["images"]["probabilities"], atol=1e-5)


def test_finished_runs_rank_and_are_not_trained_again(stored, capsys):
    before = pd.read_csv("outputs/table/results.csv")
    assert cli.run(["compare", "outputs/table", "--csv"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3
    chainrule.train(*stored["table"]["overrides"])
    assert "Training" not in capsys.readouterr().out
    pd.testing.assert_frame_equal(pd.read_csv("outputs/table/results.csv"), before)


def test_an_interrupted_stack_goes_on(stored, monkeypatch):
    epochs, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: (epochs.append(args[1]), run(*args)))
    results = chainrule.train(*stored["interrupted"]["overrides"])
    assert epochs == [2, 3]
    np.testing.assert_allclose(results["val/loss"], stored["interrupted"]["losses"], atol=1e-8)


def test_all_that_holds_after_keys_are_added_to_the_schema(tmp_path):
    package = shutil.copytree(Path(chainrule.__file__).parent, tmp_path / "site" / "chainrule")
    shutil.copytree(CONF, package / "conf", dirs_exist_ok=True)
    for file, key in {"schema": "max_epochs", "data": "batch_size", "model": "init_scale"}.items():
        path = package / "config" / f"{file}.py"
        path.write_text(path.read_text().replace(f"    {key}:", f"    novelty: int = 7\n    {key}:", 1))
    program = """
import sys, chainrule, pytest
(config,) = chainrule.compose()
assert config.trainer.novelty == config.data.novelty == config.model.novelty == 7
three_above = "what_they_did or trained_again or goes_on"
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1], "-k", three_above]))
"""
    environment = os.environ | {
        "PYTHONPATH": f"{package.parent}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    }
    done = subprocess.run(
        [sys.executable, "-c", program, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_that_predates_a_fix_is_neither_skipped_nor_ranked(stored, monkeypatch, capsys):
    monkeypatch.setitem(identity.FIXES, "high_rates", lambda config: config.optim.lr > 0.05)
    before = {run.identity for run in read_records(Path("outputs/table"))[0]}
    chainrule.train(*stored["table"]["overrides"], "seed=0")
    assert "Training 1 run " in (printed := capsys.readouterr().out) and "3 runs of 2 configs" in printed

    runs = read_records(Path("outputs/table"))[0]
    (new,) = (run for run in runs if run.identity not in before)
    assert (new.fixes, new.value("optim.lr")) == (["high_rates"], 0.1)
    outdated = [run for run in runs if run.data != new.data]
    assert [(run.value("optim.lr"), "high_rates" in run.note) for run in outdated] == [(0.1, True)] * 2
    assert len(chainrule.load(outdated[0].folder).predict("rows.csv")) == 40


def test_a_newer_format_or_a_damaged_file_is_refused_plainly(stored):
    (path,) = Path("outputs/images").glob("*/best.ckpt")
    content = torch.load(path, weights_only=True)
    assert content["versions"].keys() >= {"chainrule", "torch"}
    torch.save(content | {"format": 99}, path)
    with pytest.raises(chainrule.UserError, match=r"has format 99.*Upgrade"):
        chainrule.load(path.parent)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(chainrule.UserError, match="is damaged"):
        chainrule.load(path.parent)
    path.with_name("run.json").write_text('{"format": 99}')
    with pytest.raises(chainrule.UserError, match="has format 99"):
        chainrule.train(*stored["images"]["overrides"])


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_loading_a_checkpoint_runs_no_code(stored):
    (path,) = Path("outputs/images").glob("*/best.ckpt")
    torch.save(torch.load(path) | {"epoch": Trap()}, path)
    with pytest.raises(chainrule.UserError, match="is damaged"):
        chainrule.load(path.parent)
    assert not Path("sprung").exists()
