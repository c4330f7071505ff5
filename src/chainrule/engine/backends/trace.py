"""Naming a computation by the operations that it runs."""

import hashlib
from collections.abc import Sequence
from itertools import count
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary


class Trace(TorchDispatchMode):
    """Digests every operation with its shapes, its constants and where its operands came from.

    The values of `inputs` stay out. So sweeps that differ only in rates or seeds have the same digest, and
    any change to a shape, a setting or a layer's code gives another.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._numbers, self._next = WeakIdKeyDictionary(), count()
        self._note([self._named(tensor) for tensor in inputs])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which is the cost that the digest saves

    def _note(self, *facts: object) -> None:
        self.digest.update(repr(facts).encode())

    def _named(self, tensor: Tensor) -> tuple[object, ...]:
        return self._numbers.setdefault(tensor, next(self._next)), tensor.dtype, tensor.shape, tensor.stride()

    def _operand(self, tensor: Tensor) -> tuple[object, ...]:
        constant = None if tensor in self._numbers else tensor.tolist()
        return constant, *self._named(tensor)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(function, tree_map_only(Tensor, self._operand, (args, kwargs)))
        result = function(*args, **kwargs or {})
        self._note(tree_map_only(Tensor, self._named, result))
        return result
