"""Gets a run ready for the loop. Nothing is written before `open`, so bad input harms no folder."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from alf_like._runtime.schedules import Schedules
from alf_like._storage.checkpoints import Checkpoint
from alf_like._storage.run_folder import RunFolder, RunLog, Status
from alf_like.core import _ranks
from alf_like.core.errors import TrainingError
from alf_like.core.schedulers import Progress
from alf_like.trainers._bindings import check_bindings
from alf_like.trainers._ending import Ending
from alf_like.trainers._exactness import Exactness
from alf_like.trainers._live import LiveChanges
from alf_like.trainers._parts import Parts
from alf_like.trainers._record import Change, current_record
from alf_like.trainers._reporter import Reporter
from alf_like.trainers._saver import Saver, Stateful
from alf_like.trainers._start import Start, check_changes
from alf_like.trainers._timetable import Timetable
from alf_like.trainers.callbacks import _Callbacks
from alf_like.trainers.config import TrainerConfig

_log = logging.getLogger(__name__)

_SHARING_SECONDS = 65.0


class Launch:
    """The built parts of a run, with its configuration checked and its state tree put together."""

    reporter: Reporter
    exactness: Exactness

    def __init__(
        self,
        root: Path,
        config: TrainerConfig,
        start: Start,
        parts: Parts,
        progress: Progress,
        switched_off: Callable[[str], str | None],
    ) -> None:
        self._root, self._config, self._progress = root, config, progress
        self._parts, self._stored, self._ranks = parts, start.stored, _ranks.current()
        self.callbacks = _Callbacks(config.callbacks, parts.agent.device)
        self.timetable = Timetable(config, progress, parts.steps_per_iteration)
        self.ending = Ending(config, progress, self.timetable, parts)
        idle = check_bindings(config, switched_off, start.stored.idle if start.stored else ())
        self.record = current_record(
            config, start.seed, parts.compiles, idle, parts.agent.start_sha256, switched_off
        )
        self._changes: list[Change] = []
        if start.stored is not None:
            self._changes = check_changes(
                root, start.stored, self.record, parts.environment_selectors
            )
        shared: dict[str, Stateful] = {
            "learner": parts.phases,
            "timetable": self.timetable,
            "callbacks": self.callbacks,
        }
        self.saver = Saver(
            root,
            parts.agent,
            progress,
            shared,
            parts.per_rank_state,
            parts.buffer,
            lambda saved: parts.phases.go_to(saved["learner"]),
        )
        self.schedules = Schedules(
            parts.agent, progress, config._bounded_optimizers, parts.phases.local
        )
        self.schedules.check_followers(parts.metric_tags)
        self.live = LiveChanges(
            root, config, self.record, parts, self.schedules, progress, self._note_change
        )
        self.resumed_from: Checkpoint | None = None

    def restore(self, status: Status, after_restore: Callable[[Saver], list[str]]) -> None:
        """Load the newest checkpoint, if there is one, and the changes made up to it."""
        self.exactness = Exactness(self._parts, self._progress, status)
        checkpoint = self.resumed_from = self.saver.restore(self._changes)
        self.schedules.refresh()
        self.live.catch_up(self._changes, self._stored)
        self._configure()
        self._parts.phases.check(self._changes)
        if checkpoint is None:
            return
        _log.info("Resuming %s at iteration %s.", self._root, f"{self._progress.iteration:,}")
        self.schedules.log_jumps(Progress(**checkpoint.manifest["progress"]))
        status.note_checkpoint(checkpoint.manifest)
        status.fields.update(checkpoint.manifest["status"])
        reasons = after_restore(self.saver)
        if (saved := self.saver.saved_ranks) != self._ranks.size:
            ranks = f"{saved} rank{'s' * (saved != 1)}"
            reasons.insert(0, f"it was saved with {ranks}, and goes on with {self._ranks.size}")
        if self._parts.dataset is not None:
            reasons += self._parts.dataset.check_resume(self._changes)
        if self._stored is not None and self._stored.compile != self._parts.compiles:
            for captured in self._parts.captured:
                captured.start_afresh()
            if not any(change.key.endswith((".compile", ".device")) for change in self._changes):
                reasons.append("it was compiled, and cannot be here")
        is_repeatable = self._parts.agent.device.type == "cpu" or self._config.deterministic
        self.exactness.note_resume(checkpoint.manifest, reasons, is_repeatable)

    def open(self, folder: RunFolder, log: RunLog, cleanup: contextlib.ExitStack) -> None:
        """Start writing to the folder, which rank 0 has locked."""
        root = self._root
        self._ranks.wait_for_all()  # They have read the folder, and rank 0 has it.
        try:
            if self._ranks.is_first:
                if folder.is_lost:
                    raise TrainingError(f"{root} was deleted while the run started.")
                self.live.journal.move_to(folder.inside)
                if self.live.journal.entries:
                    self.live.journal.write()
                self.record.write(folder.inside)
            self._ranks.wait_for_all()
            if not self._ranks.is_first:
                _wait_to_see(root / "run.json")
                cleanup.enter_context(folder.held())
            self.saver.start_writing(folder.inside)
            log.open_file(folder.inside, self._ranks.rank)
            by_updates, is_resumed = self._config.update_counter_every_mini_batch, self.resumed_from
            self.reporter = Reporter(folder.inside, self._progress, by_updates, bool(is_resumed))
        except OSError as error:
            raise TrainingError(f"cannot write to {root}: {error.strerror}.") from None
        cleanup.callback(self.reporter.close)
        self.reporter.write_texts(self.record, self._parts.describe_optimizers())
        if self.resumed_from is None:
            name, seed = type(self._parts.agent.algorithm).__name__, self.record.seed
            _log.info("Training %s in %s with seed %d (pid %d).", name, root, seed, os.getpid())
            if self._parts.dataset is not None:
                _log.info("%s", self._parts.dataset.description)
        if self._ranks.size > 1:
            pids = ", ".join(map(str, self._ranks.gather(os.getpid())))
            _log.info("There are %d ranks (pids %s).", self._ranks.size, pids)
        if self._changes:
            self._note_change(list(map(str, self._changes)))

    def _configure(self) -> None:
        self.timetable.configure(self._config)
        self.ending.configure(self._config)

    def _note_change(self, changes: Sequence[str]) -> None:
        self._configure()
        iteration = f"{self._progress.iteration:,}"
        _log.info("Changed at iteration %s:\n    %s", iteration, "\n    ".join(changes))
        self.reporter.write_text("changes", "\n".join([f"At iteration {iteration}:", *changes]))


def _wait_to_see(path: Path) -> None:
    """A network's file system may take a while to show what rank 0 has written."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise TrainingError(
                f"{path} is not to be seen from here. Put --root_dir on a file system that all "
                "machines share."
            )
        time.sleep(0.2)
