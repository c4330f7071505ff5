"""Replaying a step's kernels on a CPU, as a CUDA graph does on a card.

Most of a small step is Python, views and allocation. A replay calls the same kernels in the same order, each
into memory that is fixed beforehand. So it gives the eager step's bits, and takes no compiler.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from chainrule.engine.backends.check import Play, undone
from chainrule.engine.cost import cost_of
from chainrule.engine.module import Module
from chainrule.engine.stack import Stack

if TYPE_CHECKING:
    from chainrule.engine.backends.recording import Call

MOST_BYTES = 64 * 2**20  # a larger step is all arithmetic, and recording it would hold every temporary

ARITHMETIC = {"add", "sub", "mul", "div", "bitwise_and", "bitwise_right_shift"}


def suits_replay(stack: Stack, batch_size: int) -> bool:
    """A replay skips Python, which a user's layer may need."""
    foreign = [layer for layer in stack.network.walk().values() if layer.is_foreign]
    is_fixed = all(isinstance(layer, Module) and not layer.recipe.obstacle for layer in foreign)
    return is_fixed and stack.runs * cost_of(stack, batch_size).working_bytes <= MOST_BYTES


def replayed(step: nn.Module, fixed: Sequence[Tensor], example: Sequence[Tensor]) -> Callable[..., None]:
    """`step(*fixed, *arguments)`, for arguments shaped as `example`."""
    from chainrule.engine.backends.recording import Recording

    # Not the example's values, so that the check shows whatever was read without a kernel.
    slots = [torch.zeros_like(tensor) for tensor in example]
    with undone(step):
        step(*fixed, *slots)  # fills whatever it caches
        with Recording() as recording:
            step(*fixed, *slots)
        plays = [_first_that_runs(call) for call in recording.laid_out() if "empty" not in _name(call)]

    def replay(*arguments: Tensor) -> None:
        for slot, values in zip(slots, arguments[len(fixed) :], strict=True):
            slot.copy_(values)
        for play in plays:
            play()

    return replay


def _name(call: "Call") -> str:
    return call.operation.overloadpacket.__name__


def _with_tensor_operand(call: "Call") -> Sequence[Any]:
    """Torch would make a tensor of a Python number in every call, which takes longer than a small kernel."""
    match call.args:
        case [Tensor() as x, int() | float() as number] if _name(call).rstrip("_") in ARITHMETIC:
            if x.element_size() >= 4 and torch.result_type(x, number) == x.dtype:
                return x, torch.tensor(number, dtype=x.dtype)
    return call.args


def _ways(call: "Call") -> Iterator[Play]:
    """Fastest first. Torch's Python functions take less time to call than its operators."""
    name, args, kwargs, results = _name(call), _with_tensor_operand(call), call.kwargs, call.results
    if not results:
        if function := getattr(torch if "out" in kwargs else Tensor, name, None):
            yield partial(function, *args, **kwargs)
        yield partial(call.operation, *call.args, **kwargs)
        return
    if name == "arange":
        yield partial(results[0].copy_, call.operation(*args, **kwargs))
    if name in ("clone", "_to_copy"):
        yield partial(results[0].copy_, args[0])
    if name == "rsub" and len(args) == 2 and not kwargs:
        yield partial(torch.sub, torch.as_tensor(args[1], dtype=args[0].dtype), args[0], out=results[0])
    if name == "relu":  # which has no kernel of its own that writes to given memory
        yield partial(torch.clamp_min, args[0], 0, out=results[0])
    if len(results) == 1 and hasattr(torch, name):
        yield partial(getattr(torch, name), *args, **kwargs, out=results[0])
    for overload, outs in _writing_forms(call.operation):
        if len(outs) == len(results) and None not in results:
            yield partial(overload, *call.args, **kwargs, **dict(zip(outs, results, strict=True)))
    yield partial(_copied, call)


@cache
def _writing_forms(operation: Any) -> list[tuple[Any, list[str]]]:
    """The overloads that take the same inputs, each with the names of the tensors that it writes to."""
    overloads = (getattr(operation.overloadpacket, name) for name in operation.overloadpacket)
    return [
        (each, [argument.name for argument in each._schema.arguments if argument.is_out])
        for each in overloads
        if _inputs(each) == _inputs(operation)
    ]


def _inputs(operation: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in operation._schema.arguments if not each.is_out]


def _copied(call: "Call") -> None:
    values = call.operation(*call.args, **call.kwargs)
    for result, value in zip(call.results, [values] if isinstance(values, Tensor) else values, strict=True):
        if result is not None:
            result.copy_(value)


def _first_that_runs(call: "Call") -> Play:
    """Each call is tried in its turn, so that its operands hold what they will in a replay."""
    *faster, last = _ways(call)
    for play in faster:
        with suppress(TypeError, RuntimeError):
            play()
            return play
    last()
    return last
