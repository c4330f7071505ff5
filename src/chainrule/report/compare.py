"""`chainrule compare`: a sweep's ranking, the runs that are not in it, and the commands that show more."""

import hashlib
import shlex
import shutil
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from chainrule.errors import UserError
from chainrule.report import MEANS, SUMMARY
from chainrule.report.columns import printable
from chainrule.report.leaderboard import Leaderboard, Repeats, finished
from chainrule.report.ranking import left_out_lines, on_data, read_runs
from chainrule.report.table import print_csv, text_table
from chainrule.runs.run import Run

TABLE_ROWS = 20
OPENED_CONFIGS = 3  # by the printed tensorboard command
NAMED_RUNS = 12  # of each status, shared among the reasons


def compare(
    sweep: Path, metric: str | None = None, top: int | None = None, csv: bool = False, data: int = 1
) -> None:
    """`data` picks among the folder's data sets, of which 1 is the one last trained on."""
    if top is not None and top < 1:
        raise UserError(f"--top {top} would show nothing. Give a number of 1 or more.")
    runs, damaged = read_runs(sweep)
    comparable = on_data(runs, data)
    board = Leaderboard(comparable, metric) if finished(comparable) else None
    for folder in damaged:
        print(printable(f"{folder} is left out: its record is damaged."), file=sys.stderr)
    if not csv:
        print_ranking(sweep, runs, board, data, top)
    elif board:
        print_csv(board, top)
    if csv or not board:
        sys.stderr.writelines(f"{line}\n" for line in left_out_lines(runs, data))
    if not board:
        chosen = "on the data last trained on" if data == 1 else f"on --data {data}"
        where = chosen if len(comparable) < len(runs) else f"in {sweep}"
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
            left_out_lines(runs, data),
            *paragraphs,
            _tensorboard_lines(sweep, runs, best),
        ]
    print("\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines))


def _unfinished_lines(runs: list[Run]) -> list[str]:
    """Each reason once, above the runs that it befell."""
    headings = {"diverged": "Diverged", "failed": "Failed", "interrupted": "Interrupted or still training"}
    lines = []
    for status, heading in headings.items():
        by_reason = defaultdict(list)
        for run in runs:
            if run.status == status:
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


def _tensorboard_lines(sweep: Path, runs: list[Run], best: list[Repeats]) -> list[str]:
    if not any(run.value("logging.tensorboard") for config in best for run in config.runs):
        return []
    folders = {"All runs:": sweep}
    if sum(len(config.runs) for config in best) < len(runs):
        with suppress(OSError):  # a read-only home, or a file system without links
            heading = f"The best {len(best)} configs:" if len(best) > 1 else "The best config:"
            folders = {heading: _link_runs(sweep.resolve(), best), **folders}
    return [f"{text:<20}tensorboard --logdir {shlex.quote(str(path))}" for text, path in folders.items()]


def _link_runs(sweep: Path, best: list[Repeats]) -> Path:
    """A folder of links to these configs' runs.

    TensorBoard's own way to name several folders, --logdir_spec, splits at the commas that runs' names
    hold. The links lie in the user's cache, because inside the sweep they would show each run twice.
    """
    links = user_cache_path("chainrule") / "best" / hashlib.sha256(bytes(sweep)).hexdigest()[:8]
    shutil.rmtree(links, ignore_errors=True)
    names = [run.folder.name for config in best for run in config.runs]
    for name in (*names, *(f"{MEANS}/{config.name}" for config in best), SUMMARY):
        if (sweep / name).is_dir():
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            (links / name).symlink_to(sweep / name, target_is_directory=True)
    return links
