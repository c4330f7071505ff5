"""What the machine can do, and what a workload asks of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import torch

import chainrule
from chainrule.build import outline
from chainrule.data import load_dataset
from chainrule.engine.backends.precision import float32_precision, onednn_is_faster
from chainrule.engine.cost import cost_of


@dataclass(frozen=True)
class Limits:
    flops: float
    bandwidth: float  # bytes a second, read and written


def best_seconds(call: Callable[[], object], device: torch.device, repeats: int = 10) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def measure_limits(device: torch.device) -> Limits:
    """A CPU's copy is timed inside its cache, where stacks are sized to stay."""
    side, values = (4096, 2**28) if device.type == "cuda" else (1024, 2**21)
    a, source = torch.randn(2, side, side, device=device), torch.randn(values, device=device)
    target = torch.empty_like(source)
    with float32_precision(onednn=onednn_is_faster()):
        flops = 4 * side**3 / best_seconds(lambda: torch.bmm(a, a), device, 30)
    return Limits(flops, 8 * values / best_seconds(lambda: target.copy_(source), device, 30))


def work_of(overrides: list[str]) -> tuple[float, float]:
    """The operations and the least bytes of one run's training steps in an epoch, averaged over the shapes.

    A step reads the weights going forward and back, reads and writes them and the optimizer's slots in the
    update, and writes and reads each activation once.
    """
    configs = chainrule.compose(*overrides)
    dataset = load_dataset(configs[0].data)
    size = configs[0].data.batch_size
    costs = [
        cost_of(outline(config, dataset.problem), size)
        for config in {str(c.model): c for c in configs}.values()
    ]
    steps = len(dataset.train) / size
    flops = fmean(2 * cost.products for cost in costs)
    traffic = fmean(2 * (cost.state + cost.activations) * cost.value_bytes for cost in costs)
    return steps * flops, steps * traffic
