"""The keys that tell a sweep's configs apart, and their values as text."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from chainrule.config.keys import flatten
from chainrule.config.schema import REPEATS, is_incidental
from chainrule.errors import UserError
from chainrule.runs.run import Run

# Paths are no part of a run's identity, but what they hold is, so they may be all that tells two apart.
_PATHS = ("data.path",)
# Runs on one body of data may still start from different weights, which no other column would show.
_START = "init_from"
# The last resort, as for two versions of a user's layer under one name.
DIGEST = "setting"


def value_of(run: Run, key: str) -> Any:
    return run.setting[:6] if key == DIGEST else run.value(key)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def as_text(value: Any) -> str:
    """A value as it would be typed in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def as_label(value: Any, longest: int = 32) -> str:
    """A value for the eye: rounded, on one line, and shortened in the middle."""
    text = f"{value:g}" if isinstance(value, float) else on_one_line(as_text(value))
    half = (longest - 3) // 2
    return text if len(text) <= longest else f"{text[:half]}...{text[-half:]}"


def on_one_line(text: str) -> str:
    """Spell out line breaks and escape codes, which a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def short_names(keys: list[str]) -> list[str]:
    """Keys without their sections, wherever that leaves them distinct."""
    leaves = [key.rpartition(".")[2] for key in keys]
    return [
        leaf if leaves.count(leaf) == 1 and not leaf.isdigit() else key
        for key, leaf in zip(keys, leaves, strict=True)
    ]


def _deciding(keys: Iterable[str]) -> list[str]:
    """Those that can change a result, each once."""
    return [key for key in dict.fromkeys(keys) if not key.startswith("hydra") and not is_incidental(key)]


def overridden_keys(runs: Sequence[Run]) -> list[str]:
    return _deciding(key for run in runs for key in run.overridden)


def differing_keys(configs: Sequence[Run]) -> list[str]:
    """A key that an earlier release's run lacks had its neutral value there."""
    leaves = []
    for config in configs:
        try:
            leaves.append(flatten(config.config.model_dump()))
        except UserError:  # a later release's
            leaves.append(flatten(config.values))
    keys = dict.fromkeys(key for own in leaves for key in own)
    return [key for key in keys if any(own.get(key) != leaves[0].get(key) for own in leaves)]


def varying_keys(runs: Sequence[Run]) -> list[str]:
    """The keys and groups that differ between configs.

    One that the user set is shown if it varies, as is `init_from`. Any other has to tell more apart, so
    `optim=sgd,adamw` is one column, and not one for each key that the two files set differently.
    """
    configs = list({run.setting: run for run in runs}.values())
    overridden = [key for key in overridden_keys(runs) if key not in REPEATS]
    columns = {key: [as_text(config.value(key)) for config in configs] for key in (*overridden, _START)}
    columns = {key: column for key, column in columns.items() if len(set(column)) > 1}

    def told_apart(*more: list[str]) -> int:
        return len(set(zip(*columns.values(), *more, strict=True))) or 1

    distinct = told_apart()
    if distinct < len(configs):
        groups = _deciding(group for config in configs for group in config.choices)
        leaves = _deciding(key for key in differing_keys(configs) if key not in REPEATS)
        for key in (*groups, *leaves, *_PATHS, DIGEST):
            column = [as_text(value_of(config, key)) for config in configs]
            if (now_distinct := told_apart(column)) > distinct:
                columns[key], distinct = column, now_distinct
            if distinct == len(configs):
                break
    return list(columns)
