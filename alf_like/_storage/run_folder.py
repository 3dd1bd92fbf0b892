"""A run's lock, `status.json` and `train.log`. It does not load torch, since `status` uses it."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import logging.handlers
import math
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from alf_like._storage.files import replace_text, to_json
from alf_like.core.errors import ConfigError
from alf_like.core.schedulers import Progress

_STATUS_SECONDS = 2.0


def read_status(root: Path) -> dict[str, Any]:
    """The contents of `status.json`, or nothing if it cannot be read."""
    try:
        status = json.loads((root / "status.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return status if isinstance(status, dict) else {}


class RunFolder:
    """The folder that this process has taken, whatever later comes to lie at its path.

    Attributes:
        inside: The path to write through. On Linux it names that folder for as long as it is held.
    """

    def __init__(self, root: Path) -> None:
        self.root = self.inside = root
        self.is_held = False
        self._path = root.absolute()
        self._lock: os.stat_result | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Take it, creating it if need be. The system frees the lock when the process ends."""
        root = self.root
        with contextlib.ExitStack() as release:
            try:
                root.mkdir(parents=True, exist_ok=True)
                release.enter_context(self.held())
                release.enter_context(filelock.FileLock(self._path / ".lock", timeout=0))
                self._lock = (self.inside / ".lock").stat()
            except filelock.Timeout:
                status = read_status(root)
                pid, host = status.get("pid"), status.get("host")
                raise ConfigError(
                    f"{root} is in use by another trainer{f' (pid {pid})' if pid else ''}"
                    f"{f' on {host}' if host else ''}. Stop that one, or choose another "
                    f"--root_dir. If it has ended, delete {root / '.lock'}: on a file system "
                    "without flock, that file outlasts a trainer that is killed."
                ) from None
            except OSError as error:
                raise ConfigError(
                    f"{root} cannot be used as a run's folder: {error.strerror}. Choose another "
                    "--root_dir."
                ) from None
            yield

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Without a lock, for a rank whose first has it."""
        self._descriptor = os.open(self._path, os.O_RDONLY)
        link = Path(f"/proc/self/fd/{self._descriptor}")
        self.inside, self.is_held = link if link.is_dir() else self._path, True
        try:
            yield
        finally:
            self.inside, self.is_held, self._lock = self.root, False, None
            os.close(self._descriptor)

    @property
    def is_lost(self) -> bool:
        """Whether its lock is gone, with the folder or not. Then nothing may be written."""
        return self._lock is not None and not _is_at(self.inside / ".lock", self._lock)

    @property
    def new_place(self) -> Path | None:
        """Where it is now, if it has been moved."""
        if self._lock is None or _is_at(self._path, os.fstat(self._descriptor)) or self.is_lost:
            return None
        return self.inside.resolve()


def _is_at(path: Path, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), file)
    except OSError as error:  # A network's file system may only be failing for the moment.
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Status:
    """Keeps `status.json` fresh from a thread, so that it is also fresh in a long iteration.

    Only rank 0 writes.
    """

    def __init__(self, folder: RunFolder, progress: Progress, rank: int, num_ranks: int) -> None:
        self._writes = rank == 0
        self._folder = folder
        self._progress = progress
        self._writing = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="status", daemon=True)
        self.fields: dict[str, Any] = {
            "state": "running",
            "stop_reason": None,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "num_ranks": num_ranks,
            "compiled": False,
            "checkpoint_iteration": None,
            "weights_sha256": None,
            "eval": {},
            "best": None,
            "exact_resume": True,
            "inexact_resumes": [],
            "error": None,
        }

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def note_checkpoint(self, manifest: dict[str, Any]) -> None:
        self.fields.update(
            manifest["status"],
            checkpoint_iteration=manifest["progress"]["iteration"],
            weights_sha256=manifest["weights_sha256"],
            best=manifest["best"],
        )

    def fail_before_start(self, cause: str) -> None:
        """Record a failure, and keep what an earlier start of the run had reached."""
        status = self.snapshot() | read_status(self._folder.inside)
        status |= {"state": "failed", "stop_reason": None, "error": cause, "pid": os.getpid()}
        with contextlib.suppress(OSError):
            self._replace(status)

    def _replace(self, status: dict[str, Any]) -> None:
        if self._folder.is_held and not self._folder.is_lost:
            replace_text(self._folder.inside / "status.json", to_json(status), durable=False)

    def start(self) -> None:
        self.write()
        self._thread.start()

    def _beat(self) -> None:
        while not self._done.wait(_STATUS_SECONDS):
            self.write()

    def snapshot(self) -> dict[str, Any]:
        counters = {k: v for k, v in vars(self._progress).items() if k != "followed"}
        return _as_json(self.fields | counters | {"time": round(time.time(), 1)})

    def write(self, **changes: Any) -> None:
        # A full disk must not end the run, and the next checkpoint reports it.
        with self._writing, contextlib.suppress(OSError):
            self.fields.update(changes)
            if self._writes:
                self._replace(self.snapshot())

    def close(self, **changes: Any) -> None:
        self._done.set()
        self.write(**changes)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The console has the line too, so a full disk needs no traceback for each."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class RunLog:
    """Sends alf_like's log to the console and, once the folder may be touched, to `train.log`.

    Further ranks have a file each in `ranks/`.
    """

    def __init__(self, console: logging.Handler) -> None:
        self._logger = logging.getLogger("alf_like")
        self._console = console
        # Without a target it only collects.
        self._for_file = logging.handlers.MemoryHandler(capacity=1)

    def __enter__(self) -> RunLog:
        self._previous = self._logger.level, self._logger.propagate
        self._logger.setLevel(logging.DEBUG)
        self._logger.propagate = False
        self._logger.addHandler(self._console)
        self._logger.addHandler(self._for_file)
        return self

    def open_file(self, root: Path, rank: int) -> None:
        path = root / "ranks" / f"{rank}.log" if rank else root / "train.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._for_file.setTarget(file)
        self._for_file.flush()

    def __exit__(self, *exception: object) -> None:
        for handler in (self._console, self._for_file):
            self._logger.removeHandler(handler)
        if self._for_file.target is not None:
            self._for_file.target.close()
        self._for_file.close()
        self._logger.setLevel(self._previous[0])
        self._logger.propagate = self._previous[1]


def is_offline(counters: Mapping[str, Any]) -> bool:
    """Whether a run with this status or progress has made all its updates on recorded episodes."""
    return bool(counters.get("updates")) and not (counters["env_steps"] or counters.get("samples"))
