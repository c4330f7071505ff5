"""Which runs may be ranked together, by which metric, and which of them are best."""

import math
from collections.abc import Mapping
from pathlib import Path

from chainrule.errors import UserError, did_you_mean
from chainrule.problem import METRICS, higher_is_better
from chainrule.report.bodies import describe_left_out
from chainrule.runs.run import RECORD, Run, read_record, read_records

# A regression's loss is in standard deviations of the rows that its targets' scale was fitted on.
_TARGET_SCALE = ("init_from", "data.train_size")


def read_runs(path: Path) -> tuple[list[Run], list[Path]]:
    """The runs in a run's folder or a sweep's, and the folders whose record is damaged."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Name a sweep's folder, such as outputs/digits-mlp.")
    if (path / RECORD).is_file():
        return [read_record(path)], []
    records, damaged = read_records(path)
    if records:
        return records, damaged
    if damaged:
        raise UserError(f"Every {RECORD} in {path} is damaged. Run the sweep's command again.")
    sweeps = sorted({str(found.parents[1]) for found in path.glob(f"*/*/{RECORD}")})
    way_out = did_you_mean(path, sweeps) if sweeps else "Name a folder that chainrule train wrote."
    raise UserError(f"{path} holds no runs. {way_out}")


def on_latest_data(records: list[Run], among: list[Run] | None = None) -> list[Run]:
    """The runs that share their data and targets with the run last started `among` the given, or of all."""
    latest = max(among or records, key=lambda record: record.started)
    return [record for record in records if (record.data, record.task) == (latest.data, latest.task)]


def left_out_note(path: Path) -> str | None:
    records, _ = read_runs(path)
    return "\n".join(describe_left_out(records, on_latest_data(records))) or None


class Order:
    """Sorts metrics best first. `records` are the finished runs to be compared, all on one data set."""

    def __init__(self, records: list[Run], metric: str | None = None) -> None:
        self.split = "val" if any("val/loss" in record.metrics for record in records) else "train"
        self.losses = sorted({record.loss for record in records})
        scaled = [record for record in records if record.task == "regression"]
        self.scales = [key for key in _TARGET_SCALE if len({record.value(key) for record in scaled}) > 1]
        names = METRICS[records[0].task]
        self.metric = f"{self.split}/{names[1]}" if metric is None else self._checked(metric, names)

    def _checked(self, asked: str, names: tuple[str, ...]) -> str:
        allowed = [f"{self.split}/{name}" for name in names]
        metric = asked if "/" in asked else f"{self.split}/{asked}"
        if metric.startswith("test/"):
            raise UserError(
                f"Ranking by {metric} would tune on the test rows, which only report. "
                f"Choose from {', '.join(allowed)}."
            )
        if metric not in allowed:
            raise UserError(f"These runs have no metric {asked}. {did_you_mean(metric, allowed)}")
        if metric == allowed[0] and len(self.losses) > 1:
            raise UserError(
                f"{metric} cannot rank runs with different loss functions ({', '.join(self.losses)}). "
                f"Use --metric {allowed[1]}."
            )
        if metric == allowed[0] and self.scales:
            raise UserError(
                f"{metric} cannot rank runs that differ in {self.scales[0]}, which sets the targets' scale. "
                f"Use --metric {allowed[1]}."
            )
        return metric

    def key(self, metrics: Mapping[str, float]) -> tuple[float, float]:
        """The loss breaks ties, where all runs have the same loss function and scale."""
        tie_break = cost(metrics, f"{self.split}/loss") if len(self.losses) == 1 and not self.scales else 0.0
        return cost(metrics, self.metric), tie_break


def cost(metrics: Mapping[str, float], metric: str) -> float:
    """Lower is better, and a missing or undefined value is worst."""
    value = metrics.get(metric, math.nan)
    if not math.isfinite(value):
        return math.inf
    value = float(f"{value:.12g}")  # means that differ only by the order of their sums are a tie
    return -value if higher_is_better(metric) else value


def finished(records: list[Run]) -> list[Run]:
    return [record for record in records if record.status == "finished"]


def best_runs(path: Path, count: int) -> list[Run]:
    """Up to `count` finished runs of a run's folder or a sweep's, best first by the validation metric."""
    records, _ = read_runs(path)
    comparable = on_latest_data(records)
    candidates = finished(comparable)
    if not candidates:
        statuses = " or ".join(sorted({record.status for record in comparable}))
        where = " on the data last trained on" if len(comparable) < len(records) else ""
        raise UserError(
            f"{path} has no finished run{where}, only {statuses} ones. Name the folder of a finished run."
        )
    order = Order(candidates)
    return sorted(candidates, key=lambda record: order.key(record.metrics))[:count]
