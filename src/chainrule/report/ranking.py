"""The runs in a folder: which of them may be ranked together, and which are best."""

from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

from chainrule.errors import UserError, did_you_mean
from chainrule.phrases import counted, listed
from chainrule.report.columns import as_label, as_text, differing_keys, on_one_line
from chainrule.report.leaderboard import Leaderboard, finished
from chainrule.runs.run import RECORD, Run, read_record, read_records

_NAMED = 8


def read_runs(path: Path) -> tuple[list[Run], list[Path]]:
    """The runs in a run's folder or a sweep's, and the folders whose record is damaged."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Name a sweep's folder, such as outputs/digits-mlp.")
    if (path / RECORD).is_file():
        return [read_record(path)], []
    runs, damaged = read_records(path)
    if runs:
        return runs, damaged
    if damaged:
        raise UserError(f"Every {RECORD} in {path} is damaged. Run the sweep's command again.")
    sweeps = sorted({str(found.parents[1]) for found in path.glob(f"*/*/{RECORD}")})
    way_out = did_you_mean(path, sweeps) if sweeps else "Name a folder that chainrule train wrote."
    raise UserError(f"{path} holds no runs. {way_out}")


def read_leaderboard(path: Path, data: int = 1) -> Leaderboard:
    """Of a run's folder or a sweep's. `data` picks among its data sets, of which 1 was last trained on."""
    runs, _ = read_runs(path)
    comparable = on_data(runs, data)
    if not finished(comparable):
        statuses = " or ".join(sorted({run.status for run in comparable}))
        where = f" on {data_phrase(data)}" if len(comparable) < len(runs) else ""
        raise UserError(
            f"{path} has no finished run{where}, only {statuses} ones. Name the folder of a finished run."
        )
    return Leaderboard(comparable)


def best_runs(board: Leaderboard, count: int) -> list[Run]:
    """Up to `count` finished runs, best first. A fold's score is mostly the luck of its rows, so folds are
    taken config by config, and each of a config's folds once before any is taken twice."""
    if len({run.value("data.fold") for run in board.runs}) == 1:
        return board.order.sorted(finished(board.runs))[:count]
    turns = (turn for config in board.configs for turn in zip_longest(*board.by_fold(config)))
    return [run for turn in turns for run in turn if run][:count]


def data_phrase(number: int) -> str:
    return "the data last trained on" if number == 1 else f"--data {number}"


def group_by_data(runs: list[Run]) -> list[list[Run]]:
    """Only runs that share their data, targets and split rank together. The last trained on come first."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.data, run.task].append(run)
    return sorted(groups.values(), key=lambda group: -max(run.started for run in group))


def on_data(runs: list[Run], number: int) -> list[Run]:
    """`number` counts from 1, as `left_out_lines` lists them."""
    groups = group_by_data(runs)
    if not 1 <= number <= len(groups):
        choices = listed(f"{i} ({name})" for i, name in enumerate(_distinct_names(groups), 1))
        raise UserError(f"There is no --data {number}. Choose from {choices}.")
    return groups[number - 1]


def left_out_lines(runs: list[Run], number: int) -> list[str]:
    """Which data is ranked and which is not. Nothing, where all runs are on the same."""
    groups = group_by_data(runs)
    if not (count := len(runs) - len(groups[number - 1])):
        return []
    which = "last trained on" if number == 1 else f"of --data {number}"
    subject = "1 run is" if count == 1 else f"{count:,} runs are"
    lines = [f"{subject} left out: only those on the data, targets and split {which} are ranked."]
    for i, (name, group) in enumerate(zip(_distinct_names(groups), groups, strict=True), 1):
        if i <= _NAMED or i == number:
            state = "ranked:  " if i == number else "left out:"
            lines.append(on_one_line(f"  {i}  {state} {name} ({counted(len(group), 'run')})"))
    if unnamed := len(groups) + 1 - len(lines):
        lines.append(f"  and {unnamed:,} more")
    return [*lines, "chainrule compare ranks any of them with --data N."]


def source_of(runs: list[Run]) -> str:
    return f"{counted(len(runs), 'run')} on {data_name(runs[0])}"


def data_name(run: Run) -> str:
    path, target = run.value("data.path"), run.value("data.target")
    source = Path(path).name if path else run.value("data.name") or "data"
    return f"{source}, target {as_text(target)}" if target else source


def _distinct_names(groups: list[list[Run]]) -> list[str]:
    """Each group's file and target, and where others have the same, what sets it apart from those."""
    latest = [max(group, key=lambda run: run.started) for group in groups]
    names: list[str] = []
    for run, group in zip(latest, groups, strict=True):
        alike = [other for other in latest if data_name(other) == data_name(run)]
        settings = {f"data.{key}": value for key, value in run.values.get("data", {}).items()}
        differing = differing_keys(alike)
        differences = [
            f"{key}={as_label(value)}"
            for key, value in settings.items()
            if key in differing and all(own.value(key) == value for own in group)
        ]
        name = ", ".join([data_name(run), *differences])
        names.append(f"{name}, with other contents" if name in names else name)
    return names
