"""How long a stack would take, from its shapes. A timing would make one command differ from the next."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from chainrule.config.schema import Config
from chainrule.engine.cost import Cost


@dataclass(frozen=True)
class Speeds:
    """Seconds on a kind of device. Only their rough ratios matter."""

    step: float  # that a stack costs for each step, however few its runs
    epoch: float  # the same for each epoch
    product: float  # a multiply-add
    state: float  # a value of the weights, their gradients or the optimizer's slots, in a step
    activation: float
    layer: float  # that compiling saves for each layer
    fused: float  # and for each value that it spares a few passes over
    compile: float  # with an empty cache


SPEEDS = {
    "cpu": Speeds(150e-6, 5e-3, 25e-12, 0.2e-9, 1.5e-9, 8e-6, 0.3e-9, 40.0),
    "cuda": Speeds(100e-6, 5e-3, 0.1e-12, 0.003e-9, 0.02e-9, 8e-6, 0.01e-9, 30.0),
}
# On a CPU, the seconds that no thread shortens: the calls of a layer in a step, a run's logging and files.
LAYER_CALLS, RUN_EPOCH, RUN_FILES, STACK_START = 40e-6, 60e-6, 1.5e-3, 0.1
RESEAT_SECONDS = 0.15  # to build a stack anew, and to record or capture its step
THREAD_GAIN = 0.7  # of each further one
THREAD_VALUES = 32_768  # torch leaves a smaller tensor to one thread


@dataclass(frozen=True)
class Work:
    """The training of one stack: each run's config and cost, and the rows of an epoch."""

    configs: Sequence[Config]
    costs: Sequence[Cost]
    rows: int

    @property
    def epochs(self) -> int:
        """The middle run's."""
        trainers = [config.trainer for config in self.configs]
        lengths = sorted(likely_epochs(each.max_epochs, each.patience) for each in trainers)
        return lengths[len(lengths) // 2]

    @property
    def steps(self) -> int:
        return self.epochs * (self.rows // min(self.rows, self.configs[0].data.batch_size))

    @property
    def layers(self) -> int:
        return max(cost.layers for cost in self.costs)

    @property
    def peak_bytes(self) -> int:
        return len(self.costs) * max(cost.peak_bytes for cost in self.costs)

    def seconds(self, threads: int) -> float:
        """Uncompiled, on a CPU."""
        speeds, runs = SPEEDS["cpu"], len(self.costs)
        products, passes = map(sum, zip(*(step_seconds(cost, "cpu") for cost in self.costs), strict=True))
        per_layer = sum(cost.activations for cost in self.costs) / max(1, self.layers)
        busy = min(threads, max(1, per_layer / THREAD_VALUES))
        step = self.layers * LAYER_CALLS + products / _gain(threads) + passes / _gain(busy)
        logging = self.epochs * (speeds.epoch + runs * RUN_EPOCH) + runs * RUN_FILES
        return STACK_START + self.steps * step + logging

    def saved_by_compiling(self, kind: str) -> float:
        if self.costs[0].convolves and kind == "cpu":  # the compiler's pooling is the slower
            return 0.0
        is_adam = self.configs[0].optim.name != "sgd"
        values = sum(cost.activations + cost.state * is_adam for cost in self.costs)
        return self.steps * (self.layers * SPEEDS[kind].layer + values * SPEEDS[kind].fused)


def likely_epochs(most: int, patience: int | None) -> int:
    """A run that may stop early is taken to do so soon."""
    return min(most, 2 * (patience or most))


def step_seconds(cost: Cost, kind: str) -> tuple[float, float]:
    """What one more run adds to a stack's step: its products, and its passes over memory."""
    speeds = SPEEDS[kind]
    return cost.products * speeds.product, cost.state * speeds.state + cost.activations * speeds.activation


def _gain(threads: float) -> float:
    return 1 + THREAD_GAIN * (threads - 1)


def in_lanes(seconds: Sequence[float], lanes: int) -> float:
    """When the last job ends, if each lane takes the longest that is left."""
    ends = [0.0] * lanes
    for job in sorted(seconds, reverse=True):
        heapq.heapreplace(ends, ends[0] + job)
    return max(ends)


class Padding:
    """The dense layers of some runs, as wide as the widest and as deep as each needs."""

    def __init__(self, batch: int, slots: int) -> None:
        self.batch, self.slots, self.own = batch, slots, 0
        self.inputs = self.outputs = self.runs = 0
        self.widths: dict[int, int] = defaultdict(int)  # by hidden layer
        self.served: Counter[int] = Counter()

    def values(self, weights: int, units: int) -> int:
        """In memory: an activation is held before and after its unit, and has a gradient."""
        return self.slots * weights + 3 * self.batch * units

    def add(self, widths: tuple[int, ...], runs: int) -> None:
        """`widths` go from the inputs to the outputs."""
        self.own += runs * self.values(sum(a * b for a, b in pairwise(widths)), sum(widths[1:]))
        self.inputs, self.outputs, self.runs = max(self.inputs, widths[0]), widths[-1], self.runs + runs
        for layer, units in enumerate(widths[1:-1]):
            self.widths[layer] = max(self.widths[layer], units)
            self.served[layer] += runs

    def padded(self) -> tuple[int, int]:
        """The weights and the units of all runs."""
        widths = [self.inputs, *self.widths.values()]
        weights = sum(self.served[layer] * a * b for layer, (a, b) in enumerate(pairwise(widths)))
        units = sum(self.served[layer] * width for layer, width in self.widths.items())
        head = max(widths[1:], default=self.inputs) * self.outputs
        return weights + self.runs * head, units + self.runs * self.outputs
