"""The scalars in a run's event files, read while the run writes them. It does not load torch."""

import collections
import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

ENV_STEPS_GROUP = "Metrics_vs_EnvironmentSteps/"

_HEAD, _TAIL = struct.Struct("<Q4x"), 4  # A record's length and its checksum; that of its data.


def tag_in_run(folder: str, tag: str) -> str:
    """`train/` and `eval/` have tags in common, so evaluation's begin with `eval/`."""
    return f"eval/{tag.removeprefix('eval/')}" if folder == "eval" else tag


class Point(NamedTuple):
    """`env_steps` is None unless TensorBoard shows the point against environment steps."""

    step: int
    tag: str
    value: float
    time: float
    env_steps: int | None = None


class _Folder:
    """`points` are those read and not yet taken, less those that a resume took back."""

    def __init__(self, path: Path, part: str) -> None:
        self._part = part
        self._positions = dict.fromkeys(sorted(path.glob("events.out.tfevents.*")), 0)
        self.points: list[Point] = []

    def read(self) -> None:
        for path in self._positions:
            for event in self._new_events(path):
                if event.HasField("session_log"):
                    self.points = [point for point in self.points if point.step < event.step]
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        tag = tag_in_run(self._part, value.tag)
                        self.points.append(
                            Point(event.step, tag, value.simple_value, event.wall_time)
                        )
        self._positions = dict(list(self._positions.items())[-1:])  # Only the newest grows.

    def _new_events(self, path: Path) -> Iterator[Any]:
        """The last record may be half written, or cut off by a kill."""
        size = path.stat().st_size
        with path.open("rb") as file, contextlib.suppress(DecodeError):
            file.seek(self._positions[path])
            while file.tell() + _HEAD.size <= size:
                (length,) = _HEAD.unpack(file.read(_HEAD.size))
                if not length or file.tell() + length + _TAIL > size:
                    return
                yield Event.FromString(file.read(length + _TAIL)[:length])
                self._positions[path] = file.tell()


class ScalarFollower:
    """Gives each point of a run once, in the order of the steps, from the run's first on."""

    def __init__(self, root: Path) -> None:
        self._folders = [
            (_Folder(root / part, part), _Folder(root / part / "env_steps", part))
            for part in ("train", "eval")
        ]
        self._waiting: collections.deque[Point] = collections.deque()

    def take(self, last_step: int, count: int) -> list[Point]:
        """At most `count` further points. All before `last_step` must be in the files."""
        if not self._waiting or self._waiting[0].step > last_step:
            points = [*self._waiting, *(p for pair in self._folders for p in _new_points(*pair))]
            self._waiting = collections.deque(sorted(points, key=lambda point: point.step))
        taken: list[Point] = []
        while self._waiting and self._waiting[0].step <= last_step and len(taken) < count:
            taken.append(self._waiting.popleft())
        return taken


def _new_points(main: _Folder, by_env_steps: _Folder) -> Iterator[Point]:
    """A point against environment steps is written just before the others of its step."""
    main.read()
    by_env_steps.read()
    repeats = collections.deque(by_env_steps.points)
    for point in main.points:
        while repeats and repeats[0].time <= point.time:
            repeat = repeats.popleft()
            yield repeat._replace(step=point.step, env_steps=repeat.step)
        yield point
    main.points, by_env_steps.points = [], list(repeats)
