"""The Slurm queue, against the stand-ins in fake_slurm.py."""

import os
import shutil
import sys

import pytest

from chainrule import UserError
from chainrule.runs.run import read_records
from chainrule.training.hardware import find_hardware

pytest.importorskip("submitit")

SLURM = ("cluster=slurm", "cluster.gpus=0", "cluster.cpus=1", "cluster.tasks=2")


def test_a_pre_empted_task_is_requeued_and_resumes(small, slurm, capfd):
    small.disturb("SIGUSR2")
    small.assert_undisturbed(small.train(*SLURM))

    pids, epochs = zip(*small.epochs(2), strict=True)
    assert epochs == (0, 1, 2, 3)
    assert len(set(pids)) == 2 and os.getpid() not in pids
    output = capfd.readouterr()
    assert output.out.count("ranked by") == 1 and not output.err


def test_the_halves_of_a_stack_that_ran_out_of_memory_are_submitted(small, slurm):
    small.disturb("out of memory")
    small.assert_undisturbed(small.train(*SLURM, "cluster.tasks=1"))
    assert small.epochs(1)[-1][0] != small.epochs(2)[-1][0]


def test_a_dead_task_is_reported_once_the_others_have_finished(small, slurm, sweep):
    small.disturb("SIGKILL")
    with pytest.raises(UserError, match=r"Task \d+_1 did not finish.*log\.out"):
        small.train(*SLURM)
    assert {record.value("seed") for record in read_records(sweep)[0] if record.done} == {0, 1}
    small.assert_undisturbed(small.train())


def test_ctrl_c_leaves_no_task_behind(small, slurm, command):
    small.disturb("Ctrl-C")
    stopped = command("train", "-m", *small.keys, *SLURM, "cluster.tasks=1", start_new_session=True)
    assert stopped.returncode == 130
    assert stopped.stderr == "chainrule: Interrupted. Run the same command again to carry on.\n"
    assert not small.processes()

    small.assert_undisturbed(small.train())
    assert [epoch for _, epoch in small.epochs(2)] == [0, 1, 2, 3]


def test_the_keys_reach_sbatch_and_its_refusal_is_explained(train, slurm):
    keys = (
        "cluster.partition=closed",
        "cluster.mem_gb=1.5",
        "+cluster.options.constraint=a100",
        "seed=0,1,2",
    )
    with pytest.raises(
        UserError, match=r"Slurm refused the job: invalid partition\s+Check cluster.partition"
    ):
        train(*SLURM, *keys, "trainer.max_stack=1")
    options = {"partition=closed", "mem=1536M", "constraint=a100", "array=0-2%2", "time=60", "requeue"}
    assert {f"#SBATCH --{option}" for option in options} <= set((slurm / "script").read_text().splitlines())


def test_no_variable_overrules_a_key(train, slurm, monkeypatch):
    kept = {"SLURM_CONF", "SBATCH_ACCOUNT"}
    dropped = {
        "SBATCH_PARTITION",
        "SBATCH_TIMELIMIT",
        "SLURM_MEM_PER_CPU",
        "SLURM_NTASKS",
        "SRUN_CPUS_PER_TASK",
    }
    for name in kept | dropped:
        monkeypatch.setenv(name, "100000")
    with pytest.raises(UserError, match="Slurm refused"):
        train(*SLURM, "cluster.partition=closed")
    assert set((slurm / "variables").read_text().split()) & (kept | dropped) == kept
    assert kept | dropped <= os.environ.keys()


def test_a_path_that_slurm_would_read_as_a_pattern_is_refused(train, slurm):
    with pytest.raises(UserError, match="no %"):
        train(*SLURM, "name=100%j")
    assert not (slurm / "script").exists()


def test_slurm_s_stacks_are_planned_from_the_config_and_not_from_this_machine(compose, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda command: command)
    keys = ("cluster.gpus=4", "cluster.gpu_mem_gb=40", "cluster.cpus=8", "cluster.tasks=3")
    hardware = find_hardware(compose("cluster=slurm", "trainer.strategy=ddp", *keys))
    assert (hardware.kind, hardware.memory, hardware.lanes) == ("cuda", 40 * 2**30, 3)
    task = hardware.lane(2)
    assert (len(task.devices), task.splits_batches, task.threads) == (4, True, 2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["cluster=slurm", "optim.lr=0.1,-1"], "optim.lr=-1 is refused"),
        (["cluster=slurm"], "needs sbatch"),
        (["cluster=slurm", "cluster.timeout_min=0"], "cluster.timeout_min=0 is refused"),
        (["cluster=slurm", "cluster.gpus=2"], "1 of its 2 devices idle"),
        (["cluster=slurm", "trainer.devices=2"], "set cluster.gpus"),
        (["cluster=slurm", "cluster.partition='a\ntouch b'"], "control characters"),
        (["cluster=slurm", "+cluster.options.comment='a\ntouch b'"], "control characters"),
        (["cluster=slurm", "+cluster.options.array=1"], "follows from the other cluster keys"),
        (["cluster.partition=gpu"], "belongs to cluster=slurm"),
    ],
)
def test_mistakes_are_refused_before_anything_is_queued(train, sweep, monkeypatch, keys, message):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=message):
        train(*keys)
    assert not list(sweep.parent.glob("*/.cluster"))


def test_a_missing_extra_is_named(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(UserError, match=r"pip install '.*\[slurm\]'"):
        train("cluster=slurm")
