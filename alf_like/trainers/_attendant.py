"""Does what signals, clocks and `live.gin` ask for, whenever the state tree is consistent."""

import signal
import time
from collections.abc import Callable

from alf_like.core import _memory
from alf_like.core._signals import Requests
from alf_like.core.errors import TrainingError
from alf_like.trainers._checkpointer import Checkpointer
from alf_like.trainers._live import LiveChanges
from alf_like.trainers.config import TrainerConfig

_TICK_SECONDS = 0.25


class Stop(BaseException):
    """Leaves the loop, from any depth, at a moment when the state tree is consistent."""


def stop_if_signalled(requests: Requests) -> None:
    if requests.stop_signal is not None:
        raise Stop(signal.Signals(requests.stop_signal).name)


class Attendant:
    """
    Args:
        started: When the command began, by `time.monotonic`.
        debug: Answers SIGUSR2.
        show: Brings the progress bar and the status up to date.
    """

    def __init__(
        self,
        config: TrainerConfig,
        requests: Requests,
        live: LiveChanges,
        checkpointer: Checkpointer,
        started: float,
        debug: Callable[[], None],
        show: Callable[[], None],
    ) -> None:
        self._config, self._requests, self._live = config, requests, live
        self._checkpointer, self._started = checkpointer, started
        self._debug, self._show = debug, show
        self._next_tick = 0.0

    def attend_if_asked(self) -> None:
        if self._live.journal.has_entries_ahead:
            self._live.replay()
        if self._requests.pending or time.monotonic() >= self._next_tick:
            self.attend()

    def attend(self) -> None:
        requests, limit = self._requests, self._config.max_wall_time or float("inf")
        requests.pending = False
        stop_if_signalled(requests)
        # Even a limit that start-up has used up lets the run advance, or it would never end.
        has_advanced = self._next_tick > 0
        if has_advanced and time.monotonic() - self._started >= limit:
            raise Stop("max_wall_time")
        self._fail_if_memory_is_low()
        if requests.debug:
            requests.debug = False
            self._debug()
        is_requested = self._live.poll() or requests.save
        if is_requested or self._checkpointer.is_time():
            requests.save = False
            self._checkpointer.save(keep=is_requested)
        self._show()
        self._next_tick = time.monotonic() + _TICK_SECONDS

    def _fail_if_memory_is_low(self) -> None:
        free = _memory.free_bytes()
        if free < self._config.min_free_memory_mb * 1e6:
            self._checkpointer.save_to_stop(self._requests.save)
            raise TrainingError(
                f"only {_memory.describe_bytes(free)} of memory is free, less than "
                "TrainerConfig.min_free_memory_mb. The run was saved. Free some memory, or shorten "
                "replay_buffer_length, and run the same command again."
            )
