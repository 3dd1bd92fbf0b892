"""Rainbow on Pong: `python benchmarks/atari.py`. It needs the `atari` extra and 8 GB of memory.

Trains `rainbow_atari` for 20,000 steps, with updates from step 1,600 on. Then it fills the replay
buffer with copies of those steps and trains on. Exits with 1 if the process has passed 8 GB.
"""

import sys
import tempfile
import time

from full_replay import fill_alf_like
from harness import bindings_of, peak_megabytes, print_table, verdict

import alf_like

FRAMES, MOST_GIGABYTES, ITERATIONS_WHEN_FULL = 1_000_000, 8, 100
SETTINGS = {
    "random_seed": 0,
    "compile": True,
    "num_env_steps": 20_000,
    "initial_collect_steps": 1600,
    "num_checkpoints": 1,
    "num_eval_episodes": 2,
}
found = {}


@alf_like.configurable
class FillAtTheEnd(alf_like.Callback):
    def on_start(self, trainer):
        self.start = time.perf_counter()

    def on_end(self, trainer):
        progress = trainer.progress
        found["Steps"], found["Updates"] = f"{progress.env_steps:,}", f"{progress.updates:,}"
        found["Seconds"] = f"{time.perf_counter() - self.start:.0f}"
        fill_alf_like(trainer, FRAMES)
        for _ in range(ITERATIONS_WHEN_FULL):
            trainer.algorithm.train_iter()
        found["Replay, GB"] = f"{trainer._parts.buffer._table.bytes.nbytes / 1e9:.2f}"


def main():
    bindings = [*bindings_of(SETTINGS), "TrainerConfig.callbacks = [@FillAtTheEnd()]"]
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train("rainbow_atari", bindings, root).compiled
    peak = peak_megabytes() * 2**20 / 1e9
    print_table([*found, "Peak of the process, GB"], [[*found.values(), f"{peak:.2f}"]])
    return verdict([f"the peak is {peak:.2f} GB"] * (peak >= MOST_GIGABYTES))


if __name__ == "__main__":
    sys.exit(main())
