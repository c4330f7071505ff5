"""Recording the kernels that a function runs, and laying their tensors out in fixed memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd  # such a view, as `flatten`, may copy instead


class View:
    """A tensor as it lay in its memory at the time of a call."""

    def __init__(self, tensor: Tensor) -> None:
        self.memory, self.dtype = tensor.untyped_storage(), tensor.dtype
        self.address = self.memory.data_ptr()
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def lies_as(self, other: "View") -> bool:
        same_size = self.memory.nbytes() == other.memory.nbytes()
        return same_size and (self.dtype, self.layout) == (other.dtype, other.layout)


def _mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Over an operator's arguments. Torch's general pytrees would double a recording's time."""
    if isinstance(tree, list | tuple):
        return [_mapped(kind, function, each) for each in tree]
    if isinstance(tree, dict):
        return {name: _mapped(kind, function, each) for name, each in tree.items()}
    return function(tree) if isinstance(tree, kind) else tree


def _views(tree: Any) -> list[View]:
    found: list[View] = []
    _mapped(View, found.append, tree)
    return found


@dataclass(frozen=True)
class Call:
    operation: Any
    args: Any
    kwargs: Any
    results: list[Any]  # if it makes new tensors; none if it writes to its operands


def _overwritable(call: Call, dying: list[int]) -> View | None:
    """An operand that a pointwise call may write its result over, since nothing reads it afterwards."""
    if torch.Tag.pointwise not in call.operation.tags or len(call.results) != 1:
        return None
    result, views = call.results[0], _views(call.args)
    for view in views:
        aliases = (other for other in views if other.address == view.address)
        if view.address in dying and all(other.lies_as(result) for other in aliases):
            return view
    return None


class Recording(TorchDispatchMode):
    """The calls that compute something. One that only makes a view leaves a `View` in the later ones."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._spans: dict[int, list[int]] = {}  # of each new tensor's memory: its first and last call

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.is_view and not operation.has_kernel_for_dispatch_key(_COMPOSITE):
            return operation(*args, **kwargs or {})
        if _UNREPEATABLE.intersection(operation.tags):
            raise RuntimeError(f"{operation} may not do the same again")
        operands = _mapped(Tensor, View, (args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        used = {view.address for view in _views(operands)}
        results = _mapped(Tensor, View, result if isinstance(result, list | tuple) else [result])
        new = {view.address for view in _views(results)} - used - {0}
        writes = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        if new or writes:
            self._spans |= {address: [len(self.calls)] * 2 for address in new}
            for address in used & self._spans.keys():
                self._spans[address][1] = len(self.calls)
            self.calls.append(Call(operation, operands[0], operands[1], results if new else []))
        return result

    def laid_out(self) -> list[Call]:
        """With tensors for the views. Memory that no later call reads is used again, while it is in cache."""
        free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
        places: dict[int, torch.UntypedStorage] = {}
        ends = defaultdict(list)
        for address, (_, last) in self._spans.items():
            ends[last].append(address)

        def tensor(view: View) -> Tensor:
            if view.address in self._spans and view.address not in places:
                spare = free[view.memory.nbytes()]
                places[view.address] = spare.pop() if spare else view.memory
            return torch.empty(0, dtype=view.dtype).set_(places.get(view.address, view.memory), *view.layout)

        def placed(tree: Any) -> Any:
            return _mapped(View, tensor, tree)

        calls = []
        for number, call in enumerate(self.calls):
            if (spent := _overwritable(call, ends[number])) and spent.address in places:
                places[call.results[0].address] = places[spent.address]
                ends[number].remove(spent.address)
            calls.append(Call(call.operation, placed(call.args), placed(call.kwargs), placed(call.results)))
            for address in ends[number]:
                free[places[address].nbytes()].append(places[address])
        return calls
