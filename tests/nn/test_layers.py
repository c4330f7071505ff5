"""Every layer against two oracles: autograd for its backward, stock torch for its forward."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainrule import nn
from chainrule.engine.module import Module, Recipe, WholeModule
from chainrule.nn import noise
from chainrule.nn.activations import UNITS
from chainrule.nn.layer import widen
from chainrule.nn.mixed import padded
from chainrule.nn.winograd import Winograd

SEEDS = (4, 4, 4, 9, 9, 9)  # every axis has its own size, so that a wrong broadcast cannot pass
RATES = (0.0, 0.2, 0.5, 0.7, 0.1, 0.3)
ROWS = 5
IMAGE = (3, 11, 8)
WIDE = (40, 11, 8)  # enough channels for Winograd's form
WIDE_CONV = nn.Conv2d, {"channels": 48, "kernel": 3, "padding": 1}


def chain(site):
    first = nn.Linear(site, 4)
    inner = nn.Site(first.shape, site.seeds, 1, site.dtype, dropout=site.dropout)
    return nn.Network(site, {"a": first, "b": nn.Activation(inner, "tanh"), "c": nn.Linear(inner, 9)})


def stock_module(shape):
    return torch.nn.Sequential(torch.nn.Linear(*shape, 4), torch.nn.LayerNorm(4), torch.nn.Dropout(0.3))


BLOCK = [
    (nn.Linear, {"units": 7}),
    (nn.LayerNorm, {}),
    (nn.Activation, {"function": "gelu"}),
    (nn.Dropout, {}),
]
NORMED = [(nn.Conv2d, {"channels": 4, "kernel": 3}), (nn.BatchNorm, {}), (nn.MaxPool2d, {"size": 2})]
STRENGTHS = {
    "shift": [0, 1, 2, 3, 0, 1],
    "flip": [False, True, True, False, True, False],
    "cutout": [0, 0.3, 0.5, 0, 0.7, 0.2],
    "brightness": [0, 0.1, 0, 0.5, 1, 2],
    "contrast": [0, 0, 0.3, 0.5, 0.9, 0.1],
}
KNOTS = [(), (-1, 0, 2), (), tuple(i / 10 for i in range(-20, 20)), (-0.5, -0.1, 0, 0.4, 3), (), ()]
CASES = {
    "linear": ((7,), lambda site: nn.Linear(site, 4)),
    "linear, one to one": ((1,), lambda site: nn.Linear(site, 1)),
    "hashed": ((13,), lambda site: nn.HashedLinear(site, 7, tying=0.23)),
    "conv": (IMAGE, lambda site: nn.Conv2d(site, 4, 3)),
    "conv, strided and padded": (IMAGE, lambda site: nn.Conv2d(site, 7, 4, stride=3, padding=2)),
    "wide conv": (WIDE, lambda site: nn.Conv2d(site, 48, 3, padding=1)),
    "wide conv block": (WIDE, lambda site: nn.ConvBlock(site, [WIDE_CONV, *NORMED[1:]])),
    "pooled conv": (IMAGE, lambda site: nn.PooledConv2d(site, 4, 3, padding=1, pool=2)),
    "pooled conv, even kernel": (IMAGE, lambda site: nn.PooledConv2d(site, 7, 2, padding=0, pool=3)),
    "max pool": (IMAGE, lambda site: nn.MaxPool2d(site, 3)),
    "average pool": (IMAGE, lambda site: nn.AvgPool2d(site, 3)),
    "flatten": (IMAGE, nn.Flatten),
    "dropout": ((7,), nn.Dropout),
    "dropout of images": (IMAGE, nn.Dropout),
    "augment": (IMAGE, lambda site: nn.Augment(site, shift=2, flip=True)),
    "augment, each run by its own strengths": (IMAGE, lambda site: nn.Augment(site, **STRENGTHS)),
    "whiten": (IMAGE, lambda site: nn.Whiten(site, (torch.eye(12) + 0.3).tolist(), stride=2)),
    "conv block": (IMAGE, lambda site: nn.ConvBlock(site, NORMED[:2])),
    "conv block with a pool": (IMAGE, lambda site: nn.ConvBlock(site, NORMED)),
    "conv network": (
        IMAGE,
        lambda site: nn.ConvNetwork(site, nn.chain(site, [*NORMED, BLOCK[2], *NORMED[:2]])),
    ),
    "mirror average": (IMAGE, lambda site: nn.MirrorAverage(site, NORMED, STRENGTHS["flip"])),
    "batch norm": ((7,), nn.BatchNorm),
    "batch norm of images": (IMAGE, nn.BatchNorm),
    "elman": ((7, 3), lambda site: nn.Elman(site, 4)),
    "elman over an image": (IMAGE, lambda site: nn.Elman(site, 4, "sigmoid")),
    "elman over one step": ((1,), lambda site: nn.Elman(site, 4, "relu")),
    "threshold": ((3,), lambda site: nn.ThresholdUnits(site, [[1, -2, 0.5], [0, 1, 1]], [0.3, -1])),
    "network": ((7,), chain),
    "layer norm": ((7,), nn.LayerNorm),
    "layer norm of images": (IMAGE, nn.LayerNorm),
    "global pool": (IMAGE, nn.GlobalAvgPool2d),
    "residual": ((7,), lambda site: nn.Residual(site, [*BLOCK, (nn.Residual, {"layers": BLOCK})])),
    "elman of silu": ((7, 3), lambda site: nn.Elman(site, 4, "silu")),
    "robust numbers": ((7,), lambda site: nn.Numbers(site, KNOTS, "robust")),
    "quantiles and pieces": ((7,), lambda site: nn.Numbers(site, KNOTS, "quantile", pieces=4)),
    "pieces": ((7,), lambda site: nn.Numbers(site, KNOTS, "none", pieces=2)),
    "periodic": ((7,), lambda site: nn.Periodic(site, 3, 4, frequency_scale=0.5)),
    "bounds": ((2,), lambda site: nn.Bounds(site, [[(-1, run / 4), (0, 1)] for run in range(6)])),
    "input scale": ((7,), lambda site: nn.InputScale(site, waves=2)),
    "scaled network": (
        (7,),
        lambda site: nn.ScaledNetwork(site, nn.chain(site, [(nn.InputScale, {}), BLOCK[3], *BLOCK])),
    ),
    "stock module": ((7,), lambda site: Module(site, Recipe(stock_module, "Stock"))),
} | {
    name: ((7,), lambda site, name=name: nn.Activation(site, name))
    for name, unit in UNITS.items()
    if unit.backward
}


def build(shape, make, device="cpu", rows=ROWS, streams=None):
    """A layer whose parameters all differ, an input for it, and a training mode."""
    torch.manual_seed(0)
    layer = make(nn.Site(shape, SEEDS, dtype=torch.float64, dropout=RATES))
    for parameter in layer.parameters():
        parameter.normal_()
    x = torch.randn(streams or len(SEEDS), *shape, rows, dtype=torch.float64)
    keys = noise.hashes(noise.seed_keys([4, 9]), rows)
    return layer.to(device), x.to(device), nn.Mode(training=True, keys=keys.to(device))


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-10, atol=1e-10)


def assert_backward_matches_autograd(layer, x, mode):
    inputs = {"x": x.requires_grad_()} | {name: p.requires_grad_() for name, p in layer.named_parameters()}
    y, saved = layer.forward(x, mode)
    dy = torch.randn_like(y)
    gradients = torch.autograd.grad(y, list(inputs.values()), dy, materialize_grads=True)
    wanted = dict(zip(inputs, gradients, strict=True))
    with torch.no_grad():
        dx, grads = layer.backward(dy, saved)
    assert_close({"x": dx, **grads}, wanted)


def mixture(device="cpu"):
    """Of three depths and many widths. Its stock twins are its runs' own networks, in test_mixed.py."""
    hidden = [[4, 9, 3], [6, 2, 5], [3, 8], [8, 2], [11], [1]]
    units = ["tanh", "sigmoid", "sigmoid", "silu", "relu", "softplus"]
    chains = [
        [
            spec
            for n in own
            for spec in [(nn.Linear, {"units": n}), (nn.Activation, {"function": unit}), BLOCK[3]]
        ]
        for own, unit in zip(hidden, units, strict=True)
    ]
    return build((7,), lambda site: nn.Network(site, nn.chain(site, padded(chains), 0)), device)


