"""A leaderboard as a table: lines of plain text, the same in a terminal and in a pipe, or CSV."""

import csv
import math
import sys
import textwrap
from collections.abc import Iterator

from rich.cells import cell_len

from chainrule.phrases import counted, listed
from chainrule.report.columns import as_label, as_text, short_names
from chainrule.report.leaderboard import SIGNIFICANCE, Leaderboard, PairedTest, Repeats
from chainrule.runs.files import escape_formula

WIDTH = 100
_TEST = "t-test paired by seed"


def text_table(board: Leaderboard, rows: int) -> list[str]:
    repeated = any(len(config.finished) > 1 for config in board.configs)
    title = (
        f"{counted(len(board.runs), 'run')} of {counted(len(board.configs), 'config')}, "
        f"ranked by {board.metric}{' (mean ± standard deviation)' if repeated else ''}"
    )
    table = _aligned(_columns(board, rows, board.keys))
    if max(map(cell_len, table)) > WIDTH:
        table = _aligned(_columns(board, rows, short_names(board.keys)))
    if (hidden := len(board.configs) - rows) > 0:
        table.append(f"{hidden:,} more: chainrule compare shows them with --top N or --csv.")
    notes = [line for note in _notes(board) for line in textwrap.wrap(note, WIDTH - 20)]
    return [title, "", *table, *([""] if notes else []), *notes]


def print_csv(board: Leaderboard, rows: int | None) -> None:
    metrics = list(dict.fromkeys(metric for config in board.configs for metric in config.means))
    spreads = [f"{metric}_std" for metric in metrics]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*map(escape_formula, board.keys), "runs", "finished", *metrics, *spreads, "p_value"])
    for rank, config in enumerate(board.configs[:rows], 1):
        values = map(config.value, board.keys)
        cells = ["" if value is None else escape_formula(as_text(value)) for value in values]
        scores = *map(config.means.get, metrics), *map(config.spread, metrics)
        p_value = board.tests[rank].p_value if rank in board.tests else None
        writer.writerow([*cells, len(config.runs), len(config.finished), *scores, p_value])


def _columns(board: Leaderboard, rows: int, key_names: list[str]) -> list[list[str]]:
    """Each column is its heading, then its cells."""
    configs = board.configs[:rows]
    columns = [["#", *(str(rank) if config.finished else "-" for rank, config in enumerate(configs, 1))]]
    for key, name in zip(board.keys, key_names, strict=True):
        columns.append([name, *(as_label(config.value(key)) for config in configs)])
    columns.append(["runs", *map(_finished_of_all, configs)])
    for metric in (board.metric, f"test/{board.metric.partition('/')[2]}"):
        if any(metric in config.means for config in configs):
            columns.append([metric, *(_mean_and_spread(config, metric) for config in configs)])
    if board.tests:
        tests = map(board.tests.get, range(2, len(configs) + 1))
        columns.append(["against #1", "", *map(_verdict, tests)])
    return columns


def _aligned(columns: list[list[str]]) -> list[str]:
    padded = []
    for column in columns:
        width = max(map(cell_len, column))
        padded.append([cell + " " * (width - cell_len(cell)) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _finished_of_all(config: Repeats) -> str:
    count, total = len(config.finished), len(config.runs)
    return str(total) if count == total else f"{count} of {total}"


def _mean_and_spread(config: Repeats, metric: str) -> str:
    mean, spread = config.means.get(metric, math.nan), config.spread(metric)
    if not math.isfinite(mean):
        return "-"
    # Four decimals for a score, and five figures for an error in the user's units.
    decimals = max(0, 5 - len(str(int(abs(mean)))))
    style = f".{decimals}f" if mean == 0 or 1e-3 <= abs(mean) < 1e7 else ".2e"
    return f"{mean:{style}}" if spread is None else f"{mean:{style}} ± {spread:{style}}"


def _verdict(test: PairedTest | None) -> str:
    if test is None:
        return "-"
    return f"{test.verdict}, p<0.001" if test.p_value < 0.001 else f"{test.verdict}, p={test.p_value:.3f}"


def _notes(board: Leaderboard) -> Iterator[str]:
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
    if any(0 < len(config.finished) < len(config.runs) for config in board.configs):
        yield "Means are over the finished runs only."
    if board.order.split == "train":
        yield "There are no validation rows, so this ranking says how well the training rows were fitted."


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
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"#{ranks[0]} to #{ranks[-1]}"
    return listed(f"#{rank}" for rank in ranks)
