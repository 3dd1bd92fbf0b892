"""What a trainer writes to TensorBoard and to the console, and when."""

import contextlib
import logging
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil

from alf_like._runtime.schedules import Schedules
from alf_like._storage.events import EventWriter, ScalarListener
from alf_like._storage.record import RunRecord
from alf_like.core import summary, timing
from alf_like.trainers._parts import Parts
from alf_like.trainers._reporting import debugger
from alf_like.trainers._reporting.console import evaluation_line
from alf_like.trainers._reporting.profiler import Profiler
from alf_like.trainers._session import Session

_log = logging.getLogger(__name__)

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
    """Owns the event writers.

    Attributes:
        is_summarized: Whether the running iteration, or else the latest, has a summary.
    """

    def __init__(
        self,
        session: Session,
        parts: Parts,
        schedules: Schedules,
        listener: ScalarListener = lambda scalars, step: None,
    ) -> None:
        self._listener = listener
        self._session, self._parts, self._schedules = session, parts, schedules
        self._progress, self._console = session.progress, session.console
        self._counts_updates = session.config.update_counter_every_mini_batch or parts.is_offline
        self._process = psutil.Process()
        self._profiler: Profiler | None = None
        self._recording = contextlib.ExitStack()
        self._ahead = 0
        self.is_in_iteration, self.is_summarized = False, True

    @property
    def _step(self) -> int:
        progress = self._progress
        return progress.updates if self._counts_updates else progress.iteration + self._ahead

    # Starting and ending.

    def open(self, is_resumed: bool) -> None:
        session, progress = self._session, self._progress
        # Points up to the checkpoint stay. Later ones come from work that is about to be redone.
        has_points = is_resumed and (progress.iteration or progress.updates)
        self._first_step = self._step + 1 if has_points else 0
        first_env_step = progress.env_steps + 1 if is_resumed else 0
        self._train, self._eval = (
            EventWriter(session.folder.inside / n, self._first_step, first_env_step, self._listener)
            for n in ("train", "eval")
        )
        session.callback(self._train.close)
        session.callback(self._eval.close)
        session.status.fields["compiled"] = self._parts.learner.update.is_compiled
        self._write_texts(session.record)
        if not is_resumed:
            name, seed = type(self._parts.agent.algorithm).__name__, session.record.seed
            _log.info(
                "Training %s in %s with seed %d (pid %d).", name, session.root, seed, os.getpid()
            )
            if self._parts.dataset is not None:
                _log.info("%s", self._parts.dataset.description)
        if session.ranks.size > 1:
            pids = ", ".join(map(str, session.ranks.gather(os.getpid())))
            _log.info("There are %d ranks (pids %s).", session.ranks.size, pids)
        if session.changes:
            self.write_changes(list(map(str, session.changes)))

    def start(self, iterations_left: int | None) -> None:
        session = self._session
        if session.config.profiling and session.ranks.is_first:
            self._profiler = Profiler(session.folder.inside, iterations_left)
            session.callback(self._profiler.close)
        self._console.start(self._progress)
        timing._take_means()
        self._since = time.perf_counter(), self._progress._work

    def finish(self) -> None:
        if not self.is_summarized:  # An evaluation or a live change has ended the run.
            self._add_training(self._parts.stage.metrics())
            self._train.write()
        self.show_progress(last=True)
        self._console.stop()

    # An iteration.

    def iteration(self, is_summarized: bool) -> "Reporter":
        """The context of `train_iter`."""
        if self._profiler is not None:
            self._profiler.before_iteration()
        self.is_summarized = False
        if is_summarized:
            self.start_summary()
        return self

    def __enter__(self) -> None:
        self.is_in_iteration = True

    def __exit__(self, *exception: object) -> None:
        self.is_in_iteration = False
        if self.is_summarized:
            self._recording.close()

    def start_summary(self) -> None:
        """Record the rest of this iteration."""
        self._recording.enter_context(self.recording(in_iteration=True))
        self.is_summarized = True

    def after_update(self) -> None:
        """Between two updates of an epoch."""
        if self._counts_updates and summary.should_record_summaries():
            for tag, value in self.scheduled_values().items():
                summary.scalar(tag, value)
            self.write()
        if self._profiler is not None:
            self._profiler.before_iteration()

    def summarize_iteration(self) -> None:
        self._add_training(self._parts.stage.metrics() | self.scheduled_values())

    def scheduled_values(self) -> dict[str, float]:
        return self._schedules.values(group.optimizer for group in self._parts.learner.groups)

    def _add_training(self, values: dict[str, float]) -> None:
        """Add an iteration's metrics, with the timings, speed and memory since the last time."""
        self._ahead = 0
        now, env_steps, done = time.perf_counter(), self._progress.env_steps, self._progress._work
        measured = timing._take_means() | {
            "throughput": max(0, done - self._since[1]) / (now - self._since[0]),
            "memory/cpu": self._process.memory_info().rss / 2**20,
        }
        self._since = now, done
        self._train.add_metrics(values | measured, self._step, env_steps)

    # Summaries.

    def recording(self, in_iteration: bool = False) -> contextlib.AbstractContextManager[None]:
        """Accept `alf_like.summary` calls. Those of a running iteration belong to its number."""
        self._ahead = in_iteration
        return summary._recording_to(lambda item: self._train.add(item, self._step))

    def write(self) -> None:
        """All ranks call it alike."""
        self._train.pool()
        self._train.write()

    def recording_evaluation(self) -> contextlib.AbstractContextManager[None]:
        self._ahead = 0
        return summary._recording_to(lambda item: self._eval.add(item, self._step))

    def write_evaluation(self, results: dict[str, float], seconds: float) -> None:
        self._session.status.fields["eval"] = timed = results | {"time/test": seconds}
        self._eval.add_metrics(timed, self._step, self._progress.env_steps)
        self._eval.write()
        _log.info("Evaluation %s: %s", self._parts.stage.moment, evaluation_line(results))

    def write_changes(self, changes: Sequence[str]) -> None:
        iteration = f"{self._progress.iteration:,}"
        _log.info("Changed at iteration %s:\n    %s", iteration, "\n    ".join(changes))
        self._write_text("changes", "\n".join([f"At iteration {iteration}:", *changes]))

    def _write_texts(self, record: RunRecord) -> None:
        folders = [".", *record.module_folders]
        diff = _git(folders, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
        texts = {
            "config": record.complete_text,
            "commandline": shlex.join(sys.orig_argv),
            "optimizers": self._parts.describe_optimizers(),
            "revision": _git(folders, "rev-parse", "HEAD") or "not in a git repository",
            "diff": (diff or "none")[:_MAX_DIFF_CHARACTERS],
            "seed": str(record.seed),
        }
        for name, text in texts.items():
            self._write_text(name, text)

    def _write_text(self, name: str, text: str) -> None:
        self._train.write_now(summary._Item("text", name, text), max(self._step, self._first_step))

    # The console.

    def show_progress(self, last: bool = False) -> None:
        self._session.status.fields["compiled"] = self._parts.learner.update.is_compiled
        self._console.show(self._progress, self._parts.stage.metrics(), last)

    def debug(self, trainer: Any) -> None:
        """Answer SIGUSR2."""
        if not self._session.ranks.is_first or not debugger.has_terminal():
            return debugger.log_stacks()
        self._console.stop()
        debugger.open_debugger(trainer, trainer.algorithm)
        self._console.start(self._progress)