def test_a_scale_s_gradient_follows_from_the_next_layer_s():
    layer, x, mode = build(*CASES["scaled network"])
    y, saved = layer.forward(x, mode)
    assert_close(layer.backward(y, list(saved), need_dx=False)[1], layer.backward(y, saved)[1])


def test_a_mixtures_backward_matches_autograd(device):
    assert_backward_matches_autograd(*mixture(device))


def test_every_layer_has_a_case():
    def descendants(kind):
        return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}

    ours = {kind for kind in descendants(nn.Layer) if kind.__module__.startswith("chainrule.")}
    covered = {type(build(*case)[0]) for case in CASES.values()} | {
        WholeModule,
        *map(type, mixture()[0].modules()),
    } & ours
    assert {kind for kind in ours if not kind.__name__.startswith("_")} == covered


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("name", CASES)
def test_backward_matches_autograd(name, rows, device):
    assert_backward_matches_autograd(*build(*CASES[name], device, rows))


@pytest.mark.parametrize("name", CASES)
def test_backward_matches_autograd_in_evaluation(name):
    layer, x, _ = build(*CASES[name])
    assert_backward_matches_autograd(layer, x, nn.Mode())


@pytest.mark.parametrize("name", CASES)
def test_forward_matches_stock_torch(name):
    layer, x, mode = build(*CASES[name])
    layer.forward(x, mode)  # moves batch norm's running averages
    y, _ = layer.forward(x, nn.Mode())
    assert y.shape == (len(SEEDS), *layer.shape, ROWS)
    for run in range(len(SEEDS)):
        assert_close(y[run], layer.to_torch(run).eval()(x[run].movedim(-1, 0)).movedim(0, -1))


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("name", [name for name in CASES if build(*CASES[name])[0].shares_input])
def test_a_shared_input_acts_as_its_copies_would(name, streams):
    layer, x, mode = build(*CASES[name], streams=streams)
    (y, saved), (wide_y, wide_saved) = (layer.forward(a, mode) for a in (x, widen(x, len(SEEDS))))
    assert_close(widen(y, len(SEEDS)), wide_y)
    if list(layer.parameters()):
        dy = torch.randn_like(y)
        assert_close(layer.backward(dy, saved, False)[1], layer.backward(dy, wide_saved, False)[1])


