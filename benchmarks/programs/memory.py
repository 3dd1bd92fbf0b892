"""Runs whose memory is measured: a long one, one that saves a large buffer, and one on Atari."""

import functools
import tempfile
import time

import gymnasium
import numpy as np
import psutil

import alf_like
from alf_like.algorithms import DqnAlgorithm
from alf_like.networks import QNetwork
from benchmarks import internals
from benchmarks.harness.processes import bindings_of, peak_megabytes
from benchmarks.programs.full_replay import fill_alf_like
from benchmarks.workloads import gin_file

FRAME_BYTES = 10_000
ITERATIONS_WHEN_FULL = 100


def growth(steps):
    """Of the `dqn` workload, whose buffer is full after a fifth of the steps."""
    megabytes = []

    @alf_like.configurable
    class NoteMemory(alf_like.Callback):
        interval = steps // 10

        def on_iteration(self, trainer):
            megabytes.append(psutil.Process().memory_info().rss / 2**20)

    settings = {"compile": True, "random_seed": 0, "num_iterations": steps}
    bindings = bindings_of(settings | {"replay_buffer_length": steps // 5})
    bindings.append("TrainerConfig.callbacks = [@NoteMemory()]")
    with tempfile.TemporaryDirectory() as root:
        alf_like.train(gin_file("dqn"), bindings, root)
    full = megabytes[1:]
    return {"peak": peak_megabytes(), "growth": max(full) - full[0], "megabytes": megabytes}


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


def saves(gigabytes):
    """A save is timed as the pause between two iterations. Each iteration collects 1% more."""
    readings, steps = [], round(gigabytes * 1e9 / FRAME_BYTES)

    class TimedDqn(DqnAlgorithm):
        def train_iter(self):
            readings.append((time.perf_counter(), peak_megabytes()))
            return super().train_iter()

    def save(trainer):
        trainer.request_checkpoint()
        readings.append((time.perf_counter(), peak_megabytes()))

    gymnasium.register("Noise-v0", Noise)
    small_network = functools.partial(QNetwork, fc_layer_params=(8,))
    with tempfile.TemporaryDirectory() as root:
        config = alf_like.TrainerConfig(
            algorithm_ctor=functools.partial(TimedDqn, q_network_cls=small_network),
            root_dir=root,
            random_seed=0,
            initial_collect_steps=steps,
            replay_buffer_length=steps // 10,
            unroll_length=steps // 10 // 100,
            num_iterations=3,
            num_checkpoints=1,
            evaluate=False,
            callbacks=[save],
        )
        environment = functools.partial(alf_like.create_environment, "Noise-v0", 10)
        alf_like.RLTrainer(config, environment).train()
    times, peaks = zip(*readings[1:5])
    seconds = {"first": times[1] - times[0], "second": times[3] - times[2]}
    return seconds | {"peak_before": peaks[0], "peak_after": peaks[3]}


def atari(steps, frames):
    """Trains `rainbow_atari`, fills its buffer with copies of those steps, and trains on."""
    found = {}

    @alf_like.configurable
    class FillAtTheEnd(alf_like.Callback):
        def on_start(self, trainer):
            self.start = time.perf_counter()

        def on_end(self, trainer):
            found["seconds"] = time.perf_counter() - self.start
            found["steps"], found["updates"] = trainer.progress.env_steps, trainer.progress.updates
            fill_alf_like(trainer, frames)
            for _ in range(ITERATIONS_WHEN_FULL):
                trainer.algorithm.train_iter()
            found["replay"] = internals.stored_bytes(internals.replay_buffer(trainer)) / 1e9

    settings = {
        "random_seed": 0,
        "compile": True,
        "num_env_steps": steps,
        "initial_collect_steps": 1600,
        "replay_buffer_length": frames,
        "num_checkpoints": 1,
        "num_eval_episodes": 2,
    }
    bindings = [*bindings_of(settings), "TrainerConfig.callbacks = [@FillAtTheEnd()]"]
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train("rainbow_atari", bindings, root).compiled
    return found | {"peak": peak_megabytes() * 2**20 / 1e9}
