import hashlib
import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from chainrule.config.keys import flatten
from chainrule.config.schema import INCIDENTAL, REPEATS
from chainrule.runs.run import Run


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    """A sweep's folder, to be filled by `store`."""
    (tmp_path / "stored").mkdir()
    return tmp_path / "stored"


@pytest.fixture
def store(folder):
    """Write the record of a run with chosen results, as if `overrides` had been typed."""
    groups = {"sgd": {"lr": 0.05, "momentum_kind": "heavy_ball"}, "adamw": {"lr": 0.001, "beta2": 0.999}}
    count = 0

    def store(overrides, acc=0.9, val_loss=0.5, **fields):
        nonlocal count
        count += 1
        optim = overrides.get("optim", "sgd")
        config = {"seed": 0, "optim": {"name": optim, **groups[optim]}, "logging": {"tensorboard": True}}
        for key, value in overrides.items():
            section, _, name = key.rpartition(".")
            if key != "optim":
                (config.setdefault(section, {}) if section else config)[name] = value
        decisive = flatten(config, REPEATS | INCIDENTAL - {"init_from"}), fields.get("data")
        metrics = {"val/loss": val_loss, "val/acc": acc, "test/loss": 0.25, "test/acc": 1 - acc}
        defaults = {
            "setting": hashlib.sha256(repr(decisive).encode()).hexdigest(),
            "data": "digits",
            "task": "classification",
            "loss": "cross_entropy",
            "status": "finished",
            "metrics": metrics if "status" not in fields else {},
            "best_epoch": 2,
            "started": float(count),
        }
        record = Run(
            folder / f"lr={config['optim']['lr']},seed={config['seed']}-{count:06}",
            identity=str(count),
            values=config,
            choices={"optim": optim},
            overridden=list(overrides),
            **defaults | fields,
        )
        record.folder.mkdir()
        record.write()
        return record

    return store


@pytest.fixture
def logged():
    """A run's events, through TensorBoard's own loader."""
    return lambda run: EventAccumulator(str(run), size_guidance={"histograms": 0, "images": 0}).Reload()


class Server:
    """The HTTP API of a running TensorBoard."""

    def __init__(self, address):
        self._address = address
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, route, **query):
        with self._opener.open(f"{self._address}data/{route}?{urllib.parse.urlencode(query)}") as response:
            return json.load(response)

    def runs(self, count):
        """The Rust loader serves while it loads, and lists a run once it has read it."""
        deadline = time.monotonic() + 60
        while len(runs := self.get("runs")) < count and time.monotonic() < deadline:
            time.sleep(0.05)
        return set(runs)

    def scalars(self, run, tag):
        return {step: value for _, step, value in self.get("plugin/scalars/scalars", run=run, tag=tag)}


@pytest.fixture
def serve(tmp_path):
    """Start the real TensorBoard on a free port of the loopback interface."""

    def serve(*arguments):
        command = [sys.executable, "-m", "tensorboard.main", *map(str, arguments)]
        command += ["--host=127.0.0.1", "--port=0", "--reload_interval=0", "--reload_task=blocking"]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        cleanup.enter_context(process)
        cleanup.callback(process.terminate)
        output = ""
        for line in process.stderr:
            output += line
            if address := re.search(r"http://127\.0\.0\.1:\d+/", line):
                return Server(address[0])
        pytest.fail(output)

    with ExitStack() as cleanup:
        yield serve
