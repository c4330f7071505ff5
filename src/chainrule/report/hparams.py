"""TensorBoard's HParams page: a row for each run, with the metrics of its kept weights."""

from pathlib import Path
from typing import Any

from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_FLOAT
from tensorboard.plugins.hparams import api_pb2
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from chainrule.config.schema import REPEATS
from chainrule.problem import METRICS
from chainrule.report.columns import as_text, is_number, overridden_keys, value_of, varying_keys
from chainrule.report.events import Events
from chainrule.report.layout import SUMMARY
from chainrule.runs.run import Run

# HParams shows a tag's last value, and the kept weights are seldom the last, so their metrics get own tags.
BEST = "best"
_NO_TENSOR = TensorProto(dtype=DT_FLOAT, tensor_shape={"dim": [{"size": 0}]})


def write_hparams(sweep: Path, records: list[Run]) -> None:
    """Every row is written anew, since a new run can add a column or change a column's type."""
    repeats = [key for key in sorted(REPEATS) if len({record.value(key) for record in records}) > 1]
    keys = [*varying_keys(records), *repeats] or overridden_keys(records)
    columns = {key: _of_one_type([value_of(record, key) for record in records]) for key in keys}
    columns["status"] = [record.status for record in records]

    for index, record in enumerate(records):
        # Rows without a group name of their own are merged where their values are equal.
        row = HParamsPluginData(session_start_info={"group_name": record.folder.name})
        row.session_start_info.start_time_secs = record.started
        for key, column in columns.items():
            cell, value = row.session_start_info.hparams[key], column[index]
            if isinstance(value, str):
                cell.string_value = value
            else:
                cell.number_value = value
        events = _carrying("session_start_info", row)
        if record.status == "finished":
            metrics = {**record.metrics, "epoch": record.best_epoch}
            events.scalars(record.best_epoch, {f"{BEST}/{name}": value for name, value in metrics.items()})
        events.save_as(record.folder, "hparams")
    _carrying("experiment", _headings(columns, records)).save_as(sweep / SUMMARY, "hparams")


def _of_one_type(values: list[Any]) -> list[Any]:
    """The page filters a column by its type, and hides the rows that have another."""
    return values if all(map(is_number, values)) else [as_text(value) for value in values]


def _carrying(tag: str, data: HParamsPluginData) -> Events:
    events = Events()
    events.plugin_data("hparams", f"_hparams_/{tag}", _NO_TENSOR, data.SerializeToString())
    return events


def _headings(columns: dict[str, list[Any]], records: list[Run]) -> HParamsPluginData:
    """Without these, the last value of every scalar would be a column too."""
    data = HParamsPluginData()
    for key, column in columns.items():
        values = sorted(set(column))
        info = data.experiment.hparam_infos.add(name=key, differs=len(values) > 1)
        if isinstance(values[0], str):
            info.type = api_pb2.DATA_TYPE_STRING
            info.domain_discrete.extend(values)
        else:
            info.type = api_pb2.DATA_TYPE_FLOAT64
            info.domain_interval.min_value, info.domain_interval.max_value = values[0], values[-1]

    # The page opens with the first five, so the metrics that rank runs lead.
    leading = {METRICS[record.task][1] for record in records}
    metrics = dict.fromkeys(metric for record in records for metric in record.metrics)
    for metric in (*sorted(metrics, key=lambda name: name.partition("/")[2] not in leading), "epoch"):
        data.experiment.metric_infos.add(name={"tag": f"{BEST}/{metric}"})
    return data
