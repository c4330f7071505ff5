"""The bodies of data that a folder's runs were trained on. Only the runs of one are ranked together."""

from collections import defaultdict
from pathlib import Path

from chainrule.errors import UserError
from chainrule.phrases import counted, listed
from chainrule.report.columns import as_label, as_text, printable
from chainrule.runs.run import Run

_NAMED = 8


def by_data(records: list[Run]) -> list[list[Run]]:
    """The runs on each body of data, starting with the one last trained on."""
    groups = defaultdict(list)
    for record in records:
        groups[record.data, record.task].append(record)
    return sorted(groups.values(), key=lambda runs: -max(run.started for run in runs))


def on_data(records: list[Run], number: int) -> list[Run]:
    """`number` counts from 1, as `describe_left_out` lists them."""
    groups = by_data(records)
    if not 1 <= number <= len(groups):
        choices = listed(f"{i} ({name})" for i, name in enumerate(_names(groups), 1))
        raise UserError(f"There is no --data {number}. Choose from {choices}.")
    return groups[number - 1]


def describe_left_out(records: list[Run], ranked: list[Run]) -> list[str]:
    """Which data is ranked and which is not. Nothing, where all runs are on the same."""
    if not (count := len(records) - len(ranked)):
        return []
    groups = by_data(records)
    shown = next(i for i, runs in enumerate(groups) if any(run is ranked[0] for run in runs))
    which = f"of --data {shown + 1}" if shown else "last trained on"
    runs = "1 run is" if count == 1 else f"{count:,} runs are"
    lines = [f"{runs} left out: only those on the data, targets and split {which} are ranked."]
    for i, name in enumerate(_names(groups)):
        if i < _NAMED or i == shown:
            state = "ranked:  " if i == shown else "left out:"
            lines.append(printable(f"  {i + 1}  {state} {name} ({counted(len(groups[i]), 'run')})"))
    if unnamed := len(groups) + 1 - len(lines):
        lines.append(f"  and {unnamed:,} more")
    return [*lines, "chainrule compare ranks any of them with --data N."]


def _names(groups: list[list[Run]]) -> list[str]:
    """Each group's file and target, and where others have the same, what sets it apart from those."""
    configs = [max(runs, key=lambda run: run.started).values.get("data", {}) for runs in groups]
    plain = [_name(config) for config in configs]
    names: list[str] = []
    for name, config, runs in zip(plain, configs, groups, strict=True):
        alike = [other for other_name, other in zip(plain, configs, strict=True) if other_name == name]
        differences = [
            f"data.{key}={as_label(value)}"
            for key, value in config.items()
            if any(other.get(key) != value for other in alike)
            and all(run.value(f"data.{key}") == value for run in runs)
        ]
        name = ", ".join([name, *differences])
        names.append(f"{name}, with other contents" if name in names else name)
    return names


def _name(config: dict) -> str:
    source = Path(config["path"]).name if config.get("path") else config.get("name", "data")
    return f"{source}, target {as_text(config['target'])}" if config.get("target") else source
