"""A process that the trainer starts and talks to: a worker, a rank, an actor or a trial."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from alf_like._process.channel import Channel, HungUp
from alf_like._process.lifetime import WATCH_SECONDS, describe_error, exit_with_parent
from alf_like._process.signals import blocking_signals, handling_signals
from alf_like.core.errors import ConfigError, TrainingError

_CLOSE_SECONDS = 2.0
_REFUSED, _FAILED = -1, -2  # The codes of a child's errors. Its other messages have 0 or more.


class Lost(TrainingError):
    """A child has died, or was killed for not answering."""


class Child:
    """The trainer's end of a new interpreter. `fork` and `template` start children as copies.

    Args:
        module: Runs with `python -m`, and calls `connect`.
        timeout_setting: The gin parameter that gives the child more time.
        files: Descriptors that it inherits.
        limits_threads: Whether its libraries use one thread, unless the user has said otherwise.
    """

    def __init__(
        self,
        name: str,
        module: str,
        timeout_setting: str = "",
        files: Sequence[int] = (),
        has_own_session: bool = False,
        limits_threads: bool = True,
    ) -> None:
        self.name, self._timeout_setting = name, timeout_setting
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        files = [theirs.fileno(), *files]
        from_main_thread = threading.current_thread() is threading.main_thread()
        # A new interpreter, since multiprocessing would run the user's main script again.
        # With -P it searches for modules in the order of this process.
        numbers = (os.getpid(), int(from_main_thread), *files)
        command = [sys.executable, "-P", "-m", module, *map(str, numbers)]
        variables = ({"OMP_NUM_THREADS": "1"} if limits_threads else {}) | os.environ
        variables["PYTHONPATH"] = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        with theirs, blocking_signals():
            self.process = subprocess.Popen(
                command,
                pass_fds=files,
                env=variables,
                stdin=subprocess.DEVNULL,
                start_new_session=has_own_session,
            )

    def send(self, code: int, content: Any = None) -> None:
        with contextlib.suppress(HungUp):  # `receive` reports a dead child.
            self._channel.send(code, content)

    def receive(self, deadline: float, timeout: float) -> tuple[int, Any]:
        try:
            while not self._channel.wait(WATCH_SECONDS):
                # A process that the child has forked keeps the pipe open after the child's death.
                if self._exit_code(0) is not None and not self._channel.wait(0):
                    raise HungUp
                if time.monotonic() >= deadline and not self._channel.wait(0):
                    self.process.kill()
                    raise Lost(
                        f"{self.name} did not answer within {timeout:g} s. If the environment is "
                        f"that slow, raise {self._timeout_setting}."
                    )
            code, content = self._channel.receive()
        except HungUp:
            raise Lost(f"{self.name} {_describe_exit(self._exit_code(_CLOSE_SECONDS))}.") from None
        if code == _REFUSED:
            raise ConfigError(*content)
        if code == _FAILED:
            raise TrainingError(f"{self.name} failed: {content}")
        return code, content

    def is_ready(self) -> bool:
        """Whether, within a moment, there is a message or a death for `receive` to report."""
        return self._channel.wait(WATCH_SECONDS) or self._exit_code(0) is not None

    def _exit_code(self, seconds: float) -> int | None:
        """None if it has not ended within that time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(seconds)
        return None

    def _kill(self) -> None:
        self.process.kill()
        self.process.wait()


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def shut_down(children: Iterable[Child], seconds: float = _CLOSE_SECONDS) -> None:
    """Hang up, and kill those that have not ended by themselves in time."""
    children = list(children)
    for child in children:
        child._channel.hang_up()
    deadline = time.monotonic() + seconds
    for child in children:
        if child._exit_code(max(0.0, deadline - time.monotonic())) is None:
            child._kill()


def connect(ends_itself: bool = False, takes_signals: bool = False) -> tuple[Channel, list[int]]:
    """In the child: its end, and the further files.

    Args:
        ends_itself: Whether it tidies up when the trainer hangs up. Otherwise it dies with that.
        takes_signals: Whether it has set handlers, which get what has come since its start.
    """
    parent, from_main_thread, *files = map(int, sys.argv[1:])
    if not ends_itself:
        exit_with_parent(parent, bool(from_main_thread), takes_signals)
    for file in files:
        os.set_inheritable(file, False)
    return Channel(socket.socket(fileno=files[0])), files[1:]


def report(channel: Channel, error: BaseException) -> None:
    """In the child: send an error, which the trainer's `receive` raises."""
    with contextlib.suppress(HungUp):
        if isinstance(error, ConfigError):
            channel.send(_REFUSED, (error.message, error.parameter))
        elif not isinstance(error, HungUp):
            channel.send(_FAILED, describe_error(error))


def train_as_child(train: Callable[[Any], None]) -> None:
    """The whole life of a child that is a trainer itself, and is sent what to `train`."""
    with handling_signals():
        channel, _ = connect(takes_signals=True)
        try:
            train(channel.receive()[1])
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except Exception as error:
            if not isinstance(error, ConfigError | TrainingError):
                traceback.print_exc()
            report(channel, error)
            sys.exit(1)
