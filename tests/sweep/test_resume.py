"""A sweep that is stopped and started again ends on the same bits as one that was left alone."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import chainrule
from chainrule import cli, interrupts
from chainrule.engine.runner import Runner
from chainrule.runs.run import Run
from chainrule.sweep import plan
from chainrule.training.datamodule import Loader, StackData
from chainrule.training.module import StackModule

pytestmark = pytest.mark.usefixtures("stopped_runs_leave")

# Two stacks, three Lightning steps an epoch, and runs that stop early and leave.
SWEEP = [
    "seed=0,1",
    "optim.lr=0.002,0.02",
    "trainer.patience=1,null",
    "model.hidden=[12]",
    "model.dropout=0.2",
    "optim=adamw",
    "optim.schedule=cosine",
    "data.train_size=80",
    "data.batch_size=1",
    "trainer.max_epochs=10",
    "trainer.max_stack=4",
    "logging.figures=false",
    "logging.monte_carlo=none",
]
# Runs the real command, and sends itself a signal in the middle of its N-th step.
SIGNALLED = """
import itertools, os, signal, sys
from chainrule.process import heavy_imports, tune_process
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
tune_process()
with heavy_imports():
    from chainrule import cli
    from chainrule.nn.optimizers import AdamW
    from chainrule.training import fit
