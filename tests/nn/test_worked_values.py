"""Small cases whose answers are known by hand."""

import numpy as np
import pytest
import torch

import chainrule
from chainrule import nn
from chainrule.build import build_stack
from chainrule.problem import Problem

CORNERS = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])


class Square(nn.Layer):
    """Squares its inputs from `first` on."""

    def __init__(self, site, first):
        super().__init__(site)
        self.squared = (torch.arange(site.shape[0]) >= first).view(-1, 1)

    def forward(self, x, mode):
        return torch.where(self.squared, x * x, x), x

    def backward(self, dy, saved, need_dx=True):
        return torch.where(self.squared, 2 * saved * dy, dy), {}


def site(inputs):
    return nn.Site((inputs,), (0,), dtype=torch.float64)


def affine(weights, bias=0.0):
    layer = nn.Linear(site(len(weights[0])), len(weights))
    layer.weight[0], layer.bias[0] = torch.tensor(weights), bias
    return layer


def value_and_gradient(layers, x):
    network = nn.Network(site(len(x)), {str(place): layer for place, layer in enumerate(layers)})
    z, saved = network.forward(torch.tensor(x, dtype=torch.float64).view(1, -1, 1), nn.Mode())
    return z.item(), network.backward(torch.ones_like(z), saved)[0].flatten().tolist()


def test_the_chain_rule_on_a_line():
    """Y = X², Z = 2Y + 1 gives dZ/dX = 4X."""
    assert value_and_gradient([Square(site(1), 0), affine([[2.0]], 1.0)], [3]) == (19, [12])


def test_the_chain_rule_over_shared_inputs():
    """Y₁ = X₁ + X₂², Y₂ = X₂ + X₃², Z = Y₁² + Y₂²"""
    copies = affine([[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]])
    sums = affine([[1, 0, 1, 0], [0, 1, 0, 1]])
    layers = [copies, Square(site(4), 2), sums, Square(site(2), 0), affine([[1, 1]])]
    assert value_and_gradient(layers, [1, 2, 3]) == (146, [10, 62, 132])


def test_the_two_layer_regressor(compose):
    """∂C/∂vᵢ = −(y − f) g(wᵢ·x) and ∂C/∂wᵢ = −(y − f) vᵢ g′(wᵢ·x) x"""
    config = compose("model.hidden=[3]", "model.activation=tanh", "trainer.precision=64")
    stack = build_stack([config], Problem("regression", (2,), 1))
    x, y = torch.tensor([0.5, -2.0], dtype=torch.float64), 1.5
    w, v = stack.weights["linear1.weight"][0], stack.weights["linear2.weight"][0, 0]
    g = torch.tanh(w @ x)
    _, grads = stack.gradients(x.view(1, 1, 2), torch.tensor([[[y]]]), nn.Mode())
    torch.testing.assert_close(grads["linear2.weight"][0, 0], -(y - v @ g) * g)
    torch.testing.assert_close(grads["linear1.weight"][0], -(y - v @ g) * torch.outer(v * (1 - g * g), x))


def test_least_squares(train, sweep, tmp_path):
    np.savez(tmp_path / "line.npz", x=[[1], [3], [2], [1.5], [4]], y=[1, 2.2, 2, 1.9, 3.1])
    data = ["data=arrays", f"data.path='{tmp_path}/line.npz'", "data.val_fraction=0", "data.test_fraction=0"]
    train(*data, "model=linear", "optim=sgd", "optim.lr=0.5", "optim.momentum=0", "trainer.max_epochs=40")
    b, at_one = np.ravel(chainrule.load(sweep).predict(np.array([[0.0], [1.0]])))
    assert (at_one - b, b) == pytest.approx((0.584483, 0.695690), abs=2e-6)


@pytest.mark.parametrize(
    ("weights", "thresholds", "truth"),
    [
        ("[[[1,1]]]", "[[1.5]]", [0, 0, 0, 1]),
        ("[[[1,1]]]", "[[0.5]]", [0, 1, 1, 1]),
        ("[[[-1,0]]]", "[[-0.5]]", [1, 1, 0, 0]),
        ("[[[1,1]]]", "[[1]]", [0, 0, 0, 1]),  # a sum equal to the threshold does not fire
        ("[[[1,1],[1,1]],[[1,-1]]]", "[[0.5,1.5],[0.5]]", [0, 1, 1, 0]),
    ],
)
def test_gates(compose, weights, thresholds, truth):
    config = compose("model=threshold", f"model.weights={weights}", f"model.thresholds={thresholds}")
    stack = build_stack([config], Problem("classification", (2,), 2))
    assert stack.loss.decide(stack.scores(CORNERS))[0].tolist() == truth


def test_the_perceptron_follows_rosenblatts_rule(compose):
    stack = build_stack(
        [compose("model=perceptron", "trainer.precision=64")], Problem("classification", (2,), 2)
    )
    w, b = stack.weights["linear1.weight"][0, 0].numpy().copy(), 0.0
    for x, y in list(zip(CORNERS.numpy(), [0, 0, 0, 1], strict=True)) * 30:
        error = y - (w @ x + b > 0)
        w, b = w + 0.05 * error * x, b + 0.05 * error
        stack.step(torch.from_numpy(x).view(1, 1, 2), torch.tensor([[y]]), nn.Mode(training=True))
    np.testing.assert_allclose(stack.weights["linear1.weight"][0, 0], w, atol=1e-12)
    assert stack.loss.decide(stack.scores(CORNERS))[0].tolist() == [0, 0, 0, 1]
