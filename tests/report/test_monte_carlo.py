import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from chainrule.build import load_predictor
from chainrule.data import load_dataset
from chainrule.engine.stack import CHUNK_VALUES
from chainrule.nn import Mode, noise
from chainrule.nn.losses import BinaryCrossEntropy, CrossEntropy, Quadratic
from chainrule.problem import Problem
from chainrule.report.events import event_files
from chainrule.report.monte_carlo import PURPOSE, running_average
from chainrule.report.ranking import best_runs, read_leaderboard
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.runs.run import read_records

QUICK = "trainer.max_epochs=2", "logging.figures=false"


@pytest.mark.parametrize(
    ("loss", "task", "meaning"),
    [
        (CrossEntropy, "classification", lambda scores: softmax(scores, 1)),
        (BinaryCrossEntropy, "multilabel", expit),
        (Quadratic, "regression", lambda scores: scores),
    ],
)
def test_what_the_scores_mean_is_averaged(loss, task, meaning):
    scores = np.random.default_rng(0).normal(0, 5, (6, 3, 4))
    averages = running_average(torch.from_numpy(scores), loss(Problem(task, (2,), 3))).numpy()
    expected = [meaning(scores)[:count].mean(0) for count in range(1, 7)]
    np.testing.assert_allclose(meaning(averages), expected)


@pytest.mark.parametrize("chunk", [2**21, 2**12], ids=["many networks a pass", "many passes a network"])
def test_sampled_networks_approach_weight_scaling(train, sweep, logged, monkeypatch, chunk):
    monkeypatch.setitem(CHUNK_VALUES, "cpu", chunk)
    train("model.dropout=0.5", *QUICK)
    (record,) = best_runs(read_leaderboard(sweep), 1)
    events = logged(record.folder)
    sampled = {event.step: event.value for event in events.Scalars("dropout/monte_carlo/loss")}
    assert list(sampled) == list(range(1, 101))

    predictor, val = load_predictor([read_checkpoint(record.folder)]), load_dataset(record.config.data).val
    x = predictor.features(torch.from_numpy(val.x)[None])
    scores = [
        predictor.network.forward(x, Mode(keys=noise.hashes(seed, len(val))))[0][0].numpy()
        for seed in (noise.derive(predictor.streams, -2 - network) for network in range(10))
    ]
    probabilities = softmax(scores, 1).mean(0)
    assert sampled[10] == pytest.approx(-np.log(probabilities[val.y, range(len(val))]).mean(), rel=1e-4)
    assert events.Scalars("dropout/monte_carlo/acc")[9].value == pytest.approx(
        np.mean(probabilities.argmax(0) == val.y)
    )

    scaled = events.Scalars("dropout/weight_scaling/loss")[-1].value
    assert scaled == pytest.approx(record.metrics["val/loss"], rel=1e-4)
    first, *_, last = (event.value for event in events.Scalars("dropout/monte_carlo/acc"))
    assert first + 0.05 < last == pytest.approx(record.metrics["val/acc"], abs=0.02)


def test_dropout_inside_a_block_is_sampled(train, sweep, logged, tmp_path, monkeypatch):
    (tmp_path / "blocks.py").write_text(
        "from chainrule import nn\n"
        "class Block(nn.Network):\n"
        "    def __init__(self, site):\n"
        "        super().__init__(site, nn.chain(site, [(nn.Linear, {'units': 16}), (nn.Dropout, {})]))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    layers = "model.layers=[{_target_:Flatten},{_target_:blocks.Block}]"
    (run,) = train("model=custom", layers, "model.dropout=0.5", *QUICK)["run"]
    first, *_, last = (event.value for event in logged(sweep / run).Scalars("dropout/monte_carlo/acc"))
    assert first + 0.05 < last


def test_the_best_configs_are_sampled_or_all_on_request(train, sweep):
    def sampled_rates(which):
        train("seed=0,1", "model.dropout=0,0.1,0.2,0.3,0.95", f"logging.monte_carlo={which}", *QUICK)
        return sorted(
            run.value("model.dropout") for run in read_records(sweep)[0] if event_files(run.folder, PURPOSE)
        )

    assert sampled_rates("none") == []
    assert sampled_rates("best") == [0.1, 0.2, 0.3]
    assert sampled_rates("all") == sorted([0.1, 0.2, 0.3, 0.95] * 2)
