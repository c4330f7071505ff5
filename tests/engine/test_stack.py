"""The step that trains, against torch.nn with torch.optim."""

import pytest
import torch
import torch.nn.functional as F

from chainrule.build import build_stack, optim_settings
from chainrule.engine.runner import Rows, Runner, shuffle
from chainrule.nn import Mode
from chainrule.nn.schedules import Schedules

BATCH = 63  # of 1,257 rows: nineteen full batches and a short one
RATES = "optim.lr=0.01,0.03"


class MuonBySvd(torch.optim.AdamW):
    """torch.optim.Muon's rule, without its bfloat16, and with its polynomial applied to singular values."""

    def __init__(self, hidden, groups, optim):
        super().__init__(groups, optim.lr, (optim.momentum, optim.beta2), optim.eps)
        self.optim, self.means = optim, {weight: torch.zeros_like(weight) for weight in hidden}

    @torch.no_grad()
    def step(self):
        super().step()
        beta, rate = self.optim.momentum, self.optim.lr * self.optim.matrix_gain
        for weight, mean in self.means.items():
            mean.mul_(beta).add_(weight.grad, alpha=1 - beta)
            u, s, vt = torch.linalg.svd((beta * mean + (1 - beta) * weight.grad).flatten(1), False)
            s = s / (s.norm() + 1e-7)
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            weight -= rate * ((u * s @ vt).view_as(weight) + self.optim.weight_decay * weight)
            weight.grad = None


def stock_optimizer(optim, model):
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = {
        "params": [parameter for parameter in model.parameters() if parameter.ndim == 1],
        "weight_decay": 0,
    }
    if optim.name == "muon":
        groups = [{"params": weights[-1:], "weight_decay": optim.weight_decay}, others]
        return weights, MuonBySvd(weights[:-1], groups, optim)
    if optim.name == "adamw":
        groups = [{"params": weights, "weight_decay": optim.weight_decay}, others]
        return weights, torch.optim.AdamW(groups, optim.lr, (optim.momentum, optim.beta2), optim.eps)
    groups = [{"params": weights, "weight_decay": optim.l2}, others]
    return weights, torch.optim.SGD(
        groups, optim.lr, optim.momentum, nesterov=optim.momentum_kind == "nesterov"
    )


