"""The commands that open a sweep in TensorBoard: all of it, or only its best configs."""

import hashlib
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from chainrule.report.layout import SUMMARY, band_folders
from chainrule.report.standings import Repeats
from chainrule.runs.run import Run


def tensorboard_commands(sweep: Path, records: list[Run], best: list[Repeats]) -> list[str]:
    if not any(run.values["logging"]["tensorboard"] for config in best for run in config.runs):
        return []
    lines = ["All runs:", _command(sweep)]
    if sum(len(config.runs) for config in best) < len(records):
        with suppress(OSError):  # a read-only home, or a file system without links
            command = _command(_link_runs(sweep, best))
            lines = [
                f"The best {len(best)} configs:" if len(best) > 1 else "The best config:",
                command,
                *lines,
            ]
    return lines


def _command(logdir: Path) -> str:
    return f"  tensorboard --logdir {shlex.quote(str(logdir))}"


def _link_runs(sweep: Path, best: list[Repeats]) -> Path:
    """A folder of links to these configs' runs.

    TensorBoard's own way to name several folders, --logdir_spec, splits at the commas that runs' names
    hold. The links lie in the user's cache, because inside the sweep they would show each run twice.
    """
    sweep = sweep.resolve()
    links = user_cache_path("chainrule") / "best" / hashlib.sha256(bytes(sweep)).hexdigest()[:8]
    shutil.rmtree(links, ignore_errors=True)
    folders = [sweep / run.folder.name for config in best for run in config.runs]
    for folder in (*folders, *band_folders(sweep, best), sweep / SUMMARY):
        if folder.is_dir():
            link = links / folder.relative_to(sweep)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder, target_is_directory=True)
    return links
