"""`results.csv`: one row for each run, always rebuilt from the runs' own records."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chainrule.runs.files import escape_formula, write_whole
from chainrule.runs.run import Run

RESULTS = "results.csv"


def result_rows(records: Sequence[Run]) -> list[dict[str, Any]]:
    keys = dict.fromkeys(key for record in records for key in record.overridden)
    found = dict.fromkeys(tag for record in records for tag in record.metrics)
    metrics = [tag for split in ("train/", "val/", "test/") for tag in found if tag.startswith(split)]
    return [
        {"run": record.folder.name, "status": record.status}
        | {key: record.value(key) for key in keys}
        | {"params": record.params, "epochs": record.epochs or None, "best_epoch": record.best_epoch or None}
        | {tag: record.metrics.get(tag) for tag in metrics}
        for record in records
    ]


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return escape_formula(value) if isinstance(value, str) else value


def write_results(sweep: Path, records: Sequence[Run]) -> None:
    if rows := result_rows(records):
        text = io.StringIO()
        csv.writer(text).writerows([map(_cell, rows[0]), *(map(_cell, row.values()) for row in rows)])
        write_whole(sweep / RESULTS, text.getvalue().encode())
