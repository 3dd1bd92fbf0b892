"""Writes summaries as TensorBoard events."""

import collections
import logging
import os
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as protos

from alf_like._storage.scalars import ENV_STEPS_GROUP, tag_in_run
from alf_like.core import _ranks
from alf_like.core.summary import _Item

_log = logging.getLogger(__name__)

_BY_ENV_STEPS = ("Metrics/AverageReturn", "Metrics/AverageEpisodeLength")

ScalarListener = Callable[[dict[str, float], int], None]


def _next_file(folder: Path) -> Path:
    """Readers take files in the order of their names."""
    folder.mkdir(parents=True, exist_ok=True)
    number = len(list(folder.glob("events.out.tfevents.*")))
    return folder / f"events.out.tfevents.{number:06d}.{int(time.time())}"


class _EventFile:
    """One folder's events, which all share one step axis.

    TensorBoard drops earlier files' points from `first_step` on, so a resumed curve never doubles
    back. Unlike `SummaryWriter` this has no thread, which a full disk would kill.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = _next_file(folder) if _ranks.current().is_first else Path(os.devnull)
        self._file = self._path.open("wb")
        self._records = RecordWriter(self._file)
        self._has_warned = False
        self._write(0, file_version="brain.Event:2")
        # One of TensorBoard's readers ignores the first such marker in a folder.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(first_step, session_log=start)
        self.flush()

    def _write(self, step: int, **content: Any) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step, **content)
        self._guarded(self._records.write, event.SerializeToString())

    def _guarded(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if not self._has_warned:
                _log.warning(
                    "Summaries cannot be written to %s: %s.", self._path.name, error.strerror
                )
            self._has_warned = True

    def add(self, step: int, summary: Any) -> None:
        self._write(step, summary=summary)

    def add_scalars(self, step: int, values: dict[str, float]) -> None:
        """As one record, since checksums take most of the time."""
        self._write(
            step, summary={"value": [{"tag": t, "simple_value": values[t]} for t in values]}
        )

    def flush(self) -> None:
        self._guarded(self._file.flush)

    def close(self) -> None:
        self._guarded(self._file.close)


class EventWriter:
    """The events of `train/` or `eval/`. Items wait for `write`, so each step gets one point.

    Only rank 0 has files. There, `listener` gets the scalars of each step once they are written.
    """

    def __init__(
        self, folder: Path, first_step: int, first_env_step: int, listener: ScalarListener
    ) -> None:
        self._ranks, self._part, self._listener = _ranks.current(), folder.name, listener
        self._file = _EventFile(folder, first_step)
        self._by_env_steps = _EventFile(folder / "env_steps", first_env_step)
        self._scalars: dict[tuple[int, str], list[float]] = collections.defaultdict(list)
        self._others: dict[tuple[int, str], _Item] = {}
        self._repeats: dict[tuple[int, str], list[float]] = {}  # Against environment steps.

    def add(self, item: _Item, step: int) -> None:
        value = item.value
        if isinstance(value, torch.Tensor) and item.kind == "scalar" and not value.ndim:
            value = float(value.item())
        elif isinstance(value, torch.Tensor):
            value = value.detach().cpu()
            value = (value if value.dtype == torch.uint8 else value.float()).numpy()
        if item.kind == "scalars":  # From the passes of a compiled loop.
            self._scalars[step, item.name] += value
        elif item.kind == "scalar":
            number = value if type(value) is float else float(np.mean(value))
            self._scalars[step, item.name].append(number)
        else:
            copy = str(value) if item.kind == "text" else np.array(value)
            self._others[step, item.name] = item._replace(value=copy)

    def pool(self) -> None:
        """Make each waiting scalar the mean over all ranks."""
        if self._ranks.size > 1:
            for theirs in self._ranks.gather(dict(self._scalars))[1:]:
                for key, values in theirs.items() if self._ranks.is_first else ():
                    self._scalars[key] += values

    def add_metrics(self, values: dict[str, float], step: int, env_steps: int) -> None:
        for tag, value in values.items():
            self._scalars[step, tag] = [value]
            if tag in _BY_ENV_STEPS and env_steps:
                self._repeats[env_steps, tag.replace("Metrics/", ENV_STEPS_GROUP)] = [value]

    def write_now(self, item: _Item, step: int) -> None:
        self._file.add(step, _to_proto(item))
        self._file.flush()

    def write(self) -> None:
        if not self._scalars and not self._others:
            return
        for (step, _), item in sorted(self._others.items()):
            if (summary := _to_proto(item)) is not None:
                self._file.add(step, summary)
        self._others.clear()
        repeats = self._write_scalars(self._repeats, self._by_env_steps)
        written = self._write_scalars(self._scalars, self._file)
        for step, scalars in (*written.items(), *repeats.items()) if self._ranks.is_first else ():
            self._listener(scalars, step)

    def _write_scalars(
        self, waiting: dict[tuple[int, str], list[float]], file: _EventFile
    ) -> dict[int, dict[str, float]]:
        means: dict[int, dict[str, float]] = collections.defaultdict(dict)
        for (step, tag), values in sorted(waiting.items()):
            means[step][tag] = float(sum(values) / len(values))
        for step, scalars in means.items():
            file.add_scalars(step, scalars)
        waiting.clear()
        file.flush()
        return {
            step: {tag_in_run(self._part, tag): mean for tag, mean in scalars.items()}
            for step, scalars in means.items()
        }

    def close(self) -> None:
        self._file.close()
        self._by_env_steps.close()


def _to_proto(item: _Item) -> Any:
    if item.kind == "text":
        # Indented, it is a code block, in which Markdown and HTML stay text.
        lines = "\n".join(item.value.encode(errors="replace").decode().splitlines())
        summary = protos.text(item.name, textwrap.indent(lines, "    ", lambda _: True))
        summary.value[0].tag = item.name
        return summary
    if item.kind == "image":
        pixels = item.value
        layout = "HW" if pixels.ndim == 2 else "CHW" if len(pixels) in (1, 3, 4) else "HWC"
        return protos.image(item.name, pixels, dataformats=layout)
    finite = item.value[np.isfinite(item.value)].astype(float)
    return protos.histogram(item.name, finite, bins=30) if finite.size else None
