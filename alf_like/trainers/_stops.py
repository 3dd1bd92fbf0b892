"""Leaves the loop for a signal or for `max_wall_time`, on all ranks at the same point."""

import signal
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from alf_like._process.signals import Requests
from alf_like.core import _ranks

_T = TypeVar("_T")


class Stop(BaseException):
    """Leaves the loop, from any depth, at a moment when the state tree is consistent."""


class Stops:
    def __init__(self, requests: Requests) -> None:
        self._requests, self._ranks = requests, _ranks.current()
        self._is_free_to_go = self._ranks.size == 1
        self.is_late: Callable[[], bool] = lambda: False

    def check(self) -> None:
        """Call it wherever work may be given up. One of several ranks may only within `gather`."""
        if self._is_free_to_go:
            self._announce()
            self.stop_if_any([self._requests.stop_signal], [self.is_late()])
            if self._ranks.has_heard("stop"):
                raise Stop

    def _announce(self) -> None:
        if self._requests.stop_signal is not None or self.is_late():
            self._ranks.announce("stop")

    def stop_if_any(self, signals: Iterable[int | None], are_late: Iterable[bool]) -> None:
        if (number := next(filter(None, signals), None)) is not None:
            self._requests.stop_signal = number
            raise Stop(signal.Signals(number).name)
        if any(are_late):
            raise Stop("max_wall_time")

    def gather(self, work: Callable[[], _T]) -> list[_T]:
        """Each rank's result of long work that it does alone, unless any is told to stop."""
        if self._ranks.size == 1:
            return [work()]
        self._is_free_to_go = True
        try:
            result: Any = work()
        except Stop:
            result = None
        finally:
            self._is_free_to_go = False
        self._ranks.wait_for_all(self._announce)
        own = self._requests.stop_signal, self.is_late(), result
        signals, are_late, results = zip(*self._ranks.gather(own))
        self.stop_if_any(signals, are_late)
        return list(results)
