"""Torch's recurrent layers, step by step, for vmap: their own kernels have no rule for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

State = Sequence[Tensor]  # h, and an LSTM's c
Cell = Callable[[Tensor, Tensor, State], State]  # from the input's sums, the hidden state's, and the state


def _lstm(driven: Tensor, fed_back: Tensor, state: State) -> State:
    write, forget, candidate, read = (driven + fed_back).chunk(4, dim=-1)
    c = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * c.tanh(), c


def _gru(driven: Tensor, fed_back: Tensor, state: State) -> State:
    x, h = driven.chunk(3, dim=-1), fed_back.chunk(3, dim=-1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return [candidate + update * (state[0] - candidate)]


_CELLS: dict[object, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda driven, fed_back, state: [(driven + fed_back).tanh()],
    torch.rnn_relu: lambda driven, fed_back, state: [(driven + fed_back).relu()],
}


def _scan(cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], back: bool) -> tuple[Tensor, State]:
    """One direction of one layer, over (steps, B, features). `weights` are W_ih, W_hh and any biases."""
    steps, outputs = F.linear(x, *weights[::2]).unbind(), []
    for driven in reversed(steps) if back else steps:
        state = cell(driven, F.linear(state[0], *weights[1::2]), state)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if back else outputs), state


class StepByStep(TorchFunctionMode):
    """Packed sequences and projections are left to torch."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _CELLS or not isinstance(args[3], bool):
            return function(*args, **kwargs or {})
        x, first, weights, has_biases, layers, dropout, training, both_ways, batch_first = args
        ways, each = 1 + both_ways, 2 + 2 * has_biases
        if len(weights) != layers * ways * each:
            return function(*args)
        x = x.transpose(0, 1) if batch_first else x
        first, last = [first] if isinstance(first, Tensor) else first, []
        for layer in range(layers):
            x, outputs = F.dropout(x, dropout, training) if layer else x, []
            for place in range(layer * ways, (layer + 1) * ways):
                own, start = weights[place * each : (place + 1) * each], [part[place] for part in first]
                output, state = _scan(_CELLS[function], x, start, own, back=bool(place % ways))
                outputs.append(output)
                last.append(state)
            x = torch.cat(outputs, dim=-1)
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))
