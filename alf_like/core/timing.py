"""`record_time`: how long a block of code takes, as a TensorBoard curve."""

import collections
from time import perf_counter
from typing import Any, ClassVar

from alf_like.core._tracing import is_traced

_totals: collections.defaultdict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0])


class record_time:
    """`with record_time("time/my_block"):` logs the block's mean seconds since the last summary.

    The block is also a labelled range in the trace of `TrainerConfig.profiling`. Python does not
    run inside a compiled step, so a block in there is timed only with `compile=False`.
    """

    __slots__ = ("_range", "_start", "_tag")
    _profiler_range: ClassVar[Any] = None  # torch.profiler.record_function while profiling

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._range: Any = None

    def __enter__(self) -> None:
        if is_traced():
            return
        if record_time._profiler_range is not None:
            self._range = record_time._profiler_range(self._tag).__enter__()
        self._start = perf_counter()

    def __exit__(self, *exception: object) -> None:
        if is_traced():
            return
        total = _totals[self._tag]
        total[0] += perf_counter() - self._start
        total[1] += 1
        if self._range is not None:
            self._range.__exit__(None, None, None)


def _take_means() -> dict[str, float]:
    """The mean seconds of each tag since the last call."""
    means = {tag: seconds / count for tag, (seconds, count) in _totals.items()}
    _totals.clear()
    return means
