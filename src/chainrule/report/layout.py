"""The folders that a summary adds to a sweep. They hold no run.json, and TensorBoard shows them as runs."""

from pathlib import Path

from chainrule.config.schema import REPEATS
from chainrule.report.standings import Repeats

SUMMARY = "summary"
MEANS = "mean"
_DIGITS = 8  # of a config's digest, which ends the name of its mean run


def band_folder(sweep: Path, config: Repeats) -> Path:
    """Named as the config's runs are, without the seed, so that one filter finds them all."""
    run = config.runs[0]
    repeats = tuple(f"{key.rpartition('.')[2]}=" for key in REPEATS)
    pairs = [pair for pair in run.folder.name.rpartition("-")[0].split(",") if not pair.startswith(repeats)]
    return sweep / MEANS / f"{','.join(pairs) or 'default'}-{run.setting[:_DIGITS]}"


def band_folders(sweep: Path, configs: list[Repeats]) -> list[Path]:
    """The mean runs that exist for these configs."""
    digests = {config.runs[0].setting[:_DIGITS] for config in configs}
    return [folder for folder in (sweep / MEANS).glob("*") if folder.name[-_DIGITS:] in digests]
