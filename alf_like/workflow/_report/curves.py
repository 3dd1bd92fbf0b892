"""Reads scalars back from a folder of events, as TensorBoard would show them but faster."""

import collections
import mmap
import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

_LENGTH = struct.Struct("<Q")
_HEAD, _TAIL = 12, 4  # A record's length with its checksum, and the checksum of its data.


class Curve(NamedTuple):
    """`seconds` counts the time that the run has been running, without its breaks."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


def _events(path: Path, wanted: re.Pattern[bytes]) -> Iterator[Any]:
    """The two at the start, and those that match. A kill may have cut the last one off."""
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        position, count, size = 0, 0, len(data)
        while (start := position + _HEAD) <= size:
            end = start + _LENGTH.unpack_from(data, position)[0]
            position, count = end + _TAIL, count + 1
            if position > size or end == start:
                return
            if count <= 2 or wanted.search(data, start, end):
                try:
                    yield Event.FromString(data[start:end])
                except DecodeError:
                    return


def read_curves(folder: Path, starts: Collection[str]) -> dict[str, Curve]:
    """Those whose tags begin with one of `starts`. Points that a resume took back are dropped."""
    wanted = re.compile(b"|".join(re.escape(start.encode()) for start in starts))
    prefixes, elapsed = tuple(starts), 0.0
    points: dict[str, list[tuple[int, float, float]]] = collections.defaultdict(list)
    for path in sorted(folder.glob("events.out.tfevents.*")):
        began = None
        for event in _events(path, wanted):
            began = began or event.wall_time
            if event.HasField("session_log"):
                for kept in points.values():
                    while kept and kept[-1][0] >= event.step:
                        kept.pop()
                elapsed = max((kept[-1][1] for kept in points.values() if kept), default=0.0)
            for value in event.summary.value:
                if value.tag.startswith(prefixes) and value.HasField("simple_value"):
                    seconds = elapsed + event.wall_time - began
                    points[value.tag].append((event.step, seconds, value.simple_value))
    return {tag: Curve(*np.array(rows).T) for tag, rows in points.items() if rows}


def resampled(x: np.ndarray, values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """At each point of an even grid: the mean of the values nearest to it or, where a curve has
    fewer points than that, a straight line between them."""
    is_finite = np.isfinite(values)
    x, values = x[is_finite], values[is_finite]
    if not len(x):
        return np.full(len(grid), np.nan)
    line = np.interp(grid, x, values)
    if len(x) <= 2 * len(grid) or grid[-1] == grid[0]:
        return line
    bins = np.rint((x - grid[0]) / (grid[1] - grid[0])).astype(int)
    inside = (bins >= 0) & (bins < len(grid))
    counts, sums = (np.bincount(bins[inside], w, len(grid)) for w in (None, values[inside]))
    return np.where(counts > 0, sums / np.maximum(counts, 1), line)


def thinned(curve: Curve, count: int) -> Curve:
    """At most about `count` points, each the mean of neighbours. The ends stay where they are."""
    size = len(curve.steps)
    if size <= count:
        return curve
    starts = np.unique([0, *np.linspace(1, size - 1, count - 1).astype(int)])
    lengths = np.diff([*starts, size])
    return Curve(*(np.add.reduceat(axis, starts) / lengths for axis in curve))
