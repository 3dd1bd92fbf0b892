"""A worker process, which `workers.py` starts with `python -m`.

A step is a message without content each way, and the answer's code is the number of real steps.
Only finished episodes are pickled, and the rarer calls, which name a method and its arguments.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

from alf_like._config import gin_session
from alf_like._process.channel import Channel
from alf_like._process.child import connect, report
from alf_like._process.lifetime import batch_scheduling
from alf_like.core._plain import decode, encode
from alf_like.core._streams import GlobalStreams, derive_seed
from alf_like.core.nest import map_structure
from alf_like.environments._batches.local import LocalEnvironment
from alf_like.environments._batches.workers import SharedRows

_AWAKE_SECONDS = 0.001


class _Batch(LocalEnvironment):
    """Its process has global random streams of its own, which are seeded and saved with it."""

    def _reset(self, seeds: Sequence[int | None]) -> None:
        if seeds[0] is not None:
            GlobalStreams.seed(seeds[0])
        super()._reset(seeds)

    def _save(self) -> list[dict[str, Any]]:
        states = super()._save()
        states[0]["worker_streams"] = encode(GlobalStreams.state_dict())
        return states

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        problems = super()._restore(states)
        if "worker_streams" in states[0]:
            GlobalStreams.load_state_dict(decode(states[0]["worker_streams"]))
        return problems


def _serve(channel: Channel, batch: _Batch, shared: SharedRows, rows: slice) -> None:
    actions = map_structure(lambda array: array[rows], shared.actions)
    time_steps = shared.time_steps.bytes[rows]
    finished, num_steps, answer = batch._finished, 0, None
    while True:
        time_steps[...] = batch._table.bytes
        channel.send(num_steps, answer)
        finished.clear()
        _stay_awake(channel)
        _, call = channel.receive()
        if call is None:
            num_steps, answer = batch._step(actions), finished or None
        else:
            method, *arguments = call
            num_steps, answer = 0, getattr(batch, method)(*arguments)


def _stay_awake(channel: Channel) -> None:
    """In an unroll the next step comes at once, and waking an idle core takes longer than that."""
    end = time.perf_counter() + _AWAKE_SECONDS
    while not channel.wait(0) and time.perf_counter() < end:
        os.sched_yield()


def _main() -> None:
    channel, (memory,) = connect()
    # A worker that took the trainer's core on waking would hold up the other workers' start.
    # Closing may fail as well, but by then nobody listens.
    with batch_scheduling(), contextlib.suppress(Exception), contextlib.ExitStack() as cleanup:
        try:
            pickled, seed, info_keys, batch_size, ids = channel.receive()[1]
            cleanup.enter_context(pickled.activated(loaded_names_only=True))
            make = pickled.content()
            GlobalStreams.seed(derive_seed(seed, "worker", ids[0]))
            batch = cleanup.enter_context(_Batch(make, ids, seed, info_keys))
            channel.send(0, (batch._interface, gin_session.export_calls()))
            channel.receive()  # The trainer has now given the memory its size.
            shared = SharedRows(memory, batch._interface, batch_size)
            _serve(channel, batch, shared, slice(ids.start, ids.stop))
        except Exception as error:
            report(channel, error)


if __name__ == "__main__":
    _main()
