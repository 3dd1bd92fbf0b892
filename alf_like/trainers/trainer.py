"""The one training loop: `algorithm.train_iter()` again and again, and all that goes between."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alf_like._config import gin_session
from alf_like._config.audit import Finding, audit
from alf_like._config.code import frozen
from alf_like._process.signals import Requests, handling_signals
from alf_like._runtime.schedules import Schedules
from alf_like.algorithms.base import Algorithm
from alf_like.core._streams import isolated_streams
from alf_like.core.schedulers import Progress
from alf_like.core.timing import record_time
from alf_like.trainers._bindings import warn_of_bindings_never_used
from alf_like.trainers._ending import Ending
from alf_like.trainers._from_python import bound_from_python, note_trained
from alf_like.trainers._interrupts import LowMemory, Stop
from alf_like.trainers._live import LiveChanges
from alf_like.trainers._parts import Parts
from alf_like.trainers._reporting.reporter import Reporter
from alf_like.trainers._resume.checkpointer import Checkpointer
from alf_like.trainers._resume.plan import Start, budget_of, plan_start
from alf_like.trainers._run import Run
from alf_like.trainers._session import Session, joined_ranks
from alf_like.trainers._stages.stage import Hooks
from alf_like.trainers._timetable import Timetable
from alf_like.trainers.callbacks import _Callbacks
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.trackers import _catch_up

_log = logging.getLogger(__name__)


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

    def __init__(self, config: TrainerConfig) -> None:
        self.config = self._given_config = config
        self.root_dir = Path(config.root_dir).expanduser()
        self.progress = budget_of(config)
        self.rank = 0
        self._requests = Requests()
        # What `check` has found: all that the run measures, and the bindings that have no effect.
        self._metric_tags: list[str] = []
        self._findings: list[Finding] = []

    def train(self) -> Run:
        """Train, or resume, until the budget is spent or a metric passes its threshold.

        A signal to stop saves the run and then has its usual effect: SIGINT raises
        `KeyboardInterrupt`, and SIGTERM raises `SystemExit`.
        """
        with (
            handling_signals() as self._requests,
            self._configured() as objects,
            joined_ranks(self.config),
            self._new_session(),
        ):
            if (start := self._session.plan()) is not None:
                with self._session.noting_failure():
                    hooks = Hooks(self._safe_point, self._after_update, self._collected)
                    self._set_up(start, hooks)
                    self._resume()
                    self._run()
            else:
                _catch_up(self)
        status = self._session.final_status()
        return Run._of(self.root_dir, status, objects)

    def check(self) -> str:
        """Build everything, run one tiny iteration and describe the run. Nothing is written."""
        with self._configured():
            return self._check()

    def _check(self) -> str:
        with self._new_session():
            self._set_up(start := plan_start(self.config, self.root_dir), Hooks())
            self._metric_tags = self._parts.metric_tags
            self._findings = audit(self._parts.why_unused)
            self._parts.stage.trace()
            description = self._parts.describe()
        with self._new_session() as session:
            self._parts.shrink(self.config)
            with session.building(Start(start.seed)):
                self._parts = self._build(session, Hooks())
            self._parts.phases.try_each()
        return description

    def request_checkpoint(self) -> None:
        """Save at the next safe moment, as SIGUSR1 does."""
        self._requests.save = self._requests.pending = True

    def _build(self, session: Session, hooks: Hooks) -> Parts:
        """All that differs between the kinds of trainer."""
        raise NotImplementedError

    def _from_python(self) -> dict[str, Any]:
        """What it was given besides its `TrainerConfig`, by gin's keys."""
        return {}

    # Starting. Nothing is written before `opening`, so bad input harms no folder.

    @contextlib.contextmanager
    def _configured(self) -> Iterator[dict[str, Any]]:
        """Adds what Python has given to gin's bindings. Yields what cannot be imported."""
        given = self._given_config
        with bound_from_python(given, self._from_python()) as self._given_config:
            try:
                yield {key: frozen(each) for key, each in gin_session.session().objects.items()}
            finally:
                self._given_config = given

    def _new_session(self) -> Session:
        self._session = session = Session(
            self._given_config, self.root_dir, self._requests, self._is_quiet
        )
        self.config, self.progress, self.rank = session.config, session.progress, session.ranks.rank
        return session

    def _set_up(self, start: Start, hooks: Hooks) -> None:
        session, config, progress = self._session, self.config, self.progress
        with session.building(start):
            self._parts = parts = self._build(session, hooks)
        self.algorithm = parts.agent.algorithm
        self._callbacks = _Callbacks(config.callbacks, parts.agent)
        self._timetable = Timetable(config, progress, parts.steps_per_iteration)
        self._ending = Ending(config, progress, self._timetable, parts)
        session.check_configuration(parts)
        self._checkpointer = Checkpointer(
            session, parts, self._timetable, self._ending, self._callbacks
        )
        self._schedules = Schedules(
            parts.agent, progress, config._bounded_optimizers, parts.phases.local
        )
        self._schedules.check_followers(parts.metric_tags)
        self._live = LiveChanges(session, parts, self._schedules, self._note_change)
        give_scalars = functools.partial(self._callbacks.give_scalars, self)
        self._reporter = Reporter(session, parts, self._schedules, give_scalars)

    def _resume(self) -> None:
        """Load the newest checkpoint, if there is one, and the changes made up to it."""
        session, checkpoint = self._session, self._checkpointer.restore()
        self._live.catch_up()
        self._ending.configure()
        self._parts.phases.check(session.changes)
        if checkpoint is not None:
            self._checkpointer.note_resume(checkpoint)
            self._schedules.log_jumps(Progress(**checkpoint.manifest["progress"]))
        self._parts.stage.trace()
        with session.opening():
            self._checkpointer.open()
            self._reporter.open(is_resumed=checkpoint is not None)

    def _run(self) -> None:
        note_trained(self._parts.agent)
        try:
            self._loop()
            warn_of_bindings_never_used(self._parts.why_unused)
            _log.info("Finished: %s.", reason := self._ending.reason)
        except Stop as stop:
            self._checkpointer.save_to_stop(self._requests.save)
            _log.info("Stopped by %s, and saved. Run the same command to continue.", stop)
            reason = None
        except Exception as error:
            if isinstance(error, LowMemory) or self._parts.has_unreadable_sample:
                self._checkpointer.save_to_stop(self._requests.save)  # No update was under way.
            raise
        self._call_callbacks("on_end")
        self._session.close_status(reason)

    # The loop.

    def _loop(self) -> None:
        timetable, ending, journal = self._timetable, self._ending, self._session.journal
        self._session.interrupts.start()
        for step in self._parts.stage.captured:
            self._session.interrupts.check()
            step.compile()
        self._call_callbacks("on_start")
        self._checkpointer.exactness.note_start()
        self._reporter.start(timetable.iterations_left())
        while True:
            if timetable.has_work_due and not ending.is_reached:
                self._evaluate_and_save(is_last=False)
            if journal.has_entries_ahead or not ending.is_reached:
                self._answer_requests()
            if ending.is_reached:
                break
            if not self._iterate_quietly():
                self._iterate()
        self._reporter.finish()
        timetable.ask_for_evaluation()
        self._evaluate_and_save(is_last=True)

    def _iterate_quietly(self) -> bool:
        """Make as one compiled loop the next iterations that nothing has to look at, if any."""
        loop, timetable, schedules = self._parts.stage.loop, self._timetable, self._schedules
        if loop is None or not schedules.are_foreseeable or self._ending.follows_training:
            return False
        count = min(timetable.num_quiet(), self._callbacks.num_quiet(self.progress.iteration))
        if count < 2 or self._session.journal.has_entries_ahead or not loop.run(count, schedules):
            return False
        self._reporter.is_summarized = False
        schedules.advance()
        timetable.end_iteration()
        return True

    def _iterate(self) -> None:
        reporter, phases = self._reporter, self._parts.phases
        if phases.advance():
            self._schedules.advance()
            phases.current.trace()
        stage = phases.current
        # The timetable of an RL run counts iterations that are far shorter than epochs.
        precedes_rl = stage.algorithm is not self.algorithm
        is_summarized = precedes_rl or self._timetable.next_is_summarized()
        with reporter.iteration(is_summarized), record_time("time/train_iter"):
            stage.algorithm.train_iter()
        self.progress.iteration += 1
        if reporter.is_summarized:
            reporter.summarize_iteration()
        if callbacks := self._callbacks.due_at(self.progress.iteration):
            with reporter.recording():
                self._callbacks.call(callbacks, "on_iteration", self)
        if callbacks or reporter.is_summarized:
            reporter.write()
        self._schedules.note_metrics(stage.metrics)
        self._schedules.advance()
        self._timetable.end_iteration()
        if precedes_rl or (stage.is_offline and phases.is_next_due):
            self._timetable.ask_for_evaluation()

    def _evaluate_and_save(self, is_last: bool) -> None:
        timetable, is_best = self._timetable, False
        if timetable.evaluation_is_due:
            start = time.perf_counter()
            with self._reporter.recording_evaluation():
                results, score = self._session.ranks.first(self._parts.stage.evaluate())
            is_best = timetable.note_evaluation(results, score)
            self._reporter.write_evaluation(results, time.perf_counter() - start)
            self._call_callbacks("on_evaluation", dict(results))
            may_change = self._session.journal.has_entries_ahead
            if not is_last and not may_change and self._ending.is_reached:
                return  # The last save follows at once.
        if timetable.checkpoint_is_due or is_best or is_last:
            self._checkpointer.save(keep=is_last, is_last=is_last, finished=is_last)

    def _answer_requests(self, is_due: bool | None = None) -> None:
        """Those of signals, clocks and `live.gin`. The ranks may have agreed on `is_due`."""
        session = self._session
        if session.journal.has_entries_ahead:
            self._live.replay()
        if session.ranks.any(session.interrupts.is_due()) if is_due is None else is_due:
            debug, save, is_time_to_save = session.interrupts.poll(self._checkpointer.is_time())
            if debug:
                self._reporter.debug(self)
            keep = self._live.poll() or save
            if keep or is_time_to_save:
                self._checkpointer.save(keep)
            self._reporter.show_progress()

    def _call_callbacks(self, method: str, *arguments: Any) -> None:
        # How often these run depends on stops and evaluations, which must not change training.
        with self._reporter.recording(), isolated_streams():
            self._callbacks.call(self._callbacks, method, self, *arguments)
        self._reporter.write()

    def _note_change(self, changes: list[str]) -> None:
        self._ending.configure()
        self._reporter.write_changes(changes)

    # The `Hooks`, which a stage calls inside an iteration.

    def _safe_point(self, is_due: bool | None = None) -> None:
        if self._reporter.is_in_iteration:
            self._schedules.advance()
            self._answer_requests(is_due)

    def _after_update(self, is_due: bool | None) -> None:
        self._reporter.after_update()
        self._safe_point(is_due)

    def _collected(self) -> None:
        reporter = self._reporter
        if reporter.is_in_iteration and not reporter.is_summarized and self._ending.is_reached:
            reporter.start_summary()  # These episodes end the run.