fit.BLOCK_PRODUCTS["cpu"] = sys.modules["chainrule.training.module"].RESEAT_SECONDS = 0
sys.modules["chainrule.engine.runner"].REPLAY_FROM_STEPS = float("inf")  # a replay would skip `descend`
number, when, descend, calls = int(sys.argv[1]), int(sys.argv[2]), AdamW.descend, itertools.count()
AdamW.descend = lambda *args: (next(calls) == 4 * when + 1 and os.kill(os.getpid(), number), descend(*args))
sys.exit(cli.run(sys.argv[3:]))
"""


def contents(sweep):
    """All that training decides, with the steps as they lie in the event files."""
    runs = {}
    for path in sweep.glob("*/run.json"):
        record, folder = json.loads(path.read_text()), path.parent
        events = [
            e for file in sorted(folder.glob("*.training")) for e in LegacyEventFileLoader(str(file)).Load()
        ]
        weights = torch.load(folder / "best.ckpt", weights_only=True)["state_dict"]
        runs[record["identity"]] = (
            [record[key] for key in ("status", "epochs", "best_epoch", "metrics")],
            (folder / "curves.json").read_text(),
            {name: tensor.tolist() for name, tensor in weights.items()},
            [(e.step, v.tag, v.simple_value) for e in events for v in e.summary.value],
        )
    assert not (sweep / ".stacks").exists()
    return runs


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    results = chainrule.train(*SWEEP, f"output_dir='{folder}'", "name=sweep")
    assert results.epochs.min() < 8  # or no run would leave its stack
    return contents(folder / "sweep")


def line(sweep, *overrides):
    return ["train", "-m", *SWEEP, f"output_dir='{sweep.parent}'", "name=sweep", *overrides]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("SIGINT", 10),
        ("SIGTERM", 235),
        ("SIGUSR1", 760),
        ("SIGUSR2", 1599),
        ("SIGHUP", 500),
        ("SIGKILL", 1300),
    ],
)
def test_a_signal_loses_nothing(name, step, train, sweep, undisturbed, capsys):
    number = int(getattr(signal, name))
    timer = ["trainer.checkpoint_seconds=0"] if name == "SIGKILL" else []
    script = [sys.executable, "-c", SIGNALLED, str(number), str(step), *line(sweep, *timer)]
    stopped = subprocess.run(script, capture_output=True, text=True)
    if name == "SIGKILL":
        assert stopped.returncode == -number
    else:
        assert stopped.returncode == 128 + number
        assert stopped.stderr == "chainrule: Interrupted. Run the same command again to carry on.\n"
        assert "interrupted" in (sweep / "results.csv").read_text()
    train(*SWEEP)
    assert "resuming 1" in capsys.readouterr().out
    assert contents(sweep) == undisturbed


def interrupt_in_epoch(epoch, monkeypatch, train, *overrides):
    run = Runner.run

    def signalling(self, number, *span):
        if number == epoch:
            os.kill(os.getpid(), signal.SIGTERM)
        run(self, number, *span)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Runner, "run", signalling)
        train(*SWEEP, *overrides)


def test_under_nohup_a_closed_terminal_stops_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with interrupts.deferred():
            signal.raise_signal(signal.SIGHUP)
            assert not interrupts.received
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_second_ctrl_c_ends_the_command_as_an_interruption(sweep, monkeypatch, capsys):
    monkeypatch.setattr(Runner, "run", lambda *args: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert cli.run(line(sweep)) == 130
    assert "Interrupted" in capsys.readouterr().err


def test_death_between_two_runs_of_one_stack(train, sweep, undisturbed, monkeypatch):
    write = Run.write

    def dying(self):
        write(self)
        if self.done:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Run, "write", dying)
        train(*SWEEP)
    (finished,) = sweep.glob("*/best.ckpt")
    written = finished.stat().st_mtime_ns
    train(*SWEEP)
    assert contents(sweep) == undisturbed
    assert finished.stat().st_mtime_ns == written


def test_death_while_the_stacks_are_written_down(train, sweep, monkeypatch):
    grid, write, sizes = (
        [*SWEEP, "seed=range(10)", "optim.lr=0.01", "trainer.patience=null"],
        plan.write_json,
        [],
    )

    def dying(path, version, content):
        write(path, version, content)
        sizes.append(len(content["members"]))
        if len(sizes) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(plan, "write_json", dying)
    with pytest.raises(KeyboardInterrupt):
        train(*grid, "trainer.max_epochs=1")
    train(*grid, "trainer.max_epochs=1")
    assert sizes[1:] == [4, 4, 2]


def test_a_signal_while_testing_keeps_the_stack(train, sweep, monkeypatch):
    test_step = StackModule.test_step
    monkeypatch.setattr(
        StackModule, "test_step", lambda *args: (signal.raise_signal(15), test_step(*args))[1]
    )
    monkeypatch.setattr(
        StackData, "loader", lambda *args, real=StackData.loader: Loader(real(*args).batches * 2)
    )
    with pytest.raises(KeyboardInterrupt):
        train(*SWEEP)
    assert len(list(sweep.glob("*/best.ckpt"))) == 4


def test_an_interrupted_rerun_carries_on(train, sweep, undisturbed, monkeypatch, capsys):
    train(*SWEEP)
    interrupt_in_epoch(2, monkeypatch, train, "rerun=true")
    assert (sweep / "results.csv").read_text().count("finished") == 4  # of the stack that has not started
    interrupt_in_epoch(1, monkeypatch, train, "rerun=true")
    capsys.readouterr()
    train(*SWEEP, "rerun=true")
    assert "Training 4 runs" in capsys.readouterr().out
    assert contents(sweep) == undisturbed


def test_a_narrower_grid_takes_its_runs_out_of_a_saved_stack(train, sweep, undisturbed, monkeypatch):
    interrupt_in_epoch(6, monkeypatch, train)
    epochs, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, epoch, *span: (epochs.append(epoch), run(self, epoch, *span))
    )
    train(*SWEEP, "seed=0", "optim.lr=0.002", "trainer.patience=null")
    assert epochs == [7, 8, 9]
    assert len(list(sweep.glob("*/best.ckpt"))) == 1
    train(*SWEEP)
    for identity, (record, *_) in contents(sweep).items():
        assert record[3] == pytest.approx(undisturbed[identity][0][3], abs=1e-4)


def test_damaged_state_is_named_and_trained_again(train, sweep, undisturbed, monkeypatch, caplog):
    interrupt_in_epoch(3, monkeypatch, train)
    (state,) = sweep.glob(".stacks/*.ckpt")
    content = bytearray(state.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 200] = b"\xff" * 200
    state.write_bytes(content)
    train(*SWEEP)
    assert f"{state} is damaged" in caplog.text
    assert contents(sweep) == undisturbed


def test_a_full_disk_gets_a_plain_message(command, train, sweep, undisturbed):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, 15_000))

    # Or matplotlib would complain too, that it cannot save its list of fonts.
    subprocess.run([sys.executable, "-c", "import matplotlib.font_manager"], check=True)
    full = command(*line(sweep), preexec_fn=little_room)
    assert full.returncode == 1
    assert full.stderr.endswith("make room on the disk, and run the same command again.\n")
    assert len(full.stderr.splitlines()) == 1
    train(*SWEEP)
    assert contents(sweep) == undisturbed


def test_two_commands_share_a_folder(sweep, undisturbed):
    both = [subprocess.Popen([sys.executable, "-m", "chainrule", *line(sweep)]) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert contents(sweep) == undisturbed
    assert len((sweep / "results.csv").read_text().splitlines()) == 9
