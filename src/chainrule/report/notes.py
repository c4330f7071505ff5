"""What a leaderboard's table does not say: whether its winner is sure, good at all, and why it won."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from chainrule.phrases import counted, listed
from chainrule.problem import METRICS
from chainrule.report.columns import as_text, is_number
from chainrule.report.leaderboard import (
    SIGNIFICANCE,
    Leaderboard,
    PairedTest,
    Repeats,
    group_repeats,
    of_earlier_code,
)
from chainrule.report.table import as_score

MANY_KEYS = 3  # fewer are plain from the table
_TEST = "t-test paired by seed"
_GUESS = {
    "classification": "the commonest class",
    "multilabel": "the commonest answers",
    "regression": "the mean",
}


def notes(board: Leaderboard) -> list[str]:
    lines = [*_noise_notes(board), *_baseline_notes(board)]
    if len(board.keys) >= MANY_KEYS and (shares := key_importance(board)):
        named = listed((f"{key} {share:.0%}" for key, share in shares.items()), 6)
        lines.append(f"Share of the ranking that each key explains alone: {named}.")
    return [*lines, *caveats(board)]


def caveats(board: Leaderboard) -> Iterator[str]:
    """What the table leaves out, in any of its forms."""
    if board.order.note:
        yield board.order.note
    if board.pruned:
        yield f"The search pruned {counted(len(board.pruned), 'more run')}, which no ranking holds."
    if any(0 < len(config.finished) < len(config.runs) for config in board.configs):
        yield "Means are over the finished runs only."
    if earlier := of_earlier_code(board.runs):
        ranks = (rank for rank, config in enumerate(board.configs, 1) if config.runs[0].identity in earlier)
        yield (
            f"Trained before your code last changed: {listed(f'#{rank}' for rank in ranks)}. "
            "Where the change reaches their network, predict passes over them."
        )
    if board.hides_test:
        yield "No test means are shown: where data.split_seed differs, one run's test rows validate another."
    if board.order.split == "train":
        yield "There are no validation rows, so this ranking says how well the training rows were fitted."


def _baseline_notes(board: Leaderboard) -> Iterator[str]:
    """By the objective, and by accuracy or its like: a good AUC may come with every row put in one class."""
    best, order = board.configs[0], board.order
    task = best.finished[0].task
    guessed = {}
    for metric in (board.metric, f"{order.split}/{METRICS[task][1]}"):
        values = [run.baseline.get(metric, math.nan) for run in best.finished]
        if math.isfinite(mean := fmean(values)) and metric in best.means:
            guessed[metric] = mean
    if not guessed:
        return
    scores = " and ".join(f"{metric} {as_score(mean)}" for metric, mean in guessed.items())
    yield f"Always guessing {_GUESS[task]} scores {scores}."
    for metric, mean in guessed.items():
        gain = (best.means[metric] - mean) * (1 if order.maximizes(metric) else -1)
        if not gain > 1e-6 * abs(mean):  # equal scores may be rounded differently
            sorts_well = metric != board.metric and board.metric.endswith(("/auc", "/ap"))
            way_out = " chainrule predict --threshold f1 moves its cut between the classes." * sorts_well
            yield f"The winner does not beat that: its {metric} is {as_score(best.means[metric])}.{way_out}"
            return


def key_importance(board: Leaderboard) -> dict[str, float]:
    """The share of the variance of the configs' ranks that each key explains alone, largest first.

    It is the adjusted R² of a one-way analysis of variance, so that many values earn a key nothing.
    """
    configs = group_repeats(board.runs + board.pruned)
    outcomes = {config: outcome for config in configs if (outcome := _outcome(board, config))}
    places = defaultdict(list)
    for place, outcome in enumerate(sorted(outcomes.values())):
        places[outcome].append(place)
    if len(outcomes) < 8 or len(places) < 2:
        return {}
    ranks = np.array([fmean(places[outcome]) for outcome in outcomes.values()])  # ties share their mean
    shares = {}
    for key in board.keys:
        groups = defaultdict(list)
        for level, rank in zip(_levels([config.value(key) for config in outcomes]), ranks, strict=True):
            groups[level].append(rank)
        if len(groups) < len(ranks):
            within = sum(np.var(group) * len(group) for group in groups.values()) / (len(ranks) - len(groups))
            shares[key] = max(0.0, float(1 - within / ranks.var(ddof=1)))
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def _outcome(board: Leaderboard, config: Repeats) -> tuple[float, ...] | None:
    """Lower is better. Pruned and diverged configs count, or the key that ruined them would not show."""
    if config.finished:
        return 0, *board.order.key(config.means)
    if epochs := [run.epochs for run in config.runs if run.status == "pruned"]:
        return 1, -max(epochs)
    return (2,) if any(run.status == "diverged" for run in config.runs) else None


def _levels(values: list[Any]) -> list[Any]:
    """Numbers that a search drew seldom repeat, so they go into about √n bins that are equally full."""
    if all(map(is_number, values)) and len(set(values)) > len(values) / 2:
        edges = np.quantile(values, np.linspace(0, 1, math.isqrt(len(values)) + 1)[1:-1])
        return np.digitize(values, edges).tolist()
    return list(map(as_text, values))


def _noise_notes(board: Leaderboard) -> Iterator[str]:
    ranked = {rank: config for rank, config in enumerate(board.configs, 1) if board.metric in config.means}
    yield from _test_notes(board.tests, "the best")
    if untested := [rank for rank in ranked if rank > 1 and rank not in board.tests]:
        yield (
            f"One seed cannot tell whether the best beats {_ranks(untested)} by more than noise. "
            "Give them several seeds in common, as with -m 'seed=range(5)'."
        )
    repeated = next((rank for rank, config in ranked.items() if len(config.finished) > 1), 1)
    if repeated > 1 and (tests := board.against(repeated)):
        yield f"#{repeated} is the best of those with several seeds."
        yield from _test_notes(tests, f"#{repeated}")


def _test_notes(tests: dict[int, PairedTest], upper: str) -> Iterator[str]:
    def judged(verdict: str) -> str:
        return _ranks([rank for rank, test in tests.items() if test.verdict == verdict])

    if better := judged("better"):
        yield f"On the seeds they share, {upper} loses to {better}. Give all the same seeds."
    if close := judged("unclear"):
        yield f"{close} cannot be told from {upper} ({_TEST}, p ≥ {SIGNIFICANCE})."
    elif worse := judged("worse"):
        yield f"{upper.capitalize()} beats {worse} by more than seed noise ({_TEST})."


def _ranks(ranks: list[int]) -> str:
    """As in `#2 to #7, #9`."""
    parts = []
    for _, pairs in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        stretch = [f"#{rank}" for _, rank in pairs]
        parts += [f"{stretch[0]} to {stretch[-1]}"] if len(stretch) > 2 else stretch
    return listed(parts)
