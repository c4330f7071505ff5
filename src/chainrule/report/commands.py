"""The commands that a ranking ends with: to train the winner again, and to open TensorBoard."""

import hashlib
import json
import re
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median_high
from typing import Any

import yaml
from platformdirs import user_cache_path

from chainrule.config.defaults import CONF
from chainrule.config.schema import REPEATS
from chainrule.phrases import counted
from chainrule.report import MEANS, SUMMARY
from chainrule.report.leaderboard import Leaderboard, Repeats
from chainrule.runs.run import Run

_OF_THE_SWEEP = ("search", "cluster", "rerun")  # say how the winner was found, and not what it is
_ALL_ROWS = {
    "data.val_fraction": 0,
    "data.test_fraction": 0,
    "data.folds": None,
    "data.fold": 0,
    "data.train_size": None,
    "trainer.patience": None,
    "logging.lesson": None,
}


def winner_lines(board: Leaderboard) -> list[str]:
    runs = board.winner()
    best = runs[0]
    if len(runs) == 1:
        lines = [f"Winner: {best.folder}"]
    else:
        lines = [f"Winner: the mean of {len(runs)} runs on its folds, such as {best.folder}"]
    if any(run.outcome == "late" for run in runs):
        lines.append("It diverged after the epoch that was kept.")
    if (words := _arguments(best)) is None:
        return lines

    repeats = {key: sorted({run.value(key) for run in runs}) for key in sorted(REPEATS)}
    swept = {key: ",".join(map(str, values)) for key, values in repeats.items() if len(values) > 1}
    if len(board.runs) + len(board.pruned) > 1:
        lines += ["Repeat it:", _train(["-m", *words] if swept else words, swept)]
    if board.order.split == "val" and not best.value("data.val_path"):
        # With no validation rows nothing stops the training, so it gets the epochs that it needed here.
        epochs = median_high(run.best_epoch for run in board.configs[0].finished)
        changes = {key: json.dumps(value) for key, value in _ALL_ROWS.items() if best.value(key)}
        name = f"{best.value('name') or best.folder.resolve().parent.name}-all-rows"
        changes |= {"trainer.max_epochs": str(epochs), "name": _quoted(name)}
        lines += [
            f"Train it on all rows, for the {counted(epochs, 'epoch')} it needed:",
            _train(words, changes),
        ]
    return lines


def _arguments(run: Run) -> list[str] | None:
    """The flags and overrides that compose this run alone, from the record that Hydra keeps of them."""
    try:
        hydra = yaml.load((run.folder / ".hydra" / "hydra.yaml").read_bytes(), yaml.CSafeLoader)["hydra"]
        overrides, flags = list(map(str, hydra["overrides"]["task"])), _flags(hydra)
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return None
    searched_by_preset = run.value("search.name") != "grid" and "search" not in map(_key, overrides)
    own = [line for line in overrides if _key(line).partition(".")[0] not in (*_OF_THE_SWEEP, "init_from")]
    if start := run.value("init_from"):  # the run itself, since a sweep's winner changes
        own.append(f"init_from={_quoted(start)}")
    return [*flags, *own, *(["search=grid"] if searched_by_preset else [])]


def _flags(hydra: Mapping[str, Any]) -> list[str]:
    flags = []
    for source in hydra["runtime"]["config_sources"]:
        if source["provider"] == "command-line":
            flags.append(f"--config-dir={source['path']}")
        elif source["provider"] == "main" and source["schema"] == "file" and not _is_built_in(source["path"]):
            flags.append(f"--config-path={source['path']}")
    name = hydra["job"]["config_name"]
    return flags if name == "config" else [*flags, f"--config-name={name}"]


def _is_built_in(folder: str) -> bool:
    """Of this installation, or of the one that trained the run."""
    return Path(folder) == CONF or Path(folder).parts[-2:] == ("chainrule", "conf")


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _quoted(text: str) -> str:
    """For Hydra, to which a comma or a bracket would mean something."""
    return text if re.fullmatch(r"[\w./-]+", text, re.ASCII) else "'" + text.replace("'", "\\'") + "'"


def _train(words: list[str], changes: Mapping[str, str]) -> str:
    kept = [word for word in words if _key(word) not in changes]
    return f"  chainrule train {shlex.join([*kept, *(f'{key}={value}' for key, value in changes.items())])}"


def tensorboard_lines(sweep: Path, runs: list[Run], best: list[Repeats]) -> list[str]:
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
