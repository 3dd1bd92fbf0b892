"""The one training loop: `algorithm.train_iter()` again and again, and all that goes between."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import pdb
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from alf_like.algorithms.base import Algorithm
from alf_like.core._configurable import using_defaults
from alf_like.core._signals import Requests, handling_signals
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.timing import record_time
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.runtime._agent import Agent, Schedules
from alf_like.runtime._capture import Captured
from alf_like.runtime._checkpoints import Checkpoint
from alf_like.runtime._console import Console
from alf_like.runtime._learner import Learner, NonFiniteUpdate
from alf_like.runtime._memory import keep_freed_memory
from alf_like.runtime._profiler import Profiler
from alf_like.runtime._run_folder import RunLog, Status, locked, read_status
from alf_like.trainers._record import Change, RunRecord, current_record
from alf_like.trainers._reporter import Reporter
from alf_like.trainers._saver import Saver, Stateful
from alf_like.trainers._start import Start, budget_of, check_changes, plan_start
from alf_like.trainers._timetable import Timetable
from alf_like.trainers.callbacks import _Callbacks
from alf_like.trainers.config import TrainerConfig

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_RETRY_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Run:
    """How a call to `train` ended: `finished`, or `interrupted` by `max_wall_time`.

    The other fields are as in `status.json`.
    """

    root_dir: Path
    state: str
    iteration: int
    env_steps: int
    updates: int
    compiled: bool
    weights_sha256: str | None
    eval: dict[str, float]


@dataclasses.dataclass(frozen=True)
class _Parts:
    """What a kind of trainer builds for the loop."""

    agent: Agent
    learner: Learner
    per_rank_state: dict[str, Stateful]
    buffer: ReplayBuffer | None
    captured: Sequence[Captured]
    compiles: bool
    steps_per_iteration: int


class _Stop(BaseException):
    """Leaves the loop, from any depth, at a moment when the state tree is consistent."""


class Trainer:
    """Runs an algorithm under a `TrainerConfig`. Use a subclass, such as `RLTrainer`.

    Attributes:
        config: The run's settings.
        progress: Its counters: `iteration`, `env_steps` and `updates`.
        algorithm: The algorithm, once `train` has built it.
    """

    algorithm: Algorithm
    _score_tag: str

    def __init__(self, config: TrainerConfig) -> None:
        self.config = config
        self.root_dir = Path(config.root_dir).expanduser()
        self.progress = budget_of(config)
        self._requests = Requests()

    def train(self) -> Run:
        """Train, or resume, until the budget is spent.

        A signal to stop saves the run and then has its usual effect: SIGINT raises
        `KeyboardInterrupt`, and SIGTERM raises `SystemExit`.
        """
        self._started = time.monotonic()
        self.progress = budget_of(self.config)
        self._status = Status(self.root_dir, self.progress)
        self._console = Console()
        with contextlib.ExitStack() as self._cleanup:
            self._requests = self._cleanup.enter_context(handling_signals())
            log = self._cleanup.enter_context(RunLog(self._console))
            start = self._plan()
            if start.finished is not None:
                self._confirm_finished(start.finished)
            else:
                self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.config.num_threads)
                keep_freed_memory()
                self._cleanup.enter_context(isolated_streams(start.seed))
                self._prepare(start)
                self._open_folder(start, log)
                self._run()
        fields = self._status.snapshot()
        if self._requests.stop_signal == signal.SIGINT and fields["state"] != "finished":
            raise KeyboardInterrupt
        if self._requests.stop_signal is not None and fields["state"] != "finished":
            raise SystemExit(128 + self._requests.stop_signal)
        return Run(self.root_dir, *(fields[f.name] for f in dataclasses.fields(Run)[1:]))

    def request_checkpoint(self) -> None:
        """Save at the next safe moment, as SIGUSR1 does."""
        self._requests.save = self._requests.pending = True

    # What a kind of trainer provides.

    def _build(self, seed: int, compiles: bool | None) -> _Parts:
        """Build everything. `compiles` is the choice of an earlier start, if it still holds."""
        raise NotImplementedError

    def _after_restore(self, lost_replay: str | None) -> list[str]:
        """Returns the reasons, if any, why the resume is not exact."""
        raise NotImplementedError

    def _training_metrics(self) -> dict[str, float]:
        raise NotImplementedError

    def _evaluate(self) -> dict[str, float]:
        raise NotImplementedError

    # Starting. Nothing is written until `_open_folder`, so bad input leaves a folder as it was.

    def _plan(self) -> Start:
        self._is_locked = RunRecord.read(self.root_dir) is not None
        if self._is_locked:
            self._cleanup.enter_context(locked(self.root_dir))
        return plan_start(self.config, self.root_dir, RunRecord.read(self.root_dir))

    def _confirm_finished(self, last: Checkpoint) -> None:
        vars(self.progress).update(last.manifest["progress"])
        self._note_checkpoint(last)
        self._status.fields.update(last.manifest["status"], state="finished")
        if read_status(self.root_dir).get("state") != "finished":  # Killed at the last moment.
            self._status.write()
        _log.info("The run in %s has finished. A larger budget would continue it.", self.root_dir)

    def _prepare(self, start: Start) -> None:
        config, stored = self.config, start.stored
        keeps_choice = stored is not None and config.compile == "auto"
        with using_defaults(config._algorithm_defaults):
            parts = self._build(start.seed, stored.compile if stored and keeps_choice else None)
        self._parts, self.algorithm = parts, parts.agent.algorithm
        self._callbacks = _Callbacks(config.callbacks)
        self._timetable = Timetable(config, self.progress, parts.steps_per_iteration)
        self._record = current_record(config, start.seed, parts.compiles)
        self._changes: list[Change] = []
        if stored is not None:
            self._changes = check_changes(self.root_dir, stored, self._record)
        shared: dict[str, Stateful] = {
            "learner": parts.learner,
            "timetable": self._timetable,
            "callbacks": self._callbacks,
        }
        self._saver = Saver(
            self.root_dir, parts.agent, self.progress, shared, parts.per_rank_state, parts.buffer
        )
        self._resumed_from = self._saver.restore(self._changes)
        if self._resumed_from is not None:
            self._note_resume(self._resumed_from, stored)
        self._schedules = Schedules(parts.agent, self.progress)
        for captured in parts.captured:
            if captured is parts.learner.update:
                parts.learner.trace()
            else:
                captured.trace()

    def _note_resume(self, checkpoint: Checkpoint, stored: RunRecord | None) -> None:
        if stored is not None and stored.compile != self._parts.compiles:
            for captured in self._parts.captured:
                captured.start_afresh()
        self._note_checkpoint(checkpoint)
        self._status.fields.update(checkpoint.manifest["status"])
        _log.info("Resuming %s at iteration %s.", self.root_dir, f"{self.progress.iteration:,}")
        reasons = self._after_restore(self._saver.lost_replay)
        if checkpoint.manifest["status"]["compiled"] and not self._parts.compiles:
            reasons += [] if self.config.compile is False else ["it can no longer be compiled"]
        if reasons:
            _log.warning("This resume is not exact: %s.", "; ".join(reasons))
            entry = {"iteration": self.progress.iteration, "reasons": reasons}
            earlier = self._status.fields["inexact_resumes"]
            self._status.fields.update(exact_resume=False, inexact_resumes=[*earlier, entry])

    def _open_folder(self, start: Start, log: RunLog) -> None:
        root = self.root_dir
        if not self._is_locked:
            self._cleanup.enter_context(locked(root))
            if RunRecord.read(root) is not None:
                raise ConfigError(f"another trainer has just used {root}. Run the command again.")
        try:
            self._record.write(root)
            log.open_file(root)
            self._saver.set_aside_unusable()
            by_updates = self.config.update_counter_every_mini_batch
            self._reporter = Reporter(root, self.progress, by_updates, bool(self._resumed_from))
        except OSError as error:
            raise TrainingError(f"cannot write to {root}: {error.strerror}.") from None
        self._cleanup.callback(self._reporter.close)
        self._reporter.write_texts(self._record, self._parts.learner.groups)
        if self._resumed_from is None:
            name = type(self.algorithm).__name__
            _log.info(
                "Training %s in %s with seed %d (pid %d).", name, root, start.seed, os.getpid()
            )
        if self._changes:
            listed = "\n".join(map(str, self._changes))
            _log.info("The configuration has changed:\n%s", listed)
            self._reporter.write_text("changes", listed)

    # The loop.

    def _run(self) -> None:
        self._status.fields["compiled"] = self._parts.learner.update.is_compiled
        self._status.start()
        try:
            state = self._loop_until_stopped()
        except BaseException as error:
            self._note_failure(error)
            raise
        finally:
            self._console.stop()
        self._status.close(state=state)

    def _loop_until_stopped(self) -> str:
        self._saved_at = self.progress.state_dict() if self._resumed_from else None
        self._next_tick = 0.0
        self._schedule_clock_save(self.config.checkpoint_interval_seconds)
        try:
            self._loop()
            state = "finished"
        except _Stop as stop:
            if self._saved_at != self.progress.state_dict() or self._requests.save:
                self._save(keep=self._requests.save, is_last=True)
            _log.info("Stopped by %s, and saved. Run the same command to continue.", stop)
            state = "interrupted"
        self._call_callbacks("on_end")
        return state

    def _loop(self) -> None:
        timetable, requests = self._timetable, self._requests
        for captured in self._parts.captured:
            self._stop_if_asked()
            captured.compile()
        profiler = self._profiler()
        self._call_callbacks("on_start")
        self._console.start(self.progress)
        self._reporter.restart_clock()
        while not timetable.is_spent:
            if timetable.evaluation_is_due or timetable.checkpoint_is_due:
                self._evaluate_and_save(is_last=False)
            if requests.pending or time.monotonic() >= self._next_tick:
                self._attend()
                continue  # A change may have ended the budget.
            if profiler is not None:
                profiler.before_iteration()
            self._iterate()
        self._show_progress(last=True)
        self._console.stop()
        timetable.ask_for_final_evaluation()
        self._evaluate_and_save(is_last=True)

    def _iterate(self) -> None:
        reporter = self._reporter
        is_summarized = self._timetable.next_is_summarized()
        if is_summarized:
            with reporter.recording(in_iteration=True), record_time("time/train_iter"):
                self.algorithm.train_iter()
        else:
            with record_time("time/train_iter"):
                self.algorithm.train_iter()
        self.progress.iteration += 1
        if is_summarized:
            reporter.add_training(self._training_metrics() | self._schedules.values())
        if self._callbacks:
            with reporter.recording():
                for callback in self._callbacks:
                    if self.progress.iteration % callback.interval == 0:
                        callback.on_iteration(self)
        reporter.write()
        self._schedules.advance()
        self._timetable.end_iteration()

    def _safe_point(self) -> None:
        """A moment inside a long iteration at which the state tree is consistent."""
        self._schedules.advance()
        if self._requests.pending or time.monotonic() >= self._next_tick:
            self._attend()

    def _attend(self) -> None:
        """Do what signals and clocks ask for."""
        requests = self._requests
        requests.pending = False
        self._stop_if_asked()
        if requests.debug:
            requests.debug = False
            self._debug()
        if requests.save or time.monotonic() >= self._next_clock_save:
            is_requested, requests.save = requests.save, False
            self._save(keep=is_requested)
        self._status.fields["compiled"] = self._parts.learner.update.is_compiled
        self._show_progress()
        self._next_tick = time.monotonic() + _TICK_SECONDS

    def _stop_if_asked(self) -> None:
        if self._requests.stop_signal is not None:
            raise _Stop(signal.Signals(self._requests.stop_signal).name)
        limit = self.config.max_wall_time
        has_advanced = self.progress.state_dict() != self._saved_at and self.progress.env_steps
        # Even a limit that start-up has used up lets the run advance, or it would never end.
        if limit is not None and has_advanced and time.monotonic() - self._started >= limit:
            raise _Stop("max_wall_time")

    def _evaluate_and_save(self, is_last: bool) -> None:
        timetable, is_best = self._timetable, False
        if timetable.evaluation_is_due:
            start = time.perf_counter()
            results = self._evaluate()
            is_best = timetable.note_evaluation(results, results[self._score_tag])
            timed = results | {"time/test": time.perf_counter() - start}
            self._reporter.write_evaluation(timed)
            self._status.fields["eval"] = timed
            shown = ", ".join(
                f"{tag.rpartition('/')[2]} {value:.4g}" for tag, value in results.items()
            )
            _log.info("Evaluation at %s steps: %s", f"{self.progress.env_steps:,}", shown)
            self._call_callbacks("on_evaluation", dict(results))
        if timetable.checkpoint_is_due or is_best or is_last:
            self._save(keep=is_last, is_last=is_last, finished=is_last)

    def _save(self, keep: bool, is_last: bool = False, finished: bool = False) -> None:
        """Save. A failed write is tried again later or, if there is no later, fails the run."""
        timetable, fields = self._timetable, self._status.fields
        fields["compiled"] = self._parts.learner.update.is_compiled
        lasting = ("compiled", "eval", "exact_resume", "inexact_resumes")
        manifest = {
            "keep": keep or timetable.checkpoint_is_due,
            "finished": finished,
            "best": timetable.best,
            "status": {name: fields[name] for name in lasting},
            "run": vars(self._record),
        }
        timetable.checkpoint_is_due = False
        try:
            checkpoint = self._saver.save(manifest, self.config.keep_checkpoints)
        except OSError as error:
            problem = f"a checkpoint could not be written to {self.root_dir}: {error.strerror}"
            if is_last:
                raise TrainingError(f"{problem}. The earlier ones are whole.") from None
            _log.warning("%s. Trying again in %.0f s.", problem, _RETRY_SECONDS)
            self._schedule_clock_save(_RETRY_SECONDS)
            return
        self._saved_at = self.progress.state_dict()
        self._schedule_clock_save(self.config.checkpoint_interval_seconds)
        self._note_checkpoint(checkpoint)
        self._status.write()
        _log.log(logging.INFO if keep else logging.DEBUG, "Saved %s.", checkpoint.folder)

    def _schedule_clock_save(self, seconds: float | None) -> None:
        self._next_clock_save = time.monotonic() + (seconds or float("inf"))

    def _note_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._status.fields.update(
            checkpoint_iteration=checkpoint.iteration,
            weights_sha256=checkpoint.manifest["weights_sha256"],
            best=checkpoint.manifest["best"],
        )

    def _note_failure(self, error: BaseException) -> None:
        cause = str(error) if isinstance(error, ConfigError | TrainingError) else ""
        cause = cause or f"{type(error).__name__}: {error}"
        if isinstance(error, NonFiniteUpdate):
            path = self.root_dir / "nonfinite_batch.pt"
            with contextlib.suppress(OSError, RuntimeError):
                torch.save(error.batch, path)
                cause = f"{cause} Its batch is in {path}."
                error.args = (cause,)
        _log.debug("The run failed: %s", cause, exc_info=error)
        self._status.close(state="failed", error=cause)

    def _call_callbacks(self, method: str, *arguments: Any) -> None:
        # How often these run depends on stops and evaluations, which must not change training.
        with self._reporter.recording(), isolated_streams():
            for callback in self._callbacks:
                getattr(callback, method)(self, *arguments)
        self._reporter.write()

    def _show_progress(self, last: bool = False) -> None:
        self._console.show(self.progress, self._training_metrics().get(self._score_tag), last)

    def _profiler(self) -> Profiler | None:
        if not self.config.profiling:
            return None
        progress, per_iteration = self.progress, self._parts.steps_per_iteration
        left = [progress.num_iterations - progress.iteration] if progress.num_iterations else []
        if progress.num_env_steps:
            left.append((progress.num_env_steps - progress.env_steps) // per_iteration)
        profiler = Profiler(self.root_dir, min(left, default=None))
        self._cleanup.callback(profiler.close)
        return profiler

    def _debug(self) -> None:
        if sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty():
            self._console.stop()
            _open_debugger(self, self.algorithm)
            self._console.start(self.progress)
            return
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        for ident, frame in sys._current_frames().items():
            stack = "".join(traceback.format_stack(frame)).rstrip()
            _log.info("Stack of thread %s:\n%s", names.get(ident, ident), stack)


def _open_debugger(trainer: Trainer, algorithm: Algorithm) -> None:
    print("`trainer` and `algorithm` are in scope. Type `continue` to go on training.")
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    debugger.botframe = sys._getframe()
    debugger.interaction(sys._getframe(), None)
