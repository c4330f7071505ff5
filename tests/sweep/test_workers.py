import os
import subprocess
import sys

import psutil
import pytest

from chainrule import UserError
from chainrule.runs.run import read_records

CPU = "trainer.accelerator=cpu"


def test_two_workers_give_one_process_s_results_and_one_ranking(small, capfd):
    small.disturb("out of memory")  # so that the same workers serve a second round, of the two halves
    small.assert_undisturbed(small.train(CPU, "trainer.devices=2"))

    pids = {pid for seed in range(4) for pid, _ in small.epochs(seed)}
    assert len(pids) == 2 and os.getpid() not in pids
    output = capfd.readouterr()
    assert output.out.count("ranked by") == 1 and not output.err


def test_cluster_local_trains_in_a_worker_even_on_one_device(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "submitit", None)
    small.assert_undisturbed(small.train(CPU, "cluster=local"))
    assert os.getpid() not in {pid for pid, _ in small.epochs(0)}


def test_a_killed_worker_costs_no_finished_run(small, sweep):
    small.disturb("SIGKILL")
    with pytest.raises(UserError, match="A worker was killed by signal 9"):
        small.train(CPU, "trainer.devices=2", "trainer.max_stack=1")
    assert not small.processes()
    assert {record.value("seed") for record in read_records(sweep)[0] if record.done} == {0, 1, 3}

    small.assert_undisturbed(small.train(CPU, "trainer.devices=2", "trainer.max_stack=1"))
    assert [len(small.epochs(seed)) for seed in (0, 1, 3)] == [4, 4, 4]


def test_ctrl_c_has_the_workers_save(small, command):
    small.disturb("Ctrl-C")
    stopped = command("train", "-m", *small.keys, CPU, "trainer.devices=2", start_new_session=True)
    assert stopped.returncode == 130
    assert stopped.stderr == "chainrule: Interrupted. Run the same command again to carry on.\n"
    assert not small.processes()

    small.assert_undisturbed(small.train(CPU))
    assert [epoch for _, epoch in small.epochs(2)] == [0, 1, 2, 3]


def test_workers_serve_a_script_with_no_main_guard_and_die_with_it(small):
    small.disturb("kill the command")
    script = small.folder / "script.py"
    script.write_text(f"import chainrule\nchainrule.train(*{(*small.keys, CPU, 'trainer.devices=2')})")
    assert subprocess.run([sys.executable, script], stdout=subprocess.DEVNULL, timeout=300).returncode == -9
    psutil.wait_procs(small.processes(), timeout=10)
    assert not small.processes()


def test_hydra_s_own_launcher_trains_the_runs_one_by_one(small, capsys):
    small.assert_undisturbed(small.train("hydra/launcher=basic"))
    assert len((small.folder / "epochs").read_text().splitlines()) == 4 * 4
    capsys.readouterr()

    small.train("hydra/launcher=basic")
    assert capsys.readouterr().out.count("Skipping 4 runs") == 1


def test_hydra_s_own_launcher_trains_nothing_before_a_bad_job(train, sweep):
    with pytest.raises(UserError, match="val/r2 is no metric"):
        train("hydra/launcher=basic", "trainer.monitor=val/loss,val/r2")
    assert not sweep.exists()


def test_more_processes_than_memory_holds_are_refused(train):
    with pytest.raises(UserError, match="starts a process each"):
        train(CPU, "trainer.devices=1000000")