@pytest.mark.parametrize("name", CASES)
def test_nan_in_one_run_stays_there(name):
    layer, x, mode = build(*CASES[name])
    x[2] = torch.nan
    y, saved = layer.forward(x, mode)
    dx, grads = layer.backward(y, saved)
    for tensor in (y, dx, *grads.values()):
        assert tensor[[0, 1, 3, 4, 5]].isfinite().all()


sizes = st.integers(1, 4)


@given(st.tuples(sizes, st.integers(7, 12), st.integers(7, 12)), sizes, sizes, sizes, st.integers(0, 2))
def test_convolution_matches_the_patch_matrix_formula(shape, channels, kernel, stride, padding):
    layer, x, mode = build(shape, lambda site: nn.Conv2d(site, channels, kernel, stride, padding))
    y, saved = layer.forward(x, mode)
    dy = torch.randn_like(y)
    dx, grads = layer.backward(dy, saved)
    geometry = {"kernel_size": kernel, "stride": stride, "padding": padding}
    for run in range(len(SEEDS)):
        patches = torch.nn.functional.unfold(x[run].movedim(-1, 0), **geometry)  # (B, C·k², H·W)
        w, delta = layer.weight[run].flatten(1), dy[run].movedim(-1, 0).flatten(2)
        assert_close(y[run].movedim(-1, 0).flatten(2), w @ patches + layer.bias[run, :, None])
        assert_close(grads["weight"][run].flatten(1), (delta @ patches.mT).sum(0))
        assert_close(dx[run].movedim(-1, 0), torch.nn.functional.fold(w.T @ delta, shape[1:], **geometry))


