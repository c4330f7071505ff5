"""Which runs share a stack, and whether its step is compiled."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from chainrule.config.schema import Config
from chainrule.data import Dataset
from chainrule.engine.compiler import compiler_available, compiles_safely
from chainrule.runs.run import Run
from chainrule.training.hardware import Hardware
from chainrule.training.preflight import Shape, check_shape
from chainrule.training.stacking import compiling_pays, divide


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
                planned.append((stack, pays and compiler_available(self.hardware.devices[0])))
        return planned

    def compiles(self, runs: Sequence[Run], pays: bool) -> bool:
        """Whether a stack's step is compiled. One that resumes passes what `stacks` said when it began."""
        config, hardware = runs[0].config, self.hardware
        wanted = pays if config.trainer.compile == "auto" else config.trainer.compile
        return wanted and compiles_safely(config, hardware.devices[0]) and not hardware.splits_batches


def _alike(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.config.stack_key()].append(run)
    return groups
