"""What a trainer writes to TensorBoard, and when."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from alf_like._storage.events import EventWriter
from alf_like.core import summary, timing
from alf_like.core.schedulers import Progress
from alf_like.trainers._record import RunRecord

_MAX_DIFF_CHARACTERS = 100_000


def _git(folders: Sequence[str], *arguments: str) -> str | None:
    """Git's answer in the first of `folders` that is in a repository."""
    for folder in folders:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                ["git", "--no-optional-locks", "-C", folder, *arguments],
                stderr=subprocess.DEVNULL,
                timeout=10,
                encoding="utf-8",
                errors="replace",
            ).strip()
    return None


class Reporter:
    """Owns the event writers. `by_updates` makes the step axis count updates, not iterations."""

    def __init__(self, root: Path, progress: Progress, by_updates: bool, is_resumed: bool) -> None:
        self._progress = progress
        self._by_updates = by_updates
        self._process = psutil.Process()
        self._ahead = 0
        # Points up to the checkpoint stay. Later ones come from work that is about to be redone.
        self._first_step = (
            self._step + 1 if is_resumed and (progress.iteration or progress.updates) else 0
        )
        first_env_step = progress.env_steps + 1 if is_resumed else 0
        self._train = EventWriter(root / "train", self._first_step, first_env_step)
        self._eval = EventWriter(root / "eval", self._first_step, first_env_step)
        self.restart_clock()

    @property
    def _step(self) -> int:
        progress = self._progress
        return progress.updates if self._by_updates else progress.iteration + self._ahead

    def restart_clock(self) -> None:
        timing._take_means()
        self._since = time.perf_counter(), self._progress.env_steps + self._progress.samples

    def recording_evaluation(self) -> contextlib.AbstractContextManager[None]:
        self._ahead = 0
        return summary._recording_to(lambda item: self._eval.add(item, self._step))

    def recording(self, in_iteration: bool = False) -> contextlib.AbstractContextManager[None]:
        """Accept `alf_like.summary` calls. Those of a running iteration belong to its number."""
        self._ahead = in_iteration
        return summary._recording_to(lambda item: self._train.add(item, self._step))

    def write_texts(self, record: RunRecord, optimizers: str) -> None:
        folders = [".", *record.module_folders]
        diff = _git(folders, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
        texts = {
            "config": record.complete_text,
            "commandline": shlex.join(sys.orig_argv),
            "optimizers": optimizers,
            "revision": _git(folders, "rev-parse", "HEAD") or "not in a git repository",
            "diff": (diff or "none")[:_MAX_DIFF_CHARACTERS],
            "seed": str(record.seed),
        }
        for name, text in texts.items():
            self.write_text(name, text)

    def write_text(self, name: str, text: str) -> None:
        self._train.write_now(summary._Item("text", name, text), max(self._step, self._first_step))

    def pool(self) -> None:
        self._train.pool()

    def add_training(self, values: dict[str, float]) -> None:
        """Add an iteration's metrics, with the timings, speed and memory since the last time."""
        self._ahead = 0
        now, env_steps = time.perf_counter(), self._progress.env_steps
        done = env_steps + self._progress.samples
        measured = timing._take_means() | {
            "throughput": (done - self._since[1]) / (now - self._since[0]),
            "memory/cpu": self._process.memory_info().rss / 2**20,
        }
        self._since = now, done
        self._train.add_metrics(values | measured, self._step, env_steps)

    def write_evaluation(self, results: dict[str, float]) -> None:
        self._ahead = 0
        self._eval.add_metrics(results, self._step, self._progress.env_steps)
        self._eval.write()

    def write(self) -> None:
        self._train.write()

    def close(self) -> None:
        self._train.close()
        self._eval.close()
