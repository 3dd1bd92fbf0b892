"""One timed run with a full replay buffer.

The contestant collects a stretch of random steps, and copies of it then fill the buffer, so every
row is written and holds a real transition.
"""

from benchmarks import internals
from benchmarks.programs.training import OURS, run_until_timed, stopwatch

COLLECTED_STEPS = 5000


def fill_alf_like(trainer, steps):
    from alf_like.core.nest import map_structure

    buffer = internals.replay_buffer(trainer)
    rows = internals.stored_rows(buffer)
    # With whole episodes, no false transition spans two copies.
    end = int(rows.time_step.is_first()[: buffer.count, 0].nonzero().max())
    episodes = map_structure(lambda leaf: leaf[: end + 1].clone(), rows)
    buffer.clear()
    for _ in range(-(-steps // end)):
        buffer.add(episodes)
    assert buffer.size == steps


def fill_peer(model, steps):
    buffer = model.replay_buffer
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array = getattr(buffer, name)
        for start in range(buffer.pos, steps, buffer.pos):
            array[start : start + buffer.pos] = array[: min(buffer.pos, steps - start)]
    buffer.full = True
    assert buffer.size() == steps


def speed(contestant, workload, seconds, steps):
    if contestant in OURS:
        fill, names = fill_alf_like, ("replay_buffer_length", "initial_collect_steps")
    else:
        fill, names = fill_peer, ("buffer_size", "learning_starts")
    watch = stopwatch(workload, seconds)
    watch.at_first_update = lambda learner: fill(learner, steps)
    run_until_timed(contestant, workload, watch, **dict(zip(names, (steps, COLLECTED_STEPS))))
    return watch.results()