@given(st.tuples(sizes, st.integers(7, 12), st.integers(7, 12)), sizes, sizes, st.integers(0, 2), sizes)
def test_pooled_convolution_at_any_shape(shape, channels, kernel, padding, pool):
    layer, x, mode = build(shape, lambda site: nn.PooledConv2d(site, channels, kernel, padding, pool))
    assert_close(layer.forward(x, mode)[0][1], layer.to_torch(1)(x[1].movedim(-1, 0)).movedim(0, -1))
    assert_backward_matches_autograd(layer, x, mode)


@given(st.integers(3, 13), st.integers(3, 13), st.integers(0, 2), st.booleans())
def test_winograd_s_form_is_the_convolution_at_any_size(height, width, padding, single):
    dtype, tolerance = (torch.float32, 3e-6) if single else (torch.float64, 1e-13)
    torch.manual_seed(0)
    x, w = torch.randn(1, 2, height, width, ROWS).double(), torch.randn(1, 7, 2, 3, 3).double()
    y = torch.conv2d(x.requires_grad_()[0].movedim(-1, 0), w.requires_grad_()[0], padding=padding)
    y = y.movedim(0, -1)[None]
    dy = torch.randn(y.shape)
    form = Winograd(height, width, padding, dtype)
    with torch.no_grad():
        ours, saved = form.forward(x.to(dtype), w.to(dtype))
        gradients = form.backward(dy.to(dtype), saved, need_dx=True)
    for got, wanted in zip(
        (ours, *gradients), (y, *torch.autograd.grad(y, (x, w), dy.double())), strict=True
    ):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


def test_only_wide_convolutions_take_winograd_s_form():
    assert build(*CASES["wide conv"])[0].winograd and not build(*CASES["conv"])[0].winograd


@pytest.mark.parametrize("name", ["max pool", "pooled conv"])
def test_ties_in_a_pool_pass_the_gradient_once(name):
    layer, x, mode = build(*CASES[name])
    assert_backward_matches_autograd(layer, torch.zeros_like(x), mode)


def test_elman_matches_torch_rnn():
    layer, x, mode = build(*CASES["elman"])
    rnn = torch.nn.RNN(3, 4, batch_first=True).double()
    tensors = layer.weight[3], layer.recurrent_weight[3], layer.bias[3], torch.zeros(4)
    rnn.load_state_dict(dict(zip(rnn.state_dict(), tensors, strict=True)))
    assert_close(layer.forward(x, mode)[0][3].T, rnn(x[3].movedim(-1, 0))[1][0])


def test_batch_norm_trains_as_torch_does():
    layer, x, mode = build(*CASES["batch norm of images"])
    stock = layer.to_torch(1).train()
    assert_close(layer.forward(x, mode)[0][1], stock(x[1].movedim(-1, 0)).movedim(0, -1))
    assert_close((layer.mean[1], layer.variance[1]), (stock.running_mean, stock.running_var))


@pytest.mark.parametrize("name", ["conv block", "conv block with a pool", "wide conv block"])
def test_a_block_trains_as_torch_s_layers_do_with_scales_of_both_signs(name):
    layer, x, mode = build(*CASES[name])
    assert layer.norm1.scale[1].min() < 0 < layer.norm1.scale[1].max()
    stock = layer.to_torch(1).train()
    assert_close(layer.forward(x, mode)[0][1], stock(x[1].movedim(-1, 0)).movedim(0, -1))
    assert_close(
        (layer.norm1.mean[1], layer.norm1.variance[1]), (stock[1].running_mean, stock[1].running_var)
    )


