"""Updates a second, a stretch for each turn, and the start of a recurrent run."""

import os
import tempfile
import time

import torch
from torch import nn

import alf_like
from alf_like.algorithms import DqnAlgorithm, MuzeroAlgorithm
from benchmarks.harness.processes import bindings_of, hand_over
from benchmarks.harness.stopwatch import Clock
from benchmarks.workloads import ENDLESS, gin_file
from benchmarks.workloads.kernels import NETWORKS

ITERATIONS_PER_READING = 20


@alf_like.configurable
class RowTransformer(nn.Module):
    """Two layers of attention over the rows of an image."""

    def __init__(self, spec, width=64):
        super().__init__()
        channels, rows, columns = spec.shape
        self.embedding = nn.Linear(channels * columns, width)
        self.positions = nn.Parameter(0.02 * torch.randn(rows, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, images):
        tokens = self.embedding(images.transpose(1, 2).flatten(2)) + self.positions
        return self.encoder(tokens).mean(1)


class Stretches:
    """Hands over the rates of each stretch of at least `seconds`."""

    def __init__(self, seconds):
        self._seconds, self._clock = seconds, Clock()
        self._first = self._end = None

    def note(self, updates):
        if self._first is not None:
            if time.perf_counter() < self._end:
                return
            self._clock.stop()
            times = self._clock.results()
            hand_over({clock: (updates - self._first) / times[clock] for clock in times})
        self._first, self._end = updates, time.perf_counter() + self._seconds
        self._clock.start()


def train(example, settings, bindings):
    usual = {"random_seed": 0, "compile": True, "evaluate": False, "num_env_steps": ENDLESS}
    with tempfile.TemporaryDirectory() as root:
        alf_like.train(example, bindings_of(usual | settings) + bindings, root)


def whole_loop(workload, bindings, seconds):
    stretches = Stretches(seconds)

    @alf_like.configurable
    class NoteUpdates(alf_like.Callback):
        interval = ITERATIONS_PER_READING

        def on_iteration(self, trainer):
            stretches.note(trainer.progress.updates)

    train(gin_file(workload), {}, [*bindings, "TrainerConfig.callbacks = [@NoteUpdates()]"])


def updates(network, compiles, seconds):
    """Updates alone: the first iteration without summaries repeats its training for ever."""
    example, bindings = NETWORKS[network]
    stretches, progress = Stretches(seconds), []

    @alf_like.configurable
    class KeepProgress(alf_like.Callback):
        def on_start(self, trainer):
            progress.append(trainer.progress)

    @alf_like.configurable
    class Updating(MuzeroAlgorithm if example.startswith("muzero") else DqnAlgorithm):
        def train_from_replay_buffer(self):
            num_samples = super().train_from_replay_buffer()
            while num_samples and not alf_like.summary.should_record_summaries():
                stretches.note(progress[0].updates)
                super().train_from_replay_buffer()
            return num_samples

    parts = ["algorithm_ctor = @Updating", "callbacks = [@KeepProgress()]"]
    train(example, {"compile": compiles}, bindings + [f"TrainerConfig.{part}" for part in parts])


def recurrent_start(window):
    """CPU seconds to the end of the first update, with those of the C++ compiler."""
    readings = []

    @alf_like.configurable
    def note_cpu_time(trainer):
        assert trainer.progress.updates == 1
        readings.append(sum(os.times()[:4]))

    settings = {"unroll_length": window, "mini_batch_length": window, "mini_batch_size": 8}
    settings |= {"num_updates_per_train_iter": 1, "num_iterations": 1}
    train("ppo_lstm_masked_cart_pole", settings, ["TrainerConfig.callbacks = [@note_cpu_time]"])
    return readings[0]
