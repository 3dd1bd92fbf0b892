"""The trainer's end of a tracker's process. Only a thread of its own ever waits for that."""

import json
import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alf_like._config import gin_session
from alf_like._config.statements import Reference, to_text
from alf_like._process.child import Child, shut_down
from alf_like._storage.files import replace_text, to_json
from alf_like._storage.record import RunRecord
from alf_like._storage.tracking.job import LOG_NAME, Job
from alf_like.core.errors import _cause
from alf_like.trainers._session import Session

_log = logging.getLogger(__name__)

_NOTES = "trackers.json"
_PAUSE_SECONDS = 1.0
_STOP_SECONDS = 10.0  # What a run that is told to stop gives its tracker in all.


def _config_of(record: RunRecord) -> dict[str, Any]:
    values = gin_session.plain_values(record.default_bindings())
    values |= gin_session.plain_values(record.configuration())
    used = sorted(values.keys() - set(record.idle))
    return dict(pair for key in used for pair in _flattened(key, values[key]))


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value, and then each argument within it, so that runs can be sorted by those."""
    yield key, value if isinstance(value, int | float | str | None) else to_text(value)
    parts: Any = value.called().arguments if isinstance(value, Reference) else ()
    if isinstance(value, list):
        parts = [(str(n), item) for n, item in enumerate(value) if isinstance(item, Reference)]
    for name, part in parts:
        yield from _flattened(f"{key}.{name}", part) if name else ()


def _read_notes(root: Path) -> dict[str, Any]:
    """The run's `id` with its trackers and, by tracker, the step at which it had the whole run."""
    try:
        notes = json.loads((root / _NOTES).read_bytes())
        return {"id": str(notes["id"]), "finished": dict(notes["finished"])}
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        replace_text(root / _NOTES, to_json(notes := {"id": secrets.token_hex(8), "finished": {}}))
        return notes


class TrackerLink:
    """Lasts until the session exits. Whatever goes wrong leads to one warning, and no more."""

    def __init__(
        self, session: Session, name: str, library: str, arguments: dict[str, Any], timeout: float
    ) -> None:
        self._session, self._name, self._timeout = session, name, timeout
        self._key = f"{library} {json.dumps(arguments, default=str)}"
        self._ending, self._give_up_time = threading.Event(), math.inf
        self._has_warned = self._has_everything = False
        self.note_written()
        try:
            root = session.folder.inside.resolve()
            notes, record = _read_notes(root), RunRecord.read(root)
            if self._state == "finished" and notes["finished"].get(self._key) == self._last_step:
                return
            assert record is not None
            job = Job(
                library, arguments, root, notes["id"], _config_of(record), record.complete_text
            )
            self._child = Child("its process", "alf_like._storage.tracking.main")
        except Exception as error:
            return self._warn(f"has failed: {_cause(error)}")
        self._thread = threading.Thread(target=self._drive, args=[job], name=name, daemon=True)
        self._thread.start()
        session.callback(self._close)

    @property
    def _state(self) -> str:
        return self._session.status.fields["state"]

    def note_written(self) -> None:
        """The event files have all up to now. A later step's points are of an unfinished epoch."""
        progress, config = self._session.progress, self._session.config
        counts_updates = config.update_counter_every_mini_batch
        self._last_step = progress.updates if counts_updates else progress.iteration

    def _drive(self, job: Job) -> None:
        try:
            self._child.send(0, job)
            while not self._has_everything:
                state = self._state if self._ending.is_set() else None
                self._child.send(0, (self._last_step, state))
                if not self._answers():
                    return
                count, _ = self._child.receive(math.inf, math.inf)
                if not count:
                    self._has_everything = state is not None
                    self._ending.wait(_PAUSE_SECONDS)
        except Exception as error:
            self._warn(f"has failed: {_cause(error)}")

    def _answers(self) -> bool:
        """While the run goes on, a tracker that is late may still come back."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < self._give_up_time:
            if self._child.is_ready():
                return True
            if time.monotonic() > deadline:
                self._warn(f"has not answered for {self._timeout:g} s, which is its `timeout`")
                if self._ending.is_set():
                    return False
        self._warn("had not sent everything when the run stopped")
        return False

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s %s\n    Training is not affected. The same command sends what is missing, also "
                "once the run has finished. The tracker's output is in %s.",
                *(self._name, problem.strip(), self._session.root / LOG_NAME),
            )

    def _close(self) -> None:
        session = self._session
        self._ending.set()
        while self._thread.is_alive():
            if self._state == "interrupted" or session._requests.stop_signal:
                self._give_up_time = min(self._give_up_time, time.monotonic() + _STOP_SECONDS)
            self._thread.join(0.1)
        shut_down([self._child], _PAUSE_SECONDS if self._has_everything else 0)
        if self._has_everything and self._state == "finished" and not session.folder.is_lost:
            try:
                notes = _read_notes(session.folder.inside)
                notes["finished"][self._key] = self._last_step
                replace_text(session.folder.inside / _NOTES, to_json(notes))
            except OSError as error:
                _log.debug("%s cannot be written: %s.", _NOTES, error.strerror)
