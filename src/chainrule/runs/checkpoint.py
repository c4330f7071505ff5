"""Stored tensors: `best.ckpt`, and the state that an interrupted stack resumes from."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainrule.config.schema import Config
from chainrule.errors import UserError
from chainrule.problem import Problem
from chainrule.runs.files import DamagedFile, check_format, write_whole
from chainrule.runs.run import software_versions

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
BEST = "best.ckpt"


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    import torch

    # Through a buffer, so that a full disk is an OSError and not an assertion inside torch.
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "versions": software_versions(), **content}, buffer)
    write_whole(path, buffer.getbuffer())


def load_tensors(path: Path) -> dict[str, Any]:
    import zipfile

    import torch

    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch.load does not verify the checksums
        content = dict(torch.load(path, map_location="cpu", weights_only=True)) if intact else {}
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:  # a damaged archive or pickle raises nearly anything
        content = {}
    check_format(path, content.get("format"), FORMAT)
    return content


@dataclass(frozen=True)
class Checkpoint:
    """One run's kept weights, with all that is needed to use them."""

    config: Config
    problem: Problem
    preparation: dict[str, Any]
    weights: dict[str, "Tensor"]  # without the run axis
    epoch: int

    def write(self, folder: Path) -> None:
        save_tensors(
            folder / BEST,
            {
                "config": self.config.model_dump(),
                "problem": vars(self.problem),
                "preparation": self.preparation,
                "state_dict": self.weights,
                "epoch": self.epoch,
            },
        )


def checkpoint_path(folder: Path) -> Path:
    """`folder` is a run's, or its checkpoint itself."""
    path = folder if folder.suffix == Path(BEST).suffix and folder.is_file() else folder / BEST
    if path.is_file():
        return path
    if runs := sorted(found.parent for found in folder.glob(f"*/{BEST}")):
        raise UserError(
            f"{folder} is a sweep's folder. Name the folder of one of its runs, such as '{runs[0]}'; "
            "its results.csv has their scores."
        )
    raise UserError(f"{folder} has no {BEST}. Name the folder of a finished run.")


def read_checkpoint(folder: Path) -> Checkpoint:
    try:
        stored = load_tensors(checkpoint_path(folder))
    except DamagedFile as error:
        raise DamagedFile(f"{error} Train that run again with rerun=true.") from None
    config = Config.model_validate(stored["config"])
    return Checkpoint(
        config, Problem(**stored["problem"]), stored["preparation"], stored["state_dict"], stored["epoch"]
    )
