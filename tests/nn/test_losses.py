import pytest
import torch
import torch.nn.functional as F

from chainrule.nn.losses import LOSSES

RUNS, ROWS = 3, 7
# task, the problem's outputs, the network's
KINDS = {
    "classes": ("classification", 5, 5),
    "yes or no": ("classification", 2, 1),
    "labels": ("multilabel", 4, 4),
}


def signed(y):
    return 2 * y - 1


def soft_bce(f, y):
    return F.binary_cross_entropy_with_logits(f, y, reduction="none").sum(1)


def two_sided_hinge(f, y):
    return F.margin_ranking_loss(f, torch.zeros_like(f), signed(y), margin=1, reduction="none").sum(1)


def half_squares(f, y):
    return F.mse_loss(f, y, reduction="none").sum(1) / 2


# From (rows, outputs) scores and dense targets to each row's loss, by stock torch.
ORACLES = {
    ("cross_entropy", "classes"): lambda f, y: F.cross_entropy(f, y.argmax(1), reduction="none"),
    ("hinge", "classes"): lambda f, y: 5 * F.multi_margin_loss(f, y.argmax(1), reduction="none"),
    **{("hinge", kind): two_sided_hinge for kind in ("yes or no", "labels")},
    **{("binary_cross_entropy", kind): soft_bce for kind in KINDS},
    **{("quadratic", kind): half_squares for kind in KINDS},
    ("huber", "labels"): lambda f, y: F.huber_loss(f, y, reduction="none").sum(1),
    **{("perceptron", kind): lambda f, y: (-signed(y) * f).relu().sum(1) for kind in KINDS},
}


def build(name, kind, **options):
    task, outputs, units = KINDS[kind]
    torch.manual_seed(1)
    scores = 3 * torch.randn(RUNS, units, ROWS, dtype=torch.float64)
    if task == "multilabel":
        target = dense = torch.randint(2, (RUNS, outputs, ROWS)).double()
    else:
        target = torch.randint(outputs, (RUNS, ROWS))
        dense = F.one_hot(target, outputs).mT[:, -units:].double()
    return LOSSES[name](task, **options), scores, target, dense


def test_every_loss_has_an_oracle():
    assert {name for name, _ in ORACLES} == set(LOSSES)


@pytest.mark.parametrize(("name", "kind"), ORACLES)
def test_value_and_gradient(name, kind, device):
    loss, scores, target, dense = (part.to(device) for part in build(name, kind))
    values, gradient = loss.values_and_gradient(scores.requires_grad_(), target)
    stock = torch.stack([ORACLES[name, kind](f.T, y.T) for f, y in zip(scores, dense, strict=True)])
    upstream = torch.randn_like(values)
    torch.testing.assert_close(values, stock, rtol=1e-10, atol=1e-10)
    for rows in (values, stock):
        (wanted,) = torch.autograd.grad(rows, scores, upstream)
        torch.testing.assert_close(gradient * upstream.unsqueeze(1), wanted, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("name", "kind"), ORACLES)
def test_extreme_scores_stay_finite(name, kind):
    loss, scores, target, _ = build(name, kind)
    extreme = (1e6 * scores).float()
    for tensor in (*loss.values_and_gradient(extreme, target), loss.probabilities(extreme)):
        assert tensor is None or tensor.isfinite().all()


def test_balanced_classes_are_weighted_as_scikit_learn_does():
    from sklearn.utils.class_weight import compute_class_weight

    loss, scores, target, _ = build("cross_entropy", "classes", balance=[range(10, 51, 10)] * RUNS)
    labels = torch.arange(5).repeat_interleave(torch.arange(10, 51, 10)).numpy()
    weights = torch.from_numpy(compute_class_weight("balanced", classes=torch.arange(5).numpy(), y=labels))
    wanted = F.cross_entropy(scores.requires_grad_(), target, weights, reduction="none")
    torch.testing.assert_close(
        loss.values_and_gradient(scores, target), (wanted, torch.autograd.grad(wanted.sum(), scores)[0])
    )


def test_one_output_speaks_for_two_classes():
    loss, scores, _, _ = build("binary_cross_entropy", "yes or no")
    torch.testing.assert_close(loss.probabilities(scores)[:, 1], scores[:, 0].sigmoid())
    assert torch.equal(loss.decide(scores), loss.probabilities(scores).argmax(1))
    assert build("hinge", "yes or no")[0].probabilities(scores) is None


@pytest.mark.parametrize(("name", "kind"), [key for key in ORACLES if "cross_entropy" in key[0]])
def test_each_run_smooths_its_labels_by_its_own_share(name, kind, device):
    shares = [0.0, 0.1, 0.4]
    loss, scores, target, dense = (part.to(device) for part in build(name, kind, smoothing=shares))
    got = loss.values_and_gradient(scores.requires_grad_(), target, smooth=True)
    runs, classes = zip(scores, dense, shares, strict=True), 5 if kind == "classes" else 2
    if name == "cross_entropy":
        rows = [F.cross_entropy(f.T, y.argmax(0), reduction="none", label_smoothing=e) for f, y, e in runs]
    else:
        rows = [soft_bce(f.T, (y * (1 - e) + e / classes).T) for f, y, e in runs]
    wanted = torch.stack(rows), torch.autograd.grad(torch.stack(rows).sum(), scores)[0]
    torch.testing.assert_close(got, wanted, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(
        torch.autograd.grad(got[0].sum(), scores)[0], wanted[1], rtol=1e-10, atol=1e-10
    )


def test_each_run_has_its_own_delta_and_each_row_its_own_weight():
    deltas, weights = [0.2, 1.0, 3.0], torch.rand(1, ROWS, dtype=torch.float64)
    loss, scores, target, _ = build("huber", "labels", deltas=deltas)
    runs = zip(scores.requires_grad_(), target, deltas, strict=True)
    rows = weights * torch.stack([F.huber_loss(f, y, reduction="none", delta=d).sum(0) for f, y, d in runs])
    wanted = rows, torch.autograd.grad(rows.sum(), scores)[0]
    torch.testing.assert_close(
        loss.values_and_gradient(scores, target, weights), wanted, rtol=1e-10, atol=1e-10
    )
