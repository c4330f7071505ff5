"""Three ways to convolve for many runs at once, each timed forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from limits import best_seconds
from torch import Tensor

from chainrule.engine.backends.precision import float32_precision, onednn_is_faster

BATCH = 128
SHAPES = [(8, 1, 6, 5, 32), (8, 6, 16, 5, 14), (2, 3, 32, 3, 34), (2, 32, 64, 3, 16)]


def grouped(x: Tensor, w: Tensor) -> tuple:
    planes = x.movedim(-1, 0).flatten(1, 2).contiguous(memory_format=torch.channels_last)
    return partial(F.conv2d, groups=len(x)), [(planes, w.flatten(0, 1).to(memory_format=torch.channels_last))]


def per_run(x: Tensor, w: Tensor) -> tuple:
    return F.conv2d, [grouped(x[[run]], w[[run]])[1][0] for run in range(len(x))]


def patch_matrix(x: Tensor, w: Tensor) -> tuple:
    def convolve(x: Tensor, w: Tensor) -> Tensor:
        patches = x.unfold(2, w.shape[-1], 1).unfold(3, w.shape[-1], 1).permute(0, 1, 5, 6, 2, 3, 4)
        return w.flatten(2) @ patches.flatten(1, 3).flatten(2)

    return convolve, [(x, w)]


FORMS = {"grouped": grouped, "per run": per_run, "patch matrix": patch_matrix}


def _seconds(convolve, operands: list[tuple[Tensor, Tensor]], first_layer: bool) -> float:
    leaves = [(x.detach().requires_grad_(not first_layer), w.detach().requires_grad_()) for x, w in operands]

    def step() -> None:
        for x, w in leaves:
            y = convolve(x, w)
            torch.autograd.grad(y, [w] if first_layer else [x, w], y.detach())

    return best_seconds(step, leaves[0][0].device)


def time_forms(device: torch.device) -> Iterator[tuple[str, list[float]]]:
    for runs, inputs, channels, kernel, side in SHAPES:
        runs *= 8 if device.type == "cuda" else 1
        x = torch.randn(runs, inputs, side, side, BATCH, device=device)
        w = torch.randn(runs, channels, inputs, kernel, kernel, device=device)
        with float32_precision(onednn=onednn_is_faster()):
            seconds = [_seconds(*form(x, w), first_layer=inputs <= 3) for form in FORMS.values()]
        yield f"{runs} × {inputs} → {channels}, {kernel}, {side}", seconds
