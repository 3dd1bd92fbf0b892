"""The cost of checkpoints with a full 2 GB replay buffer: `python benchmarks/saving.py`.

A DQN run fills its buffer, saves, collects 1% more and saves again. Exits with 1 unless the second
save takes under a tenth of the first one's time and peak memory rises by under 10%.
"""

import functools
import sys
import tempfile
import time

import gymnasium
import numpy as np
from harness import peak_megabytes

import alf_like
from alf_like.algorithms import DqnAlgorithm
from alf_like.networks import QNetwork
from alf_like.trainers._checkpointer import Checkpointer

FRAME_BYTES = 10_000
BUFFER_STEPS = 200_000


class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (FRAME_BYTES,), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def _frame(self):
        return np.frombuffer(self.np_random.bytes(FRAME_BYTES), np.uint8).copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action):
        return self._frame(), 0.0, False, False, {}


def time_saves():
    """A list that gets each save's seconds, and the peak memory before and after it."""
    saves, save = [], Checkpointer.save

    def timed(*arguments, **options):
        before, start = peak_megabytes(), time.perf_counter()
        save(*arguments, **options)
        saves.append((time.perf_counter() - start, before, peak_megabytes()))

    Checkpointer.save = timed
    return saves


def main():
    gymnasium.register("Noise-v0", Noise)
    saves = time_saves()
    small_network = functools.partial(QNetwork, fc_layer_params=(8,))
    with tempfile.TemporaryDirectory() as root:
        config = alf_like.TrainerConfig(
            algorithm_ctor=functools.partial(DqnAlgorithm, q_network_cls=small_network),
            root_dir=root,
            random_seed=0,
            initial_collect_steps=BUFFER_STEPS,
            replay_buffer_length=BUFFER_STEPS // 10,
            unroll_length=BUFFER_STEPS // 10 // 100,
            num_iterations=2,
            num_checkpoints=2,
            evaluate=False,
        )
        environment = functools.partial(alf_like.create_environment, "Noise-v0", 10)
        alf_like.RLTrainer(config, environment).train()
    (first, before, _), (second, _, after) = saves
    print(f"First save {first:.2f} s, second {second:.3f} s: {second / first:.1%} of it.")
    print(f"Peak memory {before:,.0f} MB before, {after:,.0f} MB after: {after / before - 1:+.1%}.")
    return int(second >= first / 10 or after >= 1.1 * before)


if __name__ == "__main__":
    sys.exit(main())
