"""Ensemble selection (Caruana et al. 2004): add, with replacement, whichever run helps the mean most.

Nothing here reads a file or a test row, so runs that were trained in memory are picked as stored ones are.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from chainrule.data import Split, Targets
from chainrule.data.preprocessor import blocks
from chainrule.errors import UserError
from chainrule.inference.held_out import HeldOut, held_out, pooled
from chainrule.inference.outcomes import Outcomes
from chainrule.memory import require_memory
from chainrule.phrases import counted
from chainrule.problem import TWO_CLASS_METRICS, objective_name
from chainrule.report.leaderboard import Leaderboard, Repeats, finished
from chainrule.runs.checkpoint import Checkpoint
from chainrule.runs.run import Run

ROUNDS = 25
MOST_CANDIDATES = 100  # the more there are, the more their picking fits the validation rows' noise

Candidate = list[Run]  # a run, or with folds one run on each


def greedy_picks(
    beliefs: np.ndarray, costs: Callable[[np.ndarray], Sequence[Any]], rounds: int = ROUNDS
) -> np.ndarray:
    """How often each candidate is picked, from their (candidates, rows, outputs) beliefs.

    `costs` ranks a batch of such arrays, lowest best. The first round takes the best candidate alone, and the
    best round is kept, so no candidate beats the result.
    """
    counts, total = np.zeros(len(beliefs), int), np.zeros_like(beliefs[0])
    rounds_so_far = []
    for size in range(1, rounds + 1):
        batches = blocks(len(beliefs), beliefs.shape[1:])
        tried = [cost for batch in batches for cost in costs((total + beliefs[batch]) / size)]
        best = tried.index(min(tried))
        counts[best] += 1
        total += beliefs[best]
        rounds_so_far.append((tried[best], size, counts.copy()))
    counts = min(rounds_so_far, key=lambda each: each[:2])[2]
    return counts // np.gcd.reduce(counts)


def candidates_of(board: Leaderboard) -> list[Candidate]:
    """Best first. All were validated on the same rows: the split and folds that most runs have."""
    by_rows: dict[tuple[int, ...], list[Candidate]] = defaultdict(list)
    for config in board.configs:
        splits: dict[int, dict[int, list[Run]]] = defaultdict(lambda: defaultdict(list))
        for run in sorted(config.finished, key=lambda run: run.value("seed")):
            splits[run.value("data.split_seed")][run.value("data.fold")].append(run)
        for seed, folds in splits.items():
            order = sorted(folds)
            by_rows[seed, *order] += map(list, zip(*(folds[fold] for fold in order), strict=False))
    # No score takes part in this choice, since one split's validation rows are another's test rows.
    rows = max(sorted(by_rows), key=lambda rows: sum(map(len, by_rows[rows])))
    return sorted(by_rows[rows], key=lambda runs: board.order.key(Repeats(runs).means))


@dataclass(frozen=True)
class Selection:
    candidates: list[Candidate]  # best first
    counts: list[int]  # how often each was picked
    metric: str  # without its split
    validation: list[HeldOut]  # of each candidate
    notes: list[str]

    @property
    def picked(self) -> list[tuple[Candidate, int]]:
        """The most often picked first."""
        pairs = zip(self.candidates, self.counts, strict=True)
        return sorted((pair for pair in pairs if pair[1]), key=lambda pair: -pair[1])

    @property
    def runs(self) -> list[Run]:
        return [run for candidate, _ in self.picked for run in candidate]

    @property
    def weights(self) -> list[int]:
        """Of each of `runs`."""
        return [count for candidate, count in self.picked for _ in candidate]

    @property
    def out_of_fold(self) -> HeldOut:
        """The ensemble's beliefs of the validation rows, each from the runs that did not train on it."""
        places = np.flatnonzero(self.counts)
        return pooled([self.validation[place] for place in places], [self.counts[place] for place in places])


def select(
    board: Leaderboard,
    load: Callable[[list[Run]], tuple[list[Checkpoint], list[Split]]],
    metric: str | None = None,
) -> Selection:
    """`load` gives runs' checkpoints and validation rows. `metric` overrules the runs' objective."""
    if board.order.split != "val":
        raise UserError("An ensemble is picked by validation rows, and these runs had none. Train with some.")
    comparable = candidates_of(board)
    candidates, notes = comparable[:MOST_CANDIDATES], []
    if others := len(finished(board.runs)) - sum(map(len, comparable)):
        notes.append(f"Left out: {counted(others, 'run')} on another split, or without all the folds")
    if len(comparable) > len(candidates):
        notes.append(f"Left out: all but the best {len(candidates)} of {len(comparable):,} candidates")

    checkpoints, splits = load([run for candidate in candidates for run in candidate])
    outputs, folds = checkpoints[0].problem.outputs, len(candidates[0])
    needed = 3 * 8 * outputs * sum(map(len, splits))  # by run, by candidate, and as one array
    require_memory(
        needed, "These runs' validation predictions", "Average the best with predict --ensemble N."
    )
    parts = held_out(checkpoints, splits)
    validation = [pooled(parts[start : start + folds]) for start in range(0, len(parts), folds)]
    first = validation[0]
    if not all(np.array_equal(each.rows, first.rows) for each in validation):
        raise UserError(
            "These runs differ in their validation rows. Average the best with predict --ensemble N."
        )

    known = [*scores_of(first.beliefs[None], first, checkpoints[0], ""), *checkpoints[0].config.metrics]
    name = objective_name(metric or board.metric, known)
    sign = -1 if board.order.maximizes(name) else 1

    def costs(beliefs: np.ndarray) -> list[tuple[float, ...]]:
        """The loss breaks ties. Rounding keeps a mean of copies from beating the one run."""
        values = scores_of(beliefs, first, checkpoints[0], name)
        columns = (each.nan_to_num(np.inf).tolist() for each in (sign * values[name], values["loss"]))
        return [tuple(float(f"{value:.6g}") for value in row) for row in zip(*columns, strict=True)]

    beliefs = np.stack([each.beliefs for each in validation])
    counts = greedy_picks(beliefs, costs)
    # A run without probabilities only votes in a mean. Alone, its scores order the rows, and may do better.
    if folds == 1 and name in TWO_CLASS_METRICS:
        ((cost, _),) = costs(np.average(beliefs, 0, counts)[None])
        alone = [run.metrics.get(f"val/{name}", 0.0) for (run,) in candidates]
        if max(alone) > 1e-4 - cost:
            counts = (np.arange(len(alone)) == np.argmax(alone)).astype(int)
    return Selection(candidates, counts.tolist(), name, validation, notes)


def scores_of(beliefs: np.ndarray, rows: HeldOut, like: Checkpoint, objective: str) -> dict[str, Tensor]:
    """Of (sets, rows, outputs) beliefs: our metrics, and the `objective` where that is the user's own."""
    outcomes = Outcomes.of_beliefs(beliefs, rows.truth, rows.weights, Targets(**like.preparation["targets"]))
    own = {name: entry for name, entry in like.config.metrics.items() if name == objective}
    return outcomes.metrics() | (outcomes.own_metrics(like.problem, own) if own else {})
