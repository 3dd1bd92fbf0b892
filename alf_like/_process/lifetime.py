"""How a child lives and ends, however it was started."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from alf_like._process.signals import HANDLED_SIGNALS
from alf_like.core.errors import TrainingError

WATCH_SECONDS = 0.2
START_SECONDS = 120.0  # For a new process to load its libraries, however short its timeout is.
_PR_SET_PDEATHSIG = 1


def exit_with_parent(parent: int, from_main_thread: bool, takes_signals: bool = False) -> None:
    """The trainer decides when to stop, also when a whole process group is signalled."""
    for number in () if takes_signals else HANDLED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    # The thread below cannot run while native code hangs with the interpreter's lock. Linux sends
    # this signal when the thread that started us ends, so that must be the trainer's main one.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_watch_parent, args=[parent], daemon=True).start()


def _watch_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    os._exit(1)


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """This thread, and those that it starts in the block, take nobody's core when they wake."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                cleanup.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def describe_error(error: BaseException) -> str:
    if isinstance(error, TrainingError):
        return str(error)
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"
