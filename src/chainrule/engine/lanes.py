"""Training parts of a stack side by side on one GPU.

A step alternates between products, which wait for arithmetic, and updates, which wait for memory, and many of
its kernels are too small to fill the card. Two parts on two CUDA streams fill each other's gaps.
"""

from functools import cache

import torch
from torch import Tensor

from chainrule.engine.runner import STEPS_PER_REPLAY, Runner
from chainrule.engine.stack import Stack

LANES = 2
LEAST_RUNS = 4  # a lane's runs come in fours, so that its slice of any tensor is aligned to 16 bytes


@cache
def _stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def splits_into_lanes(stack: Stack) -> bool:
    return stack.streams.is_cuda and stack.runs % (LANES * LEAST_RUNS) == 0


class Lanes:
    """Does what a Runner of the whole stack does."""

    def __init__(self, stack: Stack, x: Tensor, y: Tensor, batch_size: int, *, compile: bool) -> None:
        size = stack.runs // LANES
        self.device = x.device
        self.runners = {
            _stream(x.device, lane): Runner(
                stack.part(slice(lane * size, (lane + 1) * size)), x, y, batch_size, compile=compile
            )
            for lane in range(LANES)
        }

    def run(self, epoch: int, first: int, stop: int) -> None:
        main = torch.cuda.current_stream(self.device)
        for stream in self.runners:
            stream.wait_stream(main)
        for start in range(first, stop, STEPS_PER_REPLAY):
            for stream, runner in self.runners.items():
                with torch.cuda.stream(stream):
                    runner.run(epoch, start, min(start + STEPS_PER_REPLAY, stop))
        for stream in self.runners:
            main.wait_stream(stream)
