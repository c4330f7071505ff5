"""Torch's process-wide choices of kernel, set for the length of a block and then put back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from chainrule.engine.cost import cost_of
from chainrule.engine.stack import Stack
from chainrule.nn import Mode

# Below this many multiply-adds in a step's mean product, oneDNN's longer call outweighs its faster kernel.
ONEDNN_FROM_PRODUCTS = 1_000_000

_backends: Any = torch.backends
_CUDNN = (_backends.cudnn.conv, _backends.cudnn.rnn)
_MATMUL = (_backends.cuda.matmul, _backends.mkldnn.matmul)
# From the general to the particular: one that is "none" inherits.
_OWNERS = (_backends, _backends.cudnn, *_CUDNN, *_MATMUL, _backends.mkldnn.conv, _backends.mkldnn.rnn)


def _set(settings: ExitStack, owner: Any, name: str, value: Any) -> None:
    settings.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def float32_precision(tf32: bool = False, onednn: bool = False) -> Iterator[None]:
    """True float32 unless `tf32`, and the same bits every time.

    Torch has an older and a newer set of flags, and refuses to read the older while the two disagree.
    Lightning and the compiler read the older. So the newer are cleared first, and both are then set alike.
    """
    with ExitStack() as settings:
        for owner in _OWNERS:
            _set(settings, owner, "fp32_precision", "none")
        settings.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        try:
            cudnn_tf32 = _backends.cudnn.allow_tf32
        except RuntimeError:  # it disagrees with the cleared flags, so it is on
            cudnn_tf32 = True
        settings.callback(setattr, _backends.cudnn, "allow_tf32", cudnn_tf32)
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        _backends.cudnn.allow_tf32 = tf32
        _backends.mkldnn.matmul.fp32_precision = "bf16" if onednn else "ieee"
        _set(settings, _backends.cudnn, "deterministic", True)
        _set(settings, _backends.cudnn, "benchmark", False)
        yield


def onednn_is_faster() -> bool:
    """MKL, torch's default, is the faster on Intel's processors, and leaves the AVX-512 of AMD's unused."""
    processor = torch.cpu.get_capabilities()
    return (
        "AMD" in processor.get("cpu_name", "")
        and bool(processor.get("avx512_f"))
        and not processor.get("amx_tile")
    )


def onednn_is_exact(compute: Callable[[], Sequence[Tensor]]) -> bool:
    """Whether the float32 products of `compute` can go to oneDNN, and stay true float32.

    Torch hands it float32 products only when they *may* round to bfloat16, and oneDNN takes up that offer
    only on AMX hardware. It picks its kernel by shape, so those that it is to serve are tried both ways.
    """
    results = []
    for onednn in (False, True):
        with float32_precision(onednn=onednn):
            results.append([tensor.flatten(1) for tensor in compute()])
    # Rounding to bfloat16 is off by 2e-3 in every run. A unit that crosses a kink is off in one.
    errors = [
        ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).nanmedian()
        for wanted, got in zip(*results, strict=True)
    ]
    return not any(error > 2e-5 for error in errors)


def suits_onednn(stack: Stack, x: Tensor, y: Tensor, batch_size: int) -> bool:
    """Whether a stack's products are large enough for oneDNN, and exact there, on rows like these."""
    if not (x.is_cpu and onednn_is_faster() and stack.dtype == torch.float32 and not stack.in_bfloat16):
        return False
    batch = [part[:batch_size].expand(len(stack.streams), *part[:batch_size].shape) for part in (x, y)]
    cost = cost_of(stack, batch[0].shape[1])
    if cost.products * stack.runs < ONEDNN_FROM_PRODUCTS * cost.matrices:
        return False

    def products() -> list[Tensor]:
        grads = stack.gradients(batch[0].contiguous(), batch[1], Mode())[1]
        return [stack.scores(x[: stack.chunk_rows]), *(grad for grad in grads.values() if grad.ndim > 2)]

    return onednn_is_exact(products)
