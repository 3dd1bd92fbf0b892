"""Where alf_like's time goes, from one instrumented run.

Drawing a batch is inside the update's graph, so `replay` is storing and preprocessing. `loop` is
all the rest, the instruments' own cost included.
"""

from time import perf_counter

from benchmarks import internals
from benchmarks.programs.training import run_until_timed, stopwatch

PARTS = ("environment", "acting", "replay", "update", "loop")


class Ledger:
    """Books each moment to the innermost part that is running, so that none counts twice."""

    def __init__(self):
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._part, self._since = "loop", perf_counter()

    def booking(self, function, part_of):
        """`function`, with its time booked to the part that `part_of` gives its first argument."""

        def booked(first, *arguments, **options):
            outer = self._switch(part_of(first))
            result = function(first, *arguments, **options)
            self._switch(outer)
            return result

        return booked

    def _switch(self, part):
        now, previous = perf_counter(), self._part
        self.seconds[previous] += now - self._since
        self._part, self._since = part, now
        return previous


def microseconds(workload, seconds):
    """For each environment step, in each part."""
    ledger, watch = Ledger(), stopwatch(workload, seconds)
    watch.parts = ledger.seconds
    internals.wrap_parts(ledger.booking)
    run_until_timed("alf_like", workload, watch)
    timed = watch.timed()
    if unseen := [part for part in PARTS if not timed[part]]:
        raise RuntimeError(f"the run did not pass through the instruments for {unseen}")
    return {part: timed[part] / timed["env_steps"] * 1e6 for part in PARTS}
