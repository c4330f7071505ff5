"""Running an epoch's steps from fixed buffers: eagerly, compiled, or as captured CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from chainrule.engine.backends.check import Play, verified
from chainrule.engine.backends.compiler import compiled
from chainrule.engine.backends.cuda_graph import Graphs
from chainrule.engine.stack import Stack
from chainrule.nn import Mode, noise

STEPS_PER_REPLAY = 32
SHUFFLED_AHEAD = 2**20  # rows; on small data, shuffling one epoch costs as many calls as shuffling ten


def shuffles(streams: Tensor, first: int, epochs: int, count: int) -> list[tuple[Tensor, Tensor]]:
    """For each epoch, each stream's order of the rows and a random key for each place: both (S, count)."""
    places, keys = noise.hashes(noise.hashes(streams, epochs, first).T, 2 * count).chunk(2, dim=2)
    return list(zip(places.argsort(dim=2), keys, strict=True))


def shuffle(streams: Tensor, epoch: int, count: int) -> tuple[Tensor, Tensor]:
    return shuffles(streams, epoch, 1, count)[0]


@dataclass(frozen=True)
class Ranks:
    """The processes that split each batch between them."""

    rank: int
    count: int
    total: Callable[[Tensor], Tensor]  # the sum of a tensor over the ranks


class Step(nn.Module):
    """One whole step on the (S, B) `rows` of the data. This is what is compiled and captured."""

    def __init__(self, stack: Stack, ranks: Ranks | None = None) -> None:
        super().__init__()
        self.stack, self.ranks = stack, ranks

    def forward(self, x: Tensor, y: Tensor, rows: Tensor, keys: Tensor) -> None:
        mode = Mode(training=True, keys=keys)
        if ranks := self.ranks:
            own = slice(ranks.rank, None, ranks.count)
            mode, rows = Mode(True, keys[:, own], rows.shape[1], ranks.total), rows[:, own]
        inputs, targets = (data.index_select(0, rows.flatten()).unflatten(0, rows.shape) for data in (x, y))
        self.stack.step(inputs, targets, mode)


@dataclass(frozen=True)
class Replay:
    """A few steps that read their rows and keys from fixed buffers, which is what a CUDA graph needs."""

    rows: Tensor  # (steps, S, B)
    keys: Tensor
    play: Play


class Runner:
    def __init__(
        self,
        stack: Stack,
        x: Tensor,
        y: Tensor,
        batch_size: int,
        *,
        compile: bool,
        ranks: Ranks | None = None,
    ) -> None:
        self.stack, self.x, self.y, self.ranks = stack, x, y, ranks
        self.batch_size = min(batch_size, len(x))
        self.capture: Callable[[Play], Play] | None = None
        if x.is_cuda and ranks is None:
            self._graphs = Graphs(stack)
            self.capture = self._graphs.capture
        self.compile = compile and ranks is None
        self._eager = Step(stack, ranks)
        self._compiled: Callable[..., object] | None = None
        self._replays: dict[tuple[int, int], Replay] = {}
        self._shuffled: dict[int, tuple[Tensor, Tensor]] = {}  # by epoch

    @torch.no_grad()
    def run(self, epoch: int, first: int, stop: int) -> None:
        """Train on the epoch's batches from `first` up to `stop`. The epoch's last batch may be short."""
        if epoch not in self._shuffled:
            self._shuffled.clear()
            streams, count = self.stack.streams, len(self.x)
            epochs = min(max(1, SHUFFLED_AHEAD // (len(streams) * count)), 10)
            self._shuffled.update(enumerate(shuffles(streams, epoch, epochs, count), epoch))
        start, end = first * self.batch_size, min(stop * self.batch_size, len(self.x))
        while start < end:
            size = min(self.batch_size, end - start)
            steps = min((end - start) // size, STEPS_PER_REPLAY)
            span = slice(start, start + steps * size)
            rows, keys = (
                part[:, span].unflatten(1, (steps, size)).transpose(0, 1) for part in self._shuffled[epoch]
            )
            if (steps, size) not in self._replays:
                self._replays[steps, size] = self._record(rows, keys)
            replay = self._replays[steps, size]
            replay.rows.copy_(rows)
            replay.keys.copy_(keys)
            replay.play()
            start = span.stop

    def _steps(self, step: Callable[..., object], rows: Tensor, keys: Tensor) -> Play:
        # It must not refer to the runner: a cycle would keep a finished stack's memory alive.
        calls = [partial(step, self.x, self.y, *batch) for batch in zip(rows, keys, strict=True)]

        def play() -> None:
            for call in calls:
                call()

        return play

    def _record(self, rows: Tensor, keys: Tensor) -> Replay:
        """Compiled code rounds differently, and training magnifies that. So one compiled step is held
        against one eager step, and then a whole graph against the same steps without it."""
        rows, keys = (part.clone(memory_format=torch.contiguous_format) for part in (rows, keys))
        check = partial(verified, stack=self.stack)
        step: Callable[..., object] = self._eager
        if self.compile and rows.shape[2] == self.batch_size:  # the short last batch is not worth a compile
            first = self.x, self.y, rows[0], keys[0]
            self._compiled = self._compiled or check(lambda: compiled(self._eager, *first), step, first)
            if self._compiled:
                step = self._compiled
            else:
                self.compile = False
        play = self._steps(step, rows, keys)
        graph = check(partial(self.capture, play), play, ()) if self.capture else None
        if graph is None:
            self.capture = None
        return Replay(rows, keys, graph or play)
