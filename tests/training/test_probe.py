import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from chainrule.build import build_stack
from chainrule.training.probe import BINS, Probe, coadaptation, histogram

QUICK = ["logging.figures=false", "logging.monte_carlo=none"]


def test_histograms_match_numpy():
    values = torch.randn(3, 20, 31, generator=torch.Generator().manual_seed(0))
    for row, run in zip(histogram(values).numpy(), values.numpy(), strict=True):
        np.testing.assert_allclose(row[:4], [run.min(), run.max(), run.sum(), (run**2).sum()], rtol=1e-4)
        assert row[4:].tolist() == np.histogram(run, BINS)[0].tolist()


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_flat_or_broken_tensor_is_binned_without_harm(value):
    assert histogram(torch.full((2, 50), value))[:, 4:].sum(1).tolist() == [50, 50]


def test_coadaptation_matches_numpy_and_leaves_out_dead_units():
    live = torch.randn(2, 9, 100, generator=torch.Generator().manual_seed(0)).cumsum(1).relu()
    wanted = [np.abs(np.corrcoef(run)[np.triu_indices(9, 1)]).mean() for run in live.numpy()]
    with_dead = torch.cat([live, torch.zeros(2, 2, 100), torch.full((2, 1, 100), 0.3)], dim=1)
    np.testing.assert_allclose(coadaptation(with_dead), wanted, rtol=1e-5)


def test_dropouts_effects_for_each_run(configs, digits):
    stack = build_stack(configs("model.dropout=0,0.2,0.5", "model.hidden=[40,30]"), digits.problem)
    probe = Probe(stack, *(torch.from_numpy(part[None, :200]) for part in (digits.train.x, digits.train.y)))
    values = {tags[0]: each for tags, each in probe.activations()}
    hidden = stack.network.to_torch(0)[:4](stack.features(probe.x)[0].movedim(-1, 0))
    assert values["dropout/hidden2/dropped"].tolist() == pytest.approx([0, 0.2, 0.5], abs=0.02)
    assert values["dropout/hidden1/sparsity"][0].item() == pytest.approx(
        (hidden <= 0.01).float().mean().item(), abs=1e-3
    )


def test_a_run_logs_every_tag_at_its_cadence(train, sweep):
    row = train("trainer.max_epochs=5", "logging.every=2", "optim.schedule=cosine", *QUICK).iloc[0]
    events = EventAccumulator(str(sweep / row.run), {"histograms": 0, "images": 0}).Reload()

    for tag in ("train/loss", "val/loss", "val/acc", "val/f1_macro", "optim/lr", "generalization/gap"):
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3, 4, 5]
    for effect in ("dropped", "sparsity", "coadaptation"):
        assert [event.step for event in events.Scalars(f"dropout/hidden1/{effect}")] == [2, 4, 5]
    for tag in ("weights/linear1.weight", "gradients/linear2.bias", "activations/relu1"):
        assert [event.step for event in events.Histograms(tag)] == [2, 4, 5]
    assert len(events.Images("filters/linear1")) == 3
    assert events.Scalars("test/acc")[0].value == pytest.approx(row["test/acc"])
    assert events.Scalars("optim/lr")[1].value == pytest.approx(0.025 * (1 + np.cos(np.pi / 5)))


def test_logging_changes_no_result(train):
    run = [
        "model=cnn",
        "model.channels=[4]",
        "model.batch_norm=true",
        "model.dropout=0.3",
        "trainer.max_epochs=2",
    ]
    watched = train(*run, "logging.every=1", *QUICK)
    unwatched = train(*run, "logging.tensorboard=false", "name=unwatched", *QUICK)
    assert watched.filter(like="/").equals(unwatched.filter(like="/"))
