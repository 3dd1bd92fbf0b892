"""Does what signals, clocks and `live.gin` ask for, whenever the state tree is consistent."""

import time
from collections.abc import Callable
from typing import NamedTuple

from alf_like._process import memory
from alf_like._process.signals import Requests
from alf_like.core import _ranks
from alf_like.core.errors import TrainingError
from alf_like.core.schedulers import Progress
from alf_like.trainers._checkpointer import Checkpointer
from alf_like.trainers._live import LiveChanges
from alf_like.trainers._stops import Stops
from alf_like.trainers.config import TrainerConfig

_TICK_SECONDS = 0.25


class _Wishes(NamedTuple):
    """What one rank has been asked for, or has found out. All ranks act on the wishes of each."""

    stop_signal: int | None
    is_out_of_time: bool
    free_bytes: int
    debug: bool
    save: bool
    is_time_to_save: bool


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
        stops: Stops,
        live: LiveChanges,
        checkpointer: Checkpointer,
        progress: Progress,
        started: float,
        debug: Callable[[], None],
        show: Callable[[], None],
    ) -> None:
        self._config, self._requests, self._live = config, requests, live
        self._checkpointer, self._started = checkpointer, started
        self._debug, self._show = debug, show
        self._stops, self._ranks = stops, _ranks.current()
        self._progress, self._at_start = progress, progress.state_dict()
        self._next_tick = 0.0
        stops.is_late = self._is_late

    def is_asked(self) -> bool:
        return self._requests.pending or time.monotonic() >= self._next_tick

    def attend_if_asked(self, is_agreed: bool | None = None) -> None:
        """`is_agreed` says whether any rank is asked, if they have found that out already."""
        if self._live.journal.has_entries_ahead:
            self._live.replay()
        if self._ranks.any(self.is_asked()) if is_agreed is None else is_agreed:
            self.attend()

    def attend(self) -> None:
        requests = self._requests
        requests.pending = False
        signals, are_late, free, debug, save, is_time = zip(*self._ranks.gather(self._wishes()))
        self._stops.stop_if_any(signals, are_late)
        self._fail_if_memory_is_low(min(free))
        if any(debug):
            requests.debug = False
            self._debug()
        is_requested = self._live.poll() or any(save)
        if is_requested or any(is_time):
            requests.save &= not is_requested
            self._checkpointer.save(keep=is_requested)
        self._show()
        self._next_tick = time.monotonic() + _TICK_SECONDS

    def _is_late(self) -> bool:
        is_over = time.monotonic() - self._started >= (self._config.max_wall_time or float("inf"))
        # Even a limit that start-up has used up lets the run advance, or it would never end.
        return is_over and self._progress.state_dict() != self._at_start

    def _wishes(self) -> _Wishes:
        requests, is_late = self._requests, self._is_late()
        free, is_time = memory.free_bytes(), self._checkpointer.is_time()
        return _Wishes(requests.stop_signal, is_late, free, requests.debug, requests.save, is_time)

    def _fail_if_memory_is_low(self, free: int) -> None:
        if free < self._config.min_free_memory_mb * 1e6:
            self._checkpointer.save_to_stop(self._requests.save)
            raise TrainingError(
                f"only {memory.describe_bytes(free)} of memory is free, less than "
                "TrainerConfig.min_free_memory_mb. The run was saved. Free some memory, or shorten "
                "replay_buffer_length, and run the same command again."
            )
