"""The weight gradient folded into the update: where it is done, and that it changes nothing."""

import pytest
import torch

from chainrule.build import build_stack
from chainrule.engine.backends import compiler
from chainrule.engine.backends.fusion import descend_along_product, fuse_updates
from chainrule.engine.runner import Step, shuffle


@descend_along_product.register_kernel("cpu")
def plainly(w, v, delta, a, alpha, rate):
    v.mul_(alpha).add_((delta @ a).view_as(v))
    w.sub_(rate * v)


@pytest.mark.parametrize(
    ("overrides", "fused"),
    [
        ("optim.momentum=0.5,0.9", 1),
        ("optim.weight_decay=0.1 optim.max_norm=1", 1),
        ("model=cnn model.channels=[17] model.hidden=[40]", 1),
        ("optim.l2=0.1", 0),
        ("optim.clip_norm=0.1", 0),
        ("optim.momentum_kind=nesterov", 0),
        ("optim.momentum_kind=one_step", 0),
        ("optim.momentum=0", 0),
        ("optim=adamw", 0),
        ("model.tying=0.5", 0),
        ("model.hidden=[7]", 0),
        ("trainer.precision=64", 0),
        ("trainer.precision=bf16-mixed", 0),
    ],
)
def test_only_a_plain_heavy_ball_step_is_fused(configs, digits, monkeypatch, overrides, fused):
    graphs = []

    def interpreted(function, inputs, library):
        graphs.append(fuse_updates(compiler._graph(function, inputs)))
        return lambda tensors: graphs[0](*tensors)

    monkeypatch.setattr(compiler, "_loaded", {})
    monkeypatch.setattr(compiler, "_for_cpu", interpreted)
    runs = configs("seed=0,1", "optim.lr=0.1,0.2", *overrides.split())
    ours, plain = (Step(build_stack(runs, digits.problem)) for _ in range(2))
    x, y = torch.from_numpy(digits.train.x), torch.from_numpy(digits.train.y)
    batch = x, y, *(part[:, :20].clone() for part in shuffle(plain.stack.streams, 0, len(x)))
    for step in [compiler.compiled(ours, *batch), plain] * 3:
        step(*batch)
    assert graphs[0].code.count("chainrule.descend_along_product") == fused
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_product_never_moves_past_a_write_to_its_operand(overwritten):
    def step(w, v, delta, a, alpha, other):
        gradient = torch.bmm(delta, a)
        (a if overwritten else other)[0].mul_(2)
        w.addcmul_(torch.addcmul(gradient, v, alpha, out=v), other, value=-1)

    shapes = [(1, 32, 4), (1, 32, 4), (1, 32, 8), (1, 8, 4), (1, 1, 1), (1, 1, 1)]
    graph = fuse_updates(compiler._graph(step, [torch.ones(shape) for shape in shapes]))
    assert ("descend_along_product" in graph.code) != overwritten


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("streams", "sharing", "units", "inputs", "rows"), [(3, 2, 37, 70, 21), (1, 1, 64, 5, 1)]
)
def test_the_kernel_matches_the_plain_update(streams, sharing, units, inputs, rows):
    torch.manual_seed(0)
    runs = streams * sharing
    shapes = [(runs, units, inputs)] * 2 + [(streams, sharing * units, rows), (streams, rows, inputs)]
    wanted = [torch.randn(shape, dtype=torch.float64) for shape in [*shapes, (runs, 1, 1), (runs, 1, 1)]]
    if runs > 1:  # the first run has diverged, in the same tile as the second
        wanted[2][0, :units] = torch.nan
    got = [tensor.to("cuda", torch.float32) for tensor in wanted]
    descend_along_product(*got)
    plainly(*wanted)
    torch.testing.assert_close([t.cpu().double() for t in got], wanted, rtol=1e-5, atol=1e-5, equal_nan=True)
