"""Which runs share a stack, and whether its step is compiled. Both follow from shapes, not timings."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from chainrule.build import architecture
from chainrule.build.losses import loss_label
from chainrule.config.schema import Config
from chainrule.data import Dataset
from chainrule.engine.backends.compiler import compiler_available, compiles_safely
from chainrule.engine.cost import Cost
from chainrule.report.order import check_objective
from chainrule.runs.identity import one_for_each_dataset
from chainrule.runs.run import Run
from chainrule.training.estimates import SPEEDS, Padding, Work, in_lanes
from chainrule.training.hardware import PROCESS_BYTES, Hardware
from chainrule.training.preflight import Shape, check_settings, check_shape

# A CPU is fastest while a stack's weights and optimizer state stay in its last-level cache.
CPU_STATE_BYTES = 16 * 2**20
CPU_WORKING_BYTES = 256 * 2**20
MOST_RUNS = {"cpu": 256, "cuda": 4096}
MEMORY_SHARE = 0.6  # the rest is for a graph's own pool, evaluation and fragmentation
SHUFFLE_BYTES_PER_ROW = 32
FORK_SECONDS = 0.2
MOST_PADDING = 1.5  # a stack's values over its runs' own
FEW_VALUES = 2**19  # below this, padding takes less memory than another stack's Trainer


class Planner:
    """Building one checks each run against its data and the machine, and sets its task, loss and params."""

    def __init__(
        self, runs: Sequence[Run], dataset_of: Callable[[Config], Dataset], hardware: Hardware
    ) -> None:
        self.hardware, self.speeds = hardware, SPEEDS[hardware.kind]
        self._keys = {run.identity: run.config.stack_key() for run in runs}
        self._shapes: dict[str, Shape] = {}  # by identity
        known: dict[object, Shape] = {}
        for run in runs:
            config, key = run.config, self._keys[run.identity]
            data = config.data.model_dump_json()
            dataset = dataset_of(config) if (key, data) not in known else None
            problem = dataset.problem if dataset else known[key, data].problem
            if (own := (key, data, architecture(config, problem), repr(config.augment))) not in known:
                known[own] = known[key, data] = check_shape(config, dataset or dataset_of(config), hardware)
            shape = self._shapes[run.identity] = known[own]
            check_settings(config, shape)
            run.task, run.loss, run.params = problem.task, loss_label(config, problem), shape.cost.parameters
        check_objective(runs, [shape.problem for shape in known.values()])

    @property
    def notes(self) -> list[str]:
        """Why some runs share no stack."""
        return list(dict.fromkeys(shape.obstacle for shape in self._shapes.values() if shape.obstacle))

    def stacks(self, runs: Sequence[Run]) -> list[tuple[list[Run], bool]]:
        """For any of the checked runs: each stack's runs, and whether compiling it would pay.

        A run with `epochs` has paused there, and joins others that have.
        """
        alike = defaultdict(list)
        for run in runs:
            shape = self._shapes[run.identity]
            alike[self._keys[run.identity], run.epochs, shape.unpadded].append(run)
        groups = [
            near for group in alike.values() for same in self._by_rows(group) for near in self._by_size(same)
        ]
        planned = []
        for group in groups:
            stacks = self._divide(group, at_least=math.ceil(self.hardware.lanes / len(groups)))
            # Stacks of one shape share a compiled step.
            layouts = [
                repr([architecture(run.config, self._shapes[run.identity].problem) for run in stack])
                for stack in stacks
            ]
            copies = Counter(layouts)
            for stack, layout in zip(stacks, layouts, strict=True):
                saved = copies[layout] * self._work(stack).saved_by_compiling(self.hardware.kind)
                planned.append((stack, saved > self.speeds.compile))
        return planned

    def compiles(self, runs: Sequence[Run], pays: bool) -> bool:
        """Whether a stack's step is compiled. One that resumes passes what `stacks` said when it began."""
        asked, device = runs[0].config.trainer.compile, self.hardware.devices[0]
        return (
            (pays if asked == "auto" else asked)
            and compiles_safely(self._shapes[runs[0].identity].outline, device)
            and compiler_available(device)
            and not self.hardware.splits_batches
        )

    def side_by_side(self, stacks: Sequence[tuple[list[Run], bool]]) -> list[tuple[list[Run], bool]] | None:
        """The stacks, longest first, if they would end sooner on a core each than in turn on all cores.

        A small step is mostly calls, which a second thread does not shorten.
        """
        lanes, threads = min(len(stacks), self.hardware.threads), self.hardware.threads
        if lanes < 2 or any(runs[0].config.callbacks or self.compiles(runs, pays) for runs, pays in stacks):
            return None
        works = [self._work(runs) for runs, _ in stacks]
        distinct = one_for_each_dataset([run for runs, _ in stacks for run in runs])
        data_bytes = sum(self._shapes[run.identity].data_bytes for run in distinct)
        needed = lanes * (PROCESS_BYTES + data_bytes + max(work.peak_bytes for work in works))
        alone, in_turn = [work.seconds(1) for work in works], sum(work.seconds(threads) for work in works)
        is_sooner = in_lanes(alone, lanes) + FORK_SECONDS <= 0.9 * in_turn
        if not is_sooner or needed > MEMORY_SHARE * self.hardware.memory:
            return None
        return [stack for _, stack in sorted(zip(alone, stacks, strict=True), key=lambda pair: -pair[0])]

    def _by_rows(self, runs: list[Run]) -> Iterator[list[Run]]:
        """Data sets that end within a batch of each other, and fit side by side. Each size costs a step."""
        by_data, size = defaultdict(list), runs[0].config.data.batch_size
        for run in runs:
            by_data[run.config.data.fold, run.config.data.split_seed].append(run)
        room = min(self.hardware.memory, self.hardware.host_memory) / 8
        group: list[Run] = []
        counts: list[int] = []
        for own in sorted(by_data.values(), key=lambda own: self._shapes[own[0].identity].rows):
            shape = self._shapes[own[0].identity]
            is_near = not group or shape.rows - counts[0] < size
            is_few = len({*counts, shape.rows}) <= max(2, shape.rows // size // 4)
            fits = (len(counts) + 1) * shape.data_bytes < room
            if group and not (is_near and is_few and fits):
                yield group
                group, counts = [], []
            group += own
            counts.append(shape.rows)
        yield group

    def _by_size(self, runs: list[Run]) -> list[list[Run]]:
        """Cut the architectures, from narrow to wide, where padding costs more than a stack of their own."""
        by_layers = defaultdict(list)
        for run in runs:
            by_layers[self._shapes[run.identity].dense].append(run)
        layers = sorted(by_layers, key=lambda widths: (max(widths[1:-1], default=0), widths))
        shape, speeds = self._shapes[runs[0].identity], self.speeds
        batch = min(shape.rows, runs[0].config.data.batch_size)
        overhead = speeds.step + speeds.epoch * batch / shape.rows
        best: list[tuple[float, int]] = [(0.0, 0)]  # for the first n: the least seconds, and the last cut
        for end in range(1, len(layers) + 1):
            padding, choices = Padding(batch, shape.cost.slots), list[tuple[float, int]]()
            for start in reversed(range(max(0, end - MOST_RUNS["cpu"]), end)):
                padding.add(layers[start], len(by_layers[layers[start]]))
                weights, units = padding.padded()
                most_values = max(MOST_PADDING * padding.own, FEW_VALUES)
                if not choices or padding.values(weights, units) <= most_values:
                    per_weight = 3 * batch * speeds.product + shape.cost.slots * speeds.state
                    seconds = overhead + weights * per_weight + 3 * batch * units * speeds.activation
                    choices.append((best[start][0] + seconds, start))
            best.append(min(choices))
        cuts = [len(layers)]
        while cuts[-1]:
            cuts.append(best[cuts[-1]][1])
        return [[run for own in layers[a:b] for run in by_layers[own]] for a, b in pairwise(reversed(cuts))]

    def _most_runs(self, runs: Sequence[Run]) -> int:
        shapes, kind = [self._shapes[run.identity] for run in runs], self.hardware.kind
        if shapes[0].obstacle:
            return 1
        cost: Cost = max((shape.cost for shape in shapes), key=lambda cost: cost.peak_bytes)
        datasets = {(run.config.data.fold, run.config.data.split_seed) for run in runs}
        room = self.hardware.memory - len(datasets) * shapes[0].data_bytes
        state_bytes = max(1, cost.state * cost.value_bytes)
        host_room = int(MEMORY_SHARE * self.hardware.host_memory)
        limits = [
            int(MEMORY_SHARE * room) // (cost.peak_bytes + SHUFFLE_BYTES_PER_ROW * shapes[0].rows),
            host_room // (3 * state_bytes),  # where a stack is built and saved
            2**31 // (cost.inputs + cost.activations),  # some kernels index in 32 bits
        ]
        if (asked := runs[0].config.trainer.max_stack) != "auto":
            limits.append(asked)
        else:
            limits.append(MOST_RUNS[kind])
            if kind == "cpu":
                mean_bytes = max(1, sum(shape.cost.state for shape in shapes) * cost.value_bytes // len(runs))
                limits += [CPU_STATE_BYTES // mean_bytes, CPU_WORKING_BYTES // max(1, cost.working_bytes)]
        return max(1, min(limits))

    def _divide(self, runs: list[Run], at_least: int) -> list[list[Run]]:
        """Even stacks, which share one compiled step. Runs of one seed stand together, to share batches."""

        def stream(run: Run) -> tuple[int, ...]:
            return run.config.data.split_seed, run.config.data.fold, run.config.seed

        most = min(self._most_runs(runs), math.ceil(len(runs) / at_least))
        per_stream = math.gcd(*Counter(map(stream, runs)).values())
        unit = per_stream if most >= per_stream else 1
        stacks = math.ceil(len(runs) / (most - most % unit))
        size = unit * math.ceil(len(runs) / stacks / unit)
        ordered = sorted(runs, key=stream)
        return [ordered[first : first + size] for first in range(0, len(ordered), size)]

    def _work(self, runs: Sequence[Run]) -> Work:
        shapes = [self._shapes[run.identity] for run in runs]
        return Work([run.config for run in runs], [shape.cost for shape in shapes], shapes[0].rows)
