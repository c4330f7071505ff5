"""The average of sampled thinned networks, against the weight scaling that stands in for it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chainrule.engine import scoring
from chainrule.engine.predictor import Predictor
from chainrule.nn import noise
from chainrule.nn.losses import BinaryCrossEntropy, CrossEntropy, Loss
from chainrule.report.events import Events, event_files
from chainrule.report.trained import TrainedRun, evenly_spaced
from chainrule.runs.record import Record

NETWORKS = 100
ROWS = 512  # or the probe's rows, if they are more: every row takes NETWORKS forward passes
_PURPOSE = "monte_carlo"


def has_monte_carlo(record: Record) -> bool:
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


def sampled_scores(predictor: Predictor, rows: Tensor, networks: int) -> Tensor:
    """(networks, outputs, rows) for one run. Small rows go through several networks in a pass."""
    seeds = noise.hashes(predictor.streams, networks, first=-1 - networks)[0].flip(0)
    passes = noise.hashes(seeds, len(rows)).split(max(1, predictor.chunk_rows // len(rows)))
    scores = [predictor.scores(torch.cat([rows] * len(keys)), keys.view(1, -1))[0] for keys in passes]
    return torch.cat(scores, dim=1).unflatten(1, (networks, -1)).transpose(0, 1)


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
