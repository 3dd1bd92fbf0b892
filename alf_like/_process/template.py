"""A process that imports once, and whose copies then stand in for new interpreters.

The trainer's own process will not do for that. It has run the user's code, and may have started
CUDA or OpenMP's threads, which a copy cannot use.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import NoReturn

from alf_like._process.channel import Channel, HungUp
from alf_like._process.child import Child, connect, shut_down
from alf_like._process.lifetime import WATCH_SECONDS
from alf_like._process.signals import HANDLED_SIGNALS

_WARM_UP, _COPY, _SIGNAL = range(3)
_REAP_SECONDS = 0.01


class Template:
    """The trainer's end. The process starts at once, and imports while the trainer goes on.

    Args:
        module, limits_threads: As for `Child`. The module calls `serve_copies`.
    """

    def __init__(self, module: str, limits_threads: bool = True) -> None:
        self._module, self._limits_threads = module, limits_threads
        self._numbers = itertools.count()
        self._running: dict[int, _Process] = {}
        self._start()

    def _start(self) -> None:
        self._child = Child("the template", self._module, limits_threads=self._limits_threads)

    def warm_up(self) -> None:
        """Have it call its `warm_up` before it makes any more copies."""
        self._child.send(_WARM_UP)

    def copy(self, name: str) -> Child:
        self.wait(0)
        if self._child.process.returncode is not None:
            self._start()
        ours, theirs = socket.socketpair()
        number = next(self._numbers)
        self._running[number] = process = _Process(self, number)
        with theirs, contextlib.suppress(HungUp):  # `wait` finds out that it has died.
            self._child.send(_COPY, number)
            self._child._channel.send_socket(theirs)
        return _Copy(name, Channel(ours), process)

    def wait(self, seconds: float) -> None:
        """Until a copy ends, at most that long."""
        try:
            while self._running and self._child._channel.wait(seconds):
                number, code = self._child._channel.receive()
                self._running.pop(number).returncode, seconds = code, 0
        except HungUp:
            self.close()
        if self._child.process.poll() is not None:
            self.close()

    def close(self) -> None:
        """Its copies die with it."""
        shut_down([self._child], 0)
        while self._running:
            self._running.popitem()[1].returncode = self._child.process.returncode


class _Process:
    """As much of `Popen` as a `Child` needs. Only the template, its parent, can wait for a copy."""

    def __init__(self, template: Template, number: int) -> None:
        self._template, self._number = template, number
        self.returncode: int | None = None

    def poll(self) -> int | None:
        self._template.wait(0)
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired("a copy", timeout)
            self._template.wait(WATCH_SECONDS)
        return code

    def send_signal(self, number: int) -> None:
        self._template._child.send(_SIGNAL, (self._number, number))

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class _Copy(Child):
    def __init__(self, name: str, channel: Channel, process: _Process) -> None:
        self.name, self._timeout_setting, self._channel = name, "", channel
        self.process = process  # type: ignore[assignment]


def serve_copies(main: Callable[[], None], warm_up: Callable[[], None]) -> NoReturn:
    """The life of a template after its imports. Each copy runs `main`, as a new `Child` would."""
    channel, _ = connect()
    pids: dict[int, int] = {}  # By the trainer's numbers.
    with contextlib.suppress(HungUp):
        while True:
            if channel.wait(_REAP_SECONDS if pids else WATCH_SECONDS):
                request, content = channel.receive()
                if request == _WARM_UP:
                    warm_up()
                elif request == _COPY:
                    pids[content] = _forked(main, channel)
                elif content[0] in pids:
                    os.kill(pids[content[0]], content[1])
            for number, pid in list(pids.items()):
                has_ended, status = os.waitpid(pid, os.WNOHANG)
                if has_ended:
                    del pids[number]
                    channel.send(number, os.waitstatus_to_exitcode(status))
    os._exit(0)


def _forked(main: Callable[[], None], channel: Channel) -> int:
    end, parent = channel.receive_socket(), os.getpid()
    gc.freeze()  # A collection would write to every object, and so copy the memory that is shared.
    sys.stdout.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)  # Until the copy has its handlers.
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
        os.close(end)
        return pid
    code = 1
    try:
        channel.let_go()
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False  # What it would free is the template's.
        sys.argv[1:] = map(str, (parent, 1, end))  # For `connect`.
        code = _exit_code_of(main)
        _tidy_up()
    finally:
        os._exit(code)


def _exit_code_of(main: Callable[[], None]) -> int:
    try:
        main()
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _tidy_up() -> None:
    """What users' code expects of an exit. A whole one takes 0.2 s more, to take torch apart."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    objects = gc.get_objects()  # Without the template's, which are frozen.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [each for each in objects if type(each) in kinds]
    # A layer must close before those below it: text, compression, buffers, and the raw file.
    layers = (io.FileIO, io.BufferedWriter | io.BufferedRandom, io.BufferedIOBase)
    files.sort(key=lambda file: [isinstance(file, layer) for layer in layers])
    steps = [sys.stdout.flush, sys.stderr.flush, *(file.close for file in files)]
    for step in steps:
        with contextlib.suppress(Exception):
            step()
    ctypes.CDLL(None).fflush(None)
