"""Where alf_like's time goes, from one instrumented run: `breakdown.py alf_like WORKLOAD`.

The last line of stdout is JSON: microseconds per environment step in each part. Drawing a batch is
inside the update's graph, so `replay` is storing and preprocessing. `loop` is all the rest, the
instruments' own cost included.
"""

import json
from time import perf_counter

from contestants import run_parser, timed_run

PARTS = ("environment", "acting", "replay", "update", "loop")
_CAPTURED_PARTS = {"acting": "acting", "the update": "update"}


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


def instrument(watch):
    from alf_like._capture.step import Captured
    from alf_like._runtime.replay import Replay
    from alf_like.environments import BatchedEnvironment

    ledger, construct = Ledger(), BatchedEnvironment.__init__
    watch.parts = ledger.seconds

    # Each kind of batch has its own `_step`. With evaluation off, the only batch is for training.
    def construct_booked(batch, *arguments, **options):
        construct(batch, *arguments, **options)
        batch._step = ledger.booking(batch._step, lambda _: "environment")

    BatchedEnvironment.__init__ = construct_booked
    Replay.add = ledger.booking(Replay.add, lambda _: "replay")
    Captured.__call__ = ledger.booking(
        Captured.__call__, lambda captured: _CAPTURED_PARTS.get(captured._name, "replay")
    )


def main():
    timed = timed_run(run_parser(__doc__).parse_args(), instrument).timed()
    if unseen := [part for part in PARTS if not timed[part]]:
        raise RuntimeError(f"the run did not pass through the instruments for {unseen}")
    print(json.dumps({part: timed[part] / timed["env_steps"] * 1e6 for part in PARTS}))


if __name__ == "__main__":
    main()
