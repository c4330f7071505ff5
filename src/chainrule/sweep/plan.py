"""From pending runs to the stacks that train them, written down in the folder's ledger.

A stack enters the ledger before it trains, and leaves when its runs are done. Whoever finds one there trains
it with the same members, so a sweep that was killed ends on the same bits as one that was not.
"""

import itertools
import re
import shutil
import subprocess
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from chainrule.config.schema import is_incidental
from chainrule.data import dataset_for
from chainrule.process import heavy_imports
from chainrule.report import SUMMARY
from chainrule.runs.checkpoint import BEST, LAST
from chainrule.runs.files import DamagedFile, flush_to_disk, read_json, require_no_link, write_json
from chainrule.runs.identity import folder_name, label
from chainrule.runs.run import CURVES, RECORD, Run

FORMAT = 1
_FOLDER_NAME = re.compile(r"(?!\.\.?$)[^/\\:\x00]+")


@dataclass
class PendingStack:
    path: Path  # its file in the ledger, which stores the next three fields
    members: dict[str, str]  # each run's identity and its folder's name, in the stack's order
    compiled: bool
    one_thread: bool = False  # so that it can train beside others; threads change the rounding
    runs: list[Run] = field(default_factory=list)
    outdated: dict[str, float] = field(default_factory=dict)  # when each record began that is to be replaced
    until: int | None = None  # the epoch after which its runs pause

    @property
    def state(self) -> Path:
        """Where its training state is saved."""
        return self.path.with_suffix(".ckpt")

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Yield whether the stack is ours to work on. The lock dies with its process."""
        lock = FileLock(self.path.with_suffix(".lock"))
        with suppress(Timeout, FileNotFoundError):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked and self.path.exists()
        finally:
            lock.release()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.state.unlink(missing_ok=True)

    def complete(self) -> None:
        """Saved state may stand for hours of work, so it stays until the results are on the disk."""
        if self.state.exists():
            folders = [self.path.parents[1] / name for name in self.members.values()]
            files = [folder / name for folder in folders for name in (BEST, LAST, CURVES, RECORD)]
            with ThreadPoolExecutor(16) as threads:  # the file system commits them together
                list(threads.map(flush_to_disk, [*files, *folders, self.path.parents[1]]))
        self.remove()

    def split(self, parts: Sequence[Sequence[str]]) -> list["PendingStack"]:
        """Replace a claimed stack by one for each part of its members. Each goes on from the saved state."""
        with Ledger(self.path.parents[1]).adding() as add:
            stacks = [
                add({run: self.members[run] for run in part}, self.compiled, self.one_thread)
                for part in parts
            ]
            for stack in stacks if self.state.exists() else []:
                shutil.copyfile(self.state, stack.state)
                flush_to_disk(stack.state)
        self.remove()
        return stacks


def _read_stack(path: Path) -> PendingStack:
    members, compiled, one_thread = map(read_json(path, FORMAT).get, ("members", "compiled", "one_thread"))
    # A name becomes a path, and must not lead out of the sweep's folder.
    if not isinstance(members, dict) or not all(
        isinstance(n, str) and _FOLDER_NAME.fullmatch(n) for n in members.values()
    ):
        raise DamagedFile(f"{path} is damaged.")
    return PendingStack(path, members, bool(compiled), bool(one_thread))


class Ledger:
    """Read or change a ledger only while `locked`, since several commands may share a folder."""

    def __init__(self, sweep: Path) -> None:
        self.sweep, self.folder = sweep, sweep / ".stacks"

    def locked(self) -> FileLock:
        self.sweep.mkdir(parents=True, exist_ok=True)
        require_no_link(self.folder, *(self.sweep / name for name in (".cluster", "splits", SUMMARY)))
        return FileLock(self.sweep / ".lock")

    @contextmanager
    def adding(self) -> Iterator[Callable[[dict[str, str], bool, bool], PendingStack]]:
        """All of the stacks count, or none: the rest of a half-written plan would be stacked otherwise."""
        self.folder.mkdir(exist_ok=True)
        marker, numbers = self.folder / f"{uuid.uuid4().hex}.unfinished", itertools.count()

        def add(members: dict[str, str], compiled: bool, one_thread: bool) -> PendingStack:
            path = self.folder / f"{marker.stem}-{next(numbers)}.json"
            write_json(path, FORMAT, {"members": members, "compiled": compiled, "one_thread": one_thread})
            return PendingStack(path, members, compiled, one_thread)

        marker.touch()
        yield add
        marker.unlink()

    def stacks(self) -> list[PendingStack]:
        """No run is in two of them. A split that was cut short leaves such twins, and the older one holds."""
        for marker in self.folder.glob("*.unfinished"):
            for path in [*self.folder.glob(f"{marker.stem}-*"), marker]:
                path.unlink()
        found = []
        for path in self.folder.glob("*.json"):
            with suppress(FileNotFoundError):  # removed by whoever trained it
                try:
                    found.append((path.stat().st_mtime_ns, _read_stack(path)))
                except DamagedFile:
                    PendingStack(path, {}, False).remove()
        stacks, seen = [], set[str]()
        for _, stack in sorted(found, key=lambda pair: (pair[0], -len(pair[1].members))):
            if seen.isdisjoint(stack.members):
                stacks.append(stack)
                seen.update(stack.members)
            else:
                stack.remove()
        return stacks

    def tidy(self, is_done: Callable[[str], bool]) -> None:
        """A process that dies after its last run was written leaves its stack behind."""
        for stack in self.stacks():
            if all(map(is_done, stack.members)):
                stack.complete()
        if not any(self.folder.glob("*.json")):
            shutil.rmtree(self.folder, ignore_errors=True)


def after_all(records: Iterable[Run]) -> float:
    """The time, but later than any of these began, since the machine that wrote them may be ahead of ours."""
    return max([time.time(), *(record.started + 1e-3 for record in records)])


def _git_commit() -> str:
    with suppress(OSError, subprocess.SubprocessError):  # there is no git, or no repository
        line = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
        status = subprocess.check_output(line, stderr=subprocess.DEVNULL, timeout=5)
        if found := re.search(rb"^# branch.oid (\w+)", status, re.MULTILINE):
            return found[1].decode() + ("-dirty" if re.search(rb"^[^#]", status, re.MULTILINE) else "")
    return ""


class Plan:
    """Building one checks every run against its data and the machine, and writes nothing."""

    def __init__(self, runs: Collection[Run]) -> None:
        with heavy_imports():
            from chainrule.training import fit, hardware, plan  # noqa: F401

        self.runs, self._commit = {run.identity: run for run in runs}, _git_commit()
        config = next(iter(runs)).config
        self.hardware = hardware.find_hardware(config)
        self._may_fork = self.hardware.may_fork(config)
        self._planner = plan.Planner(list(runs), dataset_for, self.hardware)
        self.notes = self._planner.notes
        given: dict[str, set[str]] = defaultdict(set)
        for run in runs:
            for key in run.overridden:
                given[key].add(repr(run.value(key)))
        self._varying = {key for key, values in given.items() if len(values) > 1}

    def stacks(
        self, ledger: Ledger, pending: Mapping[str, Run | None], stored: Mapping[str, Run]
    ) -> list[PendingStack]:
        """The stacks that hold the `pending` runs: first those in the ledger, then new ones."""
        earlier = ledger.stacks()
        names = {run: name for stack in earlier for run, name in stack.members.items()}
        unplanned = [run for run in pending if run not in names]
        names |= {run: record.folder.name for run, record in stored.items()}
        taken = {name.lower() for name in names.values()}
        now = after_all(stored.values())

        def begin(identity: str) -> Run:
            run = copy(self.runs[identity])
            name = names.get(identity) or folder_name(self._label(run), identity, taken)
            taken.add(name.lower())
            run.folder, run.started, run.commit = ledger.sweep / name, now, self._commit
            run.trained = now
            if paused := pending.get(identity):
                run.epochs, run.maximize = paused.epochs, paused.maximize
            require_no_link(run.folder, run.folder / ".hydra")
            return run

        wanted = [stack for stack in earlier if any(run in pending for run in stack.members)]
        stacks = [part for stack in wanted for part in self._our_parts(stack)]
        for stack in stacks:
            stack.runs = [begin(run) for run in stack.members]
        new = self._planner.stacks([begin(run) for run in unplanned])
        side_by_side = self._planner.side_by_side(new) if self._may_fork else None
        with ledger.adding() as add:
            for runs, compiled in side_by_side or new:
                members = {run.identity: run.folder.name for run in runs}
                stacks.append(add(members, compiled, bool(side_by_side)))
                stacks[-1].runs = runs
        for stack in stacks:  # under `auto` a stack goes on as it began, whatever else this command trains
            stack.compiled = self._planner.compiles(stack.runs, stack.compiled)
        return stacks

    def _label(self, run: Run) -> str:
        keys = [key for key in run.overridden if not is_incidental(key)]
        values = {key: run.value(key) for key in keys if key != "experiment" or key in self._varying}
        return label(values, self._varying)

    def _our_parts(self, stack: PendingStack) -> list[PendingStack]:
        """The parts of a stack from an earlier command that this one trains; none while another holds it."""
        wanted = [run for run in stack.members if run in self.runs]
        most = self.runs[wanted[0]].config.trainer.max_stack
        size = len(wanted) if most == "auto" else most
        parts = [wanted[first : first + size] for first in range(0, len(wanted), size)]
        if parts == [list(stack.members)]:
            return [stack]
        rest = [run for run in stack.members if run not in self.runs]
        with stack.claim() as ours:
            return stack.split(parts + ([rest] if rest else []))[: len(parts)] if ours else []
