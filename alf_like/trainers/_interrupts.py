"""Watches signals, the clock and free memory, so that all ranks act on them at the same point."""

import math
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from alf_like._process import memory
from alf_like._process.signals import Requests
from alf_like.core import _ranks
from alf_like.core.errors import TrainingError
from alf_like.core.schedulers import Progress
from alf_like.trainers.config import TrainerConfig

_T = TypeVar("_T")

_TICK_SECONDS = 0.25


class Stop(BaseException):
    """Leaves the loop, from any depth, at a moment when the state tree is consistent."""


class LowMemory(TrainingError):
    """It is raised at such a moment too."""


class Interrupts:
    def __init__(self, config: TrainerConfig, progress: Progress, requests: Requests) -> None:
        self._config, self._progress, self._requests = config, progress, requests
        self._ranks = _ranks.current()
        self._started, self._next_tick = time.monotonic(), 0.0
        self._at_start: dict[str, Any] | None = None
        self._may_stop_alone = self._ranks.size == 1

    def start(self) -> None:
        """The run has been restored."""
        self._at_start = self._progress.state_dict()

    def is_due(self) -> bool:
        """Whether this rank wants a `poll`."""
        return self._requests.pending or time.monotonic() >= self._next_tick

    def poll(self, is_time_to_save: bool) -> tuple[bool, bool, bool]:
        """Raises `Stop` or `LowMemory`, or says if any rank is to debug, to save, or is due to."""
        requests = self._requests
        requests.pending = False
        stops = requests.stop_signal, self._is_late(), memory.free_bytes()
        own = (*stops, requests.debug, requests.save, is_time_to_save)
        signals, are_late, free, debug, save, is_time = zip(*self._ranks.gather(own))
        self._stop_if_any(signals, are_late)
        if min(free) < self._config.min_free_memory_mb * 1e6:
            raise LowMemory(
                f"only {memory.describe_bytes(min(free))} of memory is free, less than "
                "TrainerConfig.min_free_memory_mb. The run was saved. Free some memory, or shorten "
                "replay_buffer_length, and run the same command again."
            )
        requests.debug &= not any(debug)
        requests.save &= not any(save)
        self._next_tick = time.monotonic() + _TICK_SECONDS
        return any(debug), any(save), any(is_time)

    def check(self) -> None:
        """Call it wherever work may be given up. One of several ranks may only within `gather`."""
        if self._may_stop_alone:
            self._announce()
            self._stop_if_any([self._requests.stop_signal], [self._is_late()])
            if self._ranks.has_heard("stop"):
                raise Stop

    def gather(self, work: Callable[[], _T]) -> list[_T]:
        """Each rank's result of long work that it does alone, unless any is told to stop."""
        if self._ranks.size == 1:
            return [work()]
        self._may_stop_alone = True
        try:
            result: _T | None = work()
        except Stop:
            result = None
        finally:
            self._may_stop_alone = False
        self._ranks.wait_for_all(self._announce)
        own = self._requests.stop_signal, self._is_late(), result
        signals, are_late, results = zip(*self._ranks.gather(own))
        self._stop_if_any(signals, are_late)
        return list(results)

    def _is_late(self) -> bool:
        is_over = time.monotonic() - self._started >= (self._config.max_wall_time or math.inf)
        # Even a limit that start-up has used up lets the run advance, or it would never end.
        return is_over and self._at_start not in (None, self._progress.state_dict())

    def _announce(self) -> None:
        if self._requests.stop_signal is not None or self._is_late():
            self._ranks.announce("stop")

    def _stop_if_any(self, signals: Iterable[int | None], are_late: Iterable[bool]) -> None:
        if (number := next(filter(None, signals), None)) is not None:
            self._requests.stop_signal = number
            raise Stop(signal.Signals(number).name)
        if any(are_late):
            raise Stop("max_wall_time")
