"""The command trains small stacks on a core each, in forks of itself."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from chainrule.memory import core_limit
from chainrule.runs.identity import identify
from chainrule.sweep import app
from chainrule.training.estimates import in_lanes
from chainrule.training.hardware import CPU, Hardware
from chainrule.training.plan import Planner

KEYS = [
    "data=table",
    "data.path=rows.csv",
    "data.target=y",
    "data.folds=2",
    "data.fold=0,1",
    "data.batch_size=4,5",
    "model.width=8,12",
    "model.dropout=0.2",
    "trainer.max_epochs=30",
    "trainer.patience=null",
    "trainer.checkpoint_seconds=0.1",
    "logging.figures=false",
]


@pytest.fixture
def start(tmp_path):
    """Starts the command with two threads, and returns it with its forks once both are there."""
    if sys.platform != "linux" or (core_limit() or psutil.cpu_count(logical=False)) < 2:
        pytest.skip("needs Linux and two cores")
    rows = "".join(f"{n % 7},{n % 11 / 3},{'ab'[n % 7 > 2]}\n" for n in range(300))
    (tmp_path / "rows.csv").write_text(f"u,v,y\n{rows}")

    def saved(name):
        with suppress(FileNotFoundError):
            return {path.stat().st_mtime_ns for path in tmp_path.glob(f"outputs/{name}/.stacks/*.ckpt")}
        return set()

    def started(name, forks=2):
        line = [sys.executable, "-m", "chainrule", "train", "-m", *KEYS, f"name={name}"]
        environment = os.environ | {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = psutil.Popen(line, cwd=tmp_path, env=environment, start_new_session=True, **pipes)
        before = saved(name)
        while forks and not saved(name) - before:
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)
        return process, process.children()

    return started


def test_forks_end_with_the_command_and_go_on_to_the_same_bits(start, tmp_path):
    calm, forks = start("calm")
    assert len(forks) == 2 and calm.communicate(timeout=100)[1] == "" and calm.returncode == 0

    stopped, forks = start("rough")
    os.killpg(stopped.pid, signal.SIGINT)
    assert "Interrupted" in stopped.communicate(timeout=100)[1] and stopped.returncode == 130
    assert not psutil.wait_procs(forks, timeout=10)[1]

    killed, _ = start("rough")
    killed.kill()
    killed.communicate(timeout=100)  # which ends only once the forks have let go of its pipes

    def scores(name):
        table = pd.read_csv(tmp_path / "outputs" / name / "results.csv", index_col="run")
        return table.filter(like="/").sort_index()

    assert "resuming" in start("rough", forks=0)[0].communicate(timeout=100)[0]
    pd.testing.assert_frame_equal(scores("rough"), scores("calm"), check_exact=True)


@pytest.mark.parametrize(
    ("overrides", "pays"),
    [
        (["data.batch_size=16,32"], True),
        (["data.batch_size=16,32", "trainer.max_epochs=1"], False),
        (["seed=range(8)"], False),
        (["model.hidden=[4],[2048,2048]"], False),  # the large one wants both cores
        (
            ["data.batch_size=16,32", "+callbacks.a={_target_:lightning.pytorch.callbacks.LambdaCallback}"],
            False,
        ),
    ],
)
def test_stacks_train_side_by_side_only_where_that_pays(digits, overrides, pays):
    runs = app.compose(*overrides)
    identify(runs, {})
    planner = Planner(runs, lambda config: digits, Hardware([CPU], False, 2**33, 2, 2**33))
    assert bool(planner.side_by_side(planner.stacks(runs))) == pays


def test_lanes_take_the_longest_job_first():
    assert in_lanes([1, 1, 2, 4], 2) == 4
