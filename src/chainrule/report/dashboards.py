"""TensorBoard's views of a whole sweep: the HParams page, and each config's mean curves with a band."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_FLOAT, DT_STRING
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.hparams import api_pb2
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from chainrule.config.schema import REPEATS
from chainrule.problem import METRICS
from chainrule.report import MEANS, SUMMARY
from chainrule.report.columns import as_text, is_number, overridden_keys, value_of, varying_keys
from chainrule.report.events import Events
from chainrule.report.leaderboard import group_repeats
from chainrule.runs.files import DamagedFile
from chainrule.runs.run import Curves, Run, read_curves

# HParams shows a tag's last value, and the kept weights are seldom the last, so their metrics get own tags.
BEST = "best"
_NO_TENSOR = TensorProto(dtype=DT_FLOAT, tensor_shape={"dim": [{"size": 0}]})


def write_hparams(sweep: Path, runs: list[Run]) -> None:
    """Every row is written anew, since a new run can add a column or change a column's type."""
    repeats = [key for key in sorted(REPEATS) if len({run.value(key) for run in runs}) > 1]
    columns: dict[str, list[Any]] = {}
    for key in [*varying_keys(runs), *repeats] or overridden_keys(runs):
        values = [value_of(run, key) for run in runs]
        # The page filters a column by its type, and hides the rows that have another.
        columns[key] = values if all(map(is_number, values)) else list(map(as_text, values))
    columns["status"] = [run.status for run in runs]

    for run, *cells in zip(runs, *columns.values(), strict=True):
        row = HParamsPluginData()
        info = row.session_start_info
        info.group_name, info.start_time_secs = run.folder.name, run.started  # unnamed, equal rows merge
        for key, cell in zip(columns, cells, strict=True):
            setattr(info.hparams[key], "string_value" if isinstance(cell, str) else "number_value", cell)
        events = _carrying("session_start_info", row)
        if run.status == "finished":
            metrics = {**run.metrics, "epoch": run.best_epoch}
            events.scalars(run.best_epoch, {f"{BEST}/{name}": value for name, value in metrics.items()})
        events.save_as(run.folder, "hparams")
    (sweep / SUMMARY).mkdir(exist_ok=True)
    _carrying("experiment", _headings(columns, runs)).save_as(sweep / SUMMARY, "hparams")


def _carrying(tag: str, data: HParamsPluginData) -> Events:
    events = Events()
    events.plugin_data("hparams", f"_hparams_/{tag}", _NO_TENSOR, data.SerializeToString())
    return events


def _headings(columns: Mapping[str, list[Any]], runs: list[Run]) -> HParamsPluginData:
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
    objectives = {str(run.value("objective")).rpartition("/")[2] for run in runs}
    leading = {"auc", *objectives, *(METRICS[run.task][1] for run in runs)}
    metrics = dict.fromkeys(metric for run in runs for metric in run.metrics)
    for metric in (*sorted(metrics, key=lambda name: name.partition("/")[2] not in leading), "epoch"):
        data.experiment.metric_infos.add(name={"tag": f"{BEST}/{metric}"})
    return data


def write_bands(sweep: Path, runs: list[Run]) -> None:
    """Each config with two finished runs or more gets a TensorBoard run of its own."""
    shutil.rmtree(sweep / MEANS, ignore_errors=True)
    for config in group_repeats(runs):
        if len(config.finished) > 1 and len(curves := stored_curves(config.finished)) > 1:
            (folder := sweep / MEANS / config.name).mkdir(parents=True)
            _band_events(curves).save_as(folder, "band")


def stored_curves(runs: list[Run]) -> list[Curves]:
    curves = []
    for run in runs:
        with suppress(FileNotFoundError, DamagedFile):  # band/runs shows that one is missing
            curves.append(read_curves(run.folder))
    return curves


def band(curves: list[Curves], tags: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (tags, epochs) mean and standard deviation, and each epoch's number of runs, while two remain."""
    lengths = np.array([len(run[tags[0]]) for run in curves])
    table = np.zeros((len(curves), len(tags), lengths.max()))
    for rows, run, length in zip(table, curves, lengths, strict=True):
        rows[:, :length] = [run[tag] for tag in tags]
    table = table[..., : np.sort(lengths)[-2]]
    training = np.arange(table.shape[2]) < lengths[:, None, None]  # (runs, 1, epochs)
    with np.errstate(invalid="ignore", over="ignore"):
        return table.mean(0, where=training), table.std(0, ddof=1, where=training), training.sum((0, 1))


def _band_events(curves: list[Curves]) -> Events:
    tags = [tag for tag in curves[0] if all(tag in run for run in curves)]
    means, spreads, counts = band(curves, tags)
    # Each mean goes under the runs' own tag, so that it is drawn on their chart.
    series = {"band/runs": counts, **dict(zip(tags, means, strict=True))}
    # Only the Custom Scalars page can shade a band. It takes its charts from this layout, and complains of
    # every run that has some of a chart's tags and not all, so they are the band's own.
    layout = layout_pb2.Layout()
    charts = layout.category.add(title="mean ± standard deviation").chart
    for tag, mean, spread in zip(tags, means, spreads, strict=True):
        if tag != "optim/lr":  # which no seed changes
            value, lower, upper = (f"band/{tag}/{part}" for part in ("mean", "low", "high"))
            series |= {value: mean, lower: mean - spread, upper: mean + spread}
            charts.add(title=tag).margin.series.add(value=value, lower=lower, upper=upper)

    events = Events()
    events.series(series)
    tensor = TensorProto(dtype=DT_STRING, string_val=[layout.SerializeToString()])
    events.plugin_data(metadata.PLUGIN_NAME, metadata.CONFIG_SUMMARY_TAG, tensor)
    return events
