"""`chainrule compare`: a sweep's ranking, and the runs that are not in it."""

import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from chainrule.errors import UserError
from chainrule.report.columns import on_one_line
from chainrule.report.commands import tensorboard_lines, winner_lines
from chainrule.report.leaderboard import Leaderboard, finished
from chainrule.report.notes import caveats, notes
from chainrule.report.ranking import data_phrase, left_out_lines, on_data, read_runs
from chainrule.report.table import Markup, csv_table, markup_table, text_table
from chainrule.runs.run import Run

TABLE_ROWS = 20
OPENED_CONFIGS = 3  # by the printed tensorboard command
NAMED_RUNS = 12  # of each status, shared among the reasons
_HEADINGS = {
    "outdated": "Ranked apart",
    "late": "Diverged late, and ranked by an earlier epoch",
    "diverged": "Diverged",
    "failed": "Failed",
    "interrupted": "Interrupted or still training",
}


def compare(
    sweep: Path,
    metric: str | None = None,
    top: int | None = None,
    csv: bool = False,
    data: int = 1,
    markup: Markup | None = None,
) -> None:
    """`data` picks among the folder's data sets. With `csv` or `markup`, stdout gets the table alone."""
    if top is not None and top < 1:
        raise UserError(f"--top {top} would show nothing. Give a number of 1 or more.")
    runs, damaged = read_runs(sweep)
    comparable = on_data(runs, data)
    board = Leaderboard(comparable, metric) if finished(comparable) else None
    remarks = [f"{folder} is left out: its record is damaged." for folder in damaged]
    if not (csv or markup):
        print_ranking(sweep, runs, board, data, top)
    elif board:
        print(markup_table(board, top, markup) if markup else csv_table(board, top), end="")
        remarks += caveats(board)
    if csv or markup or not board:
        remarks += left_out_lines(runs, data)
    sys.stderr.writelines(f"{on_one_line(line)}\n" for line in remarks)
    if not board:
        where = f"on {data_phrase(data)}" if len(comparable) < len(runs) else f"in {sweep}"
        raise UserError(f"No run {where} has finished, so there is nothing to rank.")


def print_ranking(
    sweep: Path, runs: list[Run], board: Leaderboard | None, data: int, top: int | None = None
) -> None:
    """`runs` are all of the folder's. `board` is None where there is nothing to rank."""
    paragraphs = [_unfinished_lines(runs)]
    if board:
        best = [config for config in board.configs[: top or OPENED_CONFIGS] if config.finished]
        paragraphs = [
            text_table(board, top or TABLE_ROWS),
            [line for note in notes(board) for line in textwrap.wrap(note, 80, break_on_hyphens=False)],
            left_out_lines(runs, data),
            *paragraphs,
            winner_lines(board),
            tensorboard_lines(sweep, runs, best),
        ]
    print("\n\n".join("\n".join(map(on_one_line, lines)) for lines in paragraphs if lines))


def _unfinished_lines(runs: list[Run]) -> list[str]:
    """Each reason once, above the runs that it befell."""
    lines = []
    for outcome, heading in _HEADINGS.items():
        by_reason = defaultdict(list)
        for run in runs:
            if run.outcome == outcome:
                by_reason[run.note].append(run.folder.name)
        if by_reason:
            lines.append(f"{heading} ({sum(map(len, by_reason.values())):,}):")
        for reason, names in by_reason.items():
            shown = names[: max(1, NAMED_RUNS // len(by_reason))]
            lines += [f"  {line}" for line in reason.splitlines()]
            lines += [f"    {name}" for name in shown]
            if len(shown) < len(names):
                lines.append(f"    and {len(names) - len(shown):,} more, listed in results.csv")
    return lines
