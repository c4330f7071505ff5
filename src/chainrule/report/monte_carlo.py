"""The average of sampled thinned networks, against the weight scaling that stands in for it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chainrule.build import load_predictor
from chainrule.data import Dataset
from chainrule.engine import scoring
from chainrule.engine.stack import Predictor
from chainrule.nn import Mode, noise
from chainrule.nn.losses import BinaryCrossEntropy, CrossEntropy, Loss
from chainrule.report import evenly_spaced
from chainrule.report.events import Events, event_files
from chainrule.report.leaderboard import Leaderboard
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.runs.run import Run

NETWORKS = 100
ROWS = 512  # or the probe's rows, if they are more: every row takes NETWORKS forward passes
CONFIGS = 3
PURPOSE = "monte_carlo"


def chosen_runs(board: Leaderboard, every: bool) -> list[Run]:
    """`every` run with dropout, or the best run of the best few such configs, unless it has been sampled."""
    configs = [c for c in board.configs if c.value("model.dropout") or c.value("model.input_dropout")]
    repeats = [board.order.sorted(config.finished) for config in configs if config.finished]
    runs = [run for each in repeats for run in each] if every else [each[0] for each in repeats[:CONFIGS]]
    return [run for run in runs if not event_files(run.folder, PURPOSE)]


def write_monte_carlo(run: Run, dataset: Dataset, probe_rows: int) -> None:
    """Log each metric at step k for the average of k networks, and weight scaling's as a level line."""
    split = dataset.val or dataset.train
    rows = evenly_spaced(len(split), max(ROWS, probe_rows))
    x, target = torch.from_numpy(split.x[rows]), torch.from_numpy(split.y[rows].T)[None]
    predictor = load_predictor([read_checkpoint(run.folder)])
    sampled = sampled_scores(predictor, x, NETWORKS)

    # The averages stand where the runs of a stack would, so one pass scores them all.
    scores = torch.cat([predictor.scores(x), running_average(sampled, predictor.loss)])
    losses, decided = predictor.loss.values(scores, target), predictor.loss.decide(scores)
    if predictor.problem.task == "regression":
        decided, target = (scoring.in_own_units([predictor.problem], part) for part in (decided, target))
    sums = scoring.tally(predictor.problem, losses, decided, target)
    events = Events()
    for name, values in scoring.metrics(predictor.problem, sums).items():
        scaled, averaged = values[:1].expand(NETWORKS), values[1:]
        events.series({f"dropout/monte_carlo/{name}": averaged, f"dropout/weight_scaling/{name}": scaled})
    events.save_as(run.folder, PURPOSE)


@torch.no_grad()
def sampled_scores(predictor: Predictor, rows: Tensor, networks: int) -> Tensor:
    """(networks, outputs, rows) for one run. The layers before the first dropout are passed only once."""
    network, size = predictor.network, predictor.chunk_rows
    first = next((place for place, (_, layer) in enumerate(network.layers) if layer.draws), 0)
    shared, rest = slice(first), slice(first, None)
    seeds = noise.hashes(predictor.streams, networks, first=-1 - networks)[0].flip(0)  # counters −2, −3, ...
    keys = noise.hashes(seeds, len(rows))
    chunks = []
    for chunk, chunk_keys in zip(rows.split(size), keys.split(size, dim=1), strict=True):
        x, _ = network.forward(predictor.features(chunk[None]), Mode(), shared)
        passes = [  # few rows go through several networks at once
            network.forward(torch.cat([x] * len(own), dim=-1), Mode(keys=own.reshape(1, -1)), rest)[0][0]
            for own in chunk_keys.split(size // len(chunk))
        ]
        chunks.append(torch.cat(passes, dim=1).unflatten(1, (networks, -1)))
    return torch.cat(chunks, dim=2).transpose(0, 1).to(predictor.dtype)


def running_average(scores: Tensor, loss: Loss) -> Tensor:
    """(networks, outputs, rows) → the scores of the first network, of the first two averaged, and so on.

    Where scores stand for probabilities, those are averaged. The sums are taken of logarithms, so that
    a sure prediction cannot round to 0, and need no division, which softmax and the odds would cancel.
    """
    if isinstance(loss, CrossEntropy):
        return scores.log_softmax(1).logcumsumexp(0)
    if isinstance(loss, BinaryCrossEntropy):
        return F.logsigmoid(scores).logcumsumexp(0) - F.logsigmoid(-scores).logcumsumexp(0)
    return scores.cumsum(0) / torch.arange(1, len(scores) + 1).view(-1, 1, 1)
