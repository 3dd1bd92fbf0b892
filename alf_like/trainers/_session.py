"""One start of a run in this process: its settings, its folder, its status and its log."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from alf_like._distributed.group import joined
from alf_like._process import memory
from alf_like._process.signals import Requests
from alf_like._runtime.update_checks import NonFiniteUpdate
from alf_like._storage.journal import Journal
from alf_like._storage.record import Change, RunRecord
from alf_like._storage.run_folder import RunFolder, RunLog, Status, read_status
from alf_like.core import _ranks, _rules
from alf_like.core._configurable import using_defaults
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError, TrainingError, _cause
from alf_like.trainers._bindings import check_bindings
from alf_like.trainers._devices import started_device
from alf_like.trainers._from_python import warn_of_surprises
from alf_like.trainers._interrupts import Interrupts
from alf_like.trainers._reporting.console import Console
from alf_like.trainers._resume.changes import check_changes, current_record
from alf_like.trainers._resume.plan import Finished, Start, budget_of, plan_start
from alf_like.trainers.config import TrainerConfig

if TYPE_CHECKING:
    from alf_like.trainers._parts import Parts

_log = logging.getLogger(__name__)

_SHARING_SECONDS = 65.0


def joined_ranks(config: TrainerConfig) -> contextlib.AbstractContextManager[_ranks.Ranks]:
    return joined(config.device != "cpu" and torch.cuda.is_available(), config.rank_timeout)


class Session(contextlib.ExitStack):
    """Its methods come in the order of their use. What a run holds is let go when it exits.

    Attributes:
        config: A copy, which live changes write to.
        record: What the run is, with the `changes` of this command.
    """

    def __init__(
        self, config: TrainerConfig, root: Path, requests: Requests, is_quiet: bool
    ) -> None:
        super().__init__()
        self.config, self.root, self._requests = copy.copy(config), root, requests
        self.progress, self.ranks = budget_of(config), _ranks.current()
        self.interrupts = Interrupts(self.config, self.progress, requests)
        self.folder = RunFolder(root)
        self.status = Status(self.folder, self.progress, self.ranks.rank, self.ranks.size)
        self.console = Console(is_quiet or not self.ranks.is_first)
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.num_threads)
        if config.deterministic:
            previous = torch.are_deterministic_algorithms_enabled()
            self.callback(torch.use_deterministic_algorithms, previous)
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        self._run_log = self.enter_context(RunLog(self.console))

    def plan(self) -> Start | None:
        """What this command means for the folder, or None if the run there has finished."""
        start = None
        if self.ranks.is_first:
            if RunRecord.read(self.root) is not None:
                self._lock()
            start = plan_start(self.config, self.root)
        start = self.ranks.first(start)
        if start is not None and start.finished is not None:
            self._confirm_finished(start.finished)
            return None
        return start

    def _lock(self) -> None:
        """Rank 0 does that for all."""
        if self.ranks.is_first and not self.folder.is_held:
            self.enter_context(self.folder.locked())

    def _confirm_finished(self, finished: Finished) -> None:
        vars(self.progress).update(vars(finished.progress))
        self.status.note_checkpoint(finished.checkpoint.manifest)
        self.status.fields.update(state="finished", stop_reason=finished.reason)
        if read_status(self.root).get("state") != "finished":  # Killed at the last moment.
            self.status.write()
        reason, remedy = finished.reason, finished.remedy
        _log.info("The run in %s has finished: %s. To continue it, %s.", self.root, reason, remedy)

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            cause = _cause(error)
            if (
                isinstance(error, NonFiniteUpdate)
                and self.ranks.is_first
                and not self.folder.is_lost
            ):
                path = self.root / "nonfinite_batch.pt"
                with contextlib.suppress(OSError, RuntimeError):
                    torch.save(error.batch, self.folder.inside / path.name)
                    cause = f"{cause} Its batch is in {path}."
                    error.args = (cause,)
            _log.debug("The run failed: %s", cause, exc_info=error)
            if self.status.has_started:
                self.status.close(state="failed", error=cause)
            # Bad input leaves the folder as it was.
            elif not isinstance(error, ConfigError) and self.ranks.is_first:
                with contextlib.suppress(ConfigError):
                    self._lock()
                    self.status.fail_before_start(cause)
            raise
        finally:
            self.console.stop()

    def building(self, start: Start) -> contextlib.AbstractContextManager[None]:
        """Start the device and seed the streams. The block has the algorithm's defaults."""
        memory.keep_freed_memory()
        self.start, self.device = start, started_device(self.config.device)
        if start.stored is not None and start.has_checkpoint:
            self.enter_context(_rules.following(start.stored.rules))
        self.enter_context(isolated_streams(self.ranks.own_seed(start.seed)))
        return using_defaults(self.config._algorithm_defaults)

    def check_configuration(self, parts: Parts) -> None:
        """Refuse bindings without effect, and changes that the stored run cannot take."""
        stored, digest = self.start.stored, parts.agent.start_sha256
        idle = check_bindings(self.config, parts.why_unused, stored.idle if stored else ())
        self.record = current_record(
            self.config, self.start.seed, parts.compiles, idle, digest, parts.why_unused
        )
        self.changes: list[Change] = []
        if stored is not None:
            self.changes = check_changes(
                self.root, stored, self.record, parts.environment_selectors
            )
        self.journal = Journal(self.root)
        warn_of_surprises(parts.agent, self.config._is_supervised, self.start.has_checkpoint)

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Start writing to the folder. The block opens whatever else writes there."""
        if self.ranks.is_first and not self.folder.is_held:
            self._lock()
            if RunRecord.read(self.root) is not None:
                raise ConfigError(f"another trainer has just used {self.root}. Try again.")
        self.ranks.wait_for_all()  # They have read the folder, and rank 0 has it.
        try:
            if self.ranks.is_first:
                self._write_record()
            self.ranks.wait_for_all()
            if not self.ranks.is_first:
                _wait_to_see(self.root / "run.json")
                self.enter_context(self.folder.held())
            self._run_log.open_file(self.folder.inside, self.ranks.rank)
            yield
        except OSError as error:
            raise TrainingError(f"cannot write to {self.root}: {error.strerror}.") from None
        self.status.start()

    def _write_record(self) -> None:
        if self.folder.is_lost:
            raise TrainingError(f"{self.root} was deleted while the run started.")
        self.journal.move_to(self.folder.inside)
        if self.journal.entries:
            self.journal.write()
        self.record.write(self.folder.inside)

    def close_status(self, reason: str | None) -> None:
        """With a `reason` the run has finished, and without one it has been interrupted."""
        self.ranks.wait_for_all()
        self.status.close(state="finished" if reason else "interrupted", stop_reason=reason)

    def final_status(self) -> dict[str, Any]:
        """After the exit. A signal that has stopped the run now has its usual effect."""
        status, number = self.status.snapshot(), self._requests.stop_signal
        if number is not None and status["state"] != "finished":
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        return status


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
