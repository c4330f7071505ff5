"""The bytes of TensorBoard's events: one at a time, or one for each run of a stack at once."""

import struct
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

Checksums = TypeVar("Checksums", int, np.ndarray)
Template = tuple[np.ndarray, np.ndarray]  # an event's bytes, and the places of its numbers among them


def _masked(crc: Checksums) -> Checksums:
    """TFRecord's form of a CRC-32C. TensorBoard's own writer computes it in Python, a byte at a time."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + struct.pack("<I", _masked(google_crc32c.value(packed)))


def record(event: Event) -> bytes:
    event.wall_time = time.time()
    data = event.SerializeToString()
    return _header(len(data)) + data + struct.pack("<I", _masked(google_crc32c.value(data)))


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
        for run, filled in zip(
            chosen.nonzero()[0], _filled(_histogram(tag, bins), step, numbers), strict=True
        ):
            records[run] = filled
    return records
