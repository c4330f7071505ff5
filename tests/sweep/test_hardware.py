"""Limits that a container or a job sets, and cards, of which there are only stand-ins here."""

import os
from types import SimpleNamespace

import pytest
import torch

from chainrule import UserError, memory
from chainrule.training.hardware import find_hardware

GB = 2**30


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        memory.host_memory.cache_clear()

    yield write
    memory.host_memory.cache_clear()


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/", "memory.max": GB, "cpu.max": "250000 100000"},
        {"own": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": GB, "job/cpu.max": "3 1"},
        {
            "own": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
            "memory/memory.limit_in_bytes": GB,
            "cpu/docker/cpu.cfs_quota_us": -1,
            "cpu/docker/cpu.cfs_period_us": 100000,
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
)
def test_a_container_s_limits_hold(container, files, compose, monkeypatch):
    container(files)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    hardware = find_hardware(compose("trainer.accelerator=cpu"))
    assert (hardware.memory, hardware.threads) == (GB, 3)


def test_a_job_s_limits_hold(container, monkeypatch):
    container({"own": "0::/", "memory.max": "max", "cpu.max": "max 100000"})
    assert memory.core_limit() is None
    for name, value in {"MEM_PER_CPU": 256, "CPUS_ON_NODE": 4, "CPUS_PER_TASK": 4}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (memory.host_memory(), memory.core_limit()) == (GB, 4)


@pytest.fixture
def cards(monkeypatch):
    """Takes each card's compute capability. Returns the list of the cards on which a context is opened."""

    def install(*capabilities):
        opened = []
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "compute_100"],
            "get_device_capability": lambda card: capabilities[card],
            "get_device_name": lambda card: f"card of {capabilities[card]}",
            "get_device_properties": lambda device: SimpleNamespace(total_memory=16 * GB),
            "device_memory_used": lambda device: 4 * GB,
            "memory_reserved": lambda device: 0,
            "memory_allocated": lambda device: 0,
            "mem_get_info": lambda device: (opened.append(device.index), (12 * GB, 16 * GB))[1],
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        return opened

    return install


def test_no_context_is_opened_on_a_worker_s_card(cards, compose):
    opened = cards((8, 6), (12, 0))
    for keys in (["trainer.devices=2"], ["trainer.devices=2", "trainer.strategy=ddp"], ["cluster=local"]):
        assert 11 * GB < find_hardware(compose(*keys)).memory < 12 * GB
    assert not opened
    assert find_hardware(compose()).memory == 12 * GB and opened == [0]


def test_a_card_without_kernels_is_passed_over_with_a_word(cards, compose, caplog):
    cards((7, 0))
    assert find_hardware(compose()).kind == "cpu"
    assert "no kernels for the card of (7, 0), so training uses the CPU" in caplog.text
    with pytest.raises(UserError, match="has no kernels"):
        find_hardware(compose("trainer.accelerator=gpu"))

    cards((6, 1), (9, 0))
    assert [device.index for device in find_hardware(compose("trainer.devices=auto")).devices] == [1]
    with pytest.raises(UserError, match="has no kernels"):
        find_hardware(compose("trainer.devices=[0,1]"))
