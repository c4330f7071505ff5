"""The average of sampled thinned networks, against the weight scaling that stands in for it."""

from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from chainrule.engine import scoring
from chainrule.engine.stack import Predictor
from chainrule.nn import Dropout, Layer, Mode, noise
from chainrule.nn.losses import BinaryCrossEntropy, CrossEntropy, Loss
from chainrule.report.events import Events, event_files
from chainrule.report.trained import TrainedRun, evenly_spaced
from chainrule.runs.run import Run

NETWORKS = 100
ROWS = 512  # or the probe's rows, if they are more: every row takes NETWORKS forward passes
_PURPOSE = "monte_carlo"


def has_monte_carlo(record: Run) -> bool:
    return bool(event_files(record.folder, _PURPOSE))


def write_monte_carlo(run: TrainedRun, probe_rows: int) -> None:
    """Log each metric at step k for the average of k networks, and weight scaling's as a level line."""
    _, split = run.ranked_split
    rows = evenly_spaced(len(split), max(ROWS, probe_rows))
    x, target = torch.from_numpy(split.x[rows]), torch.from_numpy(split.y[rows].T)[None]
    predictor = run.predictor
    sampled = sampled_scores(predictor, x, NETWORKS)

    # The averages stand where the runs of a stack would, so one pass scores them all.
    scores = torch.cat([predictor.scores(x), running_average(sampled, predictor.loss)])
    losses, decided = predictor.loss.values(scores, target), predictor.loss.decide(scores)
    sums = scoring.tally(predictor.problem, losses, decided, target)
    metrics = {name: values.tolist() for name, values in scoring.metrics(predictor.problem, sums).items()}

    scaled = {f"dropout/weight_scaling/{name}": values[0] for name, values in metrics.items()}
    events = Events()
    for count in range(1, NETWORKS + 1):
        averaged = {f"dropout/monte_carlo/{name}": values[count] for name, values in metrics.items()}
        events.scalars(count, averaged | scaled)
    events.save_as(run.record.folder, _PURPOSE)


def _may_draw(layer: Layer) -> bool:
    """Outside training, only dropout does among our own layers."""
    return layer.active if isinstance(layer, Dropout) else not type(layer).__module__.startswith("chainrule.")


@torch.no_grad()
def sampled_scores(predictor: Predictor, rows: Tensor, networks: int) -> Tensor:
    """(networks, outputs, rows) for one run. The layers before the first dropout are passed only once."""
    network, size = predictor.network, predictor.chunk_rows
    shared = list(takewhile(lambda layer: not _may_draw(layer), (layer for _, layer in network.layers)))
    rest = [layer for _, layer in network.layers[len(shared) :]]
    seeds = noise.hashes(predictor.streams, networks, first=-1 - networks)[0].flip(0)  # counters −2, −3, ...
    keys = noise.hashes(seeds, len(rows))
    chunks = []
    for chunk, chunk_keys in zip(rows.split(size), keys.split(size, dim=1), strict=True):
        x = _through(shared, predictor.features(chunk[None]), Mode())
        passes = [  # few rows go through several networks at once
            _through(rest, torch.cat([x] * len(own), dim=-1), Mode(keys=own.reshape(1, -1)))[0]
            for own in chunk_keys.split(size // len(chunk))
        ]
        chunks.append(torch.cat(passes, dim=1).unflatten(1, (networks, -1)))
    return torch.cat(chunks, dim=2).transpose(0, 1).to(predictor.dtype)


def _through(layers: list[Layer], x: Tensor, mode: Mode) -> Tensor:
    for layer in layers:
        x = layer.forward(x, mode)[0].to(x.dtype)
    return x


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
