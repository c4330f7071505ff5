"""Holding a faster step against the eager one, run by run, before it is trusted."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from chainrule import interrupts
from chainrule.engine.stack import Stack
from chainrule.errors import first_line
from chainrule.memory import out_of_memory

log = logging.getLogger(__name__)

Play = Callable[[], object]
Faster = TypeVar("Faster", bound=Callable[..., object])

TRIALS = 3
COMPARED_VALUES = 4096  # of each run's part of each tensor
ROUNDINGS = 16  # how many times the effect of one rounding a step may be off by


@contextmanager
def undone(module: nn.Module) -> Iterator[Callable[[], None]]:
    """Puts the module's state back afterwards, at the same addresses. So does the function that it yields."""
    state = list(module.state_dict().values())
    before = [tensor.clone() for tensor in state]

    def undo() -> None:
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)

    try:
        yield undo
    finally:
        undo()


def _sampled(stack: Stack) -> list[Tensor]:
    """Each tensor of the state as (runs, values), at evenly spread places."""
    rows = (tensor.reshape(len(tensor), -1) for tensor in stack.state_dict().values())
    return [
        row[:, :: row.shape[1] // COMPARED_VALUES | 1].to("cpu", torch.float64, copy=True) for row in rows
    ]


def _round_otherwise(stack: Stack, rounding: float) -> None:
    for tensor in stack.state_dict().values():
        if tensor.is_floating_point():
            pattern = torch.arange(tensor[0].numel(), device=tensor.device).view_as(tensor[0]) % 3 - 1
            tensor.addcmul_(tensor, pattern, value=rounding)


def _disagreeing_runs(faster: Play, reference: Play, stack: Stack) -> Tensor:
    """1 for each run that one step leaves further from the reference than rounding would, and ∞ for NaN.

    What rounding does is measured, by taking the reference step from a state that is off in its last bit.
    It can be much: AdamW turns the rounding that is a bias's whole gradient before batch norm into a step.
    """
    rounding = torch.finfo(torch.bfloat16 if stack.in_bfloat16 else stack.dtype).eps
    faults = torch.zeros(stack.runs)
    with undone(stack) as undo:
        reference()
        wanted = _sampled(stack)
        undo()
        faster()
        got = _sampled(stack)
        if all(map(torch.equal, got, wanted)):
            return faults
        undo()
        _round_otherwise(stack, rounding)
        reference()
        rounded = _sampled(stack)
    for ours, theirs, other in zip(got, wanted, rounded, strict=True):
        allowed = ROUNDINGS * ((other - theirs).norm(dim=1) + rounding * theirs.norm(dim=1))
        own = faults[: len(ours)]
        own.copy_(torch.maximum(own, (ours - theirs).norm(dim=1) > allowed))
        own[theirs.isfinite().all(1) & ~ours.isfinite().all(1)] = torch.inf
    return faults


def _agrees(faster: Play, reference: Play, stack: Stack) -> bool:
    """A run may differ once: rounding can put a unit on the other side of a kink, which changes its slope."""
    faults = torch.zeros(stack.runs)
    for _ in range(TRIALS):
        reference()  # moves on, so that there is momentum and every trial starts elsewhere
        faults += _disagreeing_runs(faster, reference, stack)
    return bool((faults <= 1).all())


def _same_bits(faster: Play, reference: Play, stack: Stack) -> bool:
    reference()
    with undone(stack):
        reference()
        wanted = _sampled(stack)
    faster()
    pairs = zip(_sampled(stack), wanted, strict=True)
    return all(ours.allclose(theirs, rtol=0, atol=0, equal_nan=True) for ours, theirs in pairs)


@contextmanager
def _on_trial(stack: Stack) -> Iterator[None]:
    """At a rate for each run that is neither lost in rounding nor unstable, whatever its own is."""
    rate = stack.optimizer.rate
    own = rate.clone()
    rate.copy_(torch.linspace(0.003, 0.01, stack.runs))
    try:
        with undone(stack):
            yield
    finally:
        rate.copy_(own)


def verified(
    make: Callable[[], Faster],
    reference: Callable[..., object],
    arguments: Sequence[Tensor],
    stack: Stack,
    exact: bool = False,
) -> Faster | None:
    """What `make` returns, if it does to the stack what `reference` does. The stack is left as it was.

    A step that must be `exact` changes no result, so it is dropped without a word.
    """
    try:
        with _on_trial(stack):
            faster, compare = make(), _same_bits if exact else _agrees
            if compare(partial(faster, *arguments), partial(reference, *arguments), stack):
                return faster
        reason = "it differs from the eager step"
    except Exception as error:  # a compiler raises nearly anything
        interrupts.check()  # Ctrl-C reaches the C++ compiler too
        if out_of_memory(error):
            raise
        reason = first_line(error)
    level = logging.DEBUG if exact else logging.WARNING
    log.log(level, "Training eagerly, since the faster step cannot be used: %s", reason)
    return None