@pytest.mark.parametrize(
    "overrides",
    [
        [RATES, "optim.momentum=0,0.9", "optim.l2=0,0.01"],
        [RATES, "optim.momentum=0"],
        [RATES, "optim.momentum_kind=nesterov", "model.activation=tanh", "model.hidden=[17,9]"],
        ["optim=adamw", "optim.weight_decay=0,0.1", "optim.momentum=0.8,0.9", "model.activation=sigmoid"],
        ["optim.l1=0,0.001", "optim.max_norm=0,1.2", "optim.clip_norm=0,0.3"],
        [RATES, "model=cnn", "model.channels=[3,5]", "model.hidden=[11]", "model.activation=tanh"],
        [RATES, "model=cnn", "model.channels=[17]", "model.strides=2", "model.batch_norm=true"],
        [RATES, "model=cnn", "model.channels=[3]", "model.pooling=avg", "model.hidden=[]"],
        [
            "label_smoothing=0,0.2",
            "model.depth=3",
            "model.residual=true",
            "model.layer_norm=true",
            "model.activation=gelu",
        ],
        ["optim=adamw", "optim.beta2=0.9,0.99", "optim.eps=1e-8,1e-3", "model.activation=silu"],
        ["optim=muon", "optim.matrix_gain=3,10", "optim.weight_decay=0,0.5", "model.hidden=[70,9]"],
        ["optim=muon", "model=cnn", "model.channels=[3,5]", "model.hidden=[]", "model.activation=tanh"],
        ["optim.momentum_kind=heavy_ball,nesterov"],
        [RATES, "backprop=autograd", "model.batch_norm=true"],
    ],
    ids=" ".join,
)
def test_twenty_steps_match_stock_torch(configs, digits, overrides, device):
    runs = configs("seed=0,1", "trainer.precision=64", *overrides)
    stack = build_stack(runs, digits.problem).to(device)
    models = [stack.network.to_torch(run).train() for run in range(len(runs))]
    x, y = (torch.from_numpy(part).to(device) for part in (digits.train.x, digits.train.y))
    Runner(stack, Rows(x, y, None, [len(x)]), BATCH).run(0, 0, 20)

    features = stack.features(x[None])[0].movedim(-1, 0)
    orders, _ = shuffle(stack.streams, 0, len(x))
    for run, (config, model) in enumerate(zip(runs, models, strict=True)):
        optim, total = config.optim, 0.0
        weights, optimizer = stock_optimizer(optim, model)
        for rows in orders[config.seed].split(BATCH):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(features[rows]), y[rows], label_smoothing=config.label_smoothing)
            loss.backward()
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
            for parameter in model.parameters():
                parameter.grad *= min(1, optim.clip_norm / norm) if optim.clip_norm else 1
            sum(optim.l1 * weight.abs().sum() for weight in weights).backward()
            optimizer.step()
            for weight in weights if optim.max_norm else []:
                weight.data *= (optim.max_norm / weight.data.norm(dim=1, keepdim=True)).clamp(max=1)
            total += loss.item() * len(rows)
        for got, wanted in zip(stack.network.to_torch(run).parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(got, wanted, rtol=1e-9, atol=1e-10)
        assert stack.loss_sum[run].item() == pytest.approx(total, rel=1e-10)


def test_one_step_momentum_remembers_only_the_last_gradient(compose, digits):
    stack = build_stack([compose("optim.momentum_kind=one_step", "trainer.precision=64")], digits.problem)
    batch = torch.from_numpy(digits.train.x[None, :9]), torch.from_numpy(digits.train.y[None, :9]), Mode()
    weight, last = stack.weights["linear1.weight"], 0
    for _ in range(4):
        gradient = stack.gradients(*batch)[1]["linear1.weight"]
        wanted = weight - 0.05 * gradient - 0.9 * 0.05 * last
        stack.step(*batch)
        torch.testing.assert_close(weight, wanted)
        last = gradient


STOCK = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("keys", "moves", "stock"),
    [
        ("optim.schedule=cosine", 1, lambda optimizer: STOCK.CosineAnnealingLR(optimizer, 25)),
        ("optim.schedule=step", 1, lambda optimizer: STOCK.StepLR(optimizer, 10, 0.1)),
        ("optim.schedule=linear", 1, lambda optimizer: STOCK.LinearLR(optimizer, 1, 0, 25)),
        (
            "optim.schedule=cosine optim.interval=step",
            4,
            lambda optimizer: STOCK.CosineAnnealingLR(optimizer, 100),
        ),
        ("optim.warmup=2.5", 4, lambda optimizer: STOCK.LinearLR(optimizer, 0.1, 1, 9)),
    ],
)
def test_schedules_match_torch(configs, keys, moves, stock):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, schedules = stock(optimizer), Schedules(optim_settings(configs(*keys.split())), [25])
    for epoch in range(25):
        for step, (factor,) in enumerate(schedules.factors(epoch, range(4), 4), 1):
            assert factor == pytest.approx(scheduler.get_last_lr()[0])
            if step * moves % 4 == 0:
                optimizer.step()
                scheduler.step()


def test_the_weight_average_is_the_weighted_mean_of_the_steps_and_gives_the_scores(configs, digits):
    stack = build_stack(configs("optim.ema=0,0.7", "trainer.precision=64"), digits.problem)
    x, y, seen = torch.from_numpy(digits.train.x[None, :9]), torch.from_numpy(digits.train.y[None, :9]), []
    for _ in range(5):
        stack.step(x, y, Mode())
        seen.append({name: weight.clone() for name, weight in stack.weights.items()})
    scores, shares = stack(x), 0.7 ** torch.arange(4.0, -1, -1, dtype=torch.float64)
    for name, weight in stack.weights.items():
        weight[1] = sum(
            share * step[name][1] for share, step in zip(shares / shares.sum(), seen, strict=True)
        )
    torch.testing.assert_close(
        scores, stack.network.forward(stack.features(x), Mode())[0], rtol=1e-10, atol=1e-10
    )


@pytest.mark.parametrize("model", ["mlp", "cnn", "elman"])
def test_mixed_precision_keeps_float32_weights_and_nearly_the_gradient(compose, digits, model, device):
    batch = [torch.from_numpy(part[None, :64]).to(device) for part in (digits.train.x, digits.train.y)]
    full, mixed = (
        build_stack([compose(f"model={model}", f"trainer.precision={precision}")], digits.problem).to(device)
        for precision in (32, "bf16-mixed")
    )
    for name, gradient in mixed.gradients(*batch, Mode())[1].items():
        wanted = full.gradients(*batch, Mode())[1][name]
        assert gradient.dtype == mixed.weights[name].dtype == torch.float32
        assert 0 < (gradient - wanted).norm() / wanted.norm() < 0.2


def test_decay_falls_with_the_root_of_the_steps_past_decay_steps(configs, digits):
    keys = "optim.weight_decay=0.6", "optim.decay_steps=400", "trainer.max_epochs=1,10,40,90"  # of 40 steps
    decays = build_stack(configs(*keys), digits.problem).optimizer.weight_decay
    assert decays.tolist() == pytest.approx([0.6, 0.6, 0.3, 0.2])
