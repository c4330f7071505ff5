"""Running an epoch's steps from fixed buffers: eagerly, replayed, compiled, or as CUDA graphs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from chainrule.engine.backends.check import Play, verified
from chainrule.engine.backends.compiler import compiled
from chainrule.engine.backends.cuda_graph import Graphs
from chainrule.engine.backends.replay import replayed
from chainrule.engine.stack import Stack
from chainrule.nn import Mode, noise
from chainrule.nn.layer import per_run

STEPS_PER_SEGMENT = 32
SHUFFLED_AHEAD = 2**20  # rows; on small data, shuffling one epoch costs as many calls as shuffling ten
REPLAY_FROM_STEPS = 25  # recording and checking a step take about as long as this many

Order = tuple[Tensor, Tensor]  # each stream's order of the rows and a random key for each place: (S, count)
Rates = Callable[[int, range], Tensor]  # (steps, R), for these steps of an epoch


def shuffles(streams: Tensor, first: int, epochs: int, count: int) -> list[Order]:
    places, keys = noise.hashes(noise.hashes(streams, epochs, first).T, 2 * count).chunk(2, dim=2)
    return list(zip(places.argsort(dim=2), keys, strict=True))


def shuffle(streams: Tensor, epoch: int, count: int) -> Order:
    return shuffles(streams, epoch, 1, count)[0]


@dataclass(frozen=True)
class Ranks:
    """The processes that split each batch between them."""

    rank: int
    count: int
    total: Callable[[Tensor], Tensor]  # the sum of a tensor over the ranks


@dataclass(frozen=True)
class Rows:
    """The training rows of one data set or of several in turn, each padded to the most `counts`."""

    x: Tensor
    y: Tensor
    weights: Tensor | None
    counts: Sequence[int]


class Step(nn.Module):
    """One whole step on the (S, B) `rows` of the data. This is what is replayed, compiled and captured."""

    weights: Tensor | None

    def __init__(self, stack: Stack, ranks: Ranks | None = None, weights: Tensor | None = None) -> None:
        super().__init__()
        self.stack, self.ranks = stack, ranks
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, x: Tensor, y: Tensor, rows: Tensor, keys: Tensor, rate: Tensor | None = None) -> None:
        mode = Mode(training=True, keys=keys)
        if ranks := self.ranks:
            own = slice(ranks.rank, None, ranks.count)
            mode, rows = Mode(True, keys[:, own], rows.shape[1], ranks.total), rows[:, own]
        if rate is not None:
            self.stack.optimizer.rate.copy_(rate)

        def batch(data: Tensor) -> Tensor:
            return data.index_select(0, rows.flatten()).unflatten(0, rows.shape)

        self.stack.step(batch(x), batch(y), mode, None if self.weights is None else batch(self.weights))


@dataclass(frozen=True)
class Segment:
    """A few steps that read their rows, keys and rates from fixed buffers, as a CUDA graph must."""

    buffers: list[Tensor]  # each is (steps, ...)
    play: Play


class Runner:
    def __init__(
        self,
        stack: Stack,
        data: Rows,
        batch_size: int,
        *,
        compile: bool = False,
        fuse: bool = False,
        captures: bool = True,
        replays_for: int = 0,
        rates: Rates | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`replays_for` is the number of epochs that recorded steps would serve. `rates` change each step."""
        self.stack, self.data, self.rates, self.fuse = stack, data, rates, fuse
        self.batch_size = min(batch_size, max(data.counts))
        self.compile, self.replays_for = compile and not ranks, 0 if ranks else replays_for
        captures = captures and data.x.is_cuda and not ranks
        self.graphs = Graphs(stack) if captures else None  # kept after a refusal too
        self.capture = self.graphs.capture if self.graphs else None
        self._eager = Step(stack, ranks, data.weights)
        self._steps: dict[int, Callable[..., object]] = {}  # by the size of their batch
        self._segments: dict[tuple[int, int], Segment] = {}
        self._orders: dict[int, Order] = {}  # by epoch
        self._counts = [data.counts[source] for source in stack.sources]  # of each run

    @torch.no_grad()
    def run(self, epoch: int, first: int, stop: int) -> None:
        """Train on the epoch's batches from `first` up to `stop`. The epoch's last batch may be short.

        Data sets of several sizes end differently. Past their last full batch together, `stop` means the end.
        """
        size, counts = self.batch_size, sorted(set(self._counts))
        together = min(self.data.counts) // size
        self._train(epoch, first * size, min(stop, together) * size)
        for count in counts if stop > max(first, together) else ():
            with self._only([own == count for own in self._counts]):
                self._train(epoch, max(first, together) * size, count)

    @contextmanager
    def _only(self, runs: list[bool]) -> Iterator[None]:
        """The other runs train too, and are then put back. That needs no layer to know of a mask."""
        state = [] if all(runs) else list(self.stack.state().values())
        before = [tensor.clone() for tensor in state]
        yield
        if state:
            chosen = torch.tensor(runs, device=self.data.x.device)
            for tensor, earlier in zip(state, before, strict=True):
                torch.where(per_run(chosen, tensor), tensor, earlier, out=tensor)

    def _order(self, epoch: int) -> Order:
        if epoch not in self._orders:
            streams, counts = self.stack.streams, self.data.counts
            sources = self.stack.sources[:: self.stack.runs // len(streams)]
            epochs = min(max(1, SHUFFLED_AHEAD // (len(streams) * max(counts))), 10)
            self._orders.clear()
            if len(counts) == 1:
                self._orders.update(enumerate(shuffles(streams, epoch, epochs, counts[0]), epoch))
                return self._orders[epoch]
            keys = streams.new_zeros(epochs, len(streams), max(counts))
            starts = [[source * max(counts)] for source in sources]
            rows = keys.long() + torch.tensor(starts, device=keys.device)
            for count in {counts[source] for source in sources}:
                own = [stream for stream, source in enumerate(sources) if counts[source] == count]
                own_rows, own_keys = zip(*shuffles(streams[own], epoch, epochs, count), strict=True)
                rows[:, own, :count] += torch.stack(own_rows)
                keys[:, own, :count] = torch.stack(own_keys)
            self._orders.update(enumerate(zip(rows, keys, strict=True), epoch))
        return self._orders[epoch]

    def _train(self, epoch: int, start: int, end: int) -> None:
        """On these places of the epoch's order."""
        while start < end:
            size = min(self.batch_size, end - start)
            steps, first = min((end - start) // size, STEPS_PER_SEGMENT), start // self.batch_size
            span = slice(start, start + steps * size)
            inputs = [
                part[:, span].unflatten(1, (steps, size)).transpose(0, 1) for part in self._order(epoch)
            ]
            inputs += [self.rates(epoch, range(first, first + steps))] if self.rates else []
            if (steps, size) not in self._segments:
                self._segments[steps, size] = self._segment(inputs)
            segment = self._segments[steps, size]
            for buffer, values in zip(segment.buffers, inputs, strict=True):
                buffer.copy_(values)
            segment.play()
            start = span.stop

    def _segment(self, inputs: list[Tensor]) -> Segment:
        """Compiled code rounds differently, and training magnifies that. So one compiled step is held
        against one eager step, and then a whole graph against the same steps without it."""
        buffers = [part.clone(memory_format=torch.contiguous_format) for part in inputs]
        batches = [(self.data.x, self.data.y, *batch) for batch in zip(*buffers, strict=True)]
        if (size := buffers[0].shape[2]) not in self._steps:
            self._steps[size] = self._faster(size, batches[0]) or self._eager
        # It must not refer to the runner: a cycle would keep a finished stack's memory alive.
        calls = [partial(self._steps[size], *batch) for batch in batches]

        def play() -> None:
            for call in calls:
                call()

        graph = verified(partial(self.capture, play), play, (), self.stack) if self.capture else None
        if graph is None:
            self.capture = None
        return Segment(buffers, graph or play)

    def _faster(self, size: int, batch: Sequence[Tensor]) -> Callable[..., object] | None:
        step, is_full = self._eager, size == self.batch_size
        if self.compile and is_full:  # the short last batch is not worth a compile
            if faster := verified(lambda: compiled(step, *batch, fuse=self.fuse), step, batch, self.stack):
                return faster
            self.compile = False
        each_epoch = math.ceil(min(self.data.counts) / size) if is_full else 1
        if batch[0].is_cpu and self.replays_for * each_epoch >= REPLAY_FROM_STEPS:
            return verified(lambda: replayed(step, batch[:2], batch[2:]), step, batch, self.stack, exact=True)
        return None
