"""Capturing steps as a CUDA graph, and checking a graph or a compiled step before it is trusted."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from statistics import median
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from chainrule import interrupts
from chainrule.errors import first_line
from chainrule.memory import out_of_memory

log = logging.getLogger(__name__)

Play = Callable[[], object]
Faster = TypeVar("Faster", bound=Callable[..., object])

COMPARED_VALUES = 2**16  # of each tensor


@contextmanager
def undone(module: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Each tensor of the module's state and a copy, which is put back afterwards at the same address."""
    pairs = [(tensor, tensor.clone()) for tensor in module.state_dict().values()]
    try:
        yield pairs
    finally:
        for tensor, before in pairs:
            tensor.copy_(before)


def _changes(play: Play, module: nn.Module) -> list[Tensor]:
    """What `play` would add to each tensor of the module's state, at evenly spread places."""
    with undone(module) as pairs:
        play()
        every = [slice(None, None, now.numel() // COMPARED_VALUES | 1) for now, _ in pairs]
        return [
            (now.flatten()[places] - before.flatten()[places]).nan_to_num(0, 0, 0).cpu()
            for (now, before), places in zip(pairs, every, strict=True)
        ]


def _agree(got: list[Tensor], wanted: list[Tensor], tolerance: float) -> bool:
    """A tensor that hardly moves, such as a bias before batch norm, moves by rounding alone."""
    sizes = [float(change.double().norm()) for change in wanted]
    errors = [float((a - b).double().norm()) for a, b in zip(got, wanted, strict=True)]
    return all(
        error <= tolerance * max(size, median(sizes)) for error, size in zip(errors, sizes, strict=True)
    )


def checked(
    make: Callable[[], Faster],
    reference: Callable[..., object],
    arguments: Sequence[Tensor] = (),
    *,
    module: nn.Module,
    tolerance: float,
) -> Faster | None:
    """What `make` returns, if from the same state it does what `reference` does."""
    wanted = _changes(partial(reference, *arguments), module)
    try:
        faster = make()
        if _agree(_changes(partial(faster, *arguments), module), wanted, tolerance):
            return faster
        reason = "it differs from the eager step"
    except Exception as error:  # a compiler raises nearly anything
        interrupts.check()  # Ctrl-C reaches the C++ compiler too
        if out_of_memory(error):
            raise
        reason = first_line(error)
    log.warning("Training eagerly, since the faster step cannot be used: %s", reason)
    return None


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all graphs: cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)


def capture(play: Play, module: nn.Module, pool: Any) -> Play:
    """Graphs may share a memory pool, since a step leaves its results only in the module's state."""
    stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # also returns to the main stream after a capture that fails
        with undone(module):  # libraries set up workspaces on first use, which no graph can hold
            play()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            play()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
