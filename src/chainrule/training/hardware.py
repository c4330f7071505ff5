"""The devices that a config asks for: this machine's, or those that Slurm will give each task."""

import shutil
from dataclasses import dataclass, replace

import torch

from chainrule.config.cluster import Slurm
from chainrule.config.schema import Config, Trainer
from chainrule.errors import UserError, import_extra
from chainrule.memory import host_memory

CPU = torch.device("cpu")
PROCESS_BYTES = 400 * 2**20  # what importing torch and Lightning takes


@dataclass(frozen=True)
class Hardware:
    devices: list[torch.device]  # one for each process
    splits_batches: bool  # whether they train each stack together, or each its own
    memory: int  # bytes, for each of them
    threads: int  # for each of them

    @property
    def kind(self) -> str:
        return self.devices[0].type

    @property
    def lanes(self) -> int:
        """How many stacks train at a time."""
        return 1 if self.splits_batches else len(self.devices)

    def lane(self, number: int) -> "Hardware":
        """The part that trains one stack."""
        return self if self.splits_batches else replace(self, devices=[self.devices[number]])


@dataclass(frozen=True)
class Allocation(Hardware):
    """What each of several tasks is given."""

    tasks: int

    @property
    def lanes(self) -> int:
        return self.tasks

    def lane(self, number: int) -> Hardware:
        return Hardware(self.devices, self.splits_batches, self.memory, self.threads)


def find_hardware(config: Config) -> Hardware:
    if isinstance(config.cluster, Slurm):
        import_extra("submitit", "slurm")
        return _allocation(config.cluster, config.trainer)
    return _this_machine(config.trainer)


def _this_machine(trainer: Trainer) -> Hardware:
    """CUDA's numbers count within CUDA_VISIBLE_DEVICES."""
    asked = trainer.devices
    usable = trainer.accelerator != "cpu" and torch.cuda.is_available()  # a card may count, and yet not work
    cards = torch.cuda.device_count() if usable else 0
    if cards:
        numbers = asked if isinstance(asked, list) else range(cards if asked in ("auto", -1) else int(asked))
        if max(numbers) >= cards:
            raise UserError(f"trainer.devices={asked} asks for more than the {cards} visible GPU(s).")
        devices = [torch.device("cuda", number) for number in dict.fromkeys(numbers)]
        memory = min(_usable_memory(device) for device in devices)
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
    threads = max(1, torch.get_num_threads() // len(devices))
    return Hardware(devices, trainer.strategy == "ddp" and len(devices) > 1, memory, threads)


def _usable_memory(device: torch.device) -> int:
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
    memory = int(2**30 * (cluster.gpu_mem_gb if gpus else cluster.mem_gb / count))
    return Allocation(devices, count > 1, memory, max(1, cluster.cpus // count), cluster.tasks)
