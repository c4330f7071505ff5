"""The Python calls, which are guests in their caller's process."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import chainrule

QUICK = ("trainer.max_epochs=2", "logging.figures=false")
CALLER = """
import ctypes, gc, logging, os, signal, sys, warnings
import hydra, lightning.pytorch, matplotlib.pyplot, numpy, polars, sklearn, torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf
import chainrule

class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "arena a b mapped c d e f g h".split()]

def maps_large_blocks():
    if not hasattr(libc := ctypes.CDLL(None), "mallinfo"):
        return None
    libc.mallinfo.restype = Heap
    before, block = libc.mallinfo().mapped, numpy.empty(2**29, "u1")
    return libc.mallinfo().mapped > before

def state():
    loggers = [logging.getLogger(name) for name in ("", "lightning.pytorch", "lightning.fabric")]
    return {
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "allocator": maps_large_blocks(),
        "environment": (dict(os.environ), os.getcwd(), list(sys.path), sys.stdout, sys.stderr),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(logger.level, list(logger.handlers)) for logger in loggers],
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()),
        "hydra": (GlobalHydra.instance().hydra, HydraConfig.initialized(), JobRuntime().get("name")),
        "version base": hydra.version.getbase(),
        "resolver": OmegaConf.create({"key": "${now:%Y}"}).key,
    }

hydra.initialize(version_base="1.2", job_name="theirs")
OmegaConf.register_new_resolver("now", lambda pattern: "theirs", replace=True)
before = state()
quick = ("trainer.max_epochs=1", "logging.figures=false")
calls = {
    "compose": lambda: chainrule.compose("seed=0,1", "name=${hydra:job.name}"),
    "train": lambda: chainrule.train(*quick, "model=custom", "model.layers=[{_target_:mine.Mine}]", "name=s"),
    "fit": lambda: chainrule.fit(numpy.eye(40), numpy.arange(40) % 2, {"trainer.max_epochs": [1]}),
    "load": lambda: chainrule.load("outputs/s").predict(numpy.zeros((1, 64))),
}
for name, call in calls.items():
    call()
    changed = {key: (before[key], value) for key, value in state().items() if value != before[key]}
    assert not changed, (name, changed)
"""


def test_they_leave_the_process_as_they_found_it(tmp_path):
    (tmp_path / "mine.py").write_text("from chainrule.nn import Flatten\nclass Mine(Flatten): ...\n")
    done = subprocess.run([sys.executable, "-P", "-c", CALLER], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_data_in_memory_trains_as_its_file_does_and_is_skipped_when_unchanged(train, sweep, tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(80, 2)).round(3)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": np.where(x[:, 0] > 0, "up", "down")})
    frame.to_csv(tmp_path / "t.csv", index=False)
    from_file = train(
        *QUICK, "data=table", f"data.path={tmp_path / 't.csv'}", "data.target=kind", "name=file"
    )
    assert train(*QUICK, "data.target=kind", data=frame)["val/loss"][0] == from_file["val/loss"][0]
    assert set(chainrule.load(sweep).predict(frame)) <= {"up", "down"}
    capsys.readouterr()
    train(*QUICK, "data.target=kind", data=frame.copy())
    assert "Training" not in capsys.readouterr().out

    assert train(*QUICK, "seed=0,1", data=(x, x[:, 0] > 0))["status"].tolist() == ["finished"] * 2
    assert len(list((sweep.parent / ".data").iterdir())) == 2
    with pytest.raises(chainrule.UserError, match="data=digits names other data"):
        train("data=digits", data=frame)
