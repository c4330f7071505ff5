"""Stored tensors: `best.ckpt`, and the state that an interrupted stack resumes from."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainrule.config.classes import named_code
from chainrule.config.schema import Config
from chainrule.config.user_code import UserCode
from chainrule.errors import UserError
from chainrule.phrases import listed
from chainrule.problem import Problem
from chainrule.runs.files import DamagedFile, check_format, write_whole
from chainrule.runs.run import software_versions, stored_config

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
BEST = "best.ckpt"
LAST = "last.ckpt"  # a pruned run's whole state, from which it can join any stack


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    import torch

    # Through a buffer, so that a full disk is an OSError and not an assertion inside torch.
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "versions": software_versions(), **content}, buffer)
    # A stack's state replaces hours of work, so it has to be on the disk before the old one goes.
    write_whole(path, buffer.getbuffer(), durable=path.name not in (BEST, LAST))


def is_intact(path: Path) -> bool:
    """By the archive's checksums, which torch.load does not verify."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged archive raises nearly anything
        return False


def load_tensors(path: Path, supported: int = FORMAT) -> dict[str, Any]:
    import torch

    try:
        with path.open("rb") as file:
            content = dict(torch.load(file, map_location="cpu", weights_only=True)) if is_intact(path) else {}
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:  # a damaged pickle raises nearly anything
        content = {}
    check_format(path, content.get("format"), supported)
    return content


@dataclass(frozen=True)
class Checkpoint:
    """One run's kept weights, with all that is needed to use them."""

    config: Config
    problem: Problem
    preparation: dict[str, Any]
    weights: dict[str, "Tensor"]  # without the run axis
    epoch: int
    code: dict[str, str] | None = None  # digests of the user's code that it was trained with; None is today's

    def __post_init__(self) -> None:
        if self.code is None:
            object.__setattr__(self, "code", self._code_now())

    def _code_now(self) -> dict[str, str]:
        names = named_code({"model": self.config.model.model_dump()})
        return UserCode(names, for_predicting=True).parts if names else {}

    def changed_code(self) -> list[str]:
        """The user's functions and values that are not as they were. The first release stored no digests."""
        return sorted({name for name, _ in self._code_now().items() ^ self.code.items()}) if self.code else []

    def require_same_code(self) -> None:
        """Weights mean nothing under another forward pass."""
        if changed := self.changed_code():
            raise UserError(
                f"Your code has changed since this run was trained: {listed(changed, 3)}. "
                "Restore it, or name the folder of a run that was trained with today's code."
            )

    def write(self, folder: Path) -> None:
        save_tensors(
            folder / BEST,
            {
                "config": self.config.model_dump(),
                "problem": vars(self.problem),
                "preparation": self.preparation,
                "state_dict": self.weights,
                "epoch": self.epoch,
                "code": self.code,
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
    path = checkpoint_path(folder)
    try:
        stored = load_tensors(path)
        config, problem = stored_config(stored["config"], path), Problem(**stored["problem"])
        trained = stored["preparation"], stored["state_dict"], stored["epoch"]
    except (DamagedFile, KeyError, TypeError):
        raise DamagedFile(f"{path} is damaged. Its sweep's command trains that run again.") from None
    return Checkpoint(config, problem, *trained, code=stored.get("code", {}))
