import io
import math

import numpy as np
import psutil
import pytest
from PIL import Image

from chainrule.report.events import (
    PREFIX,
    EventLog,
    Events,
    event_files,
    event_sizes,
    histogram_records,
    rewind_events,
    scalar_records,
)


def log_losses(folder, losses, first_step=1):
    log = EventLog(folder, first_step)
    for step, loss in enumerate(losses, first_step):
        log.scalars(step, {"loss": loss})
    log.flush()
    return log


def losses(events):
    return [(event.step, event.value) for event in events.Scalars("loss")]


def test_a_histogram_has_numpys_edges_and_counts(tmp_path, logged):
    values = np.random.default_rng(0).normal(size=500)
    counts, edges = np.histogram(values, 12)
    log = EventLog(tmp_path, 1)
    log.append(
        *histogram_records(3, "w", np.array([[edges[0], edges[-1], values.sum(), values @ values, *counts]]))
    )
    log.flush()

    (event,) = logged(tmp_path).Histograms("w")
    stored = event.histogram_value
    assert (event.step, stored.num, stored.bucket) == (3, 500, counts.tolist())
    np.testing.assert_allclose([stored.min, *stored.bucket_limit], edges)
    np.testing.assert_allclose([stored.sum, stored.sum_squares], [values.sum(), values @ values])


def test_constant_and_non_finite_values_do_not_stop_the_log(tmp_path, logged):
    log = EventLog(tmp_path, 1)
    log.append(*scalar_records(1, ("nan", "huge"), np.array([[math.nan, 1e300]])))
    runs = [[math.nan] * 4 + [0, 0], [-math.inf, 1, -math.inf, math.inf, 1, 1], [0, 0, 0, 0, 7, 0]]
    log.append(b"".join(histogram_records(1, "zeros", np.array(runs))))
    log.flush()

    events = logged(tmp_path)
    assert math.isnan(events.Scalars("nan")[0].value)
    assert events.Scalars("huge")[0].value == math.inf
    assert [event.histogram_value.bucket for event in events.Histograms("zeros")] == [[7.0]]


@pytest.mark.parametrize("step", [1, 127, 128, 20_000])  # a step's own width grows at 2⁷ and 2¹⁴
def test_each_run_gets_its_own_row_of_scalars(tmp_path, logged, step):
    tags, values = ("val/loss", "größe", "\1\2"), np.random.default_rng(step).normal(size=(4, 3))
    values[0] = 0
    for run, records in enumerate(scalar_records(step, tags, values)):
        (folder := tmp_path / str(run)).mkdir()
        log = EventLog(folder, 1)
        log.append(records)
        log.flush()
        stored = [(event.step, event.value) for tag in tags for event in logged(folder).Scalars(tag)]
        assert stored == [(step, np.float32(value)) for value in values[run]]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_an_image_keeps_its_pixels(tmp_path, logged, channels):
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, channels), dtype=np.uint8)
    log = EventLog(tmp_path, 1)
    log.image(1, "filters/0", pixels)
    log.flush()

    (event,) = logged(tmp_path).Images("filters/0")
    assert (event.height, event.width) == (5, 7)
    np.testing.assert_array_equal(np.atleast_3d(Image.open(io.BytesIO(event.encoded_image_string))), pixels)


def test_flushes_add_to_one_file_that_is_not_kept_open(tmp_path, logged):
    log = log_losses(tmp_path, [3.0])
    log.scalars(2, {"loss": 2.0})
    assert losses(logged(tmp_path)) == [(1, 3.0)]
    log.flush()
    assert losses(logged(tmp_path)) == [(1, 3.0), (2, 2.0)]
    assert len(event_files(tmp_path)) == 1
    assert not [file for file in psutil.Process().open_files() if PREFIX in file.path]


def test_a_resumed_log_voids_the_steps_that_it_repeats_even_if_the_clock_went_back(tmp_path, logged):
    log_losses(tmp_path, [4.0, 3.0, 2.0, 1.0])
    event_files(tmp_path)[0].rename(tmp_path / f"{PREFIX}{9 * 10**15}.training")
    log_losses(tmp_path, [2.5], first_step=3)
    assert losses(logged(tmp_path)) == [(1, 4.0), (2, 3.0), (3, 2.5)]


def test_rewinding_forgets_what_came_after_the_checkpoint(tmp_path, logged):
    log = log_losses(tmp_path, [4.0, 3.0])
    sizes = event_sizes(tmp_path)
    log.scalars(3, {"loss": 2.0})
    log.flush()
    log_losses(tmp_path, [1.0], first_step=4)
    Events().save_as(tmp_path, "hparams")
    (tmp_path / "run.json").touch()

    rewind_events(tmp_path, sizes)
    assert losses(logged(tmp_path)) == [(1, 4.0), (2, 3.0)]
    assert [path.name for path in event_files(tmp_path)] == list(sizes)
    rewind_events(tmp_path, {})
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_saving_replaces_only_the_file_of_the_same_purpose(tmp_path, logged):
    log_losses(tmp_path, [4.0])
    for value in (1.0, 2.0):
        events = Events()
        events.scalars(1, {"best": value})
        events.save_as(tmp_path, "hparams")
    assert [event.value for event in logged(tmp_path).Scalars("best")] == [2.0]
    assert losses(logged(tmp_path)) == [(1, 4.0)]
