"""Which runs share a stack, and whether its step is compiled. Both follow from shapes, not timings."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from chainrule.config.schema import Config
from chainrule.data import Dataset
from chainrule.engine.backends.compiler import compiler_available, compiles_safely
from chainrule.memory import host_memory
from chainrule.report.order import check_objective
from chainrule.runs.run import Run
from chainrule.training.hardware import Hardware
from chainrule.training.preflight import Shape, check_shape

# A CPU is fastest while a stack's weights and optimizer state stay in its last-level cache.
CPU_STATE_BYTES = 16 * 2**20
CPU_WORKING_BYTES = 256 * 2**20
MOST_RUNS = {"cpu": 256, "cuda": 4096}
MEMORY_SHARE = 0.6  # the rest is for a graph's own pool, evaluation and fragmentation
SHUFFLE_BYTES_PER_ROW = 32

# What compiling saves in a step: the calls for each layer, and the extra passes over each activation and,
# under AdamW, each value of the state.
SECONDS_SAVED_PER_LAYER = {"cpu": 40e-6, "cuda": 15e-6}
SECONDS_SAVED_PER_VALUE = {"cpu": 0.25e-9, "cuda": 0.01e-9}
# The least saving that is worth it: on a CPU, a quarter of what any command takes to start and end; on a GPU,
# what importing the compiler and loading a step take.
LEAST_SECONDS_SAVED = {"cpu": 0.5, "cuda": 3.0}
FIRST_COMPILE_SECONDS = 10.0


def _most_runs(config: Config, shape: Shape, kind: str) -> int:
    cost = shape.cost
    state_bytes = max(1, cost.state * cost.value_bytes)
    limits = [
        int(MEMORY_SHARE * shape.room) // (cost.peak_bytes + SHUFFLE_BYTES_PER_ROW * shape.rows),
        int(MEMORY_SHARE * host_memory()) // (3 * state_bytes),  # where a stack is built and saved
        2**31 // (cost.inputs + cost.activations),  # some kernels index in 32 bits
    ]
    if config.trainer.max_stack != "auto":
        limits.append(config.trainer.max_stack)
    else:
        limits.append(MOST_RUNS[kind])
        if kind == "cpu":
            limits += [CPU_STATE_BYTES // state_bytes, CPU_WORKING_BYTES // max(1, cost.working_bytes)]
    return max(1, min(limits))


def divide(runs: Sequence[Run], shape: Shape, kind: str, at_least: int) -> list[list[Run]]:
    """Even stacks, which share one compiled step. Runs of one seed stand together, to share batches."""
    most = min(_most_runs(runs[0].config, shape, kind), math.ceil(len(runs) / at_least))
    per_seed = math.gcd(*Counter(run.config.seed for run in runs).values())
    unit = per_seed if most >= per_seed else 1
    stacks = math.ceil(len(runs) / (most - most % unit))
    size = unit * math.ceil(len(runs) / stacks / unit)
    ordered = sorted(runs, key=lambda run: run.config.seed)
    return [ordered[first : first + size] for first in range(0, len(ordered), size)]


def compiling_pays(config: Config, shape: Shape, kind: str, runs: int, stacks: int, shapes: int) -> bool:
    """For `stacks` stacks of `runs` runs each. The more `shapes` a sweep has, the more first compiles it
    would wait for, so the nearer each must come to paying for its own."""
    trainer, cost = config.trainer, shape.cost
    if cost.convolves and kind == "cpu":  # the compiler's channels-last pooling is slower than torch's own
        return False
    epochs = min(trainer.max_epochs, 3 * trainer.patience) if trainer.patience else trainer.max_epochs
    values = runs * (cost.activations + (cost.state if config.optim.name == "adamw" else 0))
    per_step = cost.layers * SECONDS_SAVED_PER_LAYER[kind] + values * SECONDS_SAVED_PER_VALUE[kind]
    saved = stacks * epochs * (shape.rows // min(shape.rows, config.data.batch_size)) * per_step
    return saved > min(shapes * LEAST_SECONDS_SAVED[kind], FIRST_COMPILE_SECONDS)


class Planner:
    """Building one checks each run against its data and the machine, and sets its task, loss and params."""

    def __init__(
        self, runs: Sequence[Run], dataset_of: Callable[[Config], Dataset], hardware: Hardware
    ) -> None:
        self.hardware = hardware
        self._shapes: dict[str, Shape] = {}
        for key, group in _alike(runs).items():
            configs = [run.config for run in group]
            shape = self._shapes[key] = check_shape(configs, dataset_of(configs[0]), hardware)
            for run in group:
                run.task, run.loss, run.params = shape.problem.task, shape.loss, shape.cost.parameters
        check_objective(runs, [shape.problem for shape in self._shapes.values()])

    def stacks(self, runs: Sequence[Run]) -> list[tuple[list[Run], bool]]:
        """For any of the checked runs: each stack's runs, and whether compiling it would pay."""
        groups, kind, planned = _alike(runs), self.hardware.kind, []
        for key, group in groups.items():
            shape = self._shapes[key]
            stacks = divide(group, shape, kind, at_least=math.ceil(self.hardware.lanes / len(groups)))
            sizes = Counter(map(len, stacks))
            for stack in stacks:
                pays = compiling_pays(
                    stack[0].config, shape, kind, len(stack), sizes[len(stack)], len(groups)
                )
                planned.append((stack, pays))
        return planned

    def compiles(self, runs: Sequence[Run], pays: bool) -> bool:
        """Whether a stack's step is compiled. One that resumes passes what `stacks` said when it began."""
        config, hardware = runs[0].config, self.hardware
        wanted = pays if config.trainer.compile == "auto" else config.trainer.compile
        stack, device = self._shapes[config.stack_key()].outline, hardware.devices[0]
        return (
            wanted
            and compiles_safely(stack, device)
            and compiler_available(device)
            and not hardware.splits_batches
        )


def _alike(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.config.stack_key()].append(run)
    return groups
