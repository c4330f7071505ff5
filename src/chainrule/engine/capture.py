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
from chainrule.engine.stack import Stack
from chainrule.errors import first_line
from chainrule.memory import out_of_memory
from chainrule.nn.optimizers import AdamW

log = logging.getLogger(__name__)

Play = Callable[[], object]
Faster = TypeVar("Faster", bound=Callable[..., object])

COMPARED_VALUES = 2**16  # of each tensor


@contextmanager
def undone(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """A copy of the module's state, which is put back afterwards at the same addresses."""
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    try:
        yield before
    finally:
        module.load_state_dict(before)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // COMPARED_VALUES | 1]


def _changes(play: Play, stack: Stack) -> list[Tensor]:
    """What `play` would add to each tensor of the stack's state, at evenly spread places.

    A bias before batch norm has only rounding for a gradient, which AdamW turns into full steps. So there
    the biases are judged by their running averages alone.
    """
    with undone(stack) as before:
        play()
        return [
            (_sample(now) - _sample(before[name])).nan_to_num(0, 0, 0).cpu()
            for name, now in stack.state_dict().items()
            if not (isinstance(stack.optimizer, AdamW) and name.endswith(".bias"))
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
    stack: Stack,
) -> Faster | None:
    """What `make` returns, if from the same state it does what `reference` does."""
    wanted = _changes(partial(reference, *arguments), stack)
    try:
        faster = make()
        if _agree(
            _changes(partial(faster, *arguments), stack), wanted, tolerance=0.5 if stack.mixed else 0.05
        ):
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
