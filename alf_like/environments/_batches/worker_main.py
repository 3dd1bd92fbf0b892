"""A worker process, which `workers.py` starts with `python -m`."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from alf_like._config import gin_session
from alf_like._process.channel import Channel, Command, Outcome
from alf_like._process.child import connect, report
from alf_like._process.lifetime import waking_politely
from alf_like.core._plain import decode, encode
from alf_like.core._streams import GlobalStreams, derive_seed
from alf_like.environments._batches.local import LocalEnvironment
from alf_like.environments._batches.shared_rows import SharedRows

_AWAKE_SECONDS = 0.001


def _commands(batch: LocalEnvironment) -> dict[int, Callable[[Any], Any]]:
    def save(_: None) -> list[dict[str, Any]]:
        states = batch._save()
        states[0]["worker_streams"] = encode(GlobalStreams.state_dict())
        return states

    def restore(states: list[dict[str, Any]]) -> list[str]:
        problems = batch._restore(states)
        if "worker_streams" in states[0]:
            GlobalStreams.load_state_dict(decode(states[0]["worker_streams"]))
        return problems

    def reset(seeds: list[int | None]) -> None:
        if seeds[0] is not None:
            GlobalStreams.seed(seeds[0])
        batch._reset(seeds)

    return {
        Command.RESET: reset,
        Command.SAVE: save,
        Command.RESTORE: restore,
        Command.SET: batch._set_attributes,
        Command.RENDER: lambda _: batch._render(),
    }


def _start(channel: Channel, memory: int) -> None:
    pickled, seed, info_keys, batch_size, ids = channel.receive()[1]
    with pickled.activated(loaded_names_only=True), contextlib.ExitStack() as cleanup:
        try:
            make = pickled.content()
            GlobalStreams.seed(derive_seed(seed, "worker", ids[0]))
            batch = cleanup.enter_context(LocalEnvironment(make, ids, seed, info_keys))
            channel.send(Outcome.DONE, (batch._interface, gin_session.export_calls()))
            channel.receive()  # The trainer has now given the memory its size.
            shared = SharedRows(memory, batch._interface, batch_size)
            _serve(channel, batch, shared, slice(ids.start, ids.stop))
        except Exception as error:  # Reported before closing, which may fail as well.
            report(channel, error)


def _serve(channel: Channel, batch: LocalEnvironment, shared: SharedRows, rows: slice) -> None:
    actions, time_steps = shared.actions[rows], shared.time_steps.bytes[rows]
    commands, finished = _commands(batch), batch._finished
    outcome: int = Outcome.DONE
    content = None
    while True:
        time_steps[...] = batch._table.bytes
        channel.send(outcome, content)
        finished.clear()
        _stay_awake(channel)
        command, argument = channel.receive()
        if command == Command.STEP:
            outcome, content = batch._step(actions), finished or None
        else:
            outcome, content = Outcome.DONE, commands[command](argument)


def _stay_awake(channel: Channel) -> None:
    """In an unroll the next step comes at once, and waking an idle core takes longer than that."""
    end = time.perf_counter() + _AWAKE_SECONDS
    while not channel.wait(0) and time.perf_counter() < end:
        os.sched_yield()


def _main() -> None:
    channel, (memory,) = connect()
    try:
        # A worker that took the trainer's core on waking would hold up the other workers' start.
        with waking_politely():
            _start(channel, memory)
    except Exception as error:
        report(channel, error)


if __name__ == "__main__":
    _main()
