"""The devices that a config asks for: this machine's, or those that Slurm will give each task."""

import logging
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

import torch

from chainrule.config.cluster import Slurm
from chainrule.config.schema import Config, Trainer
from chainrule.errors import UserError, import_extra
from chainrule.memory import core_limit, host_memory
from chainrule.process import is_the_command

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
PROCESS_BYTES = 400 * 2**20  # what importing torch and Lightning takes
CONTEXT_BYTES = 500 * 2**20  # of a card's memory


@dataclass(frozen=True)
class Hardware:
    devices: list[torch.device]  # one for each process
    splits_batches: bool  # whether they train each stack together, or each its own
    memory: int  # bytes, for each of them
    threads: int  # for each of them
    host_memory: int  # bytes of main memory, for each of them

    @property
    def kind(self) -> str:
        return self.devices[0].type

    @property
    def lanes(self) -> int:
        """How many stacks train at a time."""
        return 1 if self.splits_batches else len(self.devices)

    def may_fork(self, config: Config) -> bool:
        """A caller's process is not ours to copy, CUDA does not survive that, and only Linux promises to."""
        is_one_cpu = config.cluster.name == "none" and self.devices == [CPU] and not torch.cuda.is_available()
        return is_one_cpu and is_the_command() and sys.platform == "linux"

    def lane(self, number: int) -> "Hardware":
        """The part that trains one stack."""
        return self if self.splits_batches else replace(self, devices=[self.devices[number]])

    @contextmanager
    def using_threads(self, shares: int = 1) -> Iterator[None]:
        """In this process, which takes the threads of so many devices."""
        before = torch.get_num_threads()
        if limited := self.threads * shares < before - before % shares:
            torch.set_num_threads(self.threads * shares)
        try:
            yield
        finally:
            if limited:
                torch.set_num_threads(before)


@dataclass(frozen=True)
class Allocation(Hardware):
    """What each of several tasks is given."""

    tasks: int

    @property
    def lanes(self) -> int:
        return self.tasks

    def lane(self, number: int) -> Hardware:
        return Hardware(self.devices, self.splits_batches, self.memory, self.threads, self.host_memory)


def find_hardware(config: Config) -> Hardware:
    if isinstance(config.cluster, Slurm):
        import_extra("submitit", "slurm")
        return _allocation(config.cluster, config.trainer)
    return _this_machine(config.trainer, in_workers=config.cluster.name == "local")


def _has_kernels(card: int) -> bool:
    """A binary serves the later cards of its own generation, and PTX all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    own = torch.cuda.get_device_capability(card)
    return not built or any(
        (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0])
        for kind, major, minor in built
    )


@cache
def _warn_once(line: str) -> None:
    log.warning(line)


def _cards(trainer: Trainer) -> list[int]:
    """Those to train on, counted within CUDA_VISIBLE_DEVICES. Nothing here opens a context on one."""
    asked = trainer.devices
    if trainer.accelerator == "cpu" or not torch.cuda.is_available():  # a card may count, and yet not work
        return []
    visible = range(torch.cuda.device_count())
    if isinstance(asked, list):
        count = max(asked) + 1
    else:
        count = len(visible) if asked in ("auto", -1) else int(asked)
    if count > len(visible):
        raise UserError(f"trainer.devices={asked} asks for more than the {len(visible)} visible GPU(s).")
    candidates = list(dict.fromkeys(asked)) if isinstance(asked, list) else list(visible)
    usable = [card for card in candidates if _has_kernels(card)]
    if len(usable) < min(count, len(candidates)):
        name = torch.cuda.get_device_name(next(card for card in candidates if card not in usable))
        cause = f"torch {torch.__version__} has no kernels for the {name}"
        if isinstance(asked, list) or (not usable and trainer.accelerator != "auto"):
            raise UserError(f"{cause}. Install a build of torch that has, or use trainer.accelerator=cpu.")
        _warn_once(f"{cause}, so training uses {'the other GPUs' if usable else 'the CPU'}.")
    return usable[:count]


def _this_machine(trainer: Trainer, in_workers: bool) -> Hardware:
    asked = trainer.devices
    if devices := [torch.device("cuda", card) for card in _cards(trainer)]:
        ours = len(devices) == 1 and not in_workers
        memory = min(map(_free_memory if ours else _memory_for_worker, devices))
    elif trainer.accelerator in ("gpu", "cuda") or isinstance(asked, list):
        raise UserError(
            "No CUDA device is visible. Use trainer.accelerator=cpu, with a count as trainer.devices."
        )
    else:
        count = 1 if asked in ("auto", -1) else int(asked)
        if count > (most := host_memory() // PROCESS_BYTES):
            raise UserError(
                f"trainer.devices={asked} starts a process each, and memory holds {most} of them."
            )
        devices, memory = [CPU] * count, host_memory() // count
    cores = torch.get_num_threads()
    threads = max(1, min(cores, core_limit() or cores) // len(devices))
    splits_batches = trainer.strategy == "ddp" and len(devices) > 1
    return Hardware(devices, splits_batches, memory, threads, host_memory() // len(devices))


def _memory_for_worker(device: torch.device) -> int:
    """To ask CUDA what is free would open a context, and a card in exclusive mode has room for only one."""
    total = torch.cuda.get_device_properties(device).total_memory
    with suppress(ImportError, RuntimeError):  # NVML answers without one, where it is installed
        total -= torch.cuda.device_memory_used(device)
    return total - CONTEXT_BYTES


def _free_memory(device: torch.device) -> int:
    """What is free, with what torch has cached from earlier stacks."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _allocation(cluster: Slurm, trainer: Trainer) -> Allocation:
    """From the config alone, since the login node's own devices say nothing of the cluster's."""
    gpus = 0 if trainer.accelerator == "cpu" else cluster.gpus
    asked = 1 if trainer.devices in ("auto", -1) else trainer.devices
    if not gpus and trainer.accelerator in ("gpu", "cuda"):
        raise UserError(f"trainer.accelerator={trainer.accelerator} needs a GPU. Set cluster.gpus=1.")
    if isinstance(asked, list | str) or (gpus and asked not in (1, gpus)):
        raise UserError(
            f"Slurm chooses a task's GPUs. In place of trainer.devices={asked}, set cluster.gpus."
        )
    count = gpus or asked
    if count > 1 and trainer.strategy != "ddp":
        raise UserError(
            f"A task trains one stack, which would leave {count - 1} of its {count} devices idle. "
            "Set cluster.tasks to train stacks side by side, or trainer.strategy=ddp to split batches."
        )
    if missing := [command for command in ("sbatch", "srun", "squeue") if not shutil.which(command)]:
        raise UserError(f"cluster=slurm needs {missing[0]}. Run this on a login node, or use cluster=local.")
    devices = [torch.device("cuda", number) for number in range(gpus)] or [CPU] * count
    host = int(2**30 * cluster.mem_gb / count)
    memory = int(2**30 * cluster.gpu_mem_gb) if gpus else host
    return Allocation(devices, count > 1, memory, max(1, cluster.cpus // count), host, cluster.tasks)
