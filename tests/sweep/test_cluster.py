import os
import shutil
import sys

import pytest

from chainrule import UserError
from chainrule.runs.run import read_records
from chainrule.training.hardware import find_hardware

pytest.importorskip("submitit")

LOCAL = ("cluster=local", "trainer.accelerator=cpu")


def test_a_pre_empted_task_is_requeued_and_resumes(small, capfd):
    small.disturb("SIGUSR2")
    small.assert_undisturbed(small.train(*LOCAL, "trainer.devices=2"))

    pids, epochs = zip(*small.epochs(2), strict=True)
    assert epochs == (0, 1, 2, 3)
    assert len(set(pids)) == 2 and os.getpid() not in pids
    output = capfd.readouterr()
    assert output.out.count("ranked by") == 1 and not output.err


def test_the_halves_of_a_stack_that_ran_out_of_memory_are_submitted(small):
    small.disturb("out of memory")
    results = small.train(*LOCAL, "trainer.devices=2")
    small.assert_undisturbed(results)
    assert small.epochs(2)[-1][0] != small.epochs(3)[-1][0]


def test_a_dead_task_is_reported_once_the_others_have_finished(small, sweep):
    small.disturb("SIGKILL")
    with pytest.raises(UserError, match=r"Task \d+ did not finish.*log\.out"):
        small.train(*LOCAL, "trainer.devices=2")
    assert {record.value("seed") for record in read_records(sweep)[0] if record.done} == {0, 1}
    small.assert_undisturbed(small.train())


def test_ctrl_c_leaves_no_task_behind(small, command):
    small.disturb("Ctrl-C")
    stopped = command("train", "-m", *small.keys, *LOCAL, start_new_session=True)
    assert stopped.returncode == 130
    assert stopped.stderr == "chainrule: Interrupted. Run the same command again to carry on.\n"
    assert not small.processes()

    small.assert_undisturbed(small.train())
    assert [epoch for _, epoch in small.epochs(2)] == [0, 1, 2, 3]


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
        (["cluster=local", "name=100%j"], "no %"),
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
        train("cluster=local")
