"""A leaderboard as a table: plain text, the same in a terminal and in a pipe, or CSV, Markdown or LaTeX."""

import csv
import io
import math
import re
import sys
from typing import Literal

from rich.cells import cell_len

from chainrule.phrases import counted
from chainrule.report.columns import as_label, as_text, on_one_line, short_names
from chainrule.report.leaderboard import Leaderboard, PairedTest, Repeats
from chainrule.runs.files import escape_formula

WIDTH = 100
Markup = Literal["markdown", "latex"]

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def text_table(board: Leaderboard, rows: int) -> list[str]:
    repeated = any(len(config.finished) > 1 for config in board.configs)
    title = (
        f"{counted(len(board.runs), 'run')} of {counted(len(board.configs), 'config')}, "
        f"ranked by {board.metric}{' (mean ± standard deviation)' if repeated else ''}"
    )
    table = aligned(_columns(board, rows, board.keys))
    if max(map(cell_len, table)) > WIDTH:
        table = aligned(_columns(board, rows, short_names(board.keys)))
    if (hidden := len(board.configs) - rows) > 0:
        table.append(f"{hidden:,} more: chainrule compare shows them with --top N or --csv.")
    return [title, "", *table]


def markup_table(board: Leaderboard, rows: int | None, markup: Markup) -> str:
    columns = _columns(board, rows, board.keys, longest=sys.maxsize)
    if markup == "markdown":
        cells = [
            [re.sub(r"[\\`*_\[\]<>|&~$#!:@]", r"\\\g<0>", cell) for cell in column] for column in columns
        ]
        lines = [f"| {' | '.join(row)} |" for row in _padded([[head, "---", *rest] for head, *rest in cells])]
    else:
        escapes = str.maketrans(_LATEX)
        cells = [[re.sub("-(?=-)", "-{}", cell.translate(escapes)) for cell in column] for column in columns]
        heading, *body = (rf"{' & '.join(row)} \\" for row in _padded(cells))
        begin, end = rf"\begin{{tabular}}{{{'l' * len(columns)}}}", r"\end{tabular}"
        lines = [begin, r"\toprule", heading, r"\midrule", *body, r"\bottomrule", end]
    return "".join(f"{line}\n" for line in lines)


def csv_table(board: Leaderboard, rows: int | None) -> str:
    text, metrics = io.StringIO(), board.metrics
    spreads = [f"{metric}_std" for metric in metrics]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(escape_formula, board.keys), "runs", "finished", *metrics, *spreads, "p_value"])
    for rank, config in enumerate(board.configs[:rows], 1):
        values = map(config.value, board.keys)
        cells = ["" if value is None else escape_formula(as_text(value)) for value in values]
        scores = *map(config.means.get, metrics), *map(config.spread, metrics)
        p_value = board.tests[rank].p_value if rank in board.tests else None
        writer.writerow([*cells, len(config.runs), len(config.finished), *scores, p_value])
    return text.getvalue()


def _columns(
    board: Leaderboard, rows: int | None, key_names: list[str], longest: int = 32
) -> list[list[str]]:
    """Each column is its heading, then its cells."""
    configs = board.configs[:rows]
    columns = [["#", *(str(rank) if config.finished else "-" for rank, config in enumerate(configs, 1))]]
    for key, name in zip(board.keys, key_names, strict=True):
        columns.append([on_one_line(name), *(as_label(config.value(key), longest) for config in configs)])
    columns.append(["runs", *map(_finished_of_all, configs)])
    for metric in (board.metric, f"test/{board.metric.partition('/')[2]}"):
        if metric in board.metrics:
            columns.append([metric, *(_mean_and_spread(config, metric) for config in configs)])
    if board.tests:
        tests = map(board.tests.get, range(2, len(configs) + 1))
        columns.append(["against #1", "", *map(_verdict, tests)])
    return columns


def _padded(columns: list[list[str]]) -> list[tuple[str, ...]]:
    """The rows, with each cell as wide as its column."""
    padded = []
    for column in columns:
        width = max(map(cell_len, column))
        padded.append([cell + " " * (width - cell_len(cell)) for cell in column])
    return list(zip(*padded, strict=True))


def aligned(columns: list[list[str]]) -> list[str]:
    return ["  ".join(row).rstrip() for row in _padded(columns)]


def _finished_of_all(config: Repeats) -> str:
    count, total = len(config.finished), len(config.runs)
    return str(total) if count == total else f"{count} of {total}"


def _mean_and_spread(config: Repeats, metric: str) -> str:
    return as_score(config.means.get(metric, math.nan), config.spread(metric))


def as_score(mean: float, spread: float | None = None) -> str:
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
