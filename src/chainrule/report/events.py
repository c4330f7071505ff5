"""TensorBoard's event files, written without a thread or an open file for each run."""

import io
import re
import struct
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto

from chainrule.runs.files import write_whole

PREFIX = "events.out.tfevents."
_NAME = re.compile(re.escape(PREFIX) + r"(\d{16})\.(.*)")  # its time in microseconds, and its purpose

Checksums = TypeVar("Checksums", int, np.ndarray)
Template = tuple[np.ndarray, np.ndarray]  # an event's bytes, and the places of its numbers among them


def _masked(crc: Checksums) -> Checksums:
    """TFRecord's form of a CRC-32C. TensorBoard's own writer computes it in Python, a byte at a time."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + struct.pack("<I", _masked(google_crc32c.value(packed)))


def event_files(folder: Path, purpose: str | None = None) -> list[Path]:
    """A folder's event files for one purpose, or all of them."""
    return [folder / match[0] for match in _listing(folder) if purpose in (None, match[2])]


def _listing(folder: Path) -> list[re.Match[str]]:
    return [match for path in folder.iterdir() if (match := _NAME.match(path.name))]


def _next_name(listing: list[re.Match[str]], purpose: str) -> str:
    """TensorBoard reads files in the order of their names, which must hold when a clock is behind."""
    microseconds = max([time.time_ns() // 1000, *(int(match[1]) + 1 for match in listing)])
    return f"{PREFIX}{microseconds:016d}.{purpose}"


def encode_png(pixels: np.ndarray, level: int = 1) -> bytes:
    """`pixels` is (height, width, channels) uint8."""
    from PIL import Image

    buffer = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(buffer, "PNG", compress_level=level)
    return buffer.getvalue()


class Events:
    """The content of one event file, gathered in memory."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._add(Event(file_version="brain.Event:2"))

    def _add(self, event: Event, summary: bytes = b"") -> None:
        event.wall_time = time.time()
        data = event.SerializeToString() + summary
        self._pending += _header(len(data)) + data + struct.pack("<I", _masked(google_crc32c.value(data)))

    def append(self, records: bytes) -> None:
        self._pending += records

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(step=step)
        add = event.summary.value.add
        for tag, value in values.items():
            add(tag=tag, simple_value=value)
        self._add(event)

    def series(self, series: Mapping[str, Any]) -> None:
        """Arrays of equal length, whose first values are step 1."""
        template, places = _scalars(tuple(series))
        with np.errstate(over="ignore"):
            values = np.column_stack(list(series.values())).astype("<f4")
        rows = np.tile(template, (len(values), 1))
        rows[:, places] = values.view(np.uint8)
        for step, summary in enumerate(_as_bytes(rows), 1):
            self._add(Event(step=step), summary)

    def image(self, step: int, tag: str, pixels: np.ndarray) -> None:
        """`pixels` is (height, width, channels) uint8."""
        self.png(step, tag, encode_png(pixels, level=0))  # weights look like noise, and do not compress

    def png(self, step: int, tag: str, content: bytes) -> None:
        width, height = struct.unpack_from(">II", content, 16)  # where a PNG's header has them
        image = Summary.Image(height=height, width=width, encoded_image_string=content)
        self._add(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def plugin_data(self, plugin: str, tag: str, tensor: TensorProto, content: bytes = b"") -> None:
        """What a dashboard such as HParams reads in place of a series."""
        metadata = SummaryMetadata(plugin_data={"plugin_name": plugin, "content": content})
        self._add(Event(summary=Summary(value=[Summary.Value(tag=tag, metadata=metadata, tensor=tensor)])))

    def save_as(self, folder: Path, purpose: str) -> None:
        """Replace the folder's file for this purpose. It gets a new name, so a live TensorBoard reads it."""
        listing = _listing(folder)
        write_whole(folder / _next_name(listing, purpose), bytes(self._pending))
        for match in listing:
            if match[2] == purpose:
                (folder / match[0]).unlink(missing_ok=True)


class EventLog(Events):
    """A new event file that grows while a run trains, and voids earlier events from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        super().__init__()
        self._folder = folder
        self._path: Path | None = None
        # A fresh run needs the marker too: TensorBoard's Python loader ignores the first one it meets.
        self._add(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def flush(self) -> None:
        if not self._pending:
            return
        self._path = self._path or self._folder / _next_name(_listing(self._folder), "training")
        with self._path.open("ab") as file:
            file.write(self._pending)
        self._pending.clear()


def event_sizes(folder: Path) -> dict[str, int]:
    """How far training has logged, for `rewind_events`."""
    return {path.name: path.stat().st_size for path in event_files(folder, "training")}


def rewind_events(folder: Path, sizes: Mapping[str, int]) -> None:
    """Forget all that was logged after `event_sizes` gave `sizes`."""
    for path in event_files(folder):
        if path.name not in sizes:
            path.unlink(missing_ok=True)
        elif path.stat().st_size > sizes[path.name]:
            with path.open("r+b") as file:
                file.truncate(sizes[path.name])


# Where many events are alike, one is serialised, and the numbers of each are copied into its bytes.


def _template(summary: Callable[[float], Summary], dtype: str) -> Template:
    """Floats have a fixed width: filled with two that share no byte, summaries differ where they lie."""
    fillers = np.frombuffer(b"\1" * 8 + b"\2" * 8, dtype)[[0, -1]].tolist()
    one, other = (np.frombuffer(Event(summary=summary(x)).SerializeToString(), np.uint8) for x in fillers)
    return one, np.flatnonzero(one != other)


def _as_bytes(rows: np.ndarray) -> list[bytes]:
    return np.ascontiguousarray(rows).view(f"V{rows.shape[1]}")[:, 0].tolist()


def _filled(template: Template, step: int, numbers: np.ndarray) -> list[bytes]:
    """A record for each row of `numbers`. Two protobuf messages in a row read as one."""
    body, places = template
    stamp = Event(wall_time=time.time(), step=step).SerializeToString()
    header = _header(len(stamp) + len(body))
    rows = np.tile(np.frombuffer(header + stamp + body.tobytes() + bytes(4), np.uint8), (len(numbers), 1))
    rows[:, len(header + stamp) + places] = np.ascontiguousarray(numbers).view(np.uint8)
    checksums = np.fromiter(map(google_crc32c.value, _as_bytes(rows[:, len(header) : -4])), "<u4")
    rows[:, -4:] = _masked(checksums)[:, None].view(np.uint8)
    return _as_bytes(rows)


@cache
def _scalars(tags: tuple[str, ...]) -> Template:
    return _template(lambda x: Summary(value=[{"tag": tag, "simple_value": x} for tag in tags]), "<f4")


def scalar_records(step: int, tags: tuple[str, ...], values: np.ndarray) -> list[bytes]:
    """`values` is (runs, tags)."""
    with np.errstate(over="ignore"):
        return _filled(_scalars(tags), step, values.astype("<f4"))


@cache
def _histogram(tag: str, bins: int) -> Template:
    def summary(x: float) -> Summary:
        fields = dict.fromkeys(("min", "max", "num", "sum", "sum_squares"), x)
        return Summary(
            value=[{"tag": tag, "histo": fields | {"bucket_limit": [x] * bins, "bucket": [x] * bins}}]
        )

    return _template(summary, "<f8")


def histogram_records(step: int, tag: str, histograms: np.ndarray) -> list[bytes]:
    """Each run's row is: lowest, highest, sum, sum of squares, then the counts of equal bins.

    One whose range is not finite gives no bytes, since TensorBoard could then not draw the other steps.
    """
    records = [b""] * len(histograms)
    finite, flat = np.isfinite(histograms[:, :2]).all(1), histograms[:, 0] == histograms[:, 1]
    for chosen, bins in ((finite & ~flat, histograms.shape[1] - 4), (finite & flat, 1)):
        if not chosen.any():
            continue
        low, high, sums, counts = np.split(histograms[chosen], [1, 2, 4], axis=1)
        total, limits = counts.sum(1, keepdims=True), low + (high - low) / bins * np.arange(1, bins + 1)
        numbers = np.hstack([low, high, total, sums, limits, counts if bins > 1 else total], dtype="<f8")
        filled = _filled(_histogram(tag, bins), step, numbers)
        for run, record in zip(chosen.nonzero()[0], filled, strict=True):
            records[run] = record
    return records
