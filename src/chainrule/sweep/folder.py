"""A sweep's folder: the records in it, and its ledger."""

import logging
import time
from pathlib import Path

from chainrule.config.data import OwnData
from chainrule.config.schema import Config
from chainrule.data import dataset_for, write_split
from chainrule.runs.checkpoint import BEST
from chainrule.runs.identity import digest
from chainrule.runs.results import write_results
from chainrule.runs.run import Run, read_records
from chainrule.sweep.ledger import Ledger

log = logging.getLogger(__name__)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.ledger = path, Ledger(path)
        self.records: dict[str, Run] = {}  # by identity
        # Runs that are to be trained again, with when their old record began. It stays until they start.
        self.outdated: dict[str, float] = {}
        self._damaged: set[Path] = set()

    def refresh(self) -> None:
        """A run that is done is read only once, since a search comes here for every batch."""
        done = {record.folder.name: record for run, record in self.records.items() if self.is_done(run)}
        records, damaged = read_records(self.path, known=done)
        for folder in set(damaged) - self._damaged:
            log.warning("The record of %s is damaged, so that run counts as not trained.", folder.name)
        self._damaged.update(damaged)
        records += done.values()
        self.records = {record.identity: record for record in sorted(records, key=lambda record: record.done)}

    def is_done(self, run: str) -> bool:
        record = self.records.get(run)
        return record is not None and record.done and record.started != self.outdated.get(run)

    def lost_its_weights(self, run: str) -> bool:
        record = self.records[run]
        path = record.folder / BEST
        return record.status == "finished" and not (path.exists() and path.stat().st_size)

    def make_latest(self, requested: list[Run]) -> None:
        """`compare` and `predict` go by the data last trained on. A command that only skips counts too."""
        latest = max(self.records.values(), key=lambda record: record.started)
        done = [record for record in requested if record.done]
        if done and latest.data not in {record.data for record in requested}:
            done[-1].started = time.time()
            done[-1].write()

    def record_split(self, config: Config, data_identity: str) -> None:
        """Which of the user's rows went where, once for each distinct split."""
        if isinstance(data := config.data, OwnData):
            name = f"split_seed={data.split_seed}" + (f",fold={data.fold}" if data.folds else "")
            path = self.path / "splits" / f"{name}-{digest([data_identity, data.train_size])[:6]}.csv"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_split(dataset_for(config), path)

    def settle(self) -> list[Run]:
        """Bring results.csv and the ledger up to date, and return all records."""
        self.refresh()
        records = sorted(self.records.values(), key=lambda record: record.folder.name)
        write_results(self.path, records)
        for entry in self.ledger.entries():  # left by a process that died after its last run was written
            if all(map(self.is_done, entry.members)):
                entry.strike_out()
        self.ledger.tidy()
        return records
