"""Each config's curves, folded over its repeats into a mean with a band, as a TensorBoard run of its own."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from chainrule.report.events import Events
from chainrule.report.layout import MEANS, band_folder
from chainrule.report.standings import Repeats, fold_repeats
from chainrule.runs.files import DamagedFile
from chainrule.runs.run import Curves, Run, read_curves


def write_bands(sweep: Path, records: list[Run]) -> None:
    shutil.rmtree(sweep / MEANS, ignore_errors=True)
    for config in fold_repeats(records):
        if len(config.finished) > 1 and len(curves := _read(config)) > 1:
            _band_events(curves).save_as(band_folder(sweep, config), "band")


def _read(config: Repeats) -> list[Curves]:
    curves = []
    for run in config.finished:
        with suppress(FileNotFoundError, DamagedFile):  # band/runs shows that one is missing
            curves.append(read_curves(run.folder))
    return curves


def _fold(series: list[list[float]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each epoch's mean, standard deviation and number of runs, while at least two runs are training."""
    lengths = np.array([len(values) for values in series])
    epochs = np.sort(lengths)[-2]
    training = np.arange(epochs) < lengths[:, None]  # (runs, epochs)
    table = np.zeros(training.shape)
    table[training] = [value for values in series for value in values[:epochs]]
    with np.errstate(invalid="ignore", over="ignore"):
        return table.mean(0, where=training), table.std(0, ddof=1, where=training), training.sum(0)


def _band_events(curves: list[Curves]) -> Events:
    tags = [tag for tag in curves[0] if all(tag in run for run in curves)]
    banded = [tag for tag in tags if tag != "optim/lr"]  # which no seed changes
    series: dict[str, np.ndarray] = {}
    for tag in tags:
        mean, spread, series["band/runs"] = _fold([run[tag] for run in curves])
        series[tag] = mean  # under the runs' own tag, so that it is drawn on their chart
        if tag in banded:
            series |= zip(_band_tags(tag).values(), (mean, mean - spread, mean + spread), strict=True)

    events = Events()
    for epoch, values in enumerate(zip(*(values.tolist() for values in series.values()), strict=False), 1):
        events.scalars(epoch, dict(zip(series, values, strict=True)))
    events.plugin_data(metadata.PLUGIN_NAME, metadata.CONFIG_SUMMARY_TAG, _shaded_charts(banded))
    return events


def _band_tags(tag: str) -> dict[str, str]:
    """A shaded chart complains of every run that has one of its tags and not all, so they are its own."""
    return {"value": f"band/{tag}/mean", "lower": f"band/{tag}/low", "upper": f"band/{tag}/high"}


def _shaded_charts(tags: list[str]) -> TensorProto:
    """Only the Custom Scalars page can shade a band, and it takes its charts from this layout."""
    layout = layout_pb2.Layout()
    category = layout.category.add(title="mean ± standard deviation")
    for tag in tags:
        category.chart.add(title=tag).margin.series.add(**_band_tags(tag))
    return TensorProto(dtype=DT_STRING, string_val=[layout.SerializeToString()])
