"""A run: its config, its identity and its result, which `run.json` stores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from chainrule.config.keys import lookup
from chainrule.config.schema import Config
from chainrule.errors import UserError
from chainrule.problem import Task
from chainrule.runs.files import DamagedFile, read_json, write_json, write_whole

FORMAT = 1
MAX_RUNS = 200_000  # of one grid or search
RECORD = "run.json"
TRACEBACK = "traceback.txt"
CURVES = "curves.json"
OUTDATED = "trained before a fix that changes its result"

Status = Literal["finished", "diverged", "failed", "interrupted", "pruned"]
Curves = dict[str, list[float]]  # by tag, one value for each epoch


@cache
def software_versions() -> dict[str, str]:
    return {name: version(name) for name in ("chainrule", "torch", "lightning", "hydra-core")}


def stored_config(values: object, path: Path) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"{path} has a config that this chainrule cannot read, at {key}. "
            "If a later release wrote it, upgrade chainrule; else train that run again with rerun=true."
        ) from None


@dataclass
class Run:
    folder: Path
    identity: str  # digest of all that decides the result
    setting: str  # the same without the seed and the split: the repeats of one setting share it
    data: str  # digest of the data and its targets: only runs that share it are ranked together
    values: dict[str, Any]  # its config, resolved, as plain data
    choices: dict[str, Any]  # the option taken in each config group
    overridden: list[str]  # the keys and groups that the command or its preset set
    task: Task = "classification"
    loss: str = ""  # with `auto` resolved
    # A run counts as interrupted until it has ended, so no way of dying can leave a wrong status.
    status: Status = "interrupted"
    params: int = 0
    epochs: int = 0
    best_epoch: int = 0  # epochs count from 1
    # Of the kept weights: val/... and test/..., or train/... where there are no validation rows.
    metrics: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)  # of always guessing the majority or the mean
    maximize: dict[str, bool] = field(default_factory=dict)  # the direction of each of the user's own metrics
    note: str = ""  # why it diverged, failed or is outdated
    started: float = 0.0  # Unix time
    trained: float = 0.0  # the same, but a command that only skips the run never moves it
    versions: dict[str, str] = field(default_factory=software_versions)
    fixes: list[str] = field(default_factory=list)  # those in `identity.FIXES` that changed its result
    code: str = ""  # digest of the user's own code that it depends on
    commit: str = ""  # of the working directory, ending in -dirty if tracked files had changed
    # Not stored: Hydra's whole config, with interpolations left in. Runs share the parts that are equal.
    composed: dict[str, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def config(self) -> Config:
        """Checked only when it is needed, since a ranking reads thousands of runs."""
        return stored_config(self.values, self.folder / RECORD)

    @property
    def done(self) -> bool:
        return self.status in ("finished", "diverged")

    @property
    def outcome(self) -> str:
        """The status or, where a finished run has a note, `outdated` or `late` for a late divergence."""
        if self.status == "finished" and self.note:
            return "outdated" if self.note.startswith(OUTDATED) else "late"
        return self.status

    def value(self, key: str) -> Any:
        """This run's own value of a dotted key, or its option in a config group."""
        return self.choices[key] if key in self.choices else lookup(self.values, key)

    def write(self) -> None:
        stored = {each.name: getattr(self, each.name) for each in fields(self)[1:] if each.repr}
        write_json(self.folder / RECORD, FORMAT, {"config": stored.pop("values"), **stored})

    def begin(self) -> None:
        (self.folder / TRACEBACK).unlink(missing_ok=True)
        self.write()

    def fail(self, reason: str, traceback: str) -> None:
        write_whole(self.folder / TRACEBACK, traceback.encode(errors="replace"))
        self.status, self.note = "failed", reason
        self.write()


@cache
def _validator() -> TypeAdapter[Run]:
    return TypeAdapter(Run)


def read_record(folder: Path) -> Run:
    stored = read_json(folder / RECORD, FORMAT)
    try:
        return _validator().validate_python(stored | {"folder": folder, "values": stored.get("config")})
    except ValidationError:
        raise DamagedFile(f"{folder / RECORD} is damaged.") from None


def read_records(sweep: Path, known: Sequence[Run] = ()) -> tuple[list[Run], list[Path]]:
    """The records of a sweep's runs, by name, and the folders whose record is damaged.

    A run whose folder was copied counts once. Those that are `known` are not read again.
    """
    records, damaged, names = list(known), [], {run.folder.name for run in known}
    for folder in sorted(sweep.glob("*"), key=str):
        if folder.name not in names and (folder / RECORD).is_file():
            try:
                records.append(read_record(folder))
            except DamagedFile:
                damaged.append(folder)

    def rank_among_copies(run: Run) -> tuple[bool, bool, float, int]:
        has_its_own_name = run.identity.startswith(run.folder.name.rpartition("-")[2][:6].ljust(6))
        return has_its_own_name, run.done, run.started, -len(run.folder.name)

    originals = {run.identity: run for run in sorted(records, key=rank_among_copies)}
    return sorted(originals.values(), key=lambda run: run.folder.name), damaged


def write_curves(folder: Path, curves: Curves) -> None:
    """Store the scalars that are taken every epoch: one value for each epoch that the run trained."""
    # pydantic's parser and writer are faster than json's over floats.
    write_whole(folder / CURVES, to_json({"format": FORMAT, "curves": curves}, inf_nan_mode="constants"))


def read_curves(folder: Path) -> Curves:
    return read_json(folder / CURVES, FORMAT, from_json)["curves"]
