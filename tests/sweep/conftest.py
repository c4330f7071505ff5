import os
import sys
from pathlib import Path

import psutil
import pytest

import chainrule


class SmallSweep:
    """Four runs in float64 with dropout on, which a `Mishap` can be made to disturb."""

    KEYS = (
        *("seed=range(4)", "model.dropout=0.2", "trainer.precision=64", "trainer.max_epochs=4"),
        *("data.train_size=200", "logging.figures=false", "logging.monte_carlo=none"),
    )

    def __init__(self, folder, expected):
        self.folder, self.expected = folder, expected
        self.keys = (
            *self.KEYS,
            f"+callbacks.mishap={{_target_:mishaps.Mishap,folder:'{folder}',seed:2}}",
            "name=sweep",
        )

    def train(self, *keys):
        return chainrule.train(*self.keys, *keys)

    def disturb(self, what):
        (self.folder / "mishap").write_text(what)

    def epochs(self, seed):
        """The process and number of each epoch that was begun for a seed."""
        lines = [list(map(int, line.split())) for line in (self.folder / "epochs").read_text().splitlines()]
        return [(pid, epoch) for pid, epoch, *seeds in lines if seed in seeds]

    def assert_undisturbed(self, results):
        assert list(results["val/loss"]) == pytest.approx(self.expected, rel=0, abs=1e-8)
        assert not self.processes()

    def processes(self):
        """All others that were started in the sweep's working directory."""
        found = psutil.process_iter(["cwd"])
        return [each for each in found if each.info["cwd"] == str(self.folder) and each != psutil.Process()]


@pytest.fixture(scope="session")
def losses_of_one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    return list(chainrule.train(*SmallSweep.KEYS, f"output_dir='{folder}'")["val/loss"])


@pytest.fixture
def small(tmp_path, monkeypatch, losses_of_one_process):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    return SmallSweep(tmp_path, losses_of_one_process)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """The folder that holds the stand-ins' commands, their queue and the last script that was submitted."""
    pytest.importorskip("submitit")
    folder = tmp_path / "slurm"
    folder.mkdir()
    program = Path(__file__).with_name("fake_slurm.py").read_text()
    for name in ("sbatch", "srun", "squeue", "scancel", "scontrol"):
        (folder / name).write_text(f"#!{sys.executable} -I\n{program}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("chainrule.sweep.slurm.POLL_SECONDS", 0.2)
    monkeypatch.setattr("chainrule.sweep.slurm.FILE_LAG_SECONDS", 0)
    return folder
