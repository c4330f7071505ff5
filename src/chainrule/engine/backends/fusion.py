"""Folding a weight gradient into its update, in a traced step for a GPU.

cuBLAS writes δ aᵀ to memory, and the update reads it back. One kernel that does both spares that trip, and
multiplies while it waits for the weights. The layers and optimizers know nothing of it.
"""

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

aten = torch.ops.aten

# With more rows the product dominates, and with fewer units a tile is part empty: cuBLAS keeps those.
MOST_ROWS = 256
LEAST_UNITS = 32


@torch.library.custom_op("chainrule::descend_along_product", mutates_args=("w", "v"), device_types="cuda")
def descend_along_product(
    w: Tensor, v: Tensor, delta: Tensor, a: Tensor, alpha: Tensor, rate: Tensor
) -> None:
    """v ← α v + δ a, then w ← w − γ v, for δ (S, units, B) and a (S, B, inputs)."""
    from chainrule.engine.backends.fused_kernel import launch

    launch(w, v, delta.contiguous(), a.contiguous(), alpha, rate)


def _is_only_for(node: object, target: object) -> bool:
    """Whether `node` calls `target`, for a result that is used once."""
    return isinstance(node, Node) and node.target is target and len(node.users) == 1


def _overwritten(operands: list[Node], start: Node, end: Node) -> bool:
    """Whether an operation between two others writes to these tensors."""
    storages, node = [operand.meta["val"].untyped_storage() for operand in operands], start
    while (node := node.next) is not end:
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            written = node.meta.get("val")
            if not isinstance(written, Tensor) or written.untyped_storage() in storages:
                return True
    return False


def _operands(update: Node) -> list[Node] | None:
    """Those of `descend_along_product`, if `update` ends a heavy-ball step along a product that suits it."""
    if update.kwargs != {"value": -1} or len(update.all_input_nodes) != 3:
        return None
    w, velocity, rate = update.all_input_nodes
    if not _is_only_for(velocity, aten.addcmul.out) or velocity.kwargs != {"out": velocity.args[1]}:
        return None
    gradient, v, alpha = velocity.all_input_nodes
    while _is_only_for(gradient, aten.view.default):
        gradient = gradient.all_input_nodes[0]
    if not _is_only_for(gradient, aten.bmm.default):
        return None
    if _overwritten(gradient.all_input_nodes, gradient, update):
        return None
    operands = [w, v, *gradient.all_input_nodes, alpha, rate]
    tensors = [operand.meta["val"] for operand in operands]
    _, units, rows = tensors[2].shape
    plain = all(t.dtype == torch.float32 and t.is_contiguous() and t.numel() < 2**31 for t in tensors)
    return operands if plain and units >= LEAST_UNITS and rows <= MOST_ROWS else None


def fuse_updates(step: GraphModule) -> GraphModule:
    graph = step.graph
    updates = graph.find_nodes(op="call_function", target=aten.addcmul_.default)
    for update, operands in [(update, _operands(update)) for update in updates]:
        if operands:
            velocity = update.all_input_nodes[1]
            with graph.inserting_before(update):
                graph.call_function(torch.ops.chainrule.descend_along_product.default, tuple(operands))
            update.replace_all_uses_with(operands[0])
            graph.erase_node(update)
            graph.erase_node(velocity)  # the compiler drops the product, which nothing reads now
    step.recompile()
    return step
