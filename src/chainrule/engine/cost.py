"""What one run costs, from its shapes alone. Stack sizes and the choice to compile follow from it."""

import math
from dataclasses import dataclass

from chainrule.engine.stack import Stack
from chainrule.nn import Conv2d, HashedLinear


@dataclass(frozen=True)
class Cost:
    parameters: int
    state: int  # values that a step reads and writes: weights, their gradients and the optimizer's slots
    slots: int  # of those, for each weight
    inputs: int  # values in a batch
    activations: int  # values that a step's layers put out or hold
    products: int  # multiply-adds of a step, forward and backward
    matrices: int  # the matrix products and convolutions that they fall into
    layers: int  # a recurrent layer counts once for each of its steps
    convolves: bool  # on the vendor's kernels
    value_bytes: int

    @property
    def working_bytes(self) -> int:
        """What a step touches: each activation has a gradient too."""
        return (self.state + self.inputs + 2 * self.activations) * self.value_bytes

    @property
    def peak_bytes(self) -> int:
        """With the best weights, and as much again for temporaries."""
        return 2 * (self.working_bytes + self.parameters * self.value_bytes)


def cost_of(stack: Stack, batch_size: int) -> Cost:
    """Of the stack's widest and deepest run. It may be on the meta device."""
    network = stack.network
    layers, learning = list(network.walk().values()), network.learning
    parameters = sum(parameter[0].numel() for parameter in network.parameters())
    # A hashed layer spells out its whole matrix, the matrix's gradient and its tables.
    spelled_out = 6 * sum(layer.products for layer in layers if isinstance(layer, HashedLinear))
    first = next((layer.products for layer in layers if layer.products), 0)  # needs no input gradient
    values = sum(math.prod(layer.shape) + layer.workspace for layer in learning)
    slots = 2 + len(stack.optimizer.slot_names) + bool(stack.average)
    return Cost(
        parameters=parameters,
        state=parameters * slots + spelled_out,
        slots=slots,
        inputs=batch_size * math.prod(stack.problem.input_shape),
        activations=batch_size * values,
        products=batch_size * (3 * sum(layer.products for layer in layers) - first)
        + stack.optimizer.products,
        matrices=max(1, 3 * sum(layer.depth for layer in learning if layer.products) - 1),
        layers=sum(layer.depth for layer in learning),
        convolves=any(type(layer) is Conv2d for layer in layers),
        value_bytes=stack.dtype.itemsize,
    )
