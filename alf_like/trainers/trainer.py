"""The one training loop: `algorithm.train_iter()` again and again, and all that goes between."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import logging
import os
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._capture.guard.resting import Resting
from alf_like._capture.step import CaptureMode
from alf_like._config.audit import Finding, audit
from alf_like._distributed.group import joined
from alf_like._process import memory
from alf_like._process.signals import Requests, handling_signals
from alf_like._runtime.agent import Agent
from alf_like._runtime.supervised_learner import SupervisedLearner
from alf_like._runtime.update_checks import NonFiniteUpdate
from alf_like._storage.run_folder import RunFolder, RunLog, Status, read_status
from alf_like.algorithms.base import Algorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import _ranks, _rules, summary
from alf_like.core._configurable import using_defaults
from alf_like.core._streams import Stream, derive_seed, isolated_streams
from alf_like.core.errors import ConfigError, _cause
from alf_like.core.timing import record_time
from alf_like.trainers import _debugger, _settings
from alf_like.trainers._attendant import Attendant
from alf_like.trainers._bindings import warn_of_bindings_never_used
from alf_like.trainers._checkpointer import Checkpointer
from alf_like.trainers._console import Console, evaluation_line
from alf_like.trainers._dataset import Dataset
from alf_like.trainers._devices import started_device
from alf_like.trainers._launch import Launch
from alf_like.trainers._parts import Parts
from alf_like.trainers._phases import Stage
from alf_like.trainers._profiler import Profiler
from alf_like.trainers._record import RunRecord
from alf_like.trainers._saver import Saver
from alf_like.trainers._start import Finished, Start, budget_of, plan_start
from alf_like.trainers._stops import Stop, Stops
from alf_like.trainers._supervision import Supervision
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.phase import Phase

_log = logging.getLogger(__name__)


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
    episodes: int
    stop_reason: str | None


class Trainer:
    """Runs an algorithm under a `TrainerConfig`. Use a subclass, `RLTrainer` or `SLTrainer`.

    Attributes:
        config: The run's settings, as they are now.
        progress: Its counters: `iteration`, `env_steps`, `episodes` and `updates`.
        algorithm: The algorithm, once `train` has built it.
        rank: This process's number in a data-parallel run, and otherwise 0.
    """

    algorithm: Algorithm
    _parts: Parts
    _is_quiet = False  # For a run that is part of another command.
    # What `check` has found: all that the run measures, and the bindings that have no effect.
    _metric_tags: Sequence[str] = ()
    _findings: Sequence[Finding] = ()

    def __init__(self, config: TrainerConfig) -> None:
        self.config = self._given_config = config
        self.root_dir = Path(config.root_dir).expanduser()
        self.progress = budget_of(config)
        self.rank = 0
        self._requests = Requests()
        self._stops = Stops(self._requests)
        self._recording = contextlib.ExitStack()
        self._is_iterating = self._lacks_summary = False

    def train(self) -> Run:
        """Train, or resume, until the budget is spent or a metric passes its threshold.

        A signal to stop saves the run and then has its usual effect: SIGINT raises
        `KeyboardInterrupt`, and SIGTERM raises `SystemExit`.
        """
        on_gpu, timeout = self.config.device != "cpu", self.config.rank_timeout
        with (
            handling_signals() as self._requests,
            joined(on_gpu and torch.cuda.is_available(), timeout) as ranks,
            self._session() as log,
        ):
            self.rank, self._stops = ranks.rank, Stops(self._requests)
            if ranks.is_first and RunRecord.read(self.root_dir) is not None:
                self._lock()
            start: Any = ranks.first(ranks.is_first and plan_start(self.config, self.root_dir))
            if start.finished is not None:
                self._confirm_finished(start.finished)
            else:
                with self._noting_failure():
                    self._run(start, log)
        fields, stop_signal = self._status.snapshot(), self._requests.stop_signal
        if stop_signal is not None and fields["state"] != "finished":
            raise (
                KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)
            )
        return Run(self.root_dir, *(fields[field.name] for field in dataclasses.fields(Run)[1:]))

    def check(self) -> str:
        """Build everything, run one tiny iteration and describe the run. Nothing is written."""
        with self._session():
            start = plan_start(self.config, self.root_dir)
            self._prepare(start)
            self._metric_tags, self._findings = self._parts.metric_tags, audit(self._switched_off)
            self._parts.trace()
            description = self._parts.describe()
        with self._session():
            self._shrink_config()
            self._parts = self._build_with_defaults(Start(start.seed))
            phases = self._parts.phases
            for stage in phases.stages:
                if stage is not phases.current:
                    phases.enter_next()
                if stage.supervision is None:
                    stage.algorithm.train_iter()
                else:
                    stage.supervision.try_one_batch()
        return description

    def request_checkpoint(self) -> None:
        """Save at the next safe moment, as SIGUSR1 does."""
        self._requests.save = self._requests.pending = True

    # What a kind of trainer provides.

    def _build(self, start: Start) -> Parts:
        raise NotImplementedError

    def _shrink_config(self) -> None:
        """Change `config` so that one quick iteration still makes an update."""
        self.config.compile = self.config.evaluate = False
        self.config._unset = []

    def _switched_off(self, key: str) -> str | None:
        """Why the feature that a binding's key belongs to is not in use, if it is not."""
        raise NotImplementedError

    def _after_restore(self, saver: Saver) -> list[str]:
        """Returns the reasons, if any, why the resume is not exact."""
        return []

    def _training_metrics(self) -> dict[str, float]:
        """In a phase that is not supervised, as is `_evaluate`."""
        raise NotImplementedError

    def _evaluate(self) -> dict[str, float]:
        raise NotImplementedError

    # What they build with.

    def _open_dataset(self, start: Start) -> Dataset:
        dataset = Dataset(self.config, self.progress, start.seed, self._stops)
        self._cleanup.callback(dataset.fetcher.close)
        return dataset

    def _supervised_stage(
        self,
        agent: Agent,
        algorithm: SupervisedAlgorithm,
        dataset: Dataset,
        phase: Phase,
        mode: CaptureMode,
    ) -> Stage:
        stream = Stream(
            derive_seed(_ranks.current().own_seed(dataset.seed), "learning", phase.name)
        )
        settings, progress = _settings.for_learner(self.config), self.progress
        learner = SupervisedLearner(agent, algorithm, settings, progress, stream, mode)
        size: Any = phase.mini_batch_size or self.config.mini_batch_size
        supervision = Supervision(
            agent,
            algorithm,
            dataset,
            learner,
            size,
            progress,
            self._between_batches,
            lambda: self._attendant.is_asked(),
        )
        return Stage(phase, algorithm, learner, supervision)

    # Starting and ending.

    @contextlib.contextmanager
    def _session(self) -> Iterator[RunLog]:
        self._started = time.monotonic()
        self.config = copy.copy(self._given_config)  # Live changes write to it.
        self.progress = budget_of(self.config)
        ranks = _ranks.current()
        self._folder = RunFolder(self.root_dir)
        self._status = Status(self._folder, self.progress, ranks.rank, ranks.size)
        self._console = Console(self._is_quiet or not ranks.is_first)
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.config.num_threads)
            if self.config.deterministic:
                previous = torch.are_deterministic_algorithms_enabled()
                self._cleanup.callback(torch.use_deterministic_algorithms, previous)
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                torch.use_deterministic_algorithms(True)
            yield self._cleanup.enter_context(RunLog(self._console))

    def _lock(self) -> None:
        """Rank 0 does that for all."""
        self._cleanup.enter_context(self._folder.locked())

    def _confirm_finished(self, finished: Finished) -> None:
        last = finished.checkpoint
        vars(self.progress).update(vars(finished.progress))
        self._status.note_checkpoint(last.manifest)
        self._status.fields.update(
            last.manifest["status"], state="finished", stop_reason=finished.reason
        )
        if read_status(self.root_dir).get("state") != "finished":  # Killed at the last moment.
            self._status.write()
        _log.info(
            "The run in %s has finished: %s. To continue it, %s.",
            self.root_dir,
            finished.reason,
            finished.remedy,
        )

    def _build_with_defaults(self, start: Start) -> Parts:
        memory.keep_freed_memory()
        self._device = started_device(self.config.device)
        if start.stored is not None and start.has_checkpoint:
            self._cleanup.enter_context(_rules.following(start.stored.rules))
        self._cleanup.enter_context(isolated_streams(_ranks.current().own_seed(start.seed)))
        with using_defaults(self.config._algorithm_defaults):
            return self._build(start)

    def _prepare(self, start: Start) -> None:
        self._parts = parts = self._build_with_defaults(start)
        self.algorithm = parts.agent.algorithm
        self._launch = Launch(
            self.root_dir, self.config, start, parts, self.progress, self._switched_off
        )

    def _run(self, start: Start, log: RunLog) -> None:
        self._prepare(start)
        self._launch.restore(self._status, self._after_restore)
        self._resting = Resting(self._parts.agent)  # A callback often ends with `train()`.
        self._parts.trace()
        if not self.rank and not self._folder.is_held:
            self._lock()
            if RunRecord.read(self.root_dir) is not None:
                raise ConfigError(f"another trainer has just used {self.root_dir}. Try again.")
        self._launch.open(self._folder, log, self._cleanup)
        self._status.fields["compiled"] = self._parts.learner.update.is_compiled
        self._status.start()
        self._checkpointer = Checkpointer(
            self._folder,
            self.config,
            self.progress,
            self._launch,
            self._parts,
            self._status,
        )
        self._attendant = Attendant(
            self.config,
            self._requests,
            self._stops,
            self._launch.live,
            self._checkpointer,
            self.progress,
            self._started,
            self._debug,
            self._show_progress,
        )
        try:
            self._loop()
            warn_of_bindings_never_used(self._switched_off)
            state, reason = "finished", self._launch.ending.reason
            _log.info("Finished: %s.", reason)
        except Stop as stop:
            self._checkpointer.save_to_stop(self._requests.save)
            _log.info("Stopped by %s, and saved. Run the same command to continue.", stop)
            state, reason = "interrupted", None
        except Exception:
            if self._parts.dataset is not None and self._parts.dataset.fetcher.has_failed:
                self._checkpointer.save_to_stop(self._requests.save)  # No update was under way.
            raise
        self._call_callbacks("on_end")
        _ranks.current().wait_for_all()
        self._status.close(state=state, stop_reason=reason)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            cause = _cause(error)
            if isinstance(error, NonFiniteUpdate) and not self.rank and not self._folder.is_lost:
                path = self.root_dir / "nonfinite_batch.pt"
                with contextlib.suppress(OSError, RuntimeError):
                    torch.save(error.batch, self._folder.inside / path.name)
                    cause = f"{cause} Its batch is in {path}."
                    error.args = (cause,)
            _log.debug("The run failed: %s", cause, exc_info=error)
            if self._status.has_started:
                self._status.close(state="failed", error=cause)
            # Bad input leaves the folder as it was.
            elif not isinstance(error, ConfigError) and not self.rank:
                with contextlib.suppress(ConfigError):
                    if not self._folder.is_held:
                        self._lock()
                    self._status.fail_before_start(cause)
            raise
        finally:
            self._console.stop()

    # The loop.

    def _loop(self) -> None:
        timetable, journal = self._launch.timetable, self._launch.live.journal
        ending = self._launch.ending
        for captured in self._parts.captured:
            self._stops.check()
            captured.compile()
        profiler = self._profiler = self._new_profiler()
        self._call_callbacks("on_start")
        self._launch.exactness.note_start()
        self._console.start(self.progress)
        self._launch.reporter.restart_clock()
        self._lacks_summary = False
        while True:
            if (
                timetable.evaluation_is_due or timetable.checkpoint_is_due
            ) and not ending.is_reached:
                self._evaluate_and_save(is_last=False)
            if journal.has_entries_ahead or not ending.is_reached:
                self._attendant.attend_if_asked()
            if ending.is_reached:
                break
            if profiler is not None:
                profiler.before_iteration()
            self._iterate()
        if self._lacks_summary:  # An evaluation or a live change has ended the run.
            self._launch.reporter.add_training(self._metrics())
            self._launch.reporter.write()
        self._show_progress(last=True)
        self._console.stop()
        timetable.ask_for_evaluation()
        self._evaluate_and_save(is_last=True)

    def _iterate(self) -> None:
        launch = self._launch
        reporter, phases = launch.reporter, self._parts.phases
        if phases.advance():
            launch.schedules.advance()
            self._parts.trace()
        stage = phases.current
        # The timetable of an RL run counts iterations that are far shorter than epochs.
        precedes_rl = stage.algorithm is not self.algorithm
        self._is_iterating = self._lacks_summary = True
        try:
            if precedes_rl or launch.timetable.next_is_summarized():
                self._start_summary()
            with record_time("time/train_iter"):
                stage.algorithm.train_iter()
        finally:
            self._is_iterating = False
            if not self._lacks_summary:
                self._recording.close()
        self.progress.iteration += 1
        if not self._lacks_summary:
            reporter.add_training(self._metrics() | self._scheduled_values())
        due = [each for each in launch.callbacks if self.progress.iteration % each.interval == 0]
        for callback in due:
            with reporter.recording():
                callback.on_iteration(self)
            self._resting.restore()
        if due or not self._lacks_summary:
            reporter.pool()
        reporter.write()
        launch.schedules.note_metrics(self._metrics)
        launch.schedules.advance()
        launch.timetable.end_iteration()
        if precedes_rl:
            launch.timetable.ask_for_evaluation()

    def _metrics(self) -> dict[str, float]:
        supervision = self._parts.phases.current.supervision
        return self._training_metrics() if supervision is None else supervision.metrics()

    def _scheduled_values(self) -> dict[str, float]:
        return self._launch.schedules.values(g.optimizer for g in self._parts.learner.groups)

    def _start_summary(self) -> None:
        self._recording.enter_context(self._launch.reporter.recording(in_iteration=True))
        self._lacks_summary = False

    def _summarize_if_last(self) -> None:
        """Inside an iteration: record the rest of it, if what it has done so far ends the run."""
        if self._is_iterating and self._lacks_summary and self._launch.ending.is_reached:
            self._start_summary()

    def _between_batches(self, is_agreed: bool | None) -> None:
        if self.config.update_counter_every_mini_batch and summary.should_record_summaries():
            for tag, value in self._scheduled_values().items():
                summary.scalar(tag, value)
            self._launch.reporter.pool()
            self._launch.reporter.write()
        if self._profiler is not None:
            self._profiler.before_iteration()
        self._safe_point(is_agreed)

    def _safe_point(self, is_agreed: bool | None = None) -> None:
        """A moment inside a long iteration at which the state tree is consistent."""
        self._launch.schedules.advance()
        self._attendant.attend_if_asked(is_agreed)

    def _while_waiting(self) -> None:
        if self._is_iterating:  # `check` has no attendant.
            self._attendant.attend_if_asked()

    def _evaluate_and_save(self, is_last: bool) -> None:
        timetable, is_best = self._launch.timetable, False
        if timetable.evaluation_is_due:
            start = time.perf_counter()
            results, score = _ranks.current().first(self._scored_evaluation())
            is_best = timetable.note_evaluation(results, score)
            timed = results | {"time/test": time.perf_counter() - start}
            self._launch.reporter.write_evaluation(timed)
            self._status.fields["eval"] = timed
            moment = f"at {self.progress.env_steps:,} steps"
            if self._parts.phases.current.supervision is not None:
                moment = f"after epoch {self.progress.iteration:,}"
            _log.info("Evaluation %s: %s", moment, evaluation_line(results))
            self._call_callbacks("on_evaluation", dict(results))
            may_change = self._launch.live.journal.has_entries_ahead
            if not is_last and not may_change and self._launch.ending.is_reached:
                return  # The last save follows at once.
        if timetable.checkpoint_is_due or is_best or is_last:
            self._checkpointer.save(keep=is_last, is_last=is_last, finished=is_last)

    def _scored_evaluation(self) -> tuple[dict[str, float], float | None]:
        """The results, and what the best checkpoint is chosen by, if this one may be it."""
        algorithm = self._parts.phases.current.algorithm
        if not isinstance(algorithm, SupervisedAlgorithm):
            results = self._evaluate()
            return results, results["Metrics/AverageReturn"]
        with self._launch.reporter.recording_evaluation(), leaving_no_trace(self._parts.agent):
            results = {tag: float(value) for tag, value in algorithm.evaluate().items()}
        return results, Supervision.score(results) if algorithm is self.algorithm else None

    def _call_callbacks(self, method: str, *arguments: Any) -> None:
        # How often these run depends on stops and evaluations, which must not change training.
        with self._launch.reporter.recording(), isolated_streams():
            for callback in self._launch.callbacks:
                getattr(callback, method)(self, *arguments)
                self._resting.restore()
        self._launch.reporter.pool()
        self._launch.reporter.write()

    def _show_progress(self, last: bool = False) -> None:
        self._status.fields["compiled"] = self._parts.learner.update.is_compiled
        self._console.show(self.progress, self._metrics(), last)

    def _new_profiler(self) -> Profiler | None:
        if not self.config.profiling or self.rank:
            return None
        profiler = Profiler(self._folder.inside, self._launch.timetable.iterations_left())
        self._cleanup.callback(profiler.close)
        return profiler

    def _debug(self) -> None:
        if self.rank or not _debugger.has_terminal():
            _debugger.log_stacks()
            return
        self._console.stop()
        _debugger.open_debugger(self, self.algorithm)
        self._console.start(self.progress)
