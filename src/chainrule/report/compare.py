"""`chainrule compare`: the ranking of a sweep's configs, as a table or as CSV."""

import sys
from collections import defaultdict
from csv import writer as csv_writer
from pathlib import Path

from chainrule.errors import UserError
from chainrule.report.bodies import describe_left_out, on_data
from chainrule.report.columns import as_text, printable
from chainrule.report.ranking import finished, read_runs
from chainrule.report.shortlist import tensorboard_commands
from chainrule.report.standings import Standings
from chainrule.report.table import ranking_lines
from chainrule.runs.files import escape_formula
from chainrule.runs.run import Run

TABLE_ROWS = 20
SHORTLIST = 3  # configs that the printed tensorboard command opens
NAMED_RUNS = 12  # of each status, shared among the reasons


def compare(
    sweep: Path, metric: str | None = None, top: int | None = None, csv: bool = False, data: int = 1
) -> None:
    """`data` picks among the folder's bodies of data, of which 1 is the one last trained on."""
    if top is not None and top < 1:
        raise UserError(f"--top {top} would show nothing. Give a number of 1 or more.")
    records, damaged = read_runs(sweep)
    comparable = on_data(records, data)
    standings = Standings(comparable, metric) if finished(comparable) else None
    for folder in damaged:
        print(printable(f"{folder} is left out: its record is damaged."), file=sys.stderr)
    if not csv:
        print_ranking(sweep, records, standings, top)
    elif standings:
        _print_csv(standings, top)
    if csv or not standings:
        for line in describe_left_out(records, comparable):
            print(line, file=sys.stderr)
    if not standings:
        chosen = "on the data last trained on" if data == 1 else f"on --data {data}"
        where = chosen if len(comparable) < len(records) else f"in {sweep}"
        raise UserError(f"No run {where} has finished, so there is nothing to rank.")


def print_ranking(
    sweep: Path, records: list[Run], standings: Standings | None, top: int | None = None
) -> None:
    """`records` are all of the folder's runs. `standings` is None where there is nothing to rank."""
    paragraphs = [_unfinished_lines(records)]
    if standings:
        best = [config for config in standings.configs[: top or SHORTLIST] if config.finished]
        paragraphs = [
            ranking_lines(standings, top or TABLE_ROWS),
            describe_left_out(records, standings.records),
            *paragraphs,
            tensorboard_commands(sweep, records, best),
        ]
    print("\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines))


def _unfinished_lines(records: list[Run]) -> list[str]:
    """Each reason once, above the runs that it befell."""
    headings = {"diverged": "Diverged", "failed": "Failed", "interrupted": "Interrupted or still training"}
    lines = []
    for status, heading in headings.items():
        by_reason = defaultdict(list)
        for record in records:
            if record.status == status:
                by_reason[record.note].append(record.folder.name)
        if by_reason:
            lines.append(f"{heading} ({sum(map(len, by_reason.values())):,}):")
        for reason, names in by_reason.items():
            shown = names[: max(1, NAMED_RUNS // len(by_reason))]
            lines += [f"  {line}" for line in reason.splitlines()]
            lines += [f"    {name}" for name in shown]
            if len(shown) < len(names):
                lines.append(f"    and {len(names) - len(shown):,} more, listed in results.csv")
    return lines


def _print_csv(standings: Standings, top: int | None) -> None:
    metrics = list(dict.fromkeys(metric for config in standings.configs for metric in config.means))
    writer = csv_writer(sys.stdout, lineterminator="\n")
    spreads = [f"{metric}_std" for metric in metrics]
    writer.writerow([*map(escape_formula, standings.keys), "runs", "finished", *metrics, *spreads, "p_value"])
    for rank, config in enumerate(standings.configs[:top], 1):
        values = [config.value(key) for key in standings.keys]
        writer.writerow(
            [
                *("" if value is None else escape_formula(as_text(value)) for value in values),
                len(config.runs),
                len(config.finished),
                *map(config.means.get, metrics),
                *map(config.spread, metrics),
                duel.p_value if (duel := standings.duels.get(rank)) else None,
            ]
        )
