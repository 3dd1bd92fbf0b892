"""When a run saves by the clock, what a manifest says of it, and what follows a failed write."""

import logging
import math
import time

from alf_like._storage.run_folder import RunFolder, Status
from alf_like.core import _ranks
from alf_like.core.errors import TrainingError
from alf_like.core.schedulers import Progress
from alf_like.trainers._launch import Launch
from alf_like.trainers._parts import Parts
from alf_like.trainers.config import TrainerConfig

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
_LASTING_STATUS = ("compiled", "eval", "exact_resume", "inexact_resumes")


class Checkpointer:
    def __init__(
        self,
        folder: RunFolder,
        config: TrainerConfig,
        progress: Progress,
        launch: Launch,
        parts: Parts,
        status: Status,
    ) -> None:
        self._folder, self._config, self._progress = folder, config, progress
        self._launch, self._parts, self._status = launch, parts, status
        self._saved_at = progress.state_dict() if launch.resumed_from else None
        self._saved_time = time.monotonic()
        self._retry_time: float | None = None
        self._next_is_kept = False

    def is_time(self) -> bool:
        if self._folder.is_lost or self._folder.new_place:  # Saving then ends the run.
            return True
        if self._retry_time is not None:
            return time.monotonic() >= self._retry_time
        interval = self._config.checkpoint_interval_seconds or math.inf
        return time.monotonic() - self._saved_time >= interval

    def save_to_stop(self, is_requested: bool) -> None:
        is_requested = _ranks.current().any(is_requested)
        if is_requested or self._saved_at != self._progress.state_dict():
            self.save(keep=is_requested, is_last=True)

    def save(self, keep: bool, is_last: bool = False, finished: bool = False) -> None:
        """Save. A failed write is tried again later or, if there is no later, fails the run."""
        launch, fields = self._launch, self._status.fields
        timetable = launch.timetable
        self._stop_if_folder_is_lost()
        self._parts.verify()
        self._parts.learner.warn_of_unmoved_parameters()
        fields["compiled"] = self._parts.learner.update.is_compiled
        self._next_is_kept |= keep or timetable.checkpoint_is_due  # It outlasts a failed write.
        timetable.checkpoint_is_due = False
        conditions = launch.exactness.conditions()
        manifest = {
            "keep": self._next_is_kept,
            "finished": finished,
            **(launch.ending.for_manifest() if finished else {}),
            "phase_progress": vars(self._parts.phases.local(self._progress)).copy(),
            "best": timetable.best,
            "status": {name: fields[name] for name in _LASTING_STATUS},
            "conditions": conditions,
            "run": vars(launch.record),
            "overlay": str(launch.live.journal.overlay()),
        }
        try:
            checkpoint = launch.saver.save(manifest, self._config.keep_checkpoints)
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
        if place := _ranks.current().first(self._folder.new_place):
            raise TrainingError(
                f"{root} has been moved to {place}. The run was saved there: go on with that "
                "--root_dir."
            )
        path = root / "checkpoints" / checkpoint.folder.name
        _log.log(logging.INFO if keep else logging.DEBUG, "Saved %s.", path)

    def _stop_if_folder_is_lost(self) -> None:
        if _ranks.current().first(self._folder.is_lost):
            raise TrainingError(
                f"{self._folder.root} or its lock file has been deleted, so the run stops at "
                f"iteration {self._progress.iteration:,} without saving. Whatever is at that path "
                "now has been left alone."
            )
