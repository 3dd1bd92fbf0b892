"""What SIGUSR2 does."""

import logging
import pdb
import sys
import threading
import traceback
from typing import Any

_log = logging.getLogger(__name__)


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def open_debugger(trainer: Any, algorithm: Any) -> None:
    print("`trainer` and `algorithm` are in scope. Type `continue` to go on training.")
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    debugger.botframe = sys._getframe()
    debugger.interaction(sys._getframe(), None)


def log_stacks() -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        stack = "".join(traceback.format_stack(frame)).rstrip()
        _log.info("Stack of thread %s:\n%s", names.get(ident, ident), stack)
