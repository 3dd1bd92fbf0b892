"""Restores a run, saves it by the clock or when asked, and deals with a write that fails."""

import logging
import math
import time
from typing import Any

from alf_like._storage.checkpoints import Checkpoint
from alf_like._storage.saver import Saver, Stateful
from alf_like.core.errors import TrainingError
from alf_like.trainers._ending import Ending
from alf_like.trainers._parts import Parts
from alf_like.trainers._resume.exactness import Exactness
from alf_like.trainers._session import Session
from alf_like.trainers._timetable import Timetable

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
_LASTING_STATUS = ("compiled", "eval", "exact_resume", "inexact_resumes")


class Checkpointer:
    def __init__(
        self,
        session: Session,
        parts: Parts,
        timetable: Timetable,
        ending: Ending,
        callbacks: Stateful,
    ) -> None:
        self._session, self._parts = session, parts
        self._timetable, self._ending = timetable, ending
        self._folder, self._config = session.folder, session.config
        self._progress = session.progress
        self._status, self._ranks = session.status, session.ranks
        self._saver = Saver(
            session.root,
            parts.agent,
            session.progress,
            {"learner": parts.phases, "timetable": timetable, "callbacks": callbacks},
            parts.per_rank_state,
            parts.buffer,
            lambda saved: parts.phases.go_to(saved["learner"]),
        )
        self._saved_at: dict[str, Any] | None = None
        self._retry_time: float | None = None
        self._next_is_kept = False

    def restore(self) -> Checkpoint | None:
        """Load the newest usable checkpoint, if there is one."""
        checkpoint = self._saver.restore(self._session.changes)
        self.exactness = Exactness(self._session, self._parts)
        return checkpoint

    def note_resume(self, checkpoint: Checkpoint) -> None:
        _log.info(
            "Resuming %s at iteration %s.", self._folder.root, f"{self._progress.iteration:,}"
        )
        self._saved_at = self._progress.state_dict()
        self._status.note_checkpoint(checkpoint.manifest)
        self.exactness.note_resume(checkpoint.manifest, self._saver)

    def open(self) -> None:
        self._saver.start_writing(self._folder.inside)
        self._saved_time = time.monotonic()

    def is_time(self) -> bool:
        if self._folder.is_lost or self._folder.new_place:  # Saving then ends the run.
            return True
        if self._retry_time is not None:
            return time.monotonic() >= self._retry_time
        interval = self._config.checkpoint_interval_seconds or math.inf
        return time.monotonic() - self._saved_time >= interval

    def save_to_stop(self, is_requested: bool) -> None:
        is_requested = self._ranks.any(is_requested)
        if is_requested or self._saved_at != self._progress.state_dict():
            self.save(keep=is_requested, is_last=True)

    def save(self, keep: bool, is_last: bool = False, finished: bool = False) -> None:
        """Save. A failed write is tried again later or, if there is no later, fails the run."""
        timetable, learner, fields = self._timetable, self._parts.learner, self._status.fields
        self._stop_if_folder_is_lost()
        learner.finite.catch_up()
        for step in self._parts.stage.captured:  # If a graph has gone wrong, its results must go.
            step.graphs.verify()
        learner.checks.warn_of_unmoved_parameters()
        fields["compiled"] = learner.update.is_compiled
        self._next_is_kept |= keep or timetable.checkpoint_is_due  # It outlasts a failed write.
        timetable.checkpoint_is_due = False
        conditions = self.exactness.conditions()
        manifest = {
            "keep": self._next_is_kept,
            "finished": finished,
            **(self._ending.for_manifest() if finished else {}),
            "phase_progress": vars(self._parts.phases.local(self._progress)).copy(),
            "best": timetable.best,
            "status": {name: fields[name] for name in _LASTING_STATUS},
            "conditions": conditions,
            "run": vars(self._session.record),
            "overlay": str(self._session.journal.overlay()),
        }
        try:
            checkpoint = self._saver.save(manifest, self._config.keep_checkpoints)
        except OSError as error:
            self._stop_if_folder_is_lost()
            problem = f"a checkpoint could not be written to {self._folder.root}: {error.strerror}"
            if is_last:
                raise TrainingError(f"{problem}. The earlier ones are whole.") from None
            _log.warning("%s. Trying again in %.0f s.", problem, _RETRY_SECONDS)
            self._retry_time = time.monotonic() + _RETRY_SECONDS
            timetable.forget_unsaved_best()
            return
        timetable.note_saved()
        self._saved_at, self._saved_time = self._progress.state_dict(), time.monotonic()
        self._retry_time, self._next_is_kept = None, False
        self._status.note_checkpoint(checkpoint.manifest)
        self._status.write()
        root = self._folder.root
        if place := self._ranks.first(self._folder.new_place):
            raise TrainingError(
                f"{root} has been moved to {place}. The run was saved there: go on with that "
                "--root_dir."
            )
        path = root / "checkpoints" / checkpoint.folder.name
        _log.log(logging.INFO if keep else logging.DEBUG, "Saved %s.", path)

    def _stop_if_folder_is_lost(self) -> None:
        if self._ranks.first(self._folder.is_lost):
            raise TrainingError(
                f"{self._folder.root} or its lock file has been deleted, so the run stops at "
                f"iteration {self._progress.iteration:,} without saving. Whatever is at that path "
                "now has been left alone."
            )
