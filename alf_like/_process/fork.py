"""Runs a function in a copy of this process.

A copy has the user's classes wherever they were defined, gin's bindings and the data, with nothing
pickled or imported again. `multiprocessing` would wait at exit for a child that ignores SIGTERM.
"""

import contextlib
import fcntl
import gc
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable

import psutil
import torch

from alf_like._process.channel import Channel, HungUp
from alf_like._process.child import Child
from alf_like._process.lifetime import exit_with_parent
from alf_like._process.signals import blocking_signals

_EXIT_SECONDS = 2.0


class Fork(Child):
    """A child that is a copy of this process, and calls `serve` with its end of the channel."""

    def __init__(self, name: str, serve: Callable[[Channel], None]) -> None:
        ours, theirs = socket.socketpair()
        self.name, self._timeout_setting, self._channel = name, "", Channel(ours)

        def main() -> None:
            ours.close()
            with contextlib.suppress(HungUp):
                serve(Channel(theirs))

        with theirs:
            self.process = fork(main)  # type: ignore[assignment]

    def _exit_code(self, seconds: float) -> int | None:
        with contextlib.suppress(psutil.TimeoutExpired):
            return self.process.wait(seconds)
        return None

    def _kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self._exit_code(_EXIT_SECONDS)  # One that is stuck in reading a file may never end.


def fork(function: Callable[[], None]) -> psutil.Process:
    """The copy computes on one thread, ignores the trainer's signals and never outlives us."""
    parent, from_main_thread = os.getpid(), threading.current_thread() is threading.main_thread()
    flush_output()  # Or the copy would print it again.
    with blocking_signals():
        if pid := os.fork():
            return psutil.Process(pid)
        try:
            gc.freeze()  # Our garbage may own files and CUDA memory, which the copy must not free.
            exit_with_parent(parent, from_main_thread)
            _reopen_files()
            os.environ["OMP_NUM_THREADS"] = "1"
            torch.set_num_threads(1)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _reopen_files() -> None:
    """An inherited file shares its position with other readers, and holds the run folder's lock."""
    for file in psutil.Process().open_files():
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(file.fd, fcntl.F_GETFL)
            if file.fd > 2 and not flags & os.O_WRONLY:
                own = os.open(file.path, flags)
                os.lseek(own, os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, file.fd, inheritable=False)
                os.close(own)
