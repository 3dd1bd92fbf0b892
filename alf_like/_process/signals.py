"""Signal handlers that only set flags. The trainer acts on them when its state is consistent.

This module imports nothing heavy, so the handlers can exist before torch has loaded.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

HANDLED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Requests:
    """What has been asked of the run. `pending` is the one flag that a fast loop checks."""

    def __init__(self) -> None:
        self.pending = False
        self.save = False
        self.debug = False
        self.stop_signal: int | None = None
        self._first_interrupt: float | None = None

    def handle(self, number: int, _frame: Any = None) -> None:
        if number == signal.SIGINT:
            now = time.monotonic()
            if self._first_interrupt is None:
                self._first_interrupt = now
            elif now - self._first_interrupt >= 1:  # Launchers can deliver one Ctrl-C twice.
                with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that we write to.
                    os.write(2, b"\nInterrupted again: exiting without saving.\n")
                os._exit(128 + number)
        if number == signal.SIGUSR1:
            self.save = True
        elif number == signal.SIGUSR2:
            self.debug = True
        elif self.stop_signal is None:
            self.stop_signal = number
        self.pending = True


_installed: list[Requests] = []


@contextlib.contextmanager
def handling_signals() -> Iterator[Requests]:
    """Handle the signals inside the block. Nested blocks share the outermost one's requests."""
    if threading.current_thread() is not threading.main_thread():
        yield Requests()  # Python delivers signals to the main thread alone.
        return
    if _installed:
        yield _installed[0]
        return
    _installed.append(requests := Requests())
    previous = {number: signal.signal(number, requests.handle) for number in HANDLED_SIGNALS}
    try:
        yield requests
    finally:
        _installed.clear()
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def blocking_signals() -> Iterator[None]:
    """Processes started in the block, such as the compiler, survive a signal to our group."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
