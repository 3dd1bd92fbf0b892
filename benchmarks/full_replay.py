"""One timed run with a full replay buffer: `full_replay.py CONTESTANT WORKLOAD --steps N`.

The contestant collects a stretch of random steps, and copies of it then fill the buffer, so every
row is written and holds a real transition. The last line of stdout is as from `contestants.py`.
"""

import json

from contestants import run_parser, timed_run

COLLECTED_STEPS = 5000


def fill_alf_like(trainer, steps):
    from alf_like.core.nest import map_structure

    buffer = trainer._parts.buffer
    rows = buffer._table.tensors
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


def main():
    parser = run_parser(__doc__)
    parser.add_argument("--steps", type=int, required=True, help="the size of the buffer")
    options = parser.parse_args()
    if options.contestant.startswith("alf_like"):
        fill, names = fill_alf_like, ("replay_buffer_length", "initial_collect_steps")
    else:
        fill, names = fill_peer, ("buffer_size", "learning_starts")

    def prepare(watch):
        watch.at_first_update = lambda learner: fill(learner, options.steps)

    watch = timed_run(options, prepare, **dict(zip(names, (options.steps, COLLECTED_STEPS))))
    print(json.dumps(watch.results()))


if __name__ == "__main__":
    main()