def test_cutout_brightness_and_contrast_reach_their_strengths_and_go_no_further():
    strengths = {"cutout": [0, 0.5, 0] * 2, "brightness": [0, 0, 0.3] * 2, "contrast": [0, 0, 0.2] * 2}
    layer, x, mode = build((3, 8, 12), lambda site: nn.Augment(site, **strengths), rows=400, streams=1)
    plain, cut, lit = layer.forward(x, mode)[0][:3].flatten(1, 3)
    x = x[0].flatten(0, 2)
    assert torch.equal(plain, x)
    assert ((cut == x) | (cut == 0)).all()
    assert ((cut == 0).sum(0).min(), (cut == 0).sum(0).max()) == (
        3 * 2 * 3,
        3 * 4 * 6,
    )  # in a corner, and whole
    for change, most in ((lit.mean(0) - x.mean(0), 0.3), (lit.std(0) / x.std(0) - 1, 0.2)):
        assert -most <= change.min() < -0.95 * most and 0.95 * most < change.max() <= most


def test_hashed_weights_are_shared_evenly_and_with_both_signs():
    layer, _, _ = build((40,), lambda site: nn.HashedLinear(site, 50, tying=1 / 16))
    values, uses = layer.matrix()[0].abs().unique(return_counts=True)
    assert torch.equal(values, layer.weight[0].abs().sort().values)
    assert uses.tolist() == [16] * 125
    assert abs(layer.sign.mean()) < 0.1


def test_augmentation_makes_every_shift_and_mirror_image_and_nothing_else():
    layer, _, mode = build((1, 5, 5), lambda site: nn.Augment(site, shift=1, flip=True), rows=400)
    x = torch.zeros(2, 1, 5, 5, 400)
    x[:, 0, 2, 1], x[:, 0, 2, 2] = 1, 2
    found = {
        tuple(tuple((image == value).nonzero()[0].tolist()) for value in (1, 2))
        for image in layer.forward(x, mode)[0][0, 0].unbind(-1)
    }
    assert found == {((i, j + side), (i, j)) for i in (1, 2, 3) for j in (1, 2, 3) for side in (-1, 1)}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("step", [0, 0, 0.5, 1, 1]),
        ("sign", [-1, -1, 0, 1, 1]),
        ("piecewise_linear", [0, 0.25, 0.5, 0.75, 1]),
        ("relu", [0, 0, 0, 0.25, 2]),
    ],
)
def test_units_have_their_textbook_values(name, values):
    assert UNITS[name].forward(torch.tensor([-2, -0.25, 0, 0.25, 2])).tolist() == values


@pytest.mark.parametrize(
    ("init", "variance"), [("he", 2 / 300), ("xavier", 2 / 400), ("normal", 1 / 300), ("uniform", 1 / 900)]
)
def test_initial_weights_have_their_variance(init, variance):
    weight = nn.Linear(nn.Site((300,), (0, 0, 1), init=init), 100).weight
    assert weight[0].var().item() == pytest.approx(variance, rel=0.03)
    assert torch.equal(weight[0], weight[1])
    assert not torch.equal(weight[0], weight[2])


class Twice(nn.Layer):
    """As a user would nest layers: by hand, on the site that was given."""

    def __init__(self, site):
        super().__init__(site)
        self.one, self.other = nn.Linear(site, 7), nn.Linear(site.child((7,)), 7)
        self.first, self.second = nn.Dropout(site), nn.Dropout(site.child((7,)))


def test_nested_layers_draw_their_own_weights_and_masks():
    site = nn.Site((7,), SEEDS, dropout=RATES)
    layer, (_, x, mode) = Twice(site), build(*CASES["dropout"], rows=50)
    assert not torch.equal(layer.one.weight, layer.other.weight)
    assert not torch.equal(layer.first.forward(x, mode)[0], layer.second.forward(x, mode)[0])
    assert layer.draws and list(layer.walk()) == ["one", "other", "first", "second"]
