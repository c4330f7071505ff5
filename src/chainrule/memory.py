"""What memory and cores this process may use, and refusing work that cannot fit before it starts."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from chainrule.errors import UserError

_EXHAUSTED = re.compile(
    r"out ?of ?memory|ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory", re.IGNORECASE
)


CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _cgroup_values(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each of our control groups and their parents that sets a limit."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            for path in [Path(group), *Path(group).parents]:  # a container sees its own group as the root
                folder = CGROUPS / (controllers and controller) / str(path).lstrip("/")
                with suppress(OSError, ValueError):  # no limit is "max"
                    yield [int(word) for file in files for word in (folder / file).read_text().split()]


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


@cache
def host_memory() -> int:
    """Bytes: the least of the machine's, the container's and the Slurm job's."""
    job = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    limits = [psutil.virtual_memory().total, job * 2**20]
    for file in ("memory.max", "memory.limit_in_bytes"):
        limits += [value for values in _cgroup_values("memory", file) for value in values]
    return min(limit for limit in limits if limit > 0)


def core_limit() -> int | None:
    """Of the container or the Slurm job, where that is fewer cores than this process may be scheduled on."""
    quotas = [
        *_cgroup_values("cpu", "cpu.max"),
        *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [math.ceil(quota / period) for quota, period in quotas] + [_slurm("CPUS_PER_TASK")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min((limit for limit in limits if 0 < limit < cores), default=None)


def out_of_memory(error: BaseException | None) -> bool:
    """Torch's allocators, cuBLAS, cuDNN and the compiler each say so in their own way."""
    while error is not None:
        if isinstance(error, MemoryError) or _EXHAUSTED.search(f"{type(error).__name__} {error}"):
            return True
        error = error.__cause__ or error.__context__
    return False


def require_memory(needed: float, what: str, way_out: str, limit: int | None = None) -> None:
    """Refuse `what` if it needs more bytes than `limit`, which defaults to the host's memory."""
    limit = host_memory() if limit is None else limit
    if needed > limit:
        raise UserError(
            f"{what} would need {needed / 1e9:,.1f} GB of memory, "
            f"and there is {limit / 1e9:,.1f} GB. {way_out}"
        )
